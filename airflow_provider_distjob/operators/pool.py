"""The task that maps a class or a function over items, on a pool of Ray actors."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow.sdk import Context

from airflow_provider_distjob._airflow.conn_id_list import entries_of
from airflow_provider_distjob._airflow.non_retryable import no_retry_if_invalid
from airflow_provider_distjob._airflow.settings import TaskSettings, check_arguments
from airflow_provider_distjob.builders.base import Duration, Items, Number, Quantity, Switch, Table, Text
from airflow_provider_distjob.builders.job import split_kind
from airflow_provider_distjob.builders.kinds import kind_named
from airflow_provider_distjob.builders.requirements import project_folder
from airflow_provider_distjob.builders.shipping import ship_actor
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.operators.base import JobOperator
from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.spec.checking import is_template, refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.options import ordered_sizes
from airflow_provider_distjob.spec.pool import PoolOptions

_SHORTCUTS = ("envs", "secret_envs", "requirements", "runtime_env", "num_nodes", "image")
_COLUMN_BATCH_SIZE = 1024


class RayActorPoolOperator(JobOperator):
    """Calls ``actor`` for each item, on as many Ray actors as fit, and returns the results in the items' order.

    The pool is a job like any other, so it also takes the arguments of ``DistributedTrainingOperator`` from ``code``,
    ``requirements``, ``python``, ``envs`` and ``secret_envs``, and from ``conn_id`` on. With no connection it runs on
    a private Ray, and on Kubernetes it starts a Ray cluster of its own.

    :param actor: a class, built once in each actor and then called; or a function. It is shipped as source.
    :param actor_kwargs: for the class's constructor, or for each call of the function, as JSON.
    :param items: a list of JSON values, or a file, a folder or a glob of Parquet, CSV or JSON Lines, whose rows are the
        items. It is a path on the driver's machine, or a URL such as ``s3://conn_id@bucket/texts/*.parquet``.
    :param items_format: ``"parquet"``, ``"csv"`` or ``"jsonl"``, where the files' extensions do not say.
    :param columns: the columns to read. By default all.
    :param column_types: for a CSV, the types of columns that are not what their cells suggest, such as
        ``{"version": "text"}``.
    :param batch_size: call it with batches of this many items, for which it returns as many results.
    :param batch_format: what a batch is: ``"rows"`` (default) for a list, ``"arrow"`` for a ``pyarrow.Table``,
        ``"pandas"`` for a ``DataFrame``, or ``"numpy"`` for a dict of arrays. With the last three, ``batch_size`` is by
        default 1024, and the result may be any of them.
    :param cpus: cores for each actor. Default 1.
    :param gpus: GPUs for each actor: a share of one, or a whole number. Default 0.
    :param memory: memory for each actor, such as ``"4Gi"``.
    :param num_workers: the number of actors to aim for. By default as many as fit.
    :param num_workers_per_node: the same, for each node.
    :param min_workers: the fewest actors with which to start. Default 1.
    :param max_workers: the most actors. Those that do not fit wait, so that an autoscaler sees the demand.
    :param reserved_cpus: cores to leave free for other work.
    :param reserved_gpus: GPUs to leave free.
    :param ignore_head_node: put no actor on Ray's head.
    :param resource_timeout: the longest wait for ``min_workers`` actors to find a place. Default 600 s.
    :param max_item_retries: how often an item runs again after it raises, times out or kills its actor. Default 2.
    :param item_timeout: the longest that one call may take.
    :param on_error: ``"fail"`` (default), or ``"collect"`` to give ``{"error": ..., "index": ...}`` as its result.
    :param output_path: write the results there, and return ``{"output_path", "count"}``. It is one file, or a folder
        of parts if it ends with ``/``.
    :param output_format: ``"parquet"``, ``"csv"`` or ``"jsonl"``. By default as the extension says, or as the input is.
    :param num_nodes: on Kubernetes, the number of worker nodes. Default 1.
    :param image: on Kubernetes, the container image.
    :param job: a dict of further job options, such as a node's ``cpu``, ``memory`` and ``gpu_count``, or ``namespace``.
    :param runtime_env: Ray's runtime environment, such as ``{"pip": ["torch"]}``.
    """

    template_fields: Sequence[str] = (
        *("actor_kwargs", "runtime_env", "num_nodes", "image", "job", *PoolOptions.model_fields),
        *JobOperator.template_fields,
    )
    shallow_copy_attrs: Sequence[str] = ("actor", "items")
    template_fields_renderers = {"job": "json"}
    ui_color = "#dff3e4"

    def __init__(
        self,
        *,
        actor: Callable[..., Any],
        items: Items | os.PathLike[str],
        actor_kwargs: Table | None = None,
        batch_size: Number | None = None,
        cpus: Quantity | None = None,
        gpus: Quantity | None = None,
        memory: Text | None = None,
        num_workers: Number | None = None,
        num_workers_per_node: Quantity | None = None,
        min_workers: Number | None = None,
        max_workers: Number | None = None,
        reserved_cpus: Quantity | None = None,
        reserved_gpus: Quantity | None = None,
        ignore_head_node: Switch | None = None,
        resource_timeout: Duration | None = None,
        max_item_retries: Number | None = None,
        item_timeout: Duration | None = None,
        on_error: Text | None = None,
        output_path: Text | os.PathLike[str] | None = None,
        runtime_env: Table | None = None,
        items_format: Text | None = None,
        columns: Items | None = None,
        column_types: Table | None = None,
        batch_format: Text | None = None,
        output_format: Text | None = None,
        num_nodes: Number | None = None,
        image: Text | None = None,
        job: Table | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.actor = actor
        self.items = items
        self.actor_kwargs: Any = actor_kwargs
        self.batch_size = batch_size
        self.cpus = cpus
        self.gpus = gpus
        self.memory = memory
        self.num_workers = num_workers
        self.num_workers_per_node = num_workers_per_node
        self.min_workers = min_workers
        self.max_workers = max_workers
        self.reserved_cpus = reserved_cpus
        self.reserved_gpus = reserved_gpus
        self.ignore_head_node = ignore_head_node
        self.resource_timeout = resource_timeout
        self.max_item_retries = max_item_retries
        self.item_timeout = item_timeout
        self.on_error = on_error
        self.output_path = output_path
        self.runtime_env = runtime_env
        self.items_format = items_format
        self.columns = columns
        self.column_types = column_types
        self.batch_format = batch_format
        self.output_format = output_format
        self.num_nodes = num_nodes
        self.image = image
        self.job: Any = job
        self._refuse_secrets_in(job)

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Treat a list of items as data, not as Jinja. Upstream outputs in the list are still resolved."""
        if content is self.items and isinstance(content, (list, tuple)):
            return _resolve_outputs(content, context)
        return super().render_template(content, context, *args, **kwargs)

    def execute(self, context: Context) -> Any:
        with no_retry_if_invalid():
            pool = self._pool_options(context)
        return [] if pool["items"] == [] and "output_path" not in pool else super().execute(context)

    def _build_spec(self, settings: TaskSettings, context: Context) -> JobSpec:
        pool = self._pool_options(context)
        if not isinstance(self.job or {}, Mapping) or kind_named(split_kind(self.job or {})[0] or "ray").name != "ray":
            raise InvalidJobError('job must be a dict of a Ray job\'s options, such as {"namespace": "ml", "cpu": 8}.')
        job = {"kind": "ray", "name": self.task_id, **split_kind(self.job or {})[1]}
        shipped = ship_actor(self.actor, self.actor_kwargs, pool, **self._shipping_options(settings, job))
        shortcuts = {name: getattr(self, name) for name in _SHORTCUTS}
        return self._resolve(job, shortcuts, settings, context, shipped)

    def _data_places(self) -> tuple[Sequence[object], Sequence[object]]:
        entry = next((one["entry"] for one in self._summary.get("places", ()) if not one["reason"]), 0)
        arguments = entries_of(self.conn_id)[entry].arguments
        task = self._with_arguments(arguments) if arguments else self
        items, output = (str(one) if isinstance(one, os.PathLike) else one for one in (task.items, task.output_path))
        return [items], [output]

    def _pool_options(self, context: Context) -> dict[str, Any]:
        valid, problems = check_arguments(PoolOptions, self, context["params"])
        problems += ordered_sizes(valid, ("min_workers", "num_workers", "max_workers"))
        if self.items is None:
            problems.append("items is missing. Give a list, or the path of a file, a folder or a glob.")
        for name, format_name in [("items", "items_format"), ("output_path", "output_format")]:
            may_be_in_code = name == "items" and (self.code or project_folder(self.requirements, self._dag_folder))
            if not isinstance(path := valid.get(name), str):
                if format_name in valid:
                    problems.append(f"{format_name} has no effect unless {name} is a path. Remove it.")
            elif "://" in path and not names.is_url(path):
                scheme = path.partition("://")[0]
                problems.append(f"{name} starts with {scheme}://, but must be a path, or in s3://, gs:// or abfs://.")
            elif not Path(path).is_absolute() and not names.is_url(path) and not may_be_in_code:
                problems.append(f"{name} is {path!r}, but must be an absolute path: the job has a folder of its own.")
        if self.rank_stall_timeout is not None:
            problems.append("rank_stall_timeout is for ranks, and a pool has none. Set item_timeout.")
        if "column_types" in valid and isinstance(valid.get("items"), list):
            problems.append("column_types is for CSV, but items is a list. Remove it.")
        if (named := names.format_of(valid.get("output_path", ""))) and valid.get("output_format", named) != named:
            problems.append(
                f"output_format is {valid['output_format']!r}, but output_path ends like {named}. Change one."
            )
        refuse(f"The task {self.task_id}", problems)
        return valid if valid.get("batch_format", "rows") == "rows" else {"batch_size": _COLUMN_BATCH_SIZE, **valid}


def _resolve_outputs(value: Any, context: Context) -> Any:
    if isinstance(value, (list, tuple)):
        return [_resolve_outputs(item, context) for item in value]
    if isinstance(value, dict):
        return {key: _resolve_outputs(item, context) for key, item in value.items()}
    return value.resolve(context) if is_template(value) and not isinstance(value, str) else value
