"""Runs jobs on a Ray cluster, through its HTTP job API."""

from airflow_provider_distjob.backends.ray.backend import create

__all__ = ["create"]
