"""The triggers, which wait in the triggerer for deferred tasks."""

from airflow_provider_distjob.triggers.capacity import CapacityTrigger
from airflow_provider_distjob.triggers.job import JobTrigger
from airflow_provider_distjob.triggers.scale import ScaleTrigger

__all__ = ["CapacityTrigger", "JobTrigger", "ScaleTrigger"]
