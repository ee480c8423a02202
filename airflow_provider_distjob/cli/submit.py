"""The commands ``render`` and ``run``."""

import asyncio
import sys
from argparse import Namespace

import yaml

from airflow_provider_distjob.cli.console import command, console_services, show
from airflow_provider_distjob.cli.task_specs import spec_and_conn_id, task_of_dag, task_of_file
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle import client


@command
async def render(args: Namespace) -> None:
    if (args.job_file is None) == (args.task is None):
        raise InvalidJobError("Give either a job file, or --task DAG_ID TASK_ID.")
    if args.task and args.code:
        raise InvalidJobError("--code is for a job file. A task has its own.")
    task = task_of_dag(*args.task) if args.task else task_of_file(args.job_file, args.code)
    spec, conn_id = await asyncio.to_thread(spec_and_conn_id, task, args.params, is_dry_run=True)
    documents = await client.dry_run(spec, args.conn_id if args.is_conn_id_given else conn_id, console_services())
    if args.output == "json":
        show(documents, args.output)
    else:
        yaml.safe_dump_all(documents, sys.stdout, sort_keys=False, allow_unicode=True)


@command
async def run(args: Namespace) -> None:
    services = console_services()
    spec, _ = await asyncio.to_thread(
        spec_and_conn_id, task_of_file(args.job_file, args.code), args.params, is_dry_run=False
    )
    submitting = asyncio.ensure_future(client.submit(spec, args.conn_id, services))
    try:
        ref = await asyncio.shield(submitting)
        row = {"job": ref.name} if args.detach else {"job": ref.name, "result": await client.wait(ref, services)}
    except asyncio.CancelledError:
        services.log.warning("Stopping the job. Ctrl-C once more leaves it as it is.")
        await client.cancel(await submitting, "its command was interrupted", services)
        raise
    show([row], args.output)
