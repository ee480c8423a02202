"""Kubeflow's TFJob."""

from collections.abc import Collection

from airflow_provider_distjob.backends.kubernetes.client.rest import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds.base import WorkloadInput
from airflow_provider_distjob.backends.kubernetes.kinds.kubeflow import KubeflowKind


class TFJobKind(KubeflowKind):
    name = "TFJob"
    resource = Resource("tfjobs", "kubeflow.org")
    container = "tensorflow"
    specs_key = "tfReplicaSpecs"
    replica_types = ("Chief", "Master", "Worker", "PS", "Evaluator")
    port_name = "tfjob-port"

    def extra_fields(self, job: WorkloadInput) -> Object:
        return {"successPolicy": "AllWorkers"}

    def deciding(self, roles: Collection[str]) -> Collection[str]:
        chiefs = {"chief", "master"} & {*roles}
        return chiefs if chiefs and "ps" in roles else {*chiefs, "worker"}
