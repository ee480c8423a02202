"""The kinds of job: each one's options, and the roles that they come to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.config import Framework, framework_named
from airflow_provider_distjob.spec.fields import amount
from airflow_provider_distjob.spec.job import Role
from airflow_provider_distjob.spec.options import AUTO, TrainingOptions


class Kind(NamedTuple):
    framework: Framework
    options: type[TrainingOptions]
    roles: Callable[[TrainingOptions], tuple[Role, ...]]


def _workers(options: TrainingOptions) -> tuple[Role, ...]:
    processes = options.processes_per_node
    if processes == AUTO:
        # The node's own share, never the cores of the machine that it lands on.
        processes = options.gpu_count or int(amount(options.cpu or "1"))
    worker = Role(
        name="worker",
        replicas=int(options.worker_count),
        processes=int(processes or options.gpu_count or 1),
        image=options.image,
        cpu=options.cpu,
        memory=options.memory,
        gpu_count=options.gpu_count,
    )
    return (worker,)


_KINDS = {kind.framework: kind for kind in [Kind(Framework.PYTORCH, TrainingOptions, _workers)]}


def kind_named(name: Any, field: str = "kind") -> Kind:
    """Takes ``pytorch``, ``PyTorchJob`` and the like."""
    framework = framework_named(str(name).strip().lower().removesuffix("job"), field)
    if framework not in _KINDS:
        available = ", ".join(known.value for known in _KINDS)
        raise InvalidJobError(f"{field} is {str(name)!r}, which this release cannot run. It runs: {available}.")
    return _KINDS[framework]
