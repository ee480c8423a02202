"""What waits in the triggerer."""

from airflow_provider_distjob.triggers.job import JobTrigger

__all__ = ["JobTrigger"]
