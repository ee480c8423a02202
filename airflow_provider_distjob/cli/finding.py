"""Finds the jobs that have moved away from a connection. Their backend has forgotten them, but their tasks have not."""

import asyncio
from argparse import Namespace

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob.cli.console import console_services
from airflow_provider_distjob.exceptions import BackendError, DistJobError, InvalidJobError
from airflow_provider_distjob.lifecycle import client, finding
from airflow_provider_distjob.lifecycle.submission.failover import place_name
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord
from airflow_provider_distjob.spec import JobRef, JobStatus
from airflow_provider_distjob.spec.ref import stem_of


async def job_of(args: Namespace) -> JobRef:
    """A job with several places is found through any of them, and by its full name through any connection."""
    services, name = console_services(), args.job
    records = await asyncio.to_thread(database.records_with_places, name)
    records = [one for one in records if stem_of(name) or _has_place(one, args.conn_id)]
    if not records or not stem_of(name):
        try:
            at_connection = await finding.find_job(name, [args.conn_id], services)
        except DistJobError:
            if not records:
                raise
        else:
            if not any(one.is_open for one in records):
                return at_connection
            if not (await client.status(at_connection, services)).state.is_finished:
                return finding.the_only_one(name, [at_connection, *(one.ref for one in records if one.is_open)])
    live = [one.ref for one in records if one.is_open]
    ref = finding.the_only_one(name, live) if live else records[0].ref
    record = next(one for one in records if one.ref is ref)
    if record.phase is Phase.SEARCHING:
        raise InvalidJobError(
            f"{ref.name} is at no place now, and its task is looking for one. To end that, mark the task failed."
        )
    if ref.conn_id != args.conn_id:
        services.log.warning("%s is at %s.", ref.name, place_name(ref.conn_id))
    return ref


async def jobs_of(conn_id: str | None) -> list[tuple[JobRef, JobStatus]]:
    """Every job of a connection, and the unfinished ones that could have run there and are at another place."""
    services = console_services()
    found = await client.survey(conn_id, services)
    for record in await asyncio.to_thread(database.records_with_places):
        if _has_place(record, conn_id) and record.ref.conn_id != conn_id and record.phase is not Phase.SEARCHING:
            try:
                found.insert(0, (record.ref, await client.status(record.ref, services)))
            except BackendError as error:
                services.log.warning("%s is at %s. %s", record.ref.name, place_name(record.ref.conn_id), error)
    return found


def _has_place(record: TaskRecord, conn_id: str | None) -> bool:
    return record.failover is not None and conn_id in record.failover.conn_ids
