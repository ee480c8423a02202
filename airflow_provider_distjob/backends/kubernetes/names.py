"""The names, labels and annotations by which a job's objects are found."""

import re

from airflow_provider_distjob.spec.ref import digest

CONTAINER = "main"
SCRATCH = "/distjob/scratch"
FILES = "/distjob/files"
VOLCANO = "volcano"
NVIDIA_GPU = "nvidia.com/gpu"

MANAGED_BY = ("app.kubernetes.io/managed-by", "airflow-provider-distjob")
JOB_LABEL = "distjob/job"
ROLE_LABEL = "distjob/role"
DECIDES_LABEL = "distjob/decides"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
FAILURE_ANNOTATIONS = tuple(f"batch.kubernetes.io/job-index-{kind}failure-count" for kind in ("", "ignored-"))
"""Together they count the pods that have had this pod's index before."""
KUBEFLOW_INDEX_LABEL = "training.kubeflow.org/replica-index"
VOLCANO_INDEX_LABEL = "volcano.sh/task-index"
ET_INDEX_LABEL = "replica-index"
SPARK_EXECUTOR_LABEL = "spark-exec-id"
JOBSET_INDEX_LABEL = "jobset.sigs.k8s.io/job-index"
KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
COMPANION_LABEL = "distjob/companion"
BATCH_JOB_LABEL = "job-name"

CONTAINER_ANNOTATION = "distjob/container"
PODS_PER_JOB_ANNOTATION = "distjob/pods-per-job"
UNNUMBERED_ANNOTATION = "distjob/unnumbered"
COMPANION_USER_PREFIX = "used-by.distjob/"
RECORD_ANNOTATION = "distjob/record"
SIZE_ANNOTATION = "distjob/size"
STOP_ANNOTATION = "distjob/stop"
VETO_ANNOTATION = "distjob/veto"

ALL_JOBS = JOB_LABEL
"""Selects whatever has this label. A manifest may have its own value for managed-by."""

UNLABELLED_ROLE = "submitter"
"""The role of a pod that a manifest has no template for, so that it cannot be given our labels. KubeRay makes one."""


def selector(submission: str) -> str:
    return f"{JOB_LABEL}={submission}"


def unlabelled_selector(submission: str = "") -> str:
    """Selects the pods of a Job that a controller has named after the job, or else of every Job that is not ours."""
    return f"{BATCH_JOB_LABEL}{submission and '='}{submission},!{JOB_LABEL}"


def pod_group(submission: str, *, has_controller: bool) -> str:
    """A controller may make a PodGroup of its own, with the job's name."""
    return f"{submission}-gang" if has_controller else submission


def is_device(resource: str) -> bool:
    """Whether a resource is one that a device plugin offers, which Kubernetes calls an extended resource."""
    return "/" in resource and "kubernetes.io/" not in resource


def secret(submission: str) -> str:
    """The name of the job's Secret. It has a suffix because some controllers make a Secret with the job's name."""
    return f"{submission}-files"


def ready_deciders(submission: str) -> str:
    return f"{submission}-working"


def escaped(text: str) -> str:
    """Escape text for a command or a variable, in which Kubernetes would expand ``$(NAME)``."""
    return text.replace("$", "$$")


def label_value(text: str) -> str:
    """Make text a valid label value. Text that has to be changed gets a hash, so that it stays distinct."""
    kept = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:63].strip("_.-")
    return kept if kept == text else f"{kept[:52]}-{digest(text)}".lstrip("-")
