"""The values that describe a job and its state."""

from airflow_provider_distjob.spec.config import DistributedNodeConfig, Framework
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState, JobStatus, ReplicaStatus

__all__ = ["DistributedNodeConfig", "Framework", "JobRef", "JobState", "JobStatus", "ReplicaStatus"]
