"""Works out the outcome of an elastic job that goes on when pods are lost. Its agents give it in their exit codes."""

import math
from collections.abc import Mapping, Sequence

from airflow_provider_distjob.backends.kubernetes.status import elastic, outcomes
from airflow_provider_distjob.backends.kubernetes.status.views import JobView, PodView
from airflow_provider_distjob.runtime.protocol import exit_codes
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.status import JobState, Stop


def start_times(pods: Sequence[PodView]) -> dict[str, float | None]:
    """The times of a job that has lost a pod, and so may never have all of them again."""
    has_begun = any(pod.has_met_peers and not pod.exit for pod in pods) or any(pod.exit_code == 0 for pod in pods)
    if not has_begun or not any(pod.is_replacement or pod.has_ended or pod.exit for pod in pods):
        return {}
    first = [pod for pod in pods if pod.started_at and not pod.is_replacement and not pod.index] or pods
    return {
        "placed_at": min((pod.scheduled_at for pod in first if pod.scheduled_at), default=None),
        "started_at": min((pod.started_at for pod in first if pod.started_at), default=None),
    }


def ending(
    jobs: Sequence[JobView], holder: JobView, size: ElasticState, pods: Mapping[str, PodView], now: float
) -> Stop | None:
    deciding = holder.record.deciding_roles
    live = [pod for pod in pods.values() if not _is_over(pod, now)]
    ends = [pod.exit.time for pod in pods.values() if pod.role in deciding and pod.exit and pod.exit_code == 0]
    if ends or any(job.completed for job in jobs if job.role in deciding):
        # The others have heard the same, and the result may be in the last lines of any of them.
        is_exiting = any(pod.role in deciding and pod.has_met_peers and not pod.delete_due_at for pod in live)
        is_early = is_exiting and now < min(ends, default=0) + outcomes.CONTROLLER_SECONDS
        return None if is_early else Stop(ending=JobState.SUCCEEDED)
    of_the_jobs = outcomes.unsuccessful_outcome(jobs, [], now)
    if of_the_jobs and of_the_jobs.ending is not JobState.FAILED:
        return of_the_jobs

    codes = {pod.exit_code for pod in pods.values()}
    if exit_codes.OUT_OF_LOSSES in codes:
        return Stop(
            ending=JobState.FAILED, reason=exit_codes.REASONS[exit_codes.OUT_OF_LOSSES], limit="max_preemptions"
        )
    if exit_codes.OUT_OF_TIME in codes:
        return Stop(ending=JobState.PREEMPTED, reason=exit_codes.REASONS[exit_codes.OUT_OF_TIME])
    ended = [pod for pod in pods.values() if _is_over(pod, now)]
    failed = [
        pod
        for pod in ended
        if outcomes.has_failed(pod)
        and not elastic.is_replaced(holder, pod)
        and pod.exit_code not in exit_codes.RESERVED
    ]
    # A pod that came later may fail before it has joined. If it had, the others end with it.
    first = {pod.uid for pod in elastic.within(holder, size.settled, pods).values() if not pod.is_replacement}
    can_go_on = any(pod.has_met_peers or pod.uid in first for pod in live)
    is_fatal = any(not can_go_on or pod.uid in first for pod in failed)
    if is_fatal or exit_codes.JOB_FAILED in codes:
        return Stop(ending=JobState.FAILED, reason=outcomes.cause_not_in_logs(failed) if failed else "")
    # The first round needs every pod, and one that has given up is not replaced.
    cannot_start = exit_codes.FOUND_NO_JOB in codes and not any(pod.has_met_peers for pod in live)
    if (can_go_on and not cannot_start) or not (ended or any(pod.is_replacement for pod in live)):
        return of_the_jobs
    causes = (f"{pod.replica} {why}" for pod in ended if (why := outcomes.eviction_reason(pod, math.inf, now)))
    return Stop(ending=JobState.PREEMPTED, reason=next(causes, "it lost its pods"))


def _is_over(pod: PodView, now: float) -> bool:
    return pod.has_ended or pod.exit is not None or outcomes.is_on_silent_node(pod, now)
