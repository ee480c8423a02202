"""Implements the decorator ``@task.distributed_job``."""

from collections.abc import Callable, Sequence
from typing import Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_provider_distjob.operators import DistributedTrainingOperator


class _DecoratedTrainingOperator(DecoratedOperator, DistributedTrainingOperator):  # type: ignore[misc]
    custom_operator_name = "@task.distributed_job"
    template_fields: Sequence[str] = DistributedTrainingOperator.template_fields
    template_fields_renderers = DistributedTrainingOperator.template_fields_renderers

    def __init__(self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any) -> None:
        call = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=call, **call, **kwargs)


def distributed_job_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> TaskDecorator:
    """Run the function on every rank of a job; rank 0's value becomes the XCom.

    It takes the arguments of :class:`DistributedTrainingOperator`.
    """
    return task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=_DecoratedTrainingOperator,
        **kwargs,
    )
