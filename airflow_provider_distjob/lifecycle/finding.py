"""Finds the job that a user means, by its name or by a reference from before it moved."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.backends import api
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.retry import BRIEF_RETRY_SECONDS, retry_limit, retry_transient
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.services import Services, Whereabouts
from airflow_provider_distjob.spec.ref import JobRef, matches_name


async def find_job(job: JobRef | Mapping[str, Any] | str, conn_ids: Sequence[str | None], services: Services) -> JobRef:
    """Turn what a user gave as a job into its reference. A name is looked up at each of the connections."""
    if isinstance(job, Mapping):
        job = JobRef.from_dict(job)
    if isinstance(job, JobRef):
        return await where_it_is_now(job, services)
    if not isinstance(job, str) or not job.strip() or job.lstrip().startswith("{"):
        raise InvalidJobError(
            f"job is {job!r}, but must be a job reference or a name. "
            "Pass the submitting task's output itself, not a template that turns it into text."
        )
    found, errors = [], []
    for conn_id in (conn_ids := list(dict.fromkeys(conn_ids))):
        try:
            with retry_limit(BRIEF_RETRY_SECONDS) if len(conn_ids) > 1 else contextlib.nullcontext():
                found += await _jobs_named(job, conn_id, services, is_only_place=len(conn_ids) == 1)
        except BackendError as error:
            errors.append(error)
    live = [ref for ref, is_live in found if is_live]
    if errors and len(conn_ids) == 1:
        raise errors[0]
    if errors and not live:
        raise BackendError(f"No place that answers has a live job named {job!r}, and not all answer. {errors[0]}")
    if not found:
        places, verb = (
            " and ".join(conn_id or "the default backend" for conn_id in conn_ids),
            "have" if conn_ids[1:] else "has",
        )
        raise InvalidJobError(f"job is {job!r}, but {places} {verb} no job of that name.")
    return await where_it_is_now(the_only_one(job, live) if live else found[0][0], services)


def the_only_one(name: str, live: Sequence[JobRef]) -> JobRef:
    if len(names := dict.fromkeys(ref.name for ref in live)) > 1:
        raise InvalidJobError(f"job is {name!r}, which fits {', '.join(names)}. Give one in full.")
    return live[0]


async def where_it_is_now(ref: JobRef, services: Services) -> JobRef:
    """This asks no backend, since the place that a job has left may be down."""
    return ((await whereabouts_of(ref, services)).later_than(ref) if ref.may_move else None) or ref


async def whereabouts_of(ref: JobRef, services: Services) -> Whereabouts:
    return await retry_transient(lambda: services.whereabouts(ref), services.log, "see the job's task")


async def latest_generations(backend: api.Backend, conn_id: str | None, name: str | None, log: Logger) -> list[JobRef]:
    """The latest generation of each job that matches ``name``, or of every job. The newest job comes first."""
    newest: dict[str, JobRef] = {}
    for ref in await retry_transient(lambda: backend.list_jobs(name), log, f"look for {name or 'jobs'}"):
        if name is None or matches_name(ref, name):
            newest[ref.name] = max(ref, newest.get(ref.name, ref), key=lambda one: one.generation)
    return [ref.model_copy(update={"conn_id": conn_id}) for ref in newest.values()]


async def _jobs_named(
    name: str, conn_id: str | None, services: Services, *, is_only_place: bool
) -> list[tuple[JobRef, bool]]:
    """Each job, and whether it is live. That is not asked if there is nothing to choose between."""
    async with open_backend(conn_id, services) as backend:
        refs = await latest_generations(backend, conn_id, name, services.log)
        if is_only_place and len(refs) == 1:
            return [(refs[0], False)]
        return [(ref, await _is_live(backend, ref)) for ref in refs]


async def _is_live(backend: api.Backend, ref: JobRef) -> bool:
    try:
        return not (await backend.status(ref)).state.is_finished
    except api.OutOfReachError:
        return False
