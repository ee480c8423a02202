"""The commands ``list``, ``logs``, ``scale`` and ``cancel``."""

import sys
from argparse import Namespace
from typing import Any

from airflow_provider_distjob.cli.console import command, console_services, show
from airflow_provider_distjob.lifecycle import client
from airflow_provider_distjob.lifecycle.actions import find_job
from airflow_provider_distjob.spec import JobRef, JobStatus


def row_of(ref: JobRef, status: JobStatus) -> dict[str, Any]:
    return {
        "job": ref.submission,
        "state": status.state.value,
        "nodes": status.nodes,
        "submitted": status.submitted_at and status.submitted_at.replace(microsecond=0).isoformat(),
        **{name: ref.owner and getattr(ref.owner, name) for name in ("dag_id", "task_id", "run_id")},
        "reason": status.reason.partition("\n")[0],
    }


@command
async def list_jobs(args: Namespace) -> None:
    found = await client.survey(args.conn_id, console_services())
    show([row_of(ref, status) for ref, status in found if args.all or not status.state.is_finished], args.output)


@command
async def logs(args: Namespace) -> None:
    ref = await find_job(args.job, args.conn_id, console_services())
    await client.show_log(ref, console_services(sys.stdout), until_the_end=args.follow)


@command
async def scale(args: Namespace) -> None:
    ref = await find_job(args.job, args.conn_id, console_services())
    show(
        [{"job": ref.name, **await client.resize(ref, args.workers, args.by, args.timeout, console_services())}],
        args.output,
    )


@command
async def cancel(args: Namespace) -> None:
    ref = await find_job(args.job, args.conn_id, console_services())
    show(
        [row_of(ref, await client.cancel(ref, "stopped with airflow distjob cancel", console_services()))], args.output
    )
