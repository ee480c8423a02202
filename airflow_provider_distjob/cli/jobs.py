"""The commands ``list``, ``logs``, ``scale``, ``cancel`` and ``gc``, which act on existing jobs."""

import asyncio
import sys
from argparse import Namespace
from typing import Any

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob._airflow.orphans import stop_orphan
from airflow_provider_distjob.cli.console import command, console_services, show
from airflow_provider_distjob.cli.moved_jobs import job_of, jobs_of
from airflow_provider_distjob.exceptions import BackendError, DistJobError
from airflow_provider_distjob.lifecycle import client, generations
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import Phase
from airflow_provider_distjob.lifecycle.submission.states import StopJob
from airflow_provider_distjob.spec import JobRef, JobStatus


def _row(ref: JobRef, status: JobStatus) -> dict[str, Any]:
    return {
        "job": ref.submission,
        "state": status.state.value,
        "nodes": status.nodes,
        "submitted": status.submitted_at.replace(microsecond=0).isoformat() if status.submitted_at else None,
        **{name: getattr(ref.owner, name) if ref.owner else None for name in ("dag_id", "task_id", "run_id")},
        "reason": status.reason.partition("\n")[0],
        "conn_id": ref.conn_id,
    }


@command
async def list_jobs(args: Namespace) -> None:
    found = await jobs_of(args.conn_id)
    show([_row(ref, status) for ref, status in found if args.all or not status.state.is_finished], args.output)


@command
async def logs(args: Namespace) -> None:
    ref = await job_of(args)
    await client.show_log(ref, console_services(sys.stdout), until_the_end=args.follow)


@command
async def scale(args: Namespace) -> None:
    ref = await job_of(args)
    sizes = await client.resize(ref, args.workers, args.by, args.timeout, console_services())
    show([{"job": ref.name, **sizes}], args.output)


@command
async def cancel(args: Namespace) -> None:
    ref = await job_of(args)
    status = await generations.cancel(ref, "stopped with airflow distjob cancel", console_services())
    show([_row(ref, status)], args.output)


@command
async def gc(args: Namespace) -> None:
    """Find the live jobs whose task will not run again, using the metadata database."""
    services, rows, not_ours, failures = console_services(), [], [], []
    for ref, status in await jobs_of(args.conn_id):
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
            rows.append({**_row(ref, status), "state": str(state or status.state), "reason": action.stop.reason})
    show(rows, args.output)
    if not_ours:
        names = ", ".join(not_ours)
        services.log.warning("Left alone, since they are another Airflow's or their run is deleted: %s.", names)
        services.log.warning("If one of them is yours and runs on, stop it with `airflow distjob cancel`.")
    if rows and not args.delete:
        services.log.warning("Nothing was changed. Add --delete to stop them.")
    if failures:
        raise BackendError("\n".join(failures))
