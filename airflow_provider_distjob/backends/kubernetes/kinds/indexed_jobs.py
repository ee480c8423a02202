"""An Indexed Job for each role, behind one headless Service. It needs no controller."""

from __future__ import annotations

from airflow_provider_distjob.backends.kubernetes.client.api import JOBS, Object
from airflow_provider_distjob.backends.kubernetes.kinds.base import ResourceKind, Workload, WorkloadInput
from airflow_provider_distjob.backends.kubernetes.status.views import JobView
from airflow_provider_distjob.spec.fields import without_empty

_LONGEST_LEAD_SECONDS = 30 * 24 * 60 * 60


class IndexedJobKind(ResourceKind):
    name = "Job"
    resource = JOBS
    resizes = True

    def workloads(self, order: WorkloadInput) -> list[Workload]:
        workloads = [
            Workload(f"{order.name}-{role.name}", _job(order, role.replicas, template), role.name)
            for role, template in order.pods
        ]
        if order.spec.size:
            # A new pod that fails must not fail the Job, and one that is still to come must not hold it up.
            for workload in workloads:
                workload.spec["backoffLimitPerIndex"] = workload.spec.pop("backoffLimit")
            workloads[0].spec["successPolicy"] = {"rules": [{"succeededIndexes": "0"}]}
        # The first Job takes the others with it when it expires, so it must outlast any that are still working.
        may_finish_first = sum(role.decides for role, _ in order.pods) > 1
        workloads[0].spec["ttlSecondsAfterFinished"] = max(order.ttl, may_finish_first * _LONGEST_LEAD_SECONDS)
        return workloads

    def scaled(self, spec: Object, role: str, replicas: int) -> Object:
        return {"completions": replicas, "parallelism": replicas}

    def view(self, item: Object) -> JobView:
        return JobView.of(item)


def _job(order: WorkloadInput, replicas: int, template: Object) -> Object:
    return {
        "completionMode": "Indexed",
        "completions": replicas,
        "parallelism": replicas,
        # One pod cannot rejoin its peers, so nothing is restarted alone.
        "backoffLimit": 0,
        # The Job then records an eviction, which outlives the evicted pod.
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "template": template,
        **without_empty({"activeDeadlineSeconds": order.deadline, "suspend": order.waits_for_kueue}),
    }
