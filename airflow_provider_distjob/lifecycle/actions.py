"""The steps that change a job, or find one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping
from typing import Any

from airflow_provider_distjob.backends.base import Backend, OutOfReachError
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle import airflow_side
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.connections import chosen_conn_id, open_backend, open_backend_of
from airflow_provider_distjob.lifecycle.judge import BY_AIRFLOW
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.patience import Backoff, patiently
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, answers_to, digest, job_name, slug
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

_STOP_POLL_SECONDS = 0.25


async def new_ref(backend: Backend, spec: JobSpec, seed: str, log: Logger, **fields: Any) -> JobRef:
    """Check a job against its backend, and name it. Nothing is started."""
    notes = await patiently(lambda: backend.check(spec), log, "check the job")
    for note in notes:
        log.warning("%s", note)
    return named(backend, spec, seed, location=await backend.locate(spec), **fields)


def named(backend: Backend, spec: JobSpec, seed: str, **fields: Any) -> JobRef:
    return JobRef(
        name=job_name(spec.options.name or "job", seed),
        backend=backend.name,
        nonce=digest(f"nonce {seed}", 12),
        is_function=spec.function is not None,
        secrets=tuple(spec.options.secret_envs.values()),
        **fields,
    )


def checkpoint_key(task: TaskKey, seed: str) -> str:
    name = task.task_id if task.map_index < 0 else f"{task.task_id[:50]}-{task.map_index}"
    parts = [task.dag_id, name, f"{slug(task.run_id, 48)}-{digest(seed)}"]
    return "/".join(slug(part, 63) or "_" for part in parts)


async def latest_generation(backend: Backend, ref: JobRef) -> JobRef:
    """A reference may be from before the job was preempted and submitted again."""
    for generation in range(ref.max_generation, ref.generation, -1):
        later = ref.model_copy(update={"generation": generation})
        if (await backend.status(later)).state is not JobState.MISSING:
            return later
    return ref


async def stop_and_wait(backend: Backend, ref: JobRef, reason: str, log: Logger) -> BackendStatus:
    await patiently(lambda: backend.cancel(ref, Stop(reason=reason)), log, f"stop {ref.submission}")
    pause = _STOP_POLL_SECONDS
    while not (status := await patiently(lambda: backend.status(ref), log, "see the job")).state.is_finished:
        await asyncio.sleep(pause := min(1.2 * pause, 5))
    return status


async def stop_if_task_was_stopped(ref: JobRef, task: TaskKey, log: Logger) -> bool:
    """Airflow's signals do not tell a person's action from an evicted worker or a stalled triggerer. This does."""
    backoff = Backoff(log, "read the task's state")
    # Whoever calls this limits its time.
    while True:
        try:
            state = await airflow_side.state_of(task, if_absent="removed")
            # A clear takes the state from a deferred task. From a running one, only a scheduler's restart does.
            waiting = state in airflow_side.STILL_WAITING_STATES or (state is None and not airflow_side.in_triggerer())
            current = await airflow_side.pull(task, airflow_side.JOB_REF) if waiting else None
            break
        except Exception as error:
            await backoff.after(error)
    # After a clear, the next try may be running already. With no reference yet, it decides for itself.
    if waiting and (not current or current.get("name") == ref.name):
        if state in ("scheduled", "queued"):
            log.warning("%s is left to the task's next start, which stops it if the task was cleared.", ref.submission)
        return False
    what = f"marked {state}" if state in ("failed", "success", "skipped") else "cleared"
    await request_stop(ref, f"{BY_AIRFLOW}was {what}", log)
    return True


async def or_warn_of_orphan(stopping: Awaitable[object], ref: JobRef, seconds: float, log: Logger) -> None:
    try:
        await asyncio.wait_for(stopping, seconds)
    except BaseException as error:
        why = str(error) or "Time ran out."
        log.warning("%s could not be stopped and may still run: see `airflow distjob gc`. %s", ref.submission, why)
        if not isinstance(error, Exception):
            raise


async def request_stop(ref: JobRef, reason: str, log: Logger) -> None:
    # Airflow may kill this process before there is more to say.
    log.info("Stopping %s. If the log ends here, look for it with `airflow distjob gc`.", ref.submission)
    async with open_backend_of(ref) as backend:
        await patiently(lambda: backend.cancel(ref, Stop(reason=reason)), log, f"stop {ref.submission}")
    log.warning("%s is told to stop: %s.", ref.submission, reason)


async def jobs_of(backend: Backend, conn_id: str | None, name: str | None, log: Logger) -> list[JobRef]:
    """Newest first, each in its last generation."""
    newest: dict[str, JobRef] = {}
    for ref in await patiently(lambda: backend.jobs(name), log, f"look for {name or 'jobs'}"):
        if name is None or answers_to(ref, name):
            newest[ref.name] = max(ref, newest.get(ref.name, ref), key=lambda one: one.generation)
    return [ref.model_copy(update={"conn_id": conn_id}) for ref in newest.values()]


async def find_job(job: JobRef | Mapping[str, Any] | str, conn_id: str | None, log: Logger) -> JobRef:
    """Take a reference as it is, and look a name up."""
    if isinstance(job, JobRef):
        return job
    if isinstance(job, Mapping):
        return JobRef.from_dict(job)
    if not isinstance(job, str) or not job.strip() or job.lstrip().startswith("{"):
        raise InvalidJobError(
            f"job is {job!r}, but must be a job reference or a name. "
            "Pass the submitting task's output itself, not a template that turns it into text."
        )
    async with open_backend(chosen_conn_id(conn_id)) as backend:
        found = await jobs_of(backend, chosen_conn_id(conn_id), job, log)
        live = []
        for ref in found if len(found) > 1 else ():
            with contextlib.suppress(OutOfReachError):
                if not (await backend.status(ref)).state.is_finished:
                    live.append(ref)
    if not found:
        raise InvalidJobError(f"job is {job!r}, but {conn_id or 'the default backend'} has no job of that name.")
    if len(live) > 1:
        raise InvalidJobError(f"job is {job!r}, which fits {', '.join(ref.name for ref in live)}. Give one in full.")
    return (live or found)[0]
