"""The tasks that wait."""

from airflow_provider_distjob.sensors.capacity import ClusterCapacitySensor
from airflow_provider_distjob.sensors.job import DistributedJobSensor

__all__ = ["ClusterCapacitySensor", "DistributedJobSensor"]
