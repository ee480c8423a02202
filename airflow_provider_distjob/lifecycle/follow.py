"""Carries out a watch request: finds the job, and watches it to its verdict."""

import asyncio
import time

from airflow_provider_distjob.backends.api import OutOfReachError
from airflow_provider_distjob.backends.retry import Backoff, retry_transient
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.lifecycle import generations
from airflow_provider_distjob.lifecycle.connections import OpenBackends, open_backend_of, redactor_for
from airflow_provider_distjob.lifecycle.finding import where_it_is_now
from airflow_provider_distjob.lifecycle.services import ENDED_TASK_STATES, AirflowUnavailableError, Services, TaskKey
from airflow_provider_distjob.lifecycle.submission import events
from airflow_provider_distjob.lifecycle.submission.failover import place_name
from airflow_provider_distjob.lifecycle.verdict import SUMMARY_VERSION, Verdict, WatchProblem, WatchRequest
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore
from airflow_provider_distjob.lifecycle.watch.watcher import JobWatcher
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_REF, JOB_SUMMARY, RETURN_VALUE
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState, Stop

TASK_POLL_SECONDS = 3


async def follow(
    request: WatchRequest, services: Services, store: ProgressStore | None = None, *, shows_output: bool = False
) -> Verdict:
    """Watch the requested job until it has a verdict. A caller that passes ``store`` must also close it."""
    if request.pause_until:
        await asyncio.sleep(request.pause_until.timestamp() - time.time())
        return Verdict(job=request.job, problem=WatchProblem.NO_ROOM)
    async with OpenBackends(services) as backends:
        if store is None:
            store = ProgressStore(request, services)
            backends.push_async_callback(store.close)
        try:
            found = request.job or await job_of_task(request, services)
            if isinstance(found, Verdict):
                return found
            if not (request.owns_job or found.detached or shows_output):
                # The task that owns the job already shows its output.
                request = request.model_copy(update={"log_ranks": ()})
            if not request.owns_job:
                found = await where_it_is_now(found, services)
            await store.load()
            while True:
                backend, redact = await backends.of(found), await redactor_for(found.secrets, services)
                verdict = await JobWatcher(backend, found, request, store, redact, services).run()
                if request.owns_job or verdict.state is None:
                    return verdict
                try:
                    next_generation = await generations.wait_for_resubmit(
                        backend, found, verdict.state, verdict.limit, request.deadline, services
                    )
                except TimeoutError:
                    return verdict.model_copy(update={"state": None, "problem": None})
                if isinstance(next_generation, Stop):
                    return generations.as_vetoed(verdict, found, next_generation)
                if next_generation is None:
                    return verdict
                if verdict.problem:
                    services.log.warning("%s was preempted, and the rest of its log is not shown.", found.submission)
                if next_generation.conn_id != found.conn_id:
                    services.log.info("%s has moved to %s.", found.name, place_name(next_generation.conn_id))
                found = next_generation
        except (OutOfReachError, InvalidJobError) as error:
            return Verdict(job=request.job, message=str(error), problem=WatchProblem.OUT_OF_REACH)


async def follow_on_worker(request: WatchRequest, event: Verdict, services: Services) -> Verdict:
    """Continue on a worker after this try's trigger has fired with ``event``."""
    log = services.log
    if request.until == "running" and event.state is JobState.RUNNING and not event.problem:
        # It is enough that the job was seen running, whatever it has done since.
        return event
    if event.problem is WatchProblem.LOG_UNFINISHED:
        log.info("The job has ended. This worker shows the rest of its log, which is faster than a triggerer.")
    elif event.problem:
        log.warning("This worker takes over from the trigger, which says: %s", event.message)
    verdict = await follow(request, services)
    if not (verdict.job and events.is_about(event, request.try_id, verdict.job)):
        return verdict
    if not events.is_confirmed(event, verdict.state):
        return verdict
    if verdict.state is JobState.MISSING and event.problem:
        log.warning("The job can no longer be seen, so the end of its log is missing.")
    has_lost_blame = event.summary.get("first_failure") and not verdict.summary.get("first_failure")
    if verdict.state is not event.state or has_lost_blame:
        return event.model_copy(update={"problem": None})
    return verdict


async def is_outdated(event: Verdict, request: WatchRequest, services: Services) -> bool:
    """True if the task whose end the event reports has been cleared since, so that the wait begins again."""
    task = request.job_task
    if task is None or not event.has_finished:
        return False
    state = await retry_transient(lambda: services.task_state(task), services.log, f"see the task {task.task_id}")
    return state not in ENDED_TASK_STATES


async def job_of_task(request: WatchRequest, services: Services) -> JobRef | Verdict:
    """Wait for another task's job. Returns its reference once that is surely the current try's, or its verdict."""
    task = request.job_task
    if task is None:
        raise InvalidJobError("Give the trigger a job or a job_task.")
    backoff = Backoff(services.log, f"see the task {task.task_id}")
    state: str | None = "unknown"
    while True:
        try:
            last_state, state = state, await services.task_state(task)
            if state != last_state:
                services.log.info("The task %s is in the state %s.", task.task_id, state)
            if state in ENDED_TASK_STATES:
                return await _job_of_ended_task(task, state, services)
            is_wanted = request.until == "running" and state in ("running", "deferred")
            if is_wanted and (ref := await _running_job(task, services)):
                return ref
            backoff.reset()
        except AirflowUnavailableError as error:
            await backoff.wait(error)
        if request.is_overdue:
            return Verdict(message=f"The task {task.task_id} was last seen in the state {state}.")
        await asyncio.sleep(TASK_POLL_SECONDS)


async def _job_of_ended_task(task: TaskKey, state: str, services: Services) -> JobRef | Verdict:
    # A task that was skipped this time still has the XComs of its previous try.
    saved = await services.pull_xcom(task, JOB_REF) if state in ("success", "failed") else None
    if not saved and state == "success" and await services.pull_xcom(task, RETURN_VALUE) == []:
        return Verdict(state=JobState.SUCCEEDED, message=f"The pool {task.task_id} had no items.", result_task=task)
    if not saved:
        return Verdict(state=JobState.FAILED, message=f"The task {task.task_id} ended ({state}) without a job.")
    ref = JobRef.from_dict(saved)
    summary = not ref.detached and await services.pull_xcom(task, JOB_SUMMARY)
    if not summary:
        return ref
    check_version("job's summary", summary["version"], SUMMARY_VERSION)
    # Use the task's own verdict, since the backend may have deleted the job by now.
    return Verdict(job=ref, state=summary["state"], message=summary["message"], result_task=task, summary=summary)


async def _running_job(task: TaskKey, services: Services) -> JobRef | None:
    saved = await services.pull_xcom(task, JOB_REF)
    if not saved:
        return None
    ref = JobRef.from_dict(saved)
    async with open_backend_of(ref, services) as backend:
        try:
            return ref if (await backend.status(ref)).is_at_work else None
        except OutOfReachError:
            raise
        except BackendError:
            return None
