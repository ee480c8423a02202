"""``gc``: the jobs that Airflow gave their task no chance to stop. It reads the metadata database."""

from __future__ import annotations

import asyncio
from argparse import Namespace

from airflow.models.taskinstance import TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_provider_distjob.cli.console import Lines, command, show
from airflow_provider_distjob.cli.jobs import row_of
from airflow_provider_distjob.lifecycle import by_hand
from airflow_provider_distjob.lifecycle.airflow_side import JOB_REF, STILL_WAITING_STATES
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.spec.ref import Owner


class _NotOursError(Exception):
    pass


@command
async def gc(args: Namespace) -> None:
    log, rows, strangers = Lines(), [], []
    for ref, status in await by_hand.survey(args.conn_id, log):
        if status.state.is_finished or ref.detached or not ref.owner:
            continue
        try:
            why = await asyncio.to_thread(_abandonment, ref, ref.owner)
        except _NotOursError:
            strangers.append(ref.submission)
            continue
        if why:
            now = (
                await by_hand.cancel(ref, f"airflow distjob gc found that {why}", log, tidy=True)
                if args.delete
                else status
            )
            rows.append({**row_of(ref, now), "reason": why})
    show(rows, args.output)
    if strangers:
        log.warning("Left alone, since they are another Airflow's or their run is deleted: %s.", ", ".join(strangers))
    if rows and not args.delete:
        log.warning("Nothing was changed. Add --delete to stop them.")


def _abandonment(ref: JobRef, owner: Owner) -> str | None:
    """Why no task waits for the job. Only the id of the try that submitted it proves that it is this Airflow's."""
    key = owner.task_key
    with create_session() as session:
        current = session.execute(
            select(TaskInstance.id, TaskInstance.state, TaskInstance.max_tries).filter_by(**key)
        ).first()
        earlier = session.scalars(select(TaskInstanceHistory.task_instance_id).filter_by(**key))
        if current is None or owner.try_id not in map(str, [current.id, *earlier]):
            raise _NotOursError
        followed = session.scalar(select(XComModel.value).filter_by(**key, key=JOB_REF))
    if current.max_tries != owner.max_tries:
        return "its task was cleared"
    # Airflow also takes the state away from the tasks of a scheduler that has died.
    if current.state not in (None, "restarting", *STILL_WAITING_STATES):
        return f"its task is {current.state}"
    # The try that submitted it may be about to say so.
    is_replaced = isinstance(followed, dict) and followed.get("name") != ref.name and str(current.id) != owner.try_id
    return "its task follows another job" if is_replaced else None
