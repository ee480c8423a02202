"""Converts a user's own Kubernetes manifest, or a list of them, to a job."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.fields import mappings_in, normalize_key, suggestion, without_empty

# A manifest's framework only names the job's type. A kind that holds any program gets the default.
FRAMEWORKS = {
    ("batch/v1", "Job"): "pytorch",
    ("jobset.x-k8s.io/v1alpha2", "JobSet"): "pytorch",
    ("ray.io/v1", "RayJob"): "ray",
    ("kubeflow.org/v1", "PyTorchJob"): "pytorch",
    ("kubeflow.org/v1", "TFJob"): "tensorflow",
    ("kubeflow.org/v1", "MXJob"): "mxnet",
    ("kubeflow.org/v1", "XGBoostJob"): "pytorch",
    ("kubeflow.org/v1", "JAXJob"): "jax",
    ("kubeflow.org/v1", "PaddleJob"): "pytorch",
    ("kubeflow.org/v1", "MPIJob"): "mpi",
    ("kubeflow.org/v2beta1", "MPIJob"): "mpi",
    ("trainer.kubeflow.org/v1alpha1", "TrainJob"): "pytorch",
    ("kai.alibabacloud.com/v1alpha1", "TrainingJob"): "et",
    ("batch.volcano.sh/v1alpha1", "Job"): "volcano",
    ("sparkoperator.k8s.io/v1beta2", "SparkApplication"): "spark",
    ("sparkoperator.k8s.io/v1beta1", "SparkApplication"): "spark",
}
_JOB_KINDS = {normalize_key(kind): kind for _, kind in FRAMEWORKS}
_SCHEDULES = {"cronjob": "Job", "raycronjob": "RayJob", "scheduledsparkapplication": "SparkApplication"}
_SERVICES = {
    **dict.fromkeys(["deployment", "statefulset", "daemonset", "replicaset"], "Job"),
    **dict.fromkeys(["leaderworkerset", "inferenceservice", "notebook"], "JobSet"),
    **dict.fromkeys(["raycluster", "rayservice"], "RayJob"),
    "sparkconnect": "SparkApplication",
}
_KEYS = {normalize_key(key): key for key in ("apiVersion", "kind", "metadata", "spec", "status")}
# Metadata that a manifest saved from a cluster has, but that a new object must not have.
_SERVER_METADATA = (
    *("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields", "selfLink", "ownerReferences"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
)
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def is_manifest(data: Mapping[str, Any]) -> bool:
    return "apiversion" in map(normalize_key, data)


def as_job(data: Mapping[str, Any], subject: str) -> dict[str, Any]:
    objects = _objects_of(data, subject)
    manifest = _the_job(objects, subject)
    for key in manifest:
        if key not in _KEYS.values():
            raise InvalidJobError(f"{subject}: {key}: unknown in a manifest; {suggestion(key, _KEYS.values())}")
    if not isinstance(manifest.get("spec"), Mapping):
        raise InvalidJobError(f"{subject}: a manifest needs a spec, which must be a mapping.")
    api_version, kind = _supported_kind(manifest, subject)
    metadata = dict(manifest["metadata"])
    name, prefix, namespace = (metadata.pop(key, None) for key in ("name", "generateName", "namespace"))
    companions = [one for one in objects if one is not manifest]
    for one in companions:
        if not one["metadata"].get("name"):
            raise InvalidJobError(f"{subject}: its {one['kind']} has no metadata.name, by which to find it. Give one.")
    return {
        "kind": FRAMEWORKS[api_version, kind],
        **without_empty({"name": name or prefix, "namespace": namespace, "companions": companions}),
        "manifest": {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": manifest["spec"]},
    }


def _objects_of(data: Any, subject: str) -> list[dict[str, Any]]:
    """The objects of a manifest or a ``List``, without what a cluster adds to those that it has stored."""
    item = {_KEYS.get(normalize_key(key), str(key)): data[key] for key in data} if isinstance(data, Mapping) else {}
    if not (item.get("apiVersion") and item.get("kind")):
        raise InvalidJobError(f"{subject}: every Kubernetes object needs an apiVersion and a kind.")
    if normalize_key(item["kind"]).endswith("list") and isinstance(item.get("items"), list):
        return [one for listed in item["items"] for one in _objects_of(listed, subject)]
    if not isinstance(metadata := item.get("metadata") or {}, Mapping):
        raise InvalidJobError(f"{subject}: the metadata of its {item['kind']} must be a mapping.")
    _check_marks(item, f"{subject}: in its {item['kind']}")
    is_helm_test = "test" in str((metadata.get("annotations") or {}).get("helm.sh/hook"))
    # A Pod with an owner is one of an earlier run, and would do the work a second time.
    if item["kind"] == "Pod" and (is_helm_test or metadata.get("ownerReferences")):
        return []
    return [_as_new(item, metadata)]


def _as_new(item: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    new = {**_without(item, "status"), "metadata": _without(metadata, *_SERVER_METADATA)}
    if _LAST_APPLIED in (metadata.get("annotations") or {}):
        # It repeats the whole object, with a Secret's values.
        new["metadata"]["annotations"] = _without(metadata["annotations"], _LAST_APPLIED)
    if metadata.get("uid"):
        new["metadata"].pop("finalizers", None)
        if item["kind"] == "Service" and (item.get("spec") or {}).get("clusterIP") not in (None, "None"):
            new["spec"] = _without(item["spec"], "clusterIP", "clusterIPs")
    return new


def _without(fields: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def _check_marks(value: Any, subject: str) -> None:
    """Labels and annotations are added to before the API server has had a chance to check them."""
    for metadata in (part.get("metadata") for part in mappings_in(value)):
        for key in ("labels", "annotations"):
            if isinstance(metadata, Mapping) and not isinstance(metadata.get(key) or {}, Mapping):
                raise InvalidJobError(f"{subject}, metadata.{key} must be a mapping, with one `name: value` a line.")


def _the_job(objects: Sequence[dict[str, Any]], subject: str) -> dict[str, Any]:
    for one in objects:
        if inner := _SCHEDULES.get(normalize_key(one["kind"])):
            raise InvalidJobError(
                f"{subject}: {_title(one)} is a schedule, not one job. Give the DAG that schedule, and save the "
                f"template inside it as a {inner}."
            )
    jobs = [one for one in objects if normalize_key(one["kind"]) in _JOB_KINDS]
    if len(jobs) > 1:
        raise InvalidJobError(
            f"{subject} holds {len(jobs)} jobs: {', '.join(map(_title, jobs[:10]))}. A task runs one, so give each "
            "a file and a task of its own."
        )
    if jobs:
        return jobs[0]
    for one in objects:
        if instead := _SERVICES.get(normalize_key(one["kind"])):
            raise InvalidJobError(
                f"{subject}: {_title(one)} is a service, which never ends, and a task waits for a job that does. "
                f"Deploy it with kubectl, or describe the work as a {instead}."
            )
        if normalize_key(one["kind"]) == "pod":
            raise InvalidJobError(f"{subject}: {_title(one)} is not a job. Make it the spec.template of a Job.")
        if normalize_key(one["kind"]) == "kustomization":
            raise InvalidJobError(f"{subject} is a Kustomization. Give the task the output of `kustomize build`.")
    raise InvalidJobError(
        f"{subject} holds {', '.join(map(_title, objects[:10])) or 'nothing'}, and no job of a supported kind. Add "
        f"one of these, or apply the file with kubectl: {', '.join(_JOB_KINDS.values())}."
    )


def _supported_kind(manifest: Mapping[str, Any], subject: str) -> tuple[str, str]:
    kind = _JOB_KINDS[normalize_key(manifest["kind"])]
    versions = [version for version, known in FRAMEWORKS if known == kind]
    for version in versions:
        if normalize_key(version) == normalize_key(manifest["apiVersion"]):
            return version, kind
    raise InvalidJobError(
        f"{subject}: {_title(manifest)} has the apiVersion {manifest['apiVersion']}, which is not supported. "
        f"Convert it to {' or '.join(versions)}."
    )


def _title(item: Mapping[str, Any]) -> str:
    name = item["metadata"].get("name") or item["metadata"].get("generateName")
    return f"the {item['kind']} {name}" if name else f"a {item['kind']}"
