"""Runs jobs as processes on this machine."""

from airflow_provider_distjob.backends.local.backend import create

__all__ = ["create"]
