"""Volcano's Job, which holds the roles of any framework as its tasks."""

from __future__ import annotations

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.api import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds.base import (
    ControllerStatus,
    CustomResourceKind,
    RoleTemplate,
    WorkloadInput,
    template_slot,
)
from airflow_provider_distjob.backends.kubernetes.status.views import Condition, time_of
from airflow_provider_distjob.spec.fields import MAX_REPLICAS, without_empty
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import ElasticState


class VolcanoJobKind(CustomResourceKind):
    name = "VolcanoJob"
    api_kind = "Job"
    controller = "Volcano"
    resource = Resource("jobs", "batch.volcano.sh", "v1alpha1")
    resizes = True
    index_field = f"metadata.labels['{names.VOLCANO_INDEX_LABEL}']"
    takes_kueue = has_deadline = False

    def is_volcano_gang(self, spec: JobSpec) -> bool:
        return True

    def spec(self, order: WorkloadInput) -> Object:
        options = order.spec.options
        tasks = [{"name": role.name, "replicas": role.replicas, "template": template} for role, template in order.pods]
        for task, (role, template) in zip(tasks, order.pods, strict=True):
            if role.port:
                port = {"name": "job-port", "containerPort": role.port}
                template["spec"]["containers"][0].setdefault("ports", []).append(port)
            if options.min_available:
                task["minAvailable"] = 0  # Else each task's own minimum is all of its pods.
            if role.decides and sum(one.decides for one, _ in order.pods) == 1:
                task["policies"] = [{"event": "TaskCompleted", "action": "CompleteJob"}]
        return {
            "schedulerName": options.scheduler_name or names.VOLCANO,
            "queue": options.queue or "default",
            "minAvailable": order.gang_size,
            "ttlSecondsAfterFinished": order.ttl,
            "plugins": {"env": [], "svc": []},
            # Without this it waits for every pod to end, and a few good ones hide the failures. It would take a
            # resize for either event, and the nodes of an elastic job end each other.
            "policies": [] if order.spec.size else [{"events": ["PodFailed", "PodEvicted"], "action": "TerminateJob"}],
            "tasks": tasks,
            **without_empty({"priorityClassName": options.priority}),
        }

    def slots(self, spec: Object) -> list[RoleTemplate]:
        ends_job = [
            any("CompleteJob" in policy.values() for policy in task.get("policies") or ()) for task in spec["tasks"]
        ]
        return [
            template_slot(task.get("name", f"default{number}"), task, decides=ends_job[number] or not any(ends_job))
            for number, task in enumerate(spec["tasks"])
        ]

    def elasticity(self, spec: Object) -> tuple[str, ElasticState] | None:
        slots = self.slots(spec)
        growing = next((slot for slot in slots if slot.role == "worker"), slots[-1])
        return (growing.role, ElasticState.of(growing.replicas, 1, MAX_REPLICAS)) if growing.replicas else None

    def scaled(self, spec: Object, role: str, replicas: int) -> Object:
        """No minimum may be above the replicas, so those come down in the same patch."""
        tasks = [
            {**task, "replicas": replicas, "minAvailable": min(replicas, task.get("minAvailable", replicas))}
            if slot.role == role
            else task
            for task, slot in zip(spec["tasks"], self.slots(spec), strict=True)
        ]
        total = sum(task.get("replicas", 1) for task in tasks)
        return {"tasks": tasks, "minAvailable": min(total, spec.get("minAvailable", total))}

    def fewest_pods(self, spec: Object) -> int | None:
        fewest: int | None = spec.get("minAvailable")
        return fewest

    def restarts_for_ever(self, spec: Object) -> bool:
        return any(task["template"]["spec"].get("restartPolicy") != "Never" for task in spec["tasks"])

    def read(self, item: Object) -> ControllerStatus:
        state = (item.get("status") or {}).get("state") or {}
        phase, message = state.get("phase", ""), state.get("message", "")
        word = Condition(phase, message or f"it is {phase}", time_of(state.get("lastTransitionTime")) or 0)
        queue = item["spec"].get("queue", "default")
        return ControllerStatus(
            word if phase == "Completed" else None,
            word if phase in ("Failed", "Terminated", "Aborted") else None,
            note=(message or f"its gang is pending in the Volcano queue {queue}") if phase == "Pending" else "",
        )
