"""What people do with jobs outside a task: through the hook, or from a terminal."""

import asyncio
import datetime
import uuid
from typing import Any

import pendulum

from airflow_provider_distjob.backends.api import Backend, OutOfReachError, ReleasesJobs, Submission
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError, JobTimeoutError
from airflow_provider_distjob.lifecycle import actions, finding, generations
from airflow_provider_distjob.lifecycle.connections import open_backend, open_backend_of, redactor_for
from airflow_provider_distjob.lifecycle.follow import follow
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.resize.initial_size import with_fewest_workers, with_initial_size
from airflow_provider_distjob.lifecycle.resize.jobs import JobResizeRequest, scale
from airflow_provider_distjob.lifecycle.results import fetch_result
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.spec import JobRef, JobState, JobStatus
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.scaling import NO_WORKERS, ScaleArguments
from airflow_provider_distjob.spec.secrets import with_urls_masked

_MAX_CONCURRENT_REQUESTS = 16
BETWEEN_PLACES = JobStatus.model_construct(
    state=JobState.QUEUED, reason="its task is looking for a place that has room"
)


async def submit(spec: JobSpec, conn_id: str | None, services: Services) -> JobRef:
    async with open_backend(conn_id, services) as backend:
        spec = await with_initial_size(backend, spec, services.log)
        ref = await actions.check_and_make_ref(
            backend, spec, str(uuid.uuid4()), services.log, conn_id=conn_id, detached=True
        )
        submission = Submission(ref, spec, ref.name, await services.resolve_secrets(spec.options.secret_envs))
        await actions.render_and_submit(backend, submission, services)
        return ref


async def dry_run(spec: JobSpec, conn_id: str | None, services: Services) -> list[dict[str, Any]]:
    async with open_backend(conn_id, services) as backend:
        spec = with_fewest_workers(backend, spec, services.log)
        ref = await actions.check_and_make_ref(backend, spec, "dry run", services.log, offline=True, conn_id=conn_id)
        return [with_urls_masked(one) for one in await actions.render_dry_run(backend, ref, spec, services)]


async def status(ref: JobRef, services: Services) -> JobStatus:
    async with open_backend_of(ref, services) as backend:
        ref, found = await generations.newest(backend, ref)
    return BETWEEN_PLACES if await generations.is_between_places(ref, found, services) else found


async def wait(ref: JobRef, services: Services, time_limit: datetime.timedelta | None = None) -> Any:
    deadline = None if time_limit is None else pendulum.now() + time_limit
    verdict = await follow(WatchRequest(job=ref, deadline=deadline), services, shows_output=True)
    if verdict.problem:
        raise BackendError(verdict.message)
    if verdict.state is None:
        raise JobTimeoutError(f"The wait has timed out. {verdict.message} The job is left as it is.")
    if verdict.state is not JobState.SUCCEEDED:
        raise verdict.error()
    return await fetch_result(verdict, services)


async def show_log(ref: JobRef, services: Services, *, until_the_end: bool) -> None:
    """Show a job's log. For a running job without ``until_the_end``, show only the tail of each replica's log."""
    async with open_backend_of(ref, services) as backend:
        now = await retry_transient(lambda: backend.status(ref), services.log, "see the job")
        if until_the_end or now.state.is_finished:
            services.log.warning("%s", (await follow(WatchRequest(job=ref), services, shows_output=True)).message)
            return
        output = LogProcessor(ref.nonce, Progress(), await redactor_for(ref.secrets, services), services.log, None)
        for replica in (one for one in now.replicas if one.has_output):
            output.process(replica, await backend.tail(ref, replica.name), None)
        output.flush()
        services.log.warning("%s is %s%s", ref.submission, now.state, f": {now.reason}" if now.reason else ".")


async def release(ref: JobRef, services: Services) -> None:
    """Clean up after a job if it has ended, as its task would."""
    try:
        async with open_backend_of(ref, services) as backend:
            if isinstance(backend, ReleasesJobs):
                status = await backend.status(ref)
                if status.state.is_finished or status.state is JobState.STOPPING:
                    await backend.release(ref)
    except BackendError as error:
        services.log.warning("%s could not be cleaned up. %s", ref.submission, error)


async def resize(ref: JobRef, workers: Any, by: Any, time_limit: Any, services: Services) -> dict[str, int]:
    asked = {"workers": workers, "by": by, "scale_timeout": time_limit}
    given, problems = check_options(ScaleArguments, asked, rendered=True)
    if (workers is None) == (by is None):
        problems.append("give one of workers and by.")
    if given.get("workers") == 0:
        problems.append(NO_WORKERS)
    refuse("The resize", problems)
    request_id, seconds = uuid.uuid4().hex[:16], given.pop("scale_timeout")
    target = WatchRequest(job=ref)
    request = JobResizeRequest(target=target, asker=request_id, attempt=request_id, seconds=seconds, **given)
    return await scale(request, services)


async def survey(conn_id: str | None, services: Services) -> list[tuple[JobRef, JobStatus]]:
    """Every job of a connection, newest first."""
    limiter = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    async def status_of(backend: Backend, ref: JobRef) -> tuple[JobRef, JobStatus] | None:
        try:
            async with limiter:
                return ref, await retry_transient(lambda: backend.status(ref), services.log, f"see {ref.submission}")
        except OutOfReachError as error:
            services.log.warning("%s", error)
            return None

    async with open_backend(conn_id, services) as backend:
        refs = await finding.latest_generations(backend, conn_id, None, services.log)
        return list(filter(None, await asyncio.gather(*(status_of(backend, ref) for ref in refs))))
