"""What becomes of a job when the worker or the trigger that follows it is cut short.

Airflow sends the same signals for a person's action, an evicted worker and a stalled triggerer. So the task's state is
read first, and a job is left alone in any doubt: the next try or the orphan sweeper sees to it.
"""

import asyncio
import contextlib
from collections.abc import Awaitable

from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.lifecycle.connections import open_backend_of
from airflow_provider_distjob.lifecycle.services import ENDED_TASK_STATES, Services, TaskKey, TryEndedError
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord, TaskStore
from airflow_provider_distjob.lifecycle.submission.states import StopJob, TaskStatus
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_REF
from airflow_provider_distjob.spec.ref import JobRef


async def read_task_status(ref: JobRef, task: TaskKey, services: Services) -> TaskStatus:
    """The task's status, as far as a worker or a trigger can learn it through Airflow's API."""
    state, log = None, services.log
    with contextlib.suppress(TryEndedError):
        state = await retry_transient(lambda: services.task_state(task, if_absent="removed"), log, "see the task")
        if state in ("failed", "success", "skipped"):
            return TaskStatus(state, ending=f"was marked {state}")
        if state not in ENDED_TASK_STATES and state != "restarting":
            # After a clear, the next try may be running already.
            saved = await retry_transient(lambda: services.pull_xcom(task, JOB_REF), log, "see the task's job")
            if saved and _is_later(followed := JobRef.from_dict(saved), ref):
                return TaskStatus(state, job_name=followed.name)
    return TaskStatus(state)


def _is_later(one: JobRef, other: JobRef) -> bool:
    """True if ``one`` belongs to a later try. An earlier try may have written the XCom late. Try ids sort by time."""
    return bool(one.owner and other.owner and one.owner.try_id > other.owner.try_id)


async def status_after_error(
    ref: JobRef, task: TaskKey, store: TaskStore, services: Services, *, runs_again: bool
) -> TaskStatus:
    """The status of a task whose try is about to end with an error on this worker."""
    status = await read_task_status(ref, task, services)
    # A new scheduler starts another try even of a task with no retries, and this worker may have outlived the old
    # scheduler. Reading the task state store succeeds only for the current try, which rules that out.
    if status.state == "running" and not runs_again:
        with contextlib.suppress(TryEndedError):
            if await retry_transient(store.load, services.log, "read the task's state"):
                return TaskStatus(status.state, ending="was ended, and will not run again")
    return status


async def stop_if_abandoned(record: TaskRecord, status: TaskStatus, services: Services) -> bool:
    """Ask the job to stop, without waiting, if its task will not come back for it. Returns whether it did."""
    action, ref, log = next_action(record, status, None), record.ref, services.log
    if not isinstance(action, StopJob):
        return False
    # Log this first, because Airflow may kill the process before the stop is done.
    log.info("Stopping %s. If the log ends here, look for it with `airflow distjob gc`.", ref.submission)
    async with open_backend_of(ref, services) as backend:
        await retry_transient(lambda: backend.cancel(ref, action.stop), log, f"stop {ref.submission}")
    log.warning("%s is told to stop: %s.", ref.submission, action.stop.reason)
    return True


async def stop_for_killed_trigger(ref: JobRef, task: TaskKey, services: Services) -> None:
    await stop_if_abandoned(TaskRecord.for_job(ref), await read_task_status(ref, task, services), services)


async def warn_if_stop_fails(stopping: Awaitable[object], ref: JobRef, seconds: float, log: Logger) -> None:
    try:
        await asyncio.wait_for(stopping, seconds)
    except BaseException as error:
        why = str(error) or "Time ran out."
        log.warning("%s could not be stopped and may still run: see `airflow distjob gc`. %s", ref.submission, why)
        if not isinstance(error, Exception):
            raise
