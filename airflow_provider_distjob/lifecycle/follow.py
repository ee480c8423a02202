"""Carries out an assignment: finds the job, watches it, and fetches its result."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from typing import Any

from airflow_provider_distjob.backends.base import Backend, LogStoreError, OutOfReachError
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError, JobFailedError
from airflow_provider_distjob.lifecycle import airflow_side
from airflow_provider_distjob.lifecycle.actions import latest_generation
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.connections import open_backend_of
from airflow_provider_distjob.lifecycle.journal import Journal
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.patience import patiently
from airflow_provider_distjob.lifecycle.secrets import redactor_for
from airflow_provider_distjob.lifecycle.storable import storable
from airflow_provider_distjob.lifecycle.verdict import SUMMARY_VERSION, Assignment, Verdict
from airflow_provider_distjob.lifecycle.watch import Watch
from airflow_provider_distjob.runtime.messages import Decoder
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState

TASK_POLL_SECONDS = 3
RESUBMIT_PATIENCE_SECONDS = 600
_TASK_ENDED = ("success", "failed", "skipped", "upstream_failed", "removed")


async def follow(
    assignment: Assignment, log: Logger, journal: Journal | None = None, *, shows_output: bool = False
) -> Verdict:
    """Whoever passes a journal closes it."""
    async with contextlib.AsyncExitStack() as stack:
        if journal is None:
            journal = Journal(assignment, log)
            stack.push_async_callback(journal.close)
        try:
            found = assignment.job or await job_of_task(assignment, log)
            if isinstance(found, Verdict):
                return found
            if not (assignment.owns_job or found.detached or shows_output):
                # Its own task shows its output.
                assignment = assignment.model_copy(update={"log_ranks": ()})
            backend = await stack.enter_async_context(open_backend_of(found))
            redact = await airflow_side.call(redactor_for, found.secrets)
            await journal.load()
            while True:
                verdict = await Watch(backend, found, assignment, journal, redact, log).run()
                if not assignment.owns_job and verdict.state is JobState.MISSING:
                    latest = await patiently(functools.partial(latest_generation, backend, found), log, "see the job")
                    if latest != found:
                        found = latest
                        continue
                if assignment.owns_job or verdict.state is not JobState.PREEMPTED:
                    return verdict
                if not await is_resubmitted(backend, found, assignment):
                    expired = assignment.deadline and assignment.deadline.is_past()
                    return verdict.model_copy(update={"state": None}) if expired else verdict
                if verdict.out_of_reach:
                    log.warning("%s was preempted, and the rest of its log is not shown.", found.submission)
                found = found.next_generation()
        except (OutOfReachError, InvalidJobError) as error:
            return Verdict(job=assignment.job, message=str(error), out_of_reach=True)


async def take_over(assignment: Assignment, from_trigger: Verdict, log: Logger) -> Verdict:
    has_ended = from_trigger.state not in (None, JobState.MISSING)
    if has_ended:
        log.info("The job has ended. This worker shows the rest of its log, which is faster than a triggerer.")
    else:
        log.warning("This worker takes over from the trigger, which says: %s", from_trigger.message)
    verdict = await follow(assignment, log)
    if not has_ended:
        return verdict
    if verdict.state in (None, JobState.MISSING):
        log.warning("The job can no longer be seen, so the end of its log is missing.")
    # What the backend has removed since, such as a failed pod, must not change the verdict.
    has_lost_blame = from_trigger.summary.get("first_failure") and not verdict.summary.get("first_failure")
    if verdict.state is not from_trigger.state or has_lost_blame:
        return from_trigger.model_copy(update={"out_of_reach": False})
    return verdict


async def fetch_result(verdict: Verdict, log: Logger, task: TaskKey | None = None) -> Any:
    """What the master of a succeeded job returned. ``task`` has a spare copy, if it saw the result go by."""
    if verdict.result_task:
        return await airflow_side.pull(verdict.result_task, airflow_side.RETURN_VALUE)
    ref = verdict.job
    if ref is None:
        return None
    is_expected = ref.is_function or verdict.has_result or any(verdict.result_at.values())
    found, trouble = None, None
    async with open_backend_of(ref) as backend:
        try:
            found = await patiently(lambda: _search(backend, ref, verdict.result_at), log, "read the job's result")
        except LogStoreError as error:
            log.warning("%s succeeded, but its log, in which any result is, cannot be read. %s", ref.submission, error)
            trouble = error
    if found is None and is_expected:
        spare = task and await airflow_side.pull(task, airflow_side.JOB_RESULT)
        if spare and spare["at"] == verdict.result_at:
            check_version("job's saved result", spare["version"], 1)
            return spare["value"]
        if trouble:
            raise BackendError(f"{ref.submission} succeeded, and a retry will only fetch its result. {trouble}")
        raise JobFailedError(
            f"{ref.submission} finished, but its result is not in its log. "
            "Part of the log was lost, or rank 0 redirected its standard output."
        )
    return storable((found or {}).get("value"))


async def _search(backend: Backend, ref: JobRef, places: dict[str, str | None]) -> dict[str, Any] | None:
    for replica, cursor in places.items():
        decoder, found, expected = Decoder(ref.nonce), None, False
        async for lines, _ in backend.logs(ref, replica, cursor):
            for frame in filter(None, (decoder.parse(line).frame for line in lines if ref.nonce.encode() in line)):
                if frame.kind == "result":
                    found, expected = decoder.assemble(frame), True
                elif frame.kind == "returned" and not expected:
                    found = {}
        if found is not None:
            return found
    return None


async def job_of_task(assignment: Assignment, log: Logger) -> JobRef | Verdict:
    """Wait until a task's reference is surely that of its current try, and its job's end is the last word."""
    task = assignment.job_task
    if task is None:
        raise InvalidJobError("Give the trigger a job or a job_task.")
    last_state: str | None = ""
    while True:
        state = await airflow_side.state_of(task)
        if state != last_state:
            log.info("The task %s is in the state %s.", task.task_id, last_state := state)
        if state in _TASK_ENDED:
            return await _job_of_ended_task(task, state)
        if assignment.until == "running" and state in ("running", "deferred") and (ref := await _running_job(task)):
            return ref
        if assignment.deadline and assignment.deadline.is_past():
            return Verdict(message=f"The task {task.task_id} was last seen in the state {state}.")
        await asyncio.sleep(TASK_POLL_SECONDS)


async def _job_of_ended_task(task: TaskKey, state: str) -> JobRef | Verdict:
    # A task that did not run still has the XComs of its try before.
    saved = await airflow_side.pull(task, airflow_side.JOB_REF) if state in ("success", "failed") else None
    if not saved and state == "success" and await airflow_side.pull(task, airflow_side.RETURN_VALUE) == []:
        return Verdict(state=JobState.SUCCEEDED, message=f"The pool {task.task_id} had no items.", result_task=task)
    if not saved:
        return Verdict(state=JobState.FAILED, message=f"The task {task.task_id} ended ({state}) without a job.")
    ref = JobRef.from_dict(saved)
    summary = not ref.detached and await airflow_side.pull(task, airflow_side.JOB_SUMMARY)
    if not summary:
        return ref
    check_version("job's summary", summary["version"], SUMMARY_VERSION)
    # The task has judged the job itself, and the backend may have cleaned it away since.
    return Verdict(job=ref, state=summary["state"], message=summary["message"], result_task=task, summary=summary)


async def _running_job(task: TaskKey) -> JobRef | None:
    saved = await airflow_side.pull(task, airflow_side.JOB_REF)
    if not saved:
        return None
    ref = JobRef.from_dict(saved)
    async with open_backend_of(ref) as backend:
        try:
            return ref if (await backend.status(ref)).state is JobState.RUNNING else None
        except OutOfReachError:
            raise
        except BackendError:
            return None


async def is_resubmitted(backend: Backend, ref: JobRef, assignment: Assignment) -> bool:
    give_up = time.monotonic() + RESUBMIT_PATIENCE_SECONDS
    while ref.generation < ref.max_generation and time.monotonic() < give_up:
        with contextlib.suppress(BackendError):
            if (await backend.status(ref.next_generation())).state is not JobState.MISSING:
                return True
        if assignment.deadline and assignment.deadline.is_past():
            break
        await asyncio.sleep(TASK_POLL_SECONDS)
    return False
