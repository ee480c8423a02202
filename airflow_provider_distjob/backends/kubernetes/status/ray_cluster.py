"""Works out the status of a job that has a Ray cluster of its own. Its workers are replaced, and its head is not."""

import math
from collections.abc import Mapping, Sequence

from airflow_provider_distjob.backends.kubernetes.status import outcomes
from airflow_provider_distjob.backends.kubernetes.status.views import JobRecord, JobView, PodView
from airflow_provider_distjob.runtime.protocol import exit_codes
from airflow_provider_distjob.spec.status import JobState, Stop

_DRIVERS_POD_ENDED = ("BackoffLimitExceeded", "PodFailurePolicy", "SubmissionFailed")


def start_times(record: JobRecord, pods: Sequence[PodView]) -> dict[str, float | None]:
    """The job is placed when its head and its fewest workers are, and runs from when its driver does."""
    workers = [pod for pod in pods if _is_worker(record, pod)]
    others = [pod for pod in pods if not _is_worker(record, pod)]
    has_begun = any(pod.role == record.roles[0].name and pod.has_met_peers and pod.started_at for pod in others)
    fewest = record.fewest_pods or 1

    def when(of_workers: list[float | None], of_others: list[float | None]) -> float | None:
        known = sorted(filter(None, of_workers))[:fewest]
        is_complete = len(known) == fewest and any(of_others)
        return max(filter(None, [*known, *of_others]), default=None) if is_complete or has_begun else None

    started_at = when([pod.started_at for pod in workers], [pod.started_at for pod in others])
    return {
        "placed_at": when([pod.scheduled_at for pod in workers], [pod.scheduled_at for pod in others]),
        "started_at": started_at if has_begun else None,
    }


def ending(jobs: Sequence[JobView], pods: Sequence[PodView], current: Mapping[str, PodView], now: float) -> Stop | None:
    record = jobs[0].record
    driver = current.get(f"{record.roles[0].name}-0")
    driver_job = next((job for job in jobs if job.role in (record.roles[0].name, "")), None)
    if driver.exit_code == 0 if driver else driver_job and "Complete" in driver_job.conditions:
        return Stop(ending=JobState.SUCCEEDED)
    if not jobs[0].controller and (deleted := outcomes.missing_job(jobs, pods)):
        return deleted
    of_the_jobs = outcomes.unsuccessful_outcome(jobs, [], now)
    if of_the_jobs and of_the_jobs.ending in (JobState.CANCELLED, JobState.TIMED_OUT):
        return of_the_jobs

    heads = [pod for pod in pods if not _is_worker(record, pod)]
    # Once the driver runs, it can do without a worker that does not start.
    needed = heads if driver and driver.has_met_peers else pods
    failed = [pod for pod in needed if outcomes.has_failed(pod) and not _loss(pod, now)]
    for pod in heads:
        # A controller removes the head when the driver has failed.
        is_first = (pod.delete_asked_at or 0) <= outcomes.first_failure_at(failed)
        if is_first and (loss := _loss(pod, now)):
            return Stop(ending=JobState.PREEMPTED, reason=f"its Ray head was lost: {pod.replica} {loss}")
    if failed:
        return Stop(ending=JobState.FAILED, reason=outcomes.cause_not_in_logs(failed))
    if not driver and driver_job and driver_job.failure and driver_job.failure.reason in _DRIVERS_POD_ENDED:
        return Stop(ending=JobState.PREEMPTED, reason="its Ray head was lost: its pod is gone")
    if of_the_jobs and any(job.failure for job in jobs if job is not driver_job):
        if any(pod.exit_code == exit_codes.OUT_OF_TIME for pod in current.values()):
            return Stop(ending=JobState.PREEMPTED, reason="its workers could not reach its Ray head, and have stopped")
        return Stop(ending=JobState.FAILED, reason="none of its workers can be replaced any more")
    return of_the_jobs


def is_lost_worker(record: JobRecord, pod: PodView) -> bool:
    """Such a pod is not to blame if the job fails later."""
    return _is_worker(record, pod) and pod.exit_code is not None and exit_codes.is_lost_node(pod.exit_code)


def _is_worker(record: JobRecord, pod: PodView) -> bool:
    return pod.role in record.expendable_roles


def _loss(pod: PodView, now: float) -> str | None:
    """How a pod was taken from the job, if it did not end by a fault of its own."""
    if pod.exit_code == 0 or (pod.exit and pod.exit.reason == "OOMKilled"):
        return None
    failed_at = math.inf if exit_codes.is_lost_node(pod.exit_code) else outcomes.first_failure_at([pod])
    if eviction := outcomes.eviction_reason(pod, failed_at, now):
        return eviction
    if outcomes.was_stopped(pod) or (pod.gone and not pod.exit):
        return "was deleted"
    return "was killed" if pod.exit_code is not None and exit_codes.is_lost_node(pod.exit_code) else None
