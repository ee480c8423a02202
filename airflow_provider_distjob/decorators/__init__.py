"""Functions as distributed jobs. ``@task.distributed_job`` needs no import."""

from airflow_provider_distjob.decorators.marker import distributed_job
from airflow_provider_distjob.decorators.task import distributed_job_task

__all__ = ["distributed_job", "distributed_job_task"]
