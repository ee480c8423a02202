"""The MPIJob of Kubeflow's mpi-operator."""

from __future__ import annotations

from collections.abc import Collection

from airflow_provider_distjob.backends.kubernetes.api import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds.base import (
    Order,
)
from airflow_provider_distjob.backends.kubernetes.kinds.kubeflow import KubeflowJob


class MPIJob(KubeflowJob):
    name = "MPIJob"
    controller = "Kubeflow's mpi-operator"
    resource = Resource("mpijobs", "kubeflow.org", "v2beta1")
    wirings = frozenset({"mpi"})
    has_ttl = False  # Its own removes only the launcher.
    specs_key = "mpiReplicaSpecs"
    replica_types = ("Launcher", "Worker")

    def host(self, job: str, role: str, number: int | str) -> str | None:
        return f"{job}-worker-{number}.{job}" if role == "worker" else None

    def own_fields(self, order: Order) -> Object:
        return {"slotsPerWorker": order.spec.masters_role.processes, "launcherCreationPolicy": "WaitForWorkersReady"}

    def deciding(self, roles: Collection[str]) -> Collection[str]:
        return ("launcher",)

    def fewest_pods(self, spec: Object) -> int | None:
        # With runLauncherAsWorker the workers are numbered from 1, so count them in place of calling them by name.
        return sum(slot.replicas for slot in self.slots(spec))

    def restarts_for_ever(self, spec: Object) -> bool:
        return False  # Its launcher is a Job, which has a limit of its own.
