"""Extracts a function and what it uses from the DAG file, so that it can run without Airflow or the DAG."""

from airflow_provider_distjob.builders.shipping.call import ship_actor, ship_function

__all__ = ["ship_actor", "ship_function"]
