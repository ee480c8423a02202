"""The arguments of a scale task and of a capacity sensor."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.azureml import Compute
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.fields import MAX_REPLICAS, OptionalReplicaCount, ReplicaCount, Seconds
from airflow_provider_distjob.spec.options import AUTO

JOB_SECONDS = 600
CLUSTER_SECONDS = 1800
NO_WORKERS = "workers is 0, but a job keeps at least 1. To end it, cancel it."


def _workers(value: Any) -> int | str:
    try:
        return AUTO if str(value).strip().lower() == AUTO else fields.whole_number(0, MAX_REPLICAS)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


class ScaleArguments(Value):
    workers: Annotated[Any, PlainValidator(_workers)] = None
    by: Annotated[int, BeforeValidator(fields.whole_number(-MAX_REPLICAS, MAX_REPLICAS))] | None = None
    compute: Compute | None = None
    max_workers: OptionalReplicaCount | None = None
    scale_timeout: Seconds | None = None


class CapacityArguments(Value):
    workers: ReplicaCount = 1
