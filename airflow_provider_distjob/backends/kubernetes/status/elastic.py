"""Works out the status of an elastic job, some of whose pods may be joining or leaving."""

from collections.abc import Iterable, Mapping, Sequence

from airflow_provider_distjob.backends.kubernetes.status import outcomes, pending
from airflow_provider_distjob.backends.kubernetes.status.views import JobView, PodView
from airflow_provider_distjob.runtime.protocol import exit_codes
from airflow_provider_distjob.spec.size import ElasticState, ElasticStatus
from airflow_provider_distjob.spec.status import JobState, Stop


def size_holder(jobs: Sequence[JobView]) -> JobView | None:
    """The object that stores the job's size, if the job is elastic."""
    return next((job for job in jobs if job.size), None)


def within(job: JobView, workers: int | None, pods: Mapping[str, PodView]) -> dict[str, PodView]:
    """The pods that the job has at that size."""
    count = (workers or 0) - job.record.fixed_workers
    return {name: pod for name, pod in pods.items() if pod.role != job.record.growing or pod.index < count}


def reporter(job: JobView, pods: Iterable[PodView]) -> str | None:
    """The pod through which the job is told its size, and tells its own. In a job that heals, any live one will do."""
    live = [pod for pod in pods if pod.started_at and not (pod.has_ended or pod.exit or pod.delete_due_at)]
    if job.record.heals and live:
        return min(live, key=lambda pod: (not pod.has_met_peers, pod.index, pod.replica)).replica
    return job.size.leader_replica if job.size else None


def is_replaced(job: JobView, pod: PodView) -> bool:
    """Whether a pod that has ended was lost, so that the job goes on and gets a new one."""
    replaces = job.record.heals or job.record.replaces_workers
    return replaces and bool(pod.disruption or exit_codes.is_lost_node(pod.exit_code))


def members(job: JobView, size: ElasticState, pods: Mapping[str, PodView]) -> dict[str, PodView]:
    """The pods whose exit decides the job. A pod that is still joining counts only once the leader has failed."""
    lead = pods.get(f"{job.record.roles[0].name}-0")
    return within(job, size.nodes if lead and lead.exit_code else size.settled, pods)


def ending(jobs: Sequence[JobView], pods: Mapping[str, PodView], now: float) -> Stop | None:
    """The outcome of a job whose node agents stop each other, and which cannot lose its leader."""
    lead = pods.get(f"{jobs[0].record.roles[0].name}-0")
    if (lead and lead.exit_code == 0) or (not lead and any("Complete" in job.conditions for job in jobs)):
        return Stop(ending=JobState.SUCCEEDED)
    bystanders = (exit_codes.STOPPED, *exit_codes.ENDED_WITH_JOB)
    causes = [pod for pod in pods.values() if pod.exit_code not in bystanders or pod.delete_asked_at or pod.disruption]
    if stop := outcomes.unsuccessful_outcome(jobs, causes, now):
        return stop
    if deleted := next((pod for pod in causes if outcomes.was_stopped(pod) and pod.exit_code != 0), None):
        return Stop(ending=JobState.CANCELLED, reason=f"its pod {deleted.name} was deleted")
    return Stop(ending=JobState.FAILED) if lead and lead.exit_code else None


def report(
    job: JobView, size: ElasticState, pods: Mapping[str, PodView], source: pending.Warnings | None, now: float
) -> ElasticStatus:
    role, fixed = job.record.growing, job.record.fixed_workers
    existing = [pod for pod in pods.values() if pod.role == role and not pod.gone]
    staying = [pod for pod in existing if not pod.delete_due_at]
    running = [pod for pod in staying if pod.started_at and not pod.has_ended and not pod.exit]
    # Such a job does not report its size, and its pods say when they have joined.
    running = [pod for pod in running if pod.has_met_peers or not job.record.replaces_workers]
    wait = pending.PendingReason("")
    if size.pending and fixed + len(running) < (size.nodes or 0):
        wait = pending.explain([job], staying, source, now, only_role=role)
        if broken := next((pod for pod in staying if outcomes.has_failed(pod) and not is_replaced(job, pod)), None):
            cause = outcomes.exit_reason(broken) or f"exit code {broken.exit_code}"
            wait = pending.PendingReason(f"{broken.replica} failed: {cause}", hopeless=True)
    started, present = fixed + len(running), fixed + len(existing)
    return ElasticStatus(
        size=size,
        running=started,
        present=present,
        reason=wait.reason,
        hopeless=wait.hopeless,
        reporter=reporter(job, pods.values()),
    )
