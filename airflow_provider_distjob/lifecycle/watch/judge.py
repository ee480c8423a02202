"""Turns a finished job into its verdict. Every path to the end of a task comes through here."""

import asyncio
import contextlib
import time
from typing import Any

import pendulum

from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle.accounting import TimeUsed
from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.lifecycle.watch.blame import DETAIL_LINES, Incident, failure_message
from airflow_provider_distjob.lifecycle.watch.limits import RANK_STALL
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.lifecycle.watch.warnings import warnings_of
from airflow_provider_distjob.runtime.protocol.exit_codes import signal_of
from airflow_provider_distjob.spec.job import Limits
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import BackendStatus, JobState, ReplicaStatus, StopOrigin

_MAX_EXAMINED = 32
_MAX_SEARCHED = 1024
_CLOCK_SKEW_SECONDS = 60


async def judge(
    backend: Backend,
    ref: JobRef,
    status: BackendStatus,
    output: LogProcessor,
    progress: Progress,
    limits: Limits,
    *,
    read_all: bool,
) -> Verdict:
    """Build the verdict. ``read_all`` says whether all of the job's logs have been through ``output``."""
    first, warnings = None, []
    if status.state is JobState.FAILED:
        await examine(backend, ref, status, output, progress)
        status = progress.membership.applied_to(status)
        first = next(iter(_incidents(status, progress)), None)
        # If no replica failed, the backend's reason is the cause, and any exception was a consequence.
        if status.reason and not any(_failed(replica) for replica in status.replicas):
            first = None if backend.reports_exits or not first or first.lost_a_peer else first
        message = failure_message(ref.submission, status, first, output.finished_ranks)
        if cause := progress.membership.given_up or (status.limit and status.reason):
            # The other ranks' errors only follow from that.
            first = next((one for one in _incidents(status, progress) if signal_of(one.exit_code)), None)
            blame = failure_message(ref.submission, status, first, set()).partition("\n")[2] if first else ""
            message = f"{ref.submission} failed: {cause.rstrip('.')}.\n{blame}".rstrip()
        if first and status.reason and not backend.reports_exits and not any(map(_failed, status.replicas)):
            message += f"\n  The backend says: {status.reason}"
    else:
        message = _message(ref, status, limits)
        first = progress.stalled_rank if status.limit == RANK_STALL else None

    if status.state is JobState.SUCCEEDED:
        deciding = sorted((one for one in status.replicas if one.decides), key=lambda one: one.exit_code != 0)
        for name in [] if read_all else [one.name for one in deciding[:_MAX_EXAMINED]]:
            with contextlib.suppress(BackendError):
                output.examine(name, lines := await backend.tail(ref, name))
                # Fetch the result now, because the log may be gone by the time that a worker resumes.
                if name in _may_hold_master(status, progress) and name in progress.unread:
                    output.find_result_in_tail(name, lines)
        warnings = warnings_of(progress.membership.applied_to(status), progress, _incidents(status, progress))
    elif not read_all:
        await _examine_first_log(backend, ref, status, output, progress)
    return Verdict(
        job=ref,
        state=status.state,
        message=message,
        result_at=progress.result_at or ({} if read_all else dict.fromkeys(_may_hold_master(status, progress))),
        has_result=bool(progress.result_at),
        has_run=progress.has_run,
        time_used=progress.time_used,
        run_tokens=tuple(run.token_after(status.state) for run in progress.runs if run.token),
        summary={**_summary(ref, status, progress, first), "warnings": warnings},
        size=status.elastic.size if status.elastic and status.state is JobState.PREEMPTED else None,
    )


async def _examine_first_log(
    backend: Backend, ref: JobRef, status: BackendStatus, output: LogProcessor, progress: Progress
) -> None:
    """The end of a log repeats the job's pauses and its tracking runs."""
    started = {one.name for one in status.replicas if one.has_output}
    for name in [name for name in _may_hold_master(status, progress) if name in started][:1]:
        with contextlib.suppress(BackendError):
            output.examine(name, await backend.tail(ref, name))


def verdict_without_a_job(ref: JobRef, limit: str, limits: Limits, time_used: TimeUsed | None) -> Verdict:
    """For a job that has reached a time limit while no place had it."""
    status = BackendStatus(state=JobState.TIMED_OUT, limit=limit)
    message = f"{ref.name} reached its {limit} of {duration(getattr(limits, limit) or 0)} before any place took it."
    summary: dict[str, Any] = {
        **_summary(ref, status, Progress(), None),
        **(time_used or TimeUsed()).queued_until(time.time()).summary_fields,
        "backend": None,
        "conn_id": None,
        "warnings": [],
    }
    return Verdict(job=ref, state=status.state, message=message, summary=summary)


def _may_hold_master(status: BackendStatus, progress: Progress) -> list[str]:
    if master := progress.membership.master:
        return [master]
    return [one.name for one in status.replicas if one.decides and (not one.ranks or 0 in one.ranks)]


def _incidents(status: BackendStatus, progress: Progress) -> list[Incident]:
    # A job that its queue suspended has run before, and errors from that run do not count now.
    since = status.submitted_at.timestamp() - _CLOCK_SKEW_SECONDS if status.submitted_at else 0
    # Nor do those of a node that an elastic job has gone on without, unless nothing else has failed.
    recent = [incident for incident in progress.incidents if incident.time >= since]
    of_members = [one for one in recent if not progress.membership.master or one.replica in progress.membership.ranks]
    return of_members if of_members or status.state is JobState.SUCCEEDED else recent


def _failed(replica: ReplicaStatus) -> bool:
    return bool(replica.exit_code) and not replica.stopped


async def examine(
    backend: Backend, ref: JobRef, status: BackendStatus, output: LogProcessor, progress: Progress
) -> None:
    """Look for errors in the log tails of the replicas most likely at fault, even if their lines are not shown."""

    async def examine_one(replica: ReplicaStatus) -> None:
        lines: list[bytes] = []
        with contextlib.suppress(BackendError):
            lines = await backend.tail(ref, replica.name)
        last_lines = output.examine(replica.name, lines)
        if replica.name in output.replicas_with_exit_message:
            return
        rank = replica.ranks[0] if len(replica.ranks) == 1 else None
        ended = (replica.finished_at or pendulum.now()).timestamp()
        if replica.exit_code and _failed(replica):
            shown = last_lines[-DETAIL_LINES:]
            progress.add_incident(Incident.of_exit(replica.name, rank, ended, replica.exit_code, shown))
        elif has_only_logs and (incident := Incident.of_log_end(replica.name, rank, ended, last_lines)):
            progress.add_incident(incident)

    # With no agent in the job and no exit code from the backend, how each log ends is all there is to go by.
    has_only_logs = not (
        backend.reports_exits or output.replicas_with_exit_message or any(map(_failed, status.replicas))
    )
    now = pendulum.now()
    suspects = [replica for replica in status.replicas if replica.has_output and replica.exit_code != 0]
    suspects.sort(key=lambda replica: (not _failed(replica), replica.finished_at or now))
    for start in range(0, min(len(suspects), 1 if backend.reports_exits else _MAX_SEARCHED), _MAX_EXAMINED):
        await asyncio.gather(*map(examine_one, suspects[start : start + _MAX_EXAMINED]))


def _message(ref: JobRef, status: BackendStatus, limits: Limits) -> str:
    if status.state is JobState.TIMED_OUT:
        seconds = getattr(limits, status.limit or "", None)
        what = f"reached its {status.limit}{f' of {duration(seconds)}' if seconds else ''} and was stopped"
    else:
        is_by_task = status.origin is StopOrigin.TASK
        what = {
            JobState.CANCELLED: "was cancelled" if is_by_task else "was cancelled outside Airflow",
            JobState.PREEMPTED: "was preempted",
            JobState.MISSING: "is gone: it was deleted outside Airflow, or its backend lost it",
            JobState.RUNNING: "is running",
        }.get(status.state, str(status.state))
    text = f"{ref.submission} {what}{f': {status.reason}' if status.reason else ''}"
    return text if "\n" in text else f"{text.rstrip('.')}."


def _summary(ref: JobRef, status: BackendStatus, progress: Progress, first: Incident | None) -> dict[str, Any]:
    def between(start: pendulum.DateTime | None, end: pendulum.DateTime | None) -> float | None:
        return round((end - start).total_seconds(), 3) if start and end else None

    size = status.elastic and status.elastic.size
    return {
        "name": ref.name,
        "backend": ref.backend,
        "conn_id": ref.conn_id,
        "state": status.state.value,
        "limit": status.limit,
        "nodes": status.nodes,
        "resizes": [change.state for change in size.changes].count("done") if size else 0,
        "preemptions": ref.preemptions + 1 if status.state is JobState.PREEMPTED else ref.preemptions,
        "node_losses": progress.membership.losses,
        "queue_seconds": between(status.submitted_at, status.placed_at or status.finished_at),
        "run_seconds": between(status.started_at, status.finished_at),
        **progress.time_used.summary_fields,
        "step": progress.step,
        "metrics": {name: series.last for name, series in progress.metrics.items()},
        "slow_ranks": [one.to_dict() for one in progress.slow_ranks],
        "runs": [run.model_dump(include={"tool", "id", "url", "rank"}) for run in progress.runs],
        "links": JobTabView.of(status, progress.runs).links,
        "first_failure": first and first.model_dump(include={"rank", "replica", "exit_code", "summary"}),
    }
