"""Kubeflow's PyTorchJob."""

from __future__ import annotations

from airflow_provider_distjob.backends.kubernetes.api import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds.base import (
    Order,
)
from airflow_provider_distjob.backends.kubernetes.kinds.kubeflow import KubeflowJob


class PyTorchJob(KubeflowJob):
    """Ours has only workers, unless the job names a master. With a master it would succeed whatever they did."""

    name = "PyTorchJob"
    resource = Resource("pytorchjobs", "kubeflow.org")
    wirings = frozenset({"pytorch"})
    container = "pytorch"
    specs_key = "pytorchReplicaSpecs"
    replica_types = ("Master", "Worker")

    def own_fields(self, order: Order) -> Object:
        return {"nprocPerNode": str(order.pods[-1][0].processes)}

    def fewest_pods(self, spec: Object) -> int | None:
        fewest: int | None = (spec.get("elasticPolicy") or {}).get("minReplicas")
        return fewest
