"""From a training task's arguments to the spec of its job."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_distjob._airflow.settings import Settings, chosen_checkpoint_root
from airflow_provider_distjob.builders.base import JobBuilder
from airflow_provider_distjob.builders.job import in_our_terms, split_kind, standard_names
from airflow_provider_distjob.builders.loading import load_job
from airflow_provider_distjob.builders.mxnet import MXJob
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.builders.shipping import ship_function
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.config import CONFIG_ATTRIBUTE
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import literal_secrets

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.operators.base import JobOperator
    from airflow_provider_distjob.operators.training import DistributedTrainingOperator

SHORTCUTS = (
    *("framework", "num_nodes", "processes_per_node", "min_workers", "max_workers"),
    *("command", "image", "cpu", "memory", "gpu_count", "envs", "secret_envs"),
)


def plain_job(job: Any) -> Any:
    """A plain dict where possible, in which Airflow finds templates and upstream outputs."""
    job = job.build() if isinstance(job, (JobBuilder, MXJob)) else job
    if isinstance(job, os.PathLike):
        return os.fspath(job)
    return dict(in_our_terms(job, "The job")) if isinstance(job, Mapping) else job


def refuse_literal_secrets(task_id: str, job: Any) -> None:
    """At parse time, since Airflow stores a task's arguments before the task can look at them."""
    in_job = standard_names(job, ["secret_envs"], "The job").get("secret_envs") if isinstance(job, dict) else None
    refuse(f"The task {task_id}", literal_secrets(in_job))


def marked_shortcuts(function: Any) -> dict[str, Any]:
    config = getattr(function, CONFIG_ATTRIBUTE, None)
    return {**vars(config), "framework": str(config.framework)} if config else {}


def describe_job(task: DistributedTrainingOperator, settings: Settings, context: Context) -> JobSpec:
    job = _job_options(task, _dag_folder(task), context)
    shortcuts = {name: getattr(task, name) for name in SHORTCUTS}
    if "name" not in standard_names(split_kind(job)[1], ["name"], "The job"):
        shortcuts["name"] = task.task_id

    function = None
    if task.python_callable is not None:
        places = module_places(task, settings)
        function = ship_function(task.python_callable, task.op_args or (), task.op_kwargs, context=context, **places)
    elif task.op_args or task.op_kwargs:
        raise InvalidJobError("op_args and op_kwargs go to a python_callable, and there is none. Put them in command.")
    return resolve(job, shortcuts, params=context["params"], function=function, **common_settings(task, settings))


def common_settings(task: JobOperator, settings: Settings) -> dict[str, Any]:
    return {
        "code": settings.code,
        "base_folder": _dag_folder(task),
        "python": settings.python,
        "checkpoint_root": chosen_checkpoint_root(settings.checkpoint_root),
        "limits": settings.limits,
        "grace_period": settings.grace_period,
    }


def module_places(task: JobOperator, settings: Settings) -> dict[str, Any]:
    """Where the DAG's own modules are, and which of them the job gets."""
    code = _dag_folder(task) / Path(settings.code).expanduser() if settings.code else None
    return {"project_folders": [_dag_folder(task), *_bundle_folder(task)], "code": code}


def _dag_folder(task: JobOperator) -> Path:
    return Path(task.dag.fileloc).absolute().parent


def _job_options(task: DistributedTrainingOperator, dag_folder: Path, context: Context) -> Mapping[str, Any]:
    job = plain_job(task.job)
    if isinstance(job, str) and not job.lstrip().startswith("{") and "\n" not in job:
        rendered: Mapping[str, Any] = task.render_template(dict(load_job(dag_folder / Path(job).expanduser())), context)
        return rendered
    if job is None or isinstance(job, Mapping):
        return job or {}
    raise InvalidJobError(
        f"job is of type {type(job).__name__}, but must be a builder, a dict or the path of a file. "
        "For a dict from another task, pass that task's output itself, not a template."
    )


def _bundle_folder(task: JobOperator) -> list[Path]:
    """The top of the DAG's bundle, which Airflow puts on the import path."""
    relative = Path(task.dag.relative_fileloc or "")
    if not relative.parts or relative.is_absolute():
        return []
    return list(Path(task.dag.fileloc).absolute().parents)[len(relative.parts) - 1 : len(relative.parts)]
