"""Converts a user's own Kubernetes manifest to a job."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.fields import normalize_key, suggestion, without_empty

FRAMEWORKS = {
    ("kubeflow.org/v1", "PyTorchJob"): "pytorch",
    ("kubeflow.org/v1", "TFJob"): "tensorflow",
    ("kubeflow.org/v1", "MXJob"): "mxnet",
    ("kubeflow.org/v2beta1", "MPIJob"): "mpi",
    ("trainer.kubeflow.org/v1alpha1", "TrainJob"): "pytorch",
    ("kai.alibabacloud.com/v1alpha1", "TrainingJob"): "et",
    ("batch.volcano.sh/v1alpha1", "Job"): "volcano",
    ("sparkoperator.k8s.io/v1beta2", "SparkApplication"): "spark",
}
_KEYS = {normalize_key(key): key for key in ("apiVersion", "kind", "metadata", "spec", "status")}
# Metadata that a manifest saved from a cluster has, but that a new object must not have.
_SERVER_METADATA = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields", "generateName")


def is_manifest(data: Mapping[str, Any]) -> bool:
    return "apiversion" in map(normalize_key, data)


def as_job(data: Mapping[str, Any], subject: str) -> dict[str, Any]:
    for key in data:
        if normalize_key(key) not in _KEYS:
            raise InvalidJobError(f"{subject}: {key}: unknown in a manifest; {suggestion(str(key), _KEYS.values())}")
    manifest = {_KEYS[normalize_key(key)]: value for key, value in data.items()}
    given = (str(manifest["apiVersion"]), str(manifest.get("kind")))
    known = next((pair for pair in FRAMEWORKS if normalize_key(pair) == normalize_key(given)), None)
    if known is None:
        supported = ", ".join(f"{kind} ({version})" for version, kind in FRAMEWORKS)
        raise InvalidJobError(f"{subject}: {given[1]} ({given[0]}) is not a supported kind. They are: {supported}.")
    metadata, spec = manifest.get("metadata") or {}, manifest.get("spec")
    if not isinstance(metadata, Mapping) or not isinstance(spec, Mapping):
        raise InvalidJobError(f"{subject}: a manifest needs a spec, and both that and its metadata must be mappings.")
    kept = {key: value for key, value in metadata.items() if key not in ("name", "namespace", *_SERVER_METADATA)}
    identity = {"name": metadata.get("name") or metadata.get("generateName"), "namespace": metadata.get("namespace")}
    return {
        "kind": FRAMEWORKS[known],
        **without_empty(identity),
        "manifest": {"apiVersion": known[0], "kind": known[1], "metadata": kept, "spec": spec},
    }
