"""How each framework's processes find each other. Internal."""

from __future__ import annotations

from airflow_provider_distjob.frameworks import mpi, mxnet, pytorch, ray, spark, tensorflow, volcano
from airflow_provider_distjob.frameworks.api import Wiring

WIRINGS: dict[str, Wiring] = {
    "mpi": mpi,
    "mxnet": mxnet,
    "pytorch": pytorch,
    "ray": ray,
    "spark": spark,
    "tensorflow": tensorflow,
    "volcano": volcano,
}
