"""The names, labels and annotations by which a job's objects are found."""

from __future__ import annotations

import re

from airflow_provider_distjob.spec.ref import JobRef, digest

CONTAINER = "main"

MANAGED_BY = ("app.kubernetes.io/managed-by", "airflow-provider-distjob")
JOB_LABEL = "distjob/job"
ROLE_LABEL = "distjob/role"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
KUEUE_LABEL = "kueue.x-k8s.io/queue-name"

RECORD_ANNOTATION = "distjob/record"
STOP_ANNOTATION = "distjob/stop"

ALL_JOBS = "=".join(MANAGED_BY)


def selector(submission: str) -> str:
    return f"{JOB_LABEL}={submission}"


def role_job(ref: JobRef, role: str) -> str:
    return f"{ref.submission}-{role}"


def host(ref: JobRef, role: str, number: int | str) -> str:
    return f"{role_job(ref, role)}-{number}.{ref.submission}"


def label_value(text: str) -> str:
    """The text itself where Kubernetes allows it; else what can stay of it, and a hash."""
    kept = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[:63].strip("_.-")
    return kept if kept == text else f"{kept[:52]}-{digest(text)}".lstrip("-")
