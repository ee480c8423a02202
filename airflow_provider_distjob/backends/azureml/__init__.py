"""Runs jobs on Azure Machine Learning."""

from airflow_provider_distjob.backends.azureml.backend import create

__all__ = ["create"]
