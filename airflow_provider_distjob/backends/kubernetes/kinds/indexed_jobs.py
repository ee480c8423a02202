"""An Indexed Job for each role, behind one headless Service. It needs no controller."""

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.rest import JOBS, Object
from airflow_provider_distjob.backends.kubernetes.kinds.base import ResourceKind, Workload, WorkloadInput
from airflow_provider_distjob.backends.kubernetes.status.views import JobView
from airflow_provider_distjob.runtime.protocol import exit_codes
from airflow_provider_distjob.spec.fields import without_empty

_LONGEST_LEAD_SECONDS = 30 * 24 * 60 * 60
_MOST_REPLACEMENTS = 100
"""How often a replaceable worker may be killed. Evictions and deletions do not count."""


class IndexedJobKind(ResourceKind):
    name = "Job"
    resource = JOBS
    resizes = True
    heals = True

    def workloads(self, job: WorkloadInput) -> list[Workload]:
        workloads = [
            Workload(f"{job.name}-{role.name}", _job(job, role.replicas, template), role.name)
            for role, template in job.pods
        ]
        if job.spec.definition.has_replaceable_workers:
            for workload in workloads[1:]:
                del workload.spec["backoffLimit"]
                workload.spec.update(_replacing_lost_pods(_MOST_REPLACEMENTS))
        elif job.spec.size:
            # No one pod of an elastic job may fail the Job by failing, or keep it open by being pending.
            for workload in workloads:
                del workload.spec["backoffLimit"]
                workload.spec.update(_replacing_lost_pods(job.spec.max_preemptions))
            workloads[0].spec["successPolicy"] = {"rules": [{"succeededIndexes": "0"}]}
        # The first Job owns the others and deletes them when it expires, so it must outlast any that are still working.
        ttl = job.ttl if job.spec.has_one_deciding_role else max(job.ttl, _LONGEST_LEAD_SECONDS)
        workloads[0].spec["ttlSecondsAfterFinished"] = ttl
        return workloads

    def scaled(self, spec: Object, role: str, replicas: int) -> Object:
        return {"completions": replicas, "parallelism": replicas}

    def is_kind_of(self, item: Object) -> bool:
        return names.ROLE_LABEL in item["metadata"].get("labels", {})

    def view(self, item: Object) -> JobView:
        return JobView.of(item)


def _replacing_lost_pods(max_preemptions: int) -> Object:
    """The pods' agents count the losses. The limit here only ends a pod that keeps being killed before it joins."""

    def on_exit(action: str, operator: str, *codes: int) -> Object:
        return {
            "action": action,
            "onExitCodes": {"containerName": names.CONTAINER, "operator": operator, "values": list(codes)},
        }

    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        on_exit("Ignore", "In", exit_codes.STOPPED),
        on_exit("FailIndex", "NotIn", *exit_codes.KILLED),
    ]
    return {"backoffLimitPerIndex": max_preemptions + 1, "podFailurePolicy": {"rules": rules}}


def _job(job: WorkloadInput, replicas: int, template: Object) -> Object:
    return {
        "completionMode": "Indexed",
        "completions": replicas,
        "parallelism": replicas,
        # A restarted pod could not rejoin its peers.
        "backoffLimit": 0,
        # This rule makes the Job record an eviction, so that it can still be seen when the evicted pod is gone.
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "template": template,
        **without_empty({"activeDeadlineSeconds": job.deadline, "suspend": job.waits_for_kueue}),
    }
