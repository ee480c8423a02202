"""Ways to describe a job: fluent builders, dicts and files."""

from airflow_provider_distjob.builders.job import Job
from airflow_provider_distjob.builders.launched import (
    DeepSpeedJobBuilder,
    ETJobBuilder,
    HorovodJobBuilder,
    MPIJobBuilder,
)
from airflow_provider_distjob.builders.loading import load_job
from airflow_provider_distjob.builders.mxnet import MXJob, Replica, SchedulingPolicy
from airflow_provider_distjob.builders.pytorch import PyTorchJobBuilder
from airflow_provider_distjob.builders.scaling import ScaleInETJobBuilder, ScaleOutETJobBuilder
from airflow_provider_distjob.builders.spark import SparkJobBuilder
from airflow_provider_distjob.builders.tensorflow import TFJobBuilder
from airflow_provider_distjob.builders.volcano import VolcanoJobBuilder

__all__ = [
    "DeepSpeedJobBuilder",
    "ETJobBuilder",
    "HorovodJobBuilder",
    "Job",
    "MPIJobBuilder",
    "MXJob",
    "PyTorchJobBuilder",
    "Replica",
    "ScaleInETJobBuilder",
    "ScaleOutETJobBuilder",
    "SchedulingPolicy",
    "SparkJobBuilder",
    "TFJobBuilder",
    "VolcanoJobBuilder",
    "load_job",
]
