"""The tasks that run jobs."""

from airflow_provider_distjob.operators.pool import RayActorPoolOperator
from airflow_provider_distjob.operators.scale import ElasticScaleOperator
from airflow_provider_distjob.operators.training import DistributedTrainingOperator

__all__ = ["DistributedTrainingOperator", "ElasticScaleOperator", "RayActorPoolOperator"]
