"""Finds the jobs that have moved away from a connection. Only their tasks may still know where they are."""

import asyncio
import time
from argparse import Namespace

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob.cli.console import console_services
from airflow_provider_distjob.exceptions import BackendError, DistJobError
from airflow_provider_distjob.lifecycle import client, finding, generations
from airflow_provider_distjob.lifecycle.submission.failover import place_name
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord
from airflow_provider_distjob.spec import JobRef, JobStatus
from airflow_provider_distjob.spec.ref import matches_name, stem_of

_ARRIVAL_SECONDS = 30


async def job_of(args: Namespace) -> JobRef:
    """A job with several places is found through any of them, and by its full name through any connection."""
    services, name = console_services(), args.job
    unfinished = [one.ref for one in await _records_named(args, are_open=True)]
    try:
        here = None if unfinished and stem_of(name) else await finding.find_job(name, [args.conn_id], services)
    except DistJobError:
        if not unfinished:
            if not (ended := await _records_named(args, are_open=False)):
                raise
            return _announced(ended[0].ref, args)
        here = None
    if here and not unfinished:
        return _announced(here, args)
    if here and not (await client.status(here, services)).state.is_finished:
        unfinished.append(here)
    return _announced(await _once_it_has_arrived(finding.the_only_one(name, unfinished)), args)


async def jobs_of(conn_id: str | None) -> list[tuple[JobRef, JobStatus]]:
    """Every job of a connection, and the unfinished ones that have gone on from there."""
    services, elsewhere = console_services(), []
    for record in await asyncio.to_thread(database.records_with_places, are_open=True):
        ref = record.ref
        if not any(visit["conn_id"] == conn_id for visit in record.place_history()):
            continue
        try:
            if record.phase is Phase.SEARCHING:
                elsewhere.append((ref, client.BETWEEN_PLACES))
            elif ref.conn_id != conn_id:
                elsewhere.append((ref, await client.status(ref, services)))
        except BackendError as error:
            services.log.warning("%s is at %s. %s", ref.name, place_name(ref.conn_id), error)
    return elsewhere + await client.survey(conn_id, services)


async def _records_named(args: Namespace, *, are_open: bool) -> list[TaskRecord]:
    records = await asyncio.to_thread(database.records_with_places, are_open=are_open, name=args.job)
    named = [record for record in records if matches_name(record.ref, args.job)]
    return [record for record in named if stem_of(args.job) or _has_place(record, args.conn_id)]


async def _once_it_has_arrived(ref: JobRef) -> JobRef:
    wait_until = time.monotonic() + _ARRIVAL_SECONDS
    while task := await asyncio.to_thread(database.find_owning_task, ref):
        phase, is_late = task.record.phase, time.monotonic() > wait_until
        if phase is Phase.SEARCHING and is_late:
            raise generations.between_places_error(ref)
        # A job whose worker has died in the submit may be at its place already.
        if is_late or phase not in (Phase.SEARCHING, Phase.SUBMITTING):
            return task.record.ref
        await asyncio.sleep(1)
    return ref


def _announced(ref: JobRef, args: Namespace) -> JobRef:
    if ref.conn_id != args.conn_id:
        console_services().log.warning("%s is at %s.", ref.name, place_name(ref.conn_id))
    return ref


def _has_place(record: TaskRecord, conn_id: str | None) -> bool:
    return record.failover is not None and conn_id in record.failover.conn_ids
