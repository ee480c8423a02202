"""Single steps that check, submit, stop or find a job. Tasks, the hook and the commands share them."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.backends import api
from airflow_provider_distjob.backends.code import describe_code
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle import stores
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.services import Services, TaskKey
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, digest, job_name, matches_name, slug
from airflow_provider_distjob.spec.status import BackendStatus, Stop

_STOP_POLLING = Polling(shortest=0.25, longest=5, share_of_age=1 / 5)


async def check_job(backend: api.Backend, spec: JobSpec, log: Logger, *, offline: bool = False) -> api.Placement:
    api.check_capabilities(backend, spec)
    return await retry_transient(lambda: backend.check(spec, offline=offline), log, "check the job")


async def check_and_make_ref(
    backend: api.Backend, spec: JobSpec, seed: str, log: Logger, *, offline: bool = False, **fields: Any
) -> JobRef:
    """Check a job against its backend, and name it. Nothing is started."""
    location, notes = await check_job(backend, spec, log, offline=offline)
    if spec.code:
        shipped, ignored_by_git = await asyncio.to_thread(describe_code, spec, *backend.ignore_files)
        log.info("%s", shipped)
        notes = [*notes, *filter(None, [ignored_by_git])]
    for note in notes:
        log.warning("%s", note)
    longest = backend.longest_name(spec) if isinstance(backend, api.LimitsNames) else None
    return JobRef(
        name=job_name(spec.options.name or "job", seed, longest),
        backend=backend.name,
        location=location,
        nonce=digest(f"nonce {seed}", 12),
        is_function=spec.function is not None,
        secrets=tuple(spec.options.secret_envs.values()),
        **fields,
    )


async def render(backend: api.Backend[api.Request], submission: api.Submission, services: Services) -> api.Request:
    """Build the backend's request. Unless it is a dry run, the object stores that the job uses are made ready."""
    if backend.sets_up_nodes:
        submission = await stores.with_checkpoint_store(submission, services)
    submission = await stores.with_data_stores(submission, services)
    try:
        return await backend.render(submission)
    except api.NeedsStagingError as error:
        return await backend.render(await stores.with_staged_code(submission, error.staging_root, services))


async def render_and_submit(backend: api.Backend, submission: api.Submission, services: Services) -> str:
    """Submit the request that the backend renders, and return the job's checkpoint folder."""
    request = await render(backend, submission, services)
    await retry_transient(lambda: backend.submit(request), services.log, "submit the job")
    return request.checkpoint_dir


async def resubmit_veto(backend: api.Backend, ref: JobRef) -> Stop | None:
    return await backend.resubmit_veto(ref) if isinstance(backend, api.Preemptible) else None


async def veto_resubmit(backend: api.Backend, ref: JobRef, stop: Stop) -> None:
    if isinstance(backend, api.Preemptible):
        await backend.veto_resubmit(ref, stop)


async def address_of(backend: api.Backend, log: Logger) -> str | None:
    if isinstance(backend, api.HasAddress):
        return await retry_transient(backend.address, log, "read the connection")
    return None


def checkpoint_key(task: TaskKey, seed: str) -> str:
    name = task.task_id if task.map_index < 0 else f"{task.task_id[:50]}-{task.map_index}"
    parts = [task.dag_id, name, f"{slug(task.run_id, 48)}-{digest(seed)}"]
    return "/".join(slug(part, 63) or "_" for part in parts)


async def stop_and_wait(backend: api.Backend, ref: JobRef, stop: Stop, log: Logger) -> BackendStatus:
    await retry_transient(lambda: backend.cancel(ref, stop), log, f"stop {ref.submission}")
    began = time.monotonic()
    while not (status := await retry_transient(lambda: backend.status(ref), log, "see the job")).state.is_finished:
        await asyncio.sleep(_STOP_POLLING.pause(began))
    return status


async def latest_generations(backend: api.Backend, conn_id: str | None, name: str | None, log: Logger) -> list[JobRef]:
    """The latest generation of each job that matches ``name``, or of every job. The newest job comes first."""
    newest: dict[str, JobRef] = {}
    for ref in await retry_transient(lambda: backend.list_jobs(name), log, f"look for {name or 'jobs'}"):
        if name is None or matches_name(ref, name):
            newest[ref.name] = max(ref, newest.get(ref.name, ref), key=lambda one: one.generation)
    return [ref.model_copy(update={"conn_id": conn_id}) for ref in newest.values()]


async def find_job(job: JobRef | Mapping[str, Any] | str, conn_id: str | None, services: Services) -> JobRef:
    """Turn what a user gave as a job into its reference. A name is looked up on the backend."""
    if isinstance(job, JobRef):
        return job
    if isinstance(job, Mapping):
        return JobRef.from_dict(job)
    if not isinstance(job, str) or not job.strip() or job.lstrip().startswith("{"):
        raise InvalidJobError(
            f"job is {job!r}, but must be a job reference or a name. "
            "Pass the submitting task's output itself, not a template that turns it into text."
        )
    async with open_backend(conn_id, services) as backend:
        found = await latest_generations(backend, conn_id, job, services.log)
        if len(found) == 1:
            return found[0]
        live = []
        for ref in found:
            with contextlib.suppress(api.OutOfReachError):
                if not (await backend.status(ref)).state.is_finished:
                    live.append(ref)
    if not found:
        raise InvalidJobError(f"job is {job!r}, but {conn_id or 'the default backend'} has no job of that name.")
    if len(live) > 1:
        raise InvalidJobError(f"job is {job!r}, which fits {', '.join(ref.name for ref in live)}. Give one in full.")
    return (live or found)[0]
