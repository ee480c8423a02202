"""Recognizes the preemptions that look like something else: a queue's, an autoscaler's, and a node's shutdown."""

from collections.abc import Sequence

from airflow_provider_distjob.backends.kubernetes.status import outcomes
from airflow_provider_distjob.backends.kubernetes.status.views import EventView, JobView, PodView
from airflow_provider_distjob.spec.status import JobState, Stop


def split_by_suspension(jobs: Sequence[JobView], pods: Sequence[PodView]) -> tuple[list[PodView], list[PodView]]:
    """The pods that count, and those that a suspension has ended. A job gets new pods when it is resumed."""
    resumed_at = max((job.resumed_at or 0) for job in jobs)
    is_suspended = any(map(_is_suspended, jobs))
    earlier = [pod for pod in pods if is_suspended or pod.created_at < resumed_at]
    times = {pod.delete_asked_at for pod in earlier if pod.delete_asked_at}
    times |= {job.conditions["Suspended"].time for job in jobs if "Suspended" in job.conditions}

    def lost_its_peers(pod: PodView) -> bool:
        """The pods are deleted one by one, so a rank can crash before its own turn has come."""
        return bool(pod.exit_code and pod.exit and any(pod.created_at < time <= pod.exit.time for time in times))

    ended = {pod.uid for pod in earlier if pod.delete_asked_at or lost_its_peers(pod)}
    return [pod for pod in pods if pod.uid not in ended], [pod for pod in pods if pod.uid in ended]


def preemption(
    jobs: Sequence[JobView],
    pods: Sequence[PodView],
    suspended_pods: Sequence[PodView],
    evictions: Sequence[EventView],
    apparent: Stop | None,
) -> Stop | None:
    """The preemption behind the ``apparent`` outcome, if there is one."""
    if any(job.deleting for job in jobs):
        return None
    if apparent is None:
        reason = _partly_suspended(jobs, suspended_pods)
    elif apparent.ending is JobState.SUCCEEDED:
        reason = _shut_down_early(jobs, pods)
    elif apparent.ending in (JobState.FAILED, JobState.CANCELLED):
        reason = _failed_by_suspension(pods, suspended_pods) or _evicted(jobs, pods, evictions)
    else:
        reason = None
    return Stop(ending=JobState.PREEMPTED, reason=reason) if reason else None


def _is_suspended(job: JobView) -> bool:
    return job.suspended or "Suspended" in job.conditions


def _partly_suspended(jobs: Sequence[JobView], suspended_pods: Sequence[PodView]) -> str | None:
    """A default queue admits each role's Job alone. The new pods of one role could not rejoin the others."""
    roles = {job.role for job in jobs if _is_suspended(job)}
    is_partial = 0 < len(roles) < len(jobs) and any(pod.has_met_peers for pod in suspended_pods if pod.role in roles)
    return f"its queue suspended the role {min(roles)}" if is_partial else None


def _shut_down_early(jobs: Sequence[JobView], pods: Sequence[PodView]) -> str | None:
    """A program that saves and exits with 0 when its node shuts down has not finished, but its pod succeeds."""
    deciding = jobs[0].record.deciding_roles
    for pod in pods:
        if pod.role in deciding and pod.phase == "Succeeded" and pod.reason == "Terminated":
            return f"{pod.replica} lost its node ({pod.reason}): {pod.message}"
    return None


def _failed_by_suspension(pods: Sequence[PodView], suspended_pods: Sequence[PodView]) -> str | None:
    crashed = next((pod for pod in suspended_pods if outcomes.has_failed(pod)), None)
    # A pod that was made after the crash belongs to a later admission, which has failed by itself.
    if not crashed or not crashed.exit or any(pod.created_at >= crashed.exit.time for pod in pods):
        return None
    if outcomes.first_failure_at(pods) < crashed.exit.time:
        return None
    return f"its queue suspended it, and {crashed.replica} failed when the other pods were stopped"


def _evicted(jobs: Sequence[JobView], pods: Sequence[PodView], evictions: Sequence[EventView]) -> str | None:
    created = [pod.created_at for pod in pods] or [jobs[0].resumed_at or 0]
    # A job whose controller replaces its pods has got over any eviction before its newest pod.
    since = max(created) if jobs[0].record.controller_decides else min(created)
    for event in evictions:
        if since <= event.time <= outcomes.first_failure_at(pods):
            return f"its pod {event.about_name} was evicted ({event.reason}): {event.message}"
    return None
