"""Ways to describe a job: fluent builders, dicts and files."""

from airflow_provider_distjob.builders.job import Job
from airflow_provider_distjob.builders.loading import load_job
from airflow_provider_distjob.builders.pytorch import PyTorchJobBuilder

__all__ = ["Job", "PyTorchJobBuilder", "load_job"]
