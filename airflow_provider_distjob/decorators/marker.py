"""Marks a function as distributed without making it a task."""

from collections.abc import Callable
from typing import Any, TypeVar

from airflow_provider_distjob.spec.config import CONFIG_ATTRIBUTE, DistributedNodeConfig, Framework

_Function = TypeVar("_Function", bound=Callable[..., Any])


def distributed_job(
    framework: Framework | str, num_nodes: int | str, **kwargs: Any
) -> Callable[[_Function], _Function]:
    """Attach a :class:`DistributedNodeConfig` to a function, as its ``distributed_config``.

    The function stays callable. A task that is given it as ``python_callable`` reads the config, and the task's
    own arguments override it.
    """
    config = DistributedNodeConfig(framework, num_nodes, **kwargs)

    def mark(function: _Function) -> _Function:
        setattr(function, CONFIG_ATTRIBUTE, config)
        return function

    return mark
