"""Finds the newest generation of a job, for a caller whose reference may be from before a preemption or a move.

A backend can say only what it has itself. So for a job that may move, the job's task is asked instead.
"""

import asyncio
import functools
import time

import pendulum

from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.backends.retry import Backoff, retry_transient
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.connections import OpenBackends
from airflow_provider_distjob.lifecycle.finding import whereabouts_of
from airflow_provider_distjob.lifecycle.services import AirflowUnavailableError, Services
from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState, Stop

RESUBMIT_POLL_SECONDS = 3
RESUBMIT_WAIT_SECONDS = 600
CANCEL_WAIT_SECONDS = 120


def follower_action(
    ref: JobRef, state: JobState, limit: str | None, veto: Stop | None = None, *, cancels: bool = False
) -> states.Action:
    seen = states.Observation(state=state, limit=limit, veto=veto)
    return next_action(TaskRecord.for_job(ref), states.Follower(cancels), seen)


async def newest(backend: Backend, ref: JobRef) -> tuple[JobRef, BackendStatus]:
    """The newest generation on this backend, and its status. It makes requests per actual preemption."""
    status = await backend.status(ref)
    while isinstance(follower_action(ref, status.state, status.limit), states.FindNextGeneration):
        later = await _later_generation(backend, ref, may_have_expired=status.state is JobState.MISSING)
        if later is None:
            veto = await actions.resubmit_veto(backend, ref) if status.state is JobState.PREEMPTED else None
            return ref, status.stopped_by(veto) if veto else status
        ref, status = later
    return ref, status


async def is_between_places(ref: JobRef, status: BackendStatus, services: Services) -> bool:
    has_left = status.state is JobState.MISSING or status.limit == FAILOVER_LIMIT
    return ref.may_move and has_left and (await whereabouts_of(ref, services)).may_be_resubmitted


def between_places_error(ref: JobRef) -> BackendError:
    return BackendError(
        f"{ref.name} is at no place now, and its task may submit it again. To prevent that, mark the task failed."
    )


async def wait_for_resubmit(
    backend: Backend,
    ref: JobRef,
    state: JobState,
    limit: str | None,
    deadline: pendulum.DateTime | None,
    services: Services,
) -> JobRef | Stop | None:
    """Wait for the next generation of a job that has ended. Returns it, or the cancel that forbade it, or None.

    Raises ``TimeoutError`` if one is still expected at the deadline.
    """
    wait_until, veto, log = time.monotonic() + RESUBMIT_WAIT_SECONDS, None, services.log
    find_later = functools.partial(_later_generation, backend, ref, may_have_expired=state is JobState.MISSING)
    while isinstance(action := follower_action(ref, state, limit, veto), states.FindNextGeneration):
        if ref.may_move:
            return await _wait_for_move(ref, deadline, services, is_expected=action.is_expected)
        try:
            if later := await retry_transient(find_later, log, "see the job"):
                return later[0]
            veto = await actions.resubmit_veto(backend, ref) if action.is_expected else None
        except BackendError as error:
            log.warning("Cannot tell whether %s was submitted again. %s", ref.submission, error)
        if veto or not action.is_expected or time.monotonic() > wait_until:
            break
        await _pause_before(deadline)
    return veto


async def _wait_for_move(
    ref: JobRef, deadline: pendulum.DateTime | None, services: Services, *, is_expected: bool
) -> JobRef | None:
    backoff = Backoff(services.log, "see the job's task")
    while True:
        try:
            whereabouts = await services.whereabouts(ref)
            if later := whereabouts.later_than(ref):
                return later
            if not (is_expected and whereabouts.may_be_resubmitted):
                return None
        except AirflowUnavailableError as error:
            await backoff.wait(error)
        await _pause_before(deadline)


async def _pause_before(deadline: pendulum.DateTime | None) -> None:
    if deadline and deadline.is_past():
        raise TimeoutError
    await asyncio.sleep(RESUBMIT_POLL_SECONDS)


async def cancel(ref: JobRef, reason: str, services: Services) -> BackendStatus:
    """Stop the newest generation, and make sure that its task submits no further one."""
    log, stop, stopped = services.log, Stop(reason=reason), None

    async def veto_and_find_later() -> tuple[JobRef, BackendStatus] | None:
        # The task submits and then looks for a veto. This does the reverse, so at least one of the two sees the other.
        await actions.veto_resubmit(backend, ref, stop)
        return await _later_generation(backend, ref, may_have_expired=True)

    async with OpenBackends(services) as backends:
        backend = await backends.of(ref)
        ref, status = await retry_transient(lambda: newest(backend, ref), log, "see the job")
        while True:
            match follower_action(ref, status.state, status.limit, cancels=True):
                case states.StopJob():
                    status, stopped = await actions.stop_and_wait(backend, ref, stop, log), ref
                case states.FindNextGeneration() if ref.may_move:
                    moved = await _wait_to_cancel(backend, ref, status.state, services, was_stopped_here=ref == stopped)
                    if moved is None:
                        return status
                    backend = await backends.of(moved)
                    ref, status = await retry_transient(functools.partial(newest, backend, moved), log, "see the job")
                case states.FindNextGeneration(is_expected):
                    later = await retry_transient(veto_and_find_later, log, "cancel the job")
                    if later is None:
                        return status.stopped_by(stop) if is_expected else status
                    ref, status = later
                case _:
                    return status


async def _wait_to_cancel(
    backend: Backend, ref: JobRef, state: JobState, services: Services, *, was_stopped_here: bool
) -> JobRef | None:
    """A veto would stay behind at a place that the job has left, so the job is stopped when it is at the next.

    A job that has to be deleted keeps no reason. A task that is withdrawing it takes that for its own doing, and one
    that has not recorded its submit sends the same generation again.
    """
    deadline = pendulum.now() + pendulum.duration(seconds=CANCEL_WAIT_SECONDS)
    is_cancelled = was_stopped_here and state in (JobState.CANCELLED, JobState.MISSING)
    while True:
        whereabouts = await whereabouts_of(ref, services)
        if later := whereabouts.later_than(ref):
            return later
        if state is JobState.MISSING and whereabouts.job and not whereabouts.is_leaving:
            status = await retry_transient(lambda: backend.status(ref), services.log, "see the job")
            if status.state is not JobState.MISSING:
                return ref
            # The job may be missing because its task has withdrawn it since it was asked.
            if await whereabouts_of(ref, services) != whereabouts:
                continue
        if not whereabouts.may_be_resubmitted or (is_cancelled and not whereabouts.is_leaving):
            return None
        try:
            await _pause_before(deadline)
        except TimeoutError:
            raise between_places_error(ref) from None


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
