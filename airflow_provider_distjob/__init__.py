"""Distributed training jobs as Apache Airflow tasks."""

# This file ships with every job, so it imports nothing.
__version__ = "0.2.0"

__all__ = ["__version__"]
