"""Finds the newest generation of a job, for a caller whose reference may be from before a preemption."""

import asyncio
import functools
import time

import pendulum

from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

RESUBMIT_POLL_SECONDS = 3
RESUBMIT_WAIT_SECONDS = 600


def follower_action(ref: JobRef, state: JobState, veto: Stop | None = None, *, cancels: bool = False) -> states.Action:
    return next_action(TaskRecord.for_job(ref), states.Follower(cancels), states.Observation(state=state, veto=veto))


async def newest(backend: Backend, ref: JobRef) -> tuple[JobRef, BackendStatus]:
    """The newest generation and its status. It makes requests per actual preemption, not per allowed one."""
    status = await backend.status(ref)
    while isinstance(follower_action(ref, status.state), states.FindNextGeneration):
        later = await _later_generation(backend, ref, may_have_expired=status.state is JobState.MISSING)
        if later is None:
            veto = await actions.resubmit_veto(backend, ref) if status.state is JobState.PREEMPTED else None
            return ref, status.stopped_by(veto) if veto else status
        ref, status = later
    return ref, status


async def wait_for_resubmit(
    backend: Backend, ref: JobRef, state: JobState, deadline: pendulum.DateTime | None, log: Logger
) -> JobRef | Stop | None:
    """Wait for the next generation of a job that has ended. Returns it, or the cancel that forbade it, or None."""
    wait_until, veto = time.monotonic() + RESUBMIT_WAIT_SECONDS, None
    find_later = functools.partial(_later_generation, backend, ref, may_have_expired=state is JobState.MISSING)
    while isinstance(action := follower_action(ref, state, veto), states.FindNextGeneration):
        try:
            if later := await retry_transient(find_later, log, "see the job"):
                return later[0]
            veto = await actions.resubmit_veto(backend, ref) if action.is_expected else None
        except BackendError as error:
            log.warning("Cannot tell whether %s was submitted again. %s", ref.submission, error)
        if veto or not action.is_expected or time.monotonic() > wait_until or (deadline and deadline.is_past()):
            break
        await asyncio.sleep(RESUBMIT_POLL_SECONDS)
    return veto


async def cancel(backend: Backend, ref: JobRef, reason: str, log: Logger) -> BackendStatus:
    """Stop the newest generation, and make sure that its task submits no further one."""
    ref, status = await retry_transient(lambda: newest(backend, ref), log, "see the job")
    stop = Stop(reason=reason)

    async def veto_and_find_later() -> tuple[JobRef, BackendStatus] | None:
        # The task submits and then looks for a veto. This does the reverse, so at least one of the two sees the other.
        await actions.veto_resubmit(backend, ref, stop)
        return await _later_generation(backend, ref, may_have_expired=True)

    while True:
        match follower_action(ref, status.state, cancels=True):
            case states.StopJob():
                status = await actions.stop_and_wait(backend, ref, stop, log)
            case states.FindNextGeneration(is_expected):
                later = await retry_transient(veto_and_find_later, log, "cancel the job")
                if later is None:
                    return status.stopped_by(stop) if is_expected else status
                ref, status = later
            case _:
                return status


def as_vetoed(verdict: Verdict, ref: JobRef, veto: Stop) -> Verdict:
    message = f"{ref.submission} was cancelled outside Airflow after a preemption: {veto.reason.rstrip('.')}."
    return verdict.model_copy(update={"state": JobState.CANCELLED, "message": message})


async def _later_generation(
    backend: Backend, ref: JobRef, *, may_have_expired: bool
) -> tuple[JobRef, BackendStatus] | None:
    later = ref.next_generation()
    status = await backend.status(later)
    if status.state is not JobState.MISSING:
        return later, status
    # If this generation has expired the next may have too, while a still later one runs.
    listed = await backend.list_jobs(ref.name, ref.location) if may_have_expired else []
    if (number := max((one.generation for one in listed if one.name == ref.name), default=0)) > ref.generation:
        later = ref.model_copy(update={"generation": number})
        return later, await backend.status(later)
    return None
