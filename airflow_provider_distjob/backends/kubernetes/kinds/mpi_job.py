"""The MPIJob of Kubeflow's mpi-operator."""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from airflow_provider_distjob.backends.kubernetes.client.api import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds.base import (
    WorkloadInput,
)
from airflow_provider_distjob.backends.kubernetes.kinds.kubeflow import KubeflowKind
from airflow_provider_distjob.spec.fields import MAX_REPLICAS
from airflow_provider_distjob.spec.size import ElasticState


class MPIJobKind(KubeflowKind):
    name = "MPIJob"
    controller = "Kubeflow's mpi-operator"
    resource = Resource("mpijobs", "kubeflow.org", "v2beta1")
    resizes = True
    has_ttl = False  # Its own removes only the launcher.
    specs_key = "mpiReplicaSpecs"
    replica_types = ("Launcher", "Worker")

    def host(self, job: str, role: str, number: int | str) -> str | None:
        return f"{job}-worker-{number}.{job}" if role == "worker" else None

    def own_fields(self, order: WorkloadInput) -> Object:
        return {"slotsPerWorker": order.spec.master_role.processes, "launcherCreationPolicy": "WaitForWorkersReady"}

    def deciding(self, roles: Collection[str]) -> Collection[str]:
        return ("launcher",)

    def fewest_pods(self, spec: Object) -> int | None:
        # With runLauncherAsWorker the workers are numbered from 1, so count them in place of calling them by name.
        return sum(slot.replicas for slot in self.slots(spec))

    def restarts_for_ever(self, spec: Object) -> bool:
        return False  # Its launcher is a Job, which has a limit of its own.

    def elasticity(self, spec: Object) -> tuple[str, ElasticState] | None:
        """Only a launcher that follows the discovery script makes use of a change."""
        workers = sum(slot.replicas for slot in self.slots(spec) if slot.role == "worker")
        follows = re.search(r"discover_hosts|host-discovery-script", json.dumps(spec))
        is_plain = workers and not spec.get("runLauncherAsWorker")
        return ("worker", ElasticState.of(workers, 1, MAX_REPLICAS)) if follows and is_plain else None
