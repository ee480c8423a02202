"""The sensors, which wait for a job or for free capacity."""

from airflow_provider_distjob.sensors.capacity import ClusterCapacitySensor
from airflow_provider_distjob.sensors.job import DistributedJobSensor

__all__ = ["ClusterCapacitySensor", "DistributedJobSensor"]
