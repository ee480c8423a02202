"""Decides from a job's objects how it is going to end, if that is certain. A requested stop is handled elsewhere."""

import re
from collections.abc import Mapping, Sequence

from airflow_provider_distjob.backends.kubernetes.status.views import (
    STOPPED_BY_USER,
    Condition,
    JobView,
    PodView,
    RoleRecord,
)
from airflow_provider_distjob.spec.status import JobState, Stop

CONTROLLER_SECONDS = 10
"""How long a controller gets to react to a pod's exit before the task steps in."""

STRAGGLER_SECONDS = 300
"""How long a manifest's worker may run on after its controller has called the job a success."""

SILENT_NODE_SECONDS = 60
"""A pod that is still there this long after its grace period is on a node that no longer answers."""

SIDECAR_SECONDS = 30
_RESTART_SECONDS = 360
"""The kubelet waits up to five minutes before it restarts a container, and only then may a controller give up."""

_DEADLINE = re.compile(r"^DeadlineExceeded |longer than specified deadline")
# These marks are set only after the pod's peers have felt the loss, so their time says nothing about the cause.
_MARKED_LATE = ("DeletionByPodGC", "DeletionByTaintManager", "TerminationByKubelet")
_REJECTED_BY_NODE = re.compile(r"OutOf.*|UnexpectedAdmissionError|NodeAffinity|(Node)?Shutdown|NodeLost|Terminated")


def was_stopped(pod: PodView) -> bool:
    if pod.delete_asked_at is None or (pod.exit and pod.exit.reason == "OOMKilled"):
        return False
    return pod.exit is None or not pod.exit.time or pod.delete_asked_at <= pod.exit.time


def is_on_silent_node(pod: PodView, now: float) -> bool:
    return not pod.has_ended and pod.delete_due_at is not None and now > pod.delete_due_at + SILENT_NODE_SECONDS


def is_kept_by_sidecar(pod: PodView, now: float) -> bool:
    """A sidecar that an admission webhook added can keep a pod running after the job's container has ended."""
    return pod.exit is not None and not pod.has_ended and now > pod.exit.time + SIDECAR_SECONDS


def has_failed(pod: PodView) -> bool:
    return bool(pod.exit_code or pod.phase == "Failed") and not was_stopped(pod)


def first_failure_at(pods: Sequence[PodView]) -> float:
    return min((pod.exit.time for pod in pods if has_failed(pod) and pod.exit and pod.exit.time), default=float("inf"))


def of_jobs(jobs: Sequence[JobView], pods: Sequence[PodView], now: float) -> Stop | None:
    deciding = jobs[0].record.deciding_roles
    if deciding <= {job.role for job in jobs if "Complete" in job.conditions}:
        return Stop(ending=JobState.SUCCEEDED)
    if deleted := missing_job(jobs, pods):
        return deleted
    finished_at = _work_done_at(jobs, {pod.replica: pod for pod in pods})
    # A server often crashes when the ranks disconnect, so ignore that. Wait for the Jobs to complete, unless a sidecar
    # keeps them open.
    if finished_at and not any(job.failure or job.deleting for job in jobs if job.role in deciding):
        return Stop(ending=JobState.SUCCEEDED) if now > finished_at + SIDECAR_SECONDS else None
    return unsuccessful_outcome(jobs, pods, now)


def missing_job(jobs: Sequence[JobView], pods: Sequence[PodView]) -> Stop | None:
    """No container starts before every role's Job has been created, so one that is missing then was deleted."""
    if len({job.role for job in jobs}) < len(jobs[0].record.roles) and any(pod.started_at for pod in pods):
        return Stop(ending=JobState.CANCELLED, reason="one of its Jobs was deleted outside Airflow")
    return None


def of_resource(job: JobView, pods: Sequence[PodView], current: Mapping[str, PodView], now: float) -> Stop | None:
    """The outcome of a custom resource. Pods count too, as some controllers report success despite a failed one."""
    record = job.record
    deciding = [pod for pod in current.values() if pod.role in record.deciding_roles]
    if job.reports_failed_pods and "Complete" in job.conditions:
        return Stop(ending=JobState.SUCCEEDED)
    if complete := job.conditions.get("Complete"):
        if any(map(has_failed, deciding)):
            return Stop(ending=JobState.FAILED)
        working = [pod for pod in deciding if not (pod.has_ended or pod.exit)]
        if record.controller_decides:
            is_early = any(not pod.delete_due_at for pod in working) and now < complete.time + STRAGGLER_SECONDS
            return None if is_early else Stop(ending=JobState.SUCCEEDED)
        if cut_off := next((pod for pod in deciding if was_stopped(pod) and pod.exit_code != 0), None):
            return Stop(ending=JobState.CANCELLED, reason=f"its pod {cut_off.name} was deleted")
        return None if working else Stop(ending=JobState.SUCCEEDED)
    finished_at = _work_done_at([job], current)
    if finished_at and not job.reports_failed_pods:
        return Stop(ending=JobState.SUCCEEDED) if job.failure or now > finished_at + CONTROLLER_SECONDS else None
    if finished_at and not job.failure and _only_sidecars_are_left(deciding, now):
        return Stop(ending=JobState.SUCCEEDED)
    if job.deadline_at and now > job.deadline_at + CONTROLLER_SECONDS and not (job.failure or job.suspended):
        return Stop(ending=JobState.TIMED_OUT, limit=record.deadline_name or "activeDeadlineSeconds")

    expendable = record.expendable_roles
    candidates = _not_replaced(record.roles, current) if record.controller_decides else pods
    needed = [pod for pod in candidates if pod.role not in expendable]
    if looping := next((pod for pod in needed if pod.ended_in_last_crash and pod.restarts), None):
        reason = f"{looping.replica} keeps crashing, and was restarted {looping.restarts} times"
        return Stop(ending=JobState.FAILED, reason=reason if record.crashes_allowed else "")
    if record.controller_decides and not job.failure and not job.deleting:
        return None
    if not job.failure and not job.deleting and not any(map(has_failed, needed)):
        # The controller would replace a deleted pod, but the new one could not rejoin the others.
        taken = [pod for pod in needed if was_stopped(pod) and not pod.disruption and pod.exit_code != 0]
        if taken:
            return Stop(ending=JobState.CANCELLED, reason=f"its pod {taken[0].name} was deleted")
    return unsuccessful_outcome([job], needed, now)


def _only_sidecars_are_left(deciding: Sequence[PodView], now: float) -> bool:
    """A controller that waits for whole pods would wait for ever for a sidecar that a webhook has added."""
    still_there = [pod for pod in deciding if not pod.has_ended]
    return bool(still_there) and all(is_kept_by_sidecar(pod, now) for pod in still_there)


def _not_replaced(roles: Sequence[RoleRecord], current: Mapping[str, PodView]) -> list[PodView]:
    """A pod with no number has no successor by name. It was replaced if another was made after it had ended."""
    newest = {role.name: 0.0 for role in roles if not role.is_numbered}
    for pod in current.values():
        if pod.role in newest:
            newest[pod.role] = max(newest[pod.role], pod.created_at)

    def ended_at(pod: PodView) -> float:
        return pod.delete_asked_at or (pod.exit.time if pod.exit and pod.has_ended else 0) or float("inf")

    return [pod for pod in current.values() if ended_at(pod) >= newest.get(pod.role, 0)]


def with_final_crashes(job: JobView, pods: Sequence[PodView]) -> list[PodView]:
    """Counts a container that is restarted in place as failed, if the job is given up because of its crash."""
    allowed, failure = job.record.crashes_allowed, job.failure

    def is_final(pod: PodView) -> bool:
        if allowed == 0 or pod.last_crash is None:
            return True
        if pod.disruption or (failure and _is_deadline(failure)):
            return False
        is_spent = allowed is not None and pod.restarts >= allowed
        if pod.is_down and not pod.exit:
            return is_spent or bool(failure or job.finished_at)
        # It was running again. If that was so for long, it had got over the crash.
        given_up_at = failure.time if failure else pod.delete_asked_at if is_spent else None
        return given_up_at is not None and given_up_at < pod.last_crash[1].time + _RESTART_SECONDS

    return [pod.as_crashed() if is_final(pod) else pod for pod in pods]


def _is_deadline(failure: Condition) -> bool:
    return bool(_DEADLINE.search(f"{failure.reason} {failure.message}"))


def _work_done_at(jobs: Sequence[JobView], current: Mapping[str, PodView]) -> float | None:
    """When the last pod of the deciding roles exited with 0, if they all have."""
    own = {role.name: role for job in jobs for role in job.roles}
    roles = [own.get(role.name, role) for role in jobs[0].record.roles if role.decides]
    ends = []
    for role in roles:
        # A training runtime or a controller may have made more pods than were asked for.
        pods = [pod for pod in current.values() if pod.role == role.name]
        done = [pod for pod in pods if pod.exit_code == 0 and (pod.phase == "Succeeded" or not role.has_other_work)]
        expected = {f"{role.name}-{number}" for number in range(role.replicas)} if role.is_numbered else set()
        is_unfinished = len(done) < len(pods) if role.is_numbered else any(not pod.exit for pod in pods)
        if is_unfinished or len(done) < role.replicas or not expected <= current.keys():
            return None
        ends += [pod.exit.time for pod in done if pod.exit]
    return max(ends, default=None)


def unsuccessful_outcome(jobs: Sequence[JobView], pods: Sequence[PodView], now: float) -> Stop | None:
    if any(job.deleting for job in jobs):
        return Stop(ending=JobState.CANCELLED, reason="its Job was deleted outside Airflow")
    failures, limit = [job.failure for job in jobs if job.failure], jobs[0].record.deadline_name
    if any(map(_is_deadline, failures)) or any(pod.reason == "DeadlineExceeded" for pod in pods):
        if limit or jobs[0].controller:
            return Stop(ending=JobState.TIMED_OUT, limit=limit or "activeDeadlineSeconds")
        return Stop(ending=JobState.CANCELLED, reason="its Job was given a deadline")

    if any(failure.reason == STOPPED_BY_USER for failure in failures):
        return Stop(ending=JobState.CANCELLED, reason="it was stopped through its own dashboard or client")

    failed = [pod for pod in pods if has_failed(pod)]
    failed_at = first_failure_at(pods)
    for pod in pods:
        if loss := eviction_reason(pod, failed_at, now):
            return Stop(ending=JobState.PREEMPTED, reason=f"{pod.replica} {loss}")
    for failure in failures:
        # The Job records the disruption even after the pod is gone.
        if "DisruptionTarget" in failure.message and not any(pod.disruption for pod in pods):
            return Stop(ending=JobState.PREEMPTED, reason="one of its pods was evicted or preempted")

    if failures:
        decided_at = min(failed_at, *(failure.time for failure in failures))
        is_ours = not failed and not jobs[0].record.controller_decides
        deleted = [pod for pod in pods if was_stopped(pod) and (is_ours or (pod.delete_asked_at or 0) < decided_at)]
        if deleted:
            first = min(deleted, key=lambda pod: pod.delete_asked_at or 0)
            return Stop(ending=JobState.CANCELLED, reason=f"its pod {first.name} was deleted")
        if jobs[0].controller and not failed:
            cause = failures[0].message or failures[0].reason
            return Stop(ending=JobState.FAILED, reason=f"its controller says: {cause}")
    return Stop(ending=JobState.FAILED, reason=cause_not_in_logs(failed)) if failed or failures else None


def cause_not_in_logs(failed: Sequence[PodView]) -> str:
    """Why the job failed, in the cases where no log will say."""
    if not failed:
        return "a pod failed or was deleted, and is gone"
    if all(pod.exit_code == 0 for pod in failed):
        pod = failed[0]
        if not pod.other_failure:
            return f"{pod.replica} finished, but its pod {pod.name} failed"
        name, code = pod.other_failure
        return (
            f"the container {name} of {pod.replica} exited with code {code}. The log shows only the container "
            f"{pod.container}, so read the other with `kubectl logs {pod.name} -c {name}`"
        )
    silent = next((pod for pod in failed if not pod.has_output), None)
    return f"{silent.replica} could not start: {exit_reason(silent)}" if silent else ""


def exit_reason(pod: PodView) -> str:
    reason, message, _ = pod.exit or ("", "", 0)
    own = {"OOMKilled": "out of memory", "StartError": message}.get(reason) or pod.message
    words = [f"in its init container {pod.broken_init}" if pod.broken_init else "", own.strip().rstrip(".")]
    return ", ".join(filter(None, words))


def eviction_reason(pod: PodView, failed_at: float, now: float) -> str | None:
    """How the cluster took a pod away, unless the job had already failed by itself."""
    if pod.exit_code == 0 or (pod.exit and pod.exit.reason == "OOMKilled"):
        return None
    if pod.exit and pod.exit.reason == "Unknown" and not pod.delete_asked_at:
        return f"was on the node {pod.node}, which restarted"
    if is_on_silent_node(pod, now) and pod.exit is None:
        return f"is on the node {pod.node}, which no longer answers"
    # A disruption mark counts only with a deletion or an exit, since it may yet be withdrawn.
    if pod.disruption and (pod.delete_asked_at or pod.has_ended):
        is_cause = pod.disruption.reason in _MARKED_LATE or pod.disruption.time <= failed_at
        return f"was evicted ({pod.disruption.reason}): {pod.disruption.message}" if is_cause else None
    if pod.phase == "Failed" and _REJECTED_BY_NODE.fullmatch(pod.reason):
        return f"lost its node ({pod.reason}): {pod.message}"
    return None
