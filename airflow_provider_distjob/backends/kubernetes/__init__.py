"""Runs jobs on Kubernetes as Indexed Jobs behind a headless Service, which need no controller."""

from airflow_provider_distjob.backends.kubernetes.backend import create

__all__ = ["create"]
