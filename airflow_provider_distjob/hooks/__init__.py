"""The hook, for working with jobs from your own code."""

from airflow_provider_distjob.hooks.job import DistJobHook

__all__ = ["DistJobHook"]
