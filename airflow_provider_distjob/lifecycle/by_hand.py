"""What people do with jobs outside a task: through the hook, or from a terminal."""

from __future__ import annotations

import asyncio
import datetime
import uuid
from typing import Any

import pendulum

from airflow_provider_distjob.backends.base import Backend, OutOfReachError, Submission
from airflow_provider_distjob.exceptions import BackendError, JobTimeoutError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.airflow_side import call
from airflow_provider_distjob.lifecycle.connections import open_backend, open_backend_of
from airflow_provider_distjob.lifecycle.follow import fetch_result, follow
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.output import Output
from airflow_provider_distjob.lifecycle.patience import patiently
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.scaling import JobOrder, scale
from airflow_provider_distjob.lifecycle.secrets import masked_secrets, redactor_for, resolve_secrets
from airflow_provider_distjob.lifecycle.sizing import sized, with_range
from airflow_provider_distjob.lifecycle.verdict import Assignment
from airflow_provider_distjob.spec import JobRef, JobState, JobStatus
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.scaling import NO_WORKERS, ScaleArguments

_AT_ONCE = 16


async def submit(spec: JobSpec, conn_id: str | None, log: Logger) -> JobRef:
    async with open_backend(conn_id) as backend:
        spec = await sized(backend, spec, log)
        ref = await actions.new_ref(backend, spec, str(uuid.uuid4()), log, conn_id=conn_id, detached=True)
        submission = Submission(ref, spec, ref.name, await call(resolve_secrets, spec.options.secret_envs))
        await patiently(lambda: backend.submit(submission), log, "submit the job")
        return ref


async def dry_run(spec: JobSpec, conn_id: str | None, log: Logger) -> list[dict[str, Any]]:
    if spec.is_auto:
        log.warning("num_nodes is auto, which depends on what is free. This shows the fewest.")
        spec = spec.resized(spec.options.min_workers or 1)
    async with open_backend(conn_id) as backend:
        spec = with_range(backend, spec, log)
        ref = actions.named(backend, spec, "dry run", conn_id=conn_id)
        notes, documents = await backend.dry_run(
            Submission(ref, spec, ref.name, masked_secrets(spec.options.secret_envs))
        )
    for note in notes:
        log.warning("%s", note)
    return documents


async def status(ref: JobRef) -> JobStatus:
    async with open_backend_of(ref) as backend:
        return await backend.status(await actions.latest_generation(backend, ref))


async def wait(ref: JobRef, log: Logger, allowed: datetime.timedelta | None = None) -> Any:
    verdict = await follow(
        Assignment(job=ref, deadline=None if allowed is None else pendulum.now() + allowed), log, shows_output=True
    )
    if verdict.out_of_reach:
        raise BackendError(verdict.message)
    if verdict.state is None:
        raise JobTimeoutError(f"The wait has timed out. {verdict.message} The job is left as it is.")
    if verdict.state is not JobState.SUCCEEDED:
        raise verdict.error()
    return await fetch_result(verdict, log)


async def show_log(ref: JobRef, log: Logger, *, until_the_end: bool) -> None:
    """Of a job that still runs, and is not followed to its end, only the end of each replica's."""
    async with open_backend_of(ref) as backend:
        now = await patiently(lambda: backend.status(ref), log, "see the job")
        if until_the_end or now.state.is_finished:
            log.warning("%s", (await follow(Assignment(job=ref), log, shows_output=True)).message)
            return
        output = Output(ref.nonce, Progress(), await call(redactor_for, ref.secrets), log, None)
        for replica in (one for one in now.replicas if one.has_output):
            output.take(replica, await backend.tail(ref, replica.name), None)
        output.flush()
        log.warning("%s is %s%s", ref.submission, now.state, f": {now.reason}" if now.reason else ".")


async def cancel(ref: JobRef, reason: str, log: Logger, *, tidy: bool = False) -> JobStatus:
    async with open_backend_of(ref) as backend:
        latest = await actions.latest_generation(backend, ref)
        ended = await actions.stop_and_wait(backend, latest, reason, log)
        if tidy:
            await backend.release(latest)
        return ended


async def resize(ref: JobRef, workers: Any, by: Any, allowed: Any, log: Logger) -> dict[str, int]:
    asked = {"workers": workers, "by": by, "scale_timeout": allowed}
    given, problems = check_options(ScaleArguments, asked, rendered=True)
    problems += ["give one of workers and by."] * ((workers is None) == (by is None))
    refuse("The resize", problems + [NO_WORKERS] * (given.get("workers") == 0))
    asker, seconds = uuid.uuid4().hex[:16], given.pop("scale_timeout")
    return await scale(JobOrder(target=Assignment(job=ref), asker=asker, attempt=asker, seconds=seconds, **given), log)


async def survey(conn_id: str | None, log: Logger) -> list[tuple[JobRef, JobStatus]]:
    """Every job of a connection, newest first."""
    turns = asyncio.Semaphore(_AT_ONCE)

    async def look(backend: Backend, ref: JobRef) -> tuple[JobRef, JobStatus] | None:
        try:
            async with turns:
                return ref, await patiently(lambda: backend.status(ref), log, f"see {ref.submission}")
        except OutOfReachError as error:
            log.warning("%s", error)
            return None

    async with open_backend(conn_id) as backend:
        refs = await actions.jobs_of(backend, conn_id, None, log)
        return list(filter(None, await asyncio.gather(*(look(backend, ref) for ref in refs))))
