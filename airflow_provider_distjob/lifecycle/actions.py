"""Single steps that check, submit or stop a job. Tasks, the hook and the commands share them."""

import asyncio
import time
from typing import Any

from airflow_provider_distjob.backends import api
from airflow_provider_distjob.backends.code import describe_code
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.lifecycle import stores
from airflow_provider_distjob.lifecycle.connections import masked_secrets
from airflow_provider_distjob.lifecycle.gpus import gpu_request
from airflow_provider_distjob.lifecycle.services import Services, TaskKey
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, digest, job_name, slug
from airflow_provider_distjob.spec.status import BackendStatus, Stop

_STOP_POLLING = Polling(shortest=0.25, longest=5, share_of_age=1 / 5)


async def check_job(backend: api.Backend, spec: JobSpec, log: Logger, *, offline: bool = False) -> api.Placement:
    api.check_capabilities(backend, spec)
    return await retry_transient(lambda: backend.check(spec, offline=offline), log, "check the job")


async def check_and_make_ref(
    backend: api.Backend, spec: JobSpec, seed: str, log: Logger, *, offline: bool = False, **fields: Any
) -> JobRef:
    """Check a job against its backend, and name it. Nothing is started."""
    for warning in spec.function.warnings if spec.function else ():
        log.warning("%s", warning)
    location, notes = await check_job(backend, spec, log, offline=offline)
    if spec.code:
        shipped, ignored_by_git = await asyncio.to_thread(describe_code, spec, *backend.ignore_files)
        log.info("%s", shipped)
        notes = [*notes, *filter(None, [ignored_by_git])]
    for note in notes:
        log.warning("%s", note)
    longest = backend.longest_name(spec) if isinstance(backend, api.LimitsNames) else None
    name = job_name(spec.options.name or "job", seed, longest, may_move=fields.get("may_move", False))
    return JobRef(
        backend=backend.name,
        location=location,
        is_function=spec.function is not None,
        gpus=await gpu_request(backend, spec),
        secrets=tuple(spec.options.secret_envs.values()),
        **{"name": name, "nonce": digest(f"nonce {seed}", 12), **fields},
    )


async def render(backend: api.Backend[api.Request], submission: api.Submission, services: Services) -> api.Request:
    """Build the backend's request. Unless it is a dry run, the object stores that the job uses are made ready."""
    submission = await stores.with_stores(submission, backend, services)
    try:
        return await backend.render(submission)
    except api.NeedsStagingError as error:
        return await backend.render(await stores.with_staged_code(submission, error.staging_root, services))


async def render_dry_run(backend: api.Backend, ref: JobRef, spec: JobSpec, services: Services) -> list[dict[str, Any]]:
    submission = api.Submission(ref, spec, ref.name, masked_secrets(spec.options.secret_envs), is_dry_run=True)
    documents: list[dict[str, Any]] = (await render(backend, submission, services)).documents
    return documents


async def render_and_submit(backend: api.Backend, submission: api.Submission, services: Services) -> str:
    """Submit the request that the backend renders, and return the job's checkpoint folder."""
    request = await render(backend, submission, services)
    await retry_transient(lambda: backend.submit(request), services.log, "submit the job")
    return request.checkpoint_dir


async def resubmit_veto(backend: api.Backend, ref: JobRef) -> Stop | None:
    """A job that may move is never vetoed. Some backends would take the stop that withdrew it for a veto."""
    return await backend.resubmit_veto(ref) if isinstance(backend, api.Preemptible) and not ref.may_move else None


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
