"""Cuts a function out of its file, with what it uses, so that it runs where neither Airflow nor the DAG is."""

from airflow_provider_distjob.builders.shipping.call import ship_actor, ship_function

__all__ = ["ship_actor", "ship_function"]
