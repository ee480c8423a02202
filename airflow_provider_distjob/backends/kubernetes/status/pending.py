"""Explains why a job is not running yet, in Kubernetes' own words, and whether it ever will."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.status.views import EventView, JobView, PodView, RoleRecord

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_NEVER_PULLS = re.compile(
    r"not found|manifest unknown|does not exist|access denied|unauthorized|forbidden|no match for platform", re.I
)
_REGISTRY_IS_BUSY = re.compile(r"\b(429|50[0-4]) [A-Z]|too ?many ?requests|rate limit", re.I)
_NEVER_CREATES = re.compile(
    r"violates PodSecurity|must specify|is invalid|no PriorityClass|(maximum|minimum) \S+ usage per"
    r"|serviceaccount \"(?!default\").*\" not found|RuntimeClass \S+ not found"
    r"|security context constraint|(admission webhook|ValidatingAdmissionPolicy) .* denied"
)
_NEVER_CONFIGURES = re.compile(r'(secret|configmap) "[^"]*" not found|couldn.t find key|runAsNonRoot|runAsUser')
_DNS_PATIENCE_SECONDS = 60
_SECRET_PATIENCE_SECONDS = 120
"""A manifest's Secret or ConfigMap may be the work of another controller, as with an ExternalSecret in its file."""
UNCLAIMED_SECONDS = 15
ABANDONED_SECONDS = 300
"""A resource that no controller has picked up for this long is given up. A controller restarts sooner."""


class Warnings(Protocol):
    @property
    def may_read_events(self) -> bool: ...

    def warnings(self, uid: str) -> list[EventView]: ...


class PendingReason(NamedTuple):
    reason: str
    hopeless: bool = False


def explain(
    jobs: Sequence[JobView], pods: Sequence[PodView], source: Warnings | None, now: float, only_role: str | None = None
) -> PendingReason:
    """The reason that best explains the wait. ``pods`` are the job's current pods."""
    for job in jobs:
        if job.suspended:
            return PendingReason(f"it is suspended in the queue {job.queue}" if job.queue else "it has been suspended")
    if not pods and not jobs[0].claimed:
        return _of_unclaimed(jobs[0], source, now)
    roles = [(job, role) for job in jobs for role in job.roles if only_role in (None, role.name)]
    waits = [
        _of_missing_pods(job, role, pods, source)
        for job, role in roles
        if not role.expendable or job.record.replaces_workers
    ]
    pulled = {pod.image for pod in pods if pod.started_at}
    unstarted = [pod for pod in pods if pod.started_at is None and not pod.has_ended]
    patience = _SECRET_PATIENCE_SECONDS if jobs[0].record.controller_decides else None
    waits += [_of_pod(pod, source, pod.image in pulled, now, patience) for pod in unstarted]
    if reasons := [wait for wait in waits if wait]:
        return max(reasons, key=lambda wait: wait.hopeless)
    if jobs[0].note:
        return PendingReason(jobs[0].note)
    if len(pods) > 1 and all(pod.started_at for pod in pods):
        return PendingReason("its pods are waiting to reach each other")
    if source is not None and not source.may_read_events:
        return PendingReason("the reason may be in events, which this connection may not list and watch")
    return PendingReason("")


def _of_unclaimed(job: JobView, source: Warnings | None, now: float) -> PendingReason:
    # A controller that finds a job invalid says so only in an event.
    messages = [event.message for event in source.warnings(job.uid)] if source else []
    waited = now - (job.resumed_at or job.created_at)
    if not messages and waited < UNCLAIMED_SECONDS:
        return PendingReason("")
    cause = messages[0] if messages else f"check that it is running and watches this namespace. It is {job.controller}"
    return PendingReason(f"no controller has picked it up: {cause}", waited > ABANDONED_SECONDS)


def _of_missing_pods(
    job: JobView, role: RoleRecord, pods: Sequence[PodView], source: Warnings | None
) -> PendingReason | None:
    present = {pod.replica for pod in pods if pod.role == role.name}
    count = len(present | {f"{role.name}-{index}" for index in job.completed_indexes})
    if count >= role.replicas or source is None:
        return None
    for event in source.warnings(job.uid):
        if event.reason == "FailedCreate" or job.controller:
            # Drop the pod's name, which differs with each attempt and would make the same reason look new.
            cause = re.sub(r'^.*?Error creating: (pods? "[^"]*" is forbidden: )?', "", event.message, flags=re.I)
            hopeless = bool(_NEVER_CREATES.search(cause))
            return PendingReason(f"{count} of {role.replicas} {role.name} pods exist: {cause}", hopeless)
    return None


def _of_pod(
    pod: PodView, source: Warnings | None, pulled_elsewhere: bool, now: float, patience: int | None
) -> PendingReason | None:
    if pod.node is None:
        return PendingReason(f"{pod.replica} cannot be scheduled: {pod.unschedulable}") if pod.unschedulable else None
    # Ignore errors that pass by themselves. The job's own Secret is created a moment after its pods.
    transient = re.compile(rf'secret "{names.secret(pod.submission)}" not found|failed to sync \w+ cache')
    events = [event for event in (source.warnings(pod.uid) if source else ()) if not transient.search(event.message)]
    reason, message, _ = pod.waiting or ("", "", 0)
    if reason in _PULL_FAILURES:
        # During a pull back-off, some versions of Kubernetes keep the cause only in an event.
        causes = [message, *(event.message for event in events if event.message.startswith("Failed to pull"))]
        cause = next((text for text in causes if not re.fullmatch(r'Back-off pulling image "[^"]*"', text)), message)
        cause = re.sub(r'^Back-off pulling image "[^"]*": (ErrImagePull: )?', "", cause)
        is_misspelt_host = "no such host" in cause and now - (pod.scheduled_at or now) > _DNS_PATIENCE_SECONDS
        is_refused = bool(_NEVER_PULLS.search(cause)) and not _REGISTRY_IS_BUSY.search(cause)
        hopeless = (is_refused or is_misspelt_host) and not pulled_elsewhere
        return PendingReason(f"the image {pod.image} cannot be pulled: {cause}", hopeless)
    if reason in ("InvalidImageName", "ErrImageNeverPull"):
        return PendingReason(f"the image {pod.image} cannot be used: {message}", hopeless=True)
    if message and not transient.search(message):
        is_overdue = patience is None or now > (pod.scheduled_at or pod.created_at) + patience
        hopeless = is_overdue and bool(_NEVER_CONFIGURES.search(message))
        return PendingReason(f"{pod.replica} cannot start: {message}", hopeless)
    for event in events:
        if event.reason not in ("FailedScheduling", "Unhealthy"):
            return PendingReason(f"{pod.replica} cannot start yet: {event.message}")
    return None
