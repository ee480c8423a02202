"""Ways to describe a job: fluent builders, dicts and files."""

from airflow_provider_distjob.builders.framework_builders import (
    DeepSpeedJobBuilder,
    ETJobBuilder,
    HorovodJobBuilder,
    MPIJobBuilder,
    PyTorchJobBuilder,
    SparkJobBuilder,
    TFJobBuilder,
    VolcanoJobBuilder,
)
from airflow_provider_distjob.builders.job import Job
from airflow_provider_distjob.builders.loading import load_job
from airflow_provider_distjob.builders.mxnet import MXJob, Replica, SchedulingPolicy
from airflow_provider_distjob.builders.scaling import ScaleInETJobBuilder, ScaleOutETJobBuilder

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
