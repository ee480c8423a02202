"""Works out a job's status from its Jobs and pods. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from airflow_provider_distjob.backends.kubernetes import waiting
from airflow_provider_distjob.backends.kubernetes.views import JobView, PodView, Stop
from airflow_provider_distjob.spec.status import JobState, JobStatus, ReplicaStatus

SILENT_NODE_SECONDS = 60
"""A pod that is still there this long after its grace period is on a node that no longer answers."""

SIDECAR_SECONDS = 30
_NODE_WAS_LOST = ("DeletionByPodGC", "DeletionByTaintManager")
_NODE_TURNED_IT_AWAY = re.compile(r"OutOf.*|UnexpectedAdmissionError|NodeAffinity|(Node)?Shutdown|NodeLost|Terminated")


def status_of(
    jobs: Sequence[JobView], every_pod: Sequence[PodView], source: waiting.Warnings | None, now: float
) -> JobStatus:
    """``every_pod`` includes the deleted ones that were seen."""
    busy = [pod for pod in every_pod if not pod.has_ended and not _is_on_silent_node(pod, now)]
    if not jobs:
        if not busy:
            return JobStatus(state=JobState.MISSING)
        orphaned = any(pod.delete_due_at is None for pod in busy)
        reason = "its Job was deleted outside Airflow"
        return JobStatus(state=JobState.STOPPING, reason=reason, bound_to=JobState.CANCELLED if orphaned else None)

    resumed_at = max((job.resumed_at or 0) for job in jobs)
    suspended = any(job.suspended for job in jobs)
    # Suspending a Job deletes its pods, and resuming it makes new ones.
    pods = [pod for pod in every_pod if not (pod.delete_asked_at and (suspended or pod.created_at < resumed_at))]
    current = {pod.replica: pod for pod in sorted(pods, key=lambda pod: pod.created_at)}
    facts = _facts(jobs, current)
    deciding = [job for job in jobs if job.record.decides]
    if all("Complete" in job.conditions for job in deciding):
        return JobStatus(state=JobState.SUCCEEDED, finished_at=max(job.finished_at or 0 for job in deciding), **facts)

    asked = next((stop for job in jobs if (stop := job.stop)), None)
    stop = asked or _ending(jobs, list(current.values()), now)
    if stop and stop.ending is JobState.SUCCEEDED:
        # Its pods, with the result in their logs, are stopped only when the task has read it.
        ended = [pod.exit.time for pod in current.values() if pod.exit]
        return JobStatus(state=JobState.SUCCEEDED, finished_at=max(ended, default=now), **facts)
    if stop:
        winds_down = all(job.stop_text or job.failure or job.finished_at or job.deleting for job in jobs)
        facts.update(reason=stop.reason, limit=stop.limit)
        is_settled = all(job.failure or job.finished_at or job.suspended or job.deleting for job in jobs)
        if is_settled and winds_down and not busy:
            return JobStatus(state=stop.ending, finished_at=max(job.finished_at or now for job in jobs), **facts)
        # The Job controller ends a plain failure itself, and keeps the failed pod for its log.
        needs_help = not asked and (stop.ending is JobState.PREEMPTED or any(_is_held_up(p, now) for p in busy))
        return JobStatus(state=JobState.STOPPING, bound_to=stop.ending if needs_help else None, **facts)

    if facts["started_at"]:
        return JobStatus(state=JobState.RUNNING, **facts)
    wait = waiting.explain(jobs, [pod for pod in current.values() if not pod.gone], source, now)
    return JobStatus(
        state=JobState.STARTING if facts["placed_at"] else JobState.QUEUED,
        reason=wait.reason,
        bound_to=JobState.FAILED if wait.hopeless else None,
        **facts,
    )


def _facts(jobs: Sequence[JobView], pods: dict[str, PodView]) -> dict[str, Any]:
    replicas, done = [], set()
    for job in jobs:
        record, completed = job.record, job.completed_indexes
        for index in range(job.replicas):
            name, first = f"{job.role}-{index}", record.first_rank + index * record.ranks_each
            replicas.append(_replica(name, range(first, first + record.ranks_each), pods.get(name), index in completed))
            done |= {name} if index in completed else set()

    def when_all(times: Iterable[float | None]) -> float | None:
        known = [time for time in times if time]
        return max(known) if known and len(known) == len(pods) and expected <= pods.keys() else None

    # A pod that has succeeded may be collected while the others run on, and a stopped job has few left.
    is_over = any(job.failure or job.stop_text for job in jobs)
    expected = set() if is_over else {replica.name for replica in replicas} - done
    queued_at = [job.conditions["Suspended"].time for job in jobs if "Suspended" in job.conditions]
    return {
        "replicas": replicas,
        "submitted_at": max(queued_at, default=0) or max(job.resumed_at or job.created_at for job in jobs),
        "placed_at": when_all(pod.scheduled_at for pod in pods.values()),
        "started_at": when_all(pod.started_at if pod.gathered or is_over else None for pod in pods.values()),
    }


def _replica(name: str, ranks: Sequence[int], pod: PodView | None, completed: bool) -> ReplicaStatus:
    if pod is None:
        return ReplicaStatus(name=name, ranks=tuple(ranks), exit_code=0 if completed else None)
    code = 1 if pod.exit_code is None and pod.phase == "Failed" else pod.exit_code
    return ReplicaStatus(
        name=name,
        ranks=tuple(ranks),
        host=pod.node,
        has_output=pod.has_output,
        exit_code=128 - code if code and 128 < code < 160 else code,
        finished_at=(pod.exit.time or None) if pod.exit else None,
        stopped=code != 0 and _was_stopped(pod),
        reason=_exit_reason(pod),
    )


def _was_stopped(pod: PodView) -> bool:
    if pod.delete_asked_at is None or (pod.exit and pod.exit.reason == "OOMKilled"):
        return False
    return pod.exit is None or not pod.exit.time or pod.delete_asked_at <= pod.exit.time


def _is_on_silent_node(pod: PodView, now: float) -> bool:
    return not pod.has_ended and pod.delete_due_at is not None and now > pod.delete_due_at + SILENT_NODE_SECONDS


def _is_held_up(pod: PodView, now: float) -> bool:
    """A sidecar that an admission webhook added can keep a pod running after the job's container has ended."""
    return pod.exit is not None and not pod.has_ended and now > pod.exit.time + SIDECAR_SECONDS


def _ending(jobs: Sequence[JobView], pods: Sequence[PodView], now: float) -> Stop | None:
    """How a job that nobody here has told to stop is going to end, if that is decided."""
    if any(job.deleting for job in jobs):
        return Stop(ending=JobState.CANCELLED, reason="its Job was deleted outside Airflow")
    failures = [(job, job.failure) for job in jobs if job.failure]
    for job, failure in failures:
        if failure.reason == "DeadlineExceeded":
            if job.record.deadline_name:
                return Stop(ending=JobState.TIMED_OUT, limit=job.record.deadline_name)
            return Stop(ending=JobState.CANCELLED, reason="its Job was given a deadline")

    failed = [pod for pod in pods if (pod.exit_code or pod.phase == "Failed") and not _was_stopped(pod)]
    failed_at = min((pod.exit.time for pod in failed if pod.exit and pod.exit.time), default=float("inf"))
    for pod in pods:
        if loss := _loss(pod, failed_at, now):
            return Stop(ending=JobState.PREEMPTED, reason=f"{pod.replica} {loss}")
    for _, failure in failures:
        # The Job remembers it although the pod is gone.
        if "DisruptionTarget" in failure.message and not any(pod.disruption for pod in pods):
            return Stop(ending=JobState.PREEMPTED, reason="one of its pods was evicted or preempted")

    if failures:
        decided_at = min(failed_at, *(failure.time for _, failure in failures))
        deleted = [pod for pod in pods if _was_stopped(pod) and (not failed or (pod.delete_asked_at or 0) < decided_at)]
        if deleted:
            first = min(deleted, key=lambda pod: pod.delete_asked_at or 0)
            return Stop(ending=JobState.CANCELLED, reason=f"its pod {first.name} was deleted")
        return Stop(ending=JobState.FAILED, reason=_unseen_cause(failed))
    if failed:
        return Stop(ending=JobState.FAILED, reason=_unseen_cause(failed))
    all_done = len(pods) == sum(job.replicas for job in jobs) and all(pod.exit_code == 0 for pod in pods)
    return Stop(ending=JobState.SUCCEEDED) if all_done and any(_is_held_up(pod, now) for pod in pods) else None


def _unseen_cause(failed: Sequence[PodView]) -> str:
    """Why the job failed, where no log will tell."""
    if not failed:
        return "a pod failed or was deleted, and is gone"
    if all(pod.exit_code == 0 for pod in failed):
        return f"{failed[0].replica} finished, but another container of its pod {failed[0].name} failed"
    silent = next((pod for pod in failed if not pod.has_output), None)
    return f"{silent.replica} could not start: {_exit_reason(silent)}" if silent else ""


def _exit_reason(pod: PodView) -> str:
    reason, message, _ = pod.exit or ("", "", 0)
    own = {"OOMKilled": "out of memory", "StartError": message}.get(reason) or pod.message
    words = [f"in its init container {pod.broken_init}" if pod.broken_init else "", own.strip().rstrip(".")]
    return ", ".join(filter(None, words))


def _loss(pod: PodView, failed_at: float, now: float) -> str | None:
    """How the cluster took a pod away, unless the job had already failed by itself."""
    if pod.exit_code == 0 or (pod.exit and pod.exit.reason == "OOMKilled"):
        return None
    if pod.exit and pod.exit.reason == "Unknown" and not pod.delete_asked_at:
        return f"was on the node {pod.node}, which restarted"
    if _is_on_silent_node(pod, now) and pod.exit is None:
        return f"is on the node {pod.node}, which no longer answers"
    # Without a deletion the mark may yet be withdrawn.
    if pod.disruption and (pod.delete_asked_at or pod.has_ended):
        is_cause = pod.disruption.reason in _NODE_WAS_LOST or pod.disruption.time <= failed_at
        return f"was evicted ({pod.disruption.reason}): {pod.disruption.message}" if is_cause else None
    if pod.phase == "Failed" and _NODE_TURNED_IT_AWAY.fullmatch(pod.reason):
        return f"lost its node ({pod.reason}): {pod.message}"
    return None
