"""Kubeflow's PyTorchJob."""

from airflow_provider_distjob.backends.kubernetes.client.rest import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds.base import WorkloadInput
from airflow_provider_distjob.backends.kubernetes.kinds.kubeflow import KubeflowKind
from airflow_provider_distjob.spec.size import ElasticState


class PyTorchJobKind(KubeflowKind):
    """We render only workers unless the job names a master, because a master's success hides the workers' failures."""

    name = "PyTorchJob"
    resource = Resource("pytorchjobs", "kubeflow.org")
    resizes = sets_node_rank = True
    container = "pytorch"
    min_pods_field = "elasticPolicy.minReplicas"
    specs_key = "pytorchReplicaSpecs"
    replica_types = ("Master", "Worker")

    def extra_fields(self, job: WorkloadInput) -> Object:
        return {"nprocPerNode": str(job.pods[-1][0].processes)}

    def elasticity(self, spec: Object) -> tuple[str, ElasticState] | None:
        policy, counts = spec.get("elasticPolicy"), {entry.role: entry.replicas for entry in self.replica_specs(spec)}
        # If the policy has metrics, an autoscaler controls the replicas.
        if not policy or policy.get("metrics") or not counts.get("worker"):
            return None
        total = sum(counts.values())
        min_nodes = max(policy.get("minReplicas") or total, counts.get("master", 0) + 1)
        return "worker", ElasticState.of(total, min_nodes, policy.get("maxReplicas") or total)
