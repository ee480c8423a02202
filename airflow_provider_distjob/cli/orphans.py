"""The command ``gc``, which finds live jobs whose task will not run again, using the metadata database."""

import asyncio
from argparse import Namespace

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob._airflow.orphans import stop_orphan
from airflow_provider_distjob.cli.console import command, console_services, show
from airflow_provider_distjob.cli.jobs import row_of
from airflow_provider_distjob.exceptions import BackendError, DistJobError
from airflow_provider_distjob.lifecycle import client
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import Phase
from airflow_provider_distjob.lifecycle.submission.states import StopJob


@command
async def gc(args: Namespace) -> None:
    services, rows, not_ours, failures = console_services(), [], [], []
    for ref, status in await client.survey(args.conn_id, services):
        if status.state.is_finished or ref.detached or not ref.owner:
            continue
        task = await asyncio.to_thread(database.find_owning_task, ref)
        if task is None:
            not_ours.append(ref.submission)
            continue
        # Trust the backend over the record: it has just reported this job as live, through this connection.
        task = task._replace(record=task.record.with_changes(ref=ref, phase=Phase.SUBMITTED))
        if isinstance(action := next_action(task.record, task.status, None), StopJob):
            state = None
            try:
                state = await stop_orphan(task, services) if args.delete else None
            except DistJobError as error:
                failures.append(f"{ref.submission} could not be stopped. {error}")
            rows.append({**row_of(ref, status), "state": str(state or status.state), "reason": action.stop.reason})
    show(rows, args.output)
    if not_ours:
        names = ", ".join(not_ours)
        services.log.warning("Left alone, since they are another Airflow's or their run is deleted: %s.", names)
        services.log.warning("If one of them is yours and runs on, stop it with `airflow distjob cancel`.")
    if rows and not args.delete:
        services.log.warning("Nothing was changed. Add --delete to stop them.")
    if failures:
        raise BackendError("\n".join(failures))
