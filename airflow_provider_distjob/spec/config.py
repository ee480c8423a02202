"""Which framework a job uses, and on how many nodes."""

import enum
import json
from dataclasses import dataclass
from typing import Any, Self

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.fields import suggestion
from airflow_provider_distjob.spec.options import ProcessCount, WorkerCount

CONFIG_ATTRIBUTE = "distributed_config"
"""Where the `distributed_job` marker leaves its config on a function."""


class Framework(enum.StrEnum):
    """The frameworks that a job can use. ``Framework("PyTorch")`` takes any letter case."""

    PYTORCH = "pytorch"
    TENSORFLOW = "tensorflow"
    MXNET = "mxnet"
    MPI = "mpi"
    HOROVOD = "horovod"
    DEEPSPEED = "deepspeed"
    ET = "et"
    SPARK = "spark"
    VOLCANO = "volcano"
    RAY = "ray"
    JAX = "jax"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((member for member in cls if member.value == str(value).strip().lower()), None)


def framework_named(value: Any, field: str = "framework") -> Framework:
    try:
        return Framework(value)
    except ValueError:
        hint = suggestion(str(value).lower(), [member.value for member in Framework])
        raise InvalidJobError(f"{field} is {value!r}, which is no known framework; {hint}") from None


class _Counts(Value):
    num_nodes: WorkerCount
    processes_per_node: ProcessCount


@dataclass(frozen=True, repr=False)
class DistributedNodeConfig:
    """How a function is spread over nodes. ``str`` and ``repr`` give JSON.

    :param framework: a :class:`Framework`, or its name in any letter case.
    :param num_nodes: the number of nodes, the master included; or Jinja, or ``"params:a.b"``.
    :param processes_per_node: by default one per GPU, else 1.
    """

    framework: Framework | str
    num_nodes: int | str
    processes_per_node: int | str | None = None

    def __post_init__(self) -> None:
        counts = {"num_nodes": self.num_nodes, "processes_per_node": self.processes_per_node}
        valid, problems = check_options(_Counts, counts, rendered=False)
        refuse("DistributedNodeConfig", problems)
        for name, value in {"framework": framework_named(self.framework), **valid}.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return json.dumps(vars(self), default=str)
