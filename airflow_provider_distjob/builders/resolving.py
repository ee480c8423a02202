"""Turns a rendered job and the shortcuts that override it into the spec that a backend runs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_provider_distjob.builders.job import split_kind, standard_names
from airflow_provider_distjob.builders.kinds import Kind, kind_named
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks import WIRINGS
from airflow_provider_distjob.spec.checking import PARAMS_PREFIX, check_options, is_params_reference, refuse
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import nearest
from airflow_provider_distjob.spec.job import JobSpec, ShippedFunction
from airflow_provider_distjob.spec.options import AUTO, TrainingOptions, conflicts

_MERGED_SHORTCUTS = ("envs", "secret_envs")
_NOT_AVAILABLE = {
    "sync_mode": "Ship a folder with code, or fetch it in the command.",
    "sync_source": "Ship a folder with code, or fetch it in the command.",
    "sync_image": "Ship a folder with code, or fetch it in the command.",
    "enable_tensorboard": "Write the logs to runtime.checkpoint_dir() and point your own TensorBoard there.",
    "tensorboard_image": "Remove it.",
    "log_dir": "Only TensorBoard reads it: remove it.",
}


def resolve(
    job: Mapping[str, Any],
    shortcuts: Mapping[str, Any] | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    function: ShippedFunction | None = None,
    code: str | None = None,
    base_folder: Path = Path(),
    **settings: Any,
) -> JobSpec:
    """Check everything, and report all problems together. ``settings`` are the remaining fields of the spec."""
    overrides = {name: value for name, value in (shortcuts or {}).items() if value is not None}
    kind_name, given = split_kind(job)
    kind = _kind(kind_name, overrides.pop("framework", None))
    options = standard_names(given, kind.options.model_fields, "The job")
    labels = {"worker_count": "num_nodes"} if "num_nodes" in overrides else {}
    for name, value in standard_names(overrides, kind.options.model_fields, "The task").items():
        both_dicts = isinstance(value, Mapping) and isinstance(options.get(name), Mapping)
        options[name] = {**options[name], **value} if name in _MERGED_SHORTCUTS and both_dicts else value

    options = fill_params(options, params or {}, labels)
    if "min_workers" in options:
        options.setdefault("worker_count", options["min_workers"])
        labels = labels if "worker_count" in given or labels else {"worker_count": "min_workers"}
    valid, problems = check_options(kind.options, options, rendered=True, labels=labels)
    checked = kind.options.model_construct(**valid)
    problems += conflicts(valid) + _what_to_run(options, function, code) + _not_available(checked, labels)
    code_folder = (base_folder / Path(code).expanduser()).resolve() if code else None
    if code_folder and not code_folder.is_dir():
        problems.append(f"code is {code!r}, but {code_folder} is not a folder. It is relative to the DAG's file.")
    refuse("The job", list(dict.fromkeys(problems)))

    spec = JobSpec(
        framework=kind.framework,
        roles=kind.roles(checked),
        options=checked,
        function=function,
        code=code_folder,
        base_folder=base_folder,
        **settings,
    )
    refuse("The job", WIRINGS[kind.framework.value].check(spec.shapes("python")))
    return spec


def fill_params(options: Mapping[str, Any], params: Mapping[str, Any], labels: Mapping[str, str]) -> dict[str, Any]:
    """Replace each ``"params:a.b"`` by the value that it names."""
    filled = dict(options)
    for name, reference in options.items():
        if not is_params_reference(name, reference):
            continue
        found: Any = params
        for step in reference.removeprefix(PARAMS_PREFIX).strip().split("."):
            if not isinstance(found, Mapping) or found.get(step) is None:
                others = [key for key in found if key != step] if isinstance(found, Mapping) else []
                hint = nearest(step, others) if others else "give it a value in the DAG's params."
                raise InvalidJobError(f"{labels.get(name, name)} is {reference!r}, but there is no {step!r}; {hint}")
            found = found[step]
        filled[name] = found
    return filled


def _kind(of_job: Any, shortcut: Any) -> Kind:
    if shortcut is not None:
        return kind_named(shortcut, "framework")
    return kind_named(Framework.PYTORCH if of_job is None else of_job)


def _what_to_run(options: Mapping[str, Any], function: ShippedFunction | None, code: str | None) -> list[str]:
    problems = []
    if function and "command" in options:
        problems.append(f"there is both a command and the function {function.name}. Keep one.")
    if not function and "command" not in options:
        problems.append("there is nothing to run. Give a command, a python_callable, or a job with a command.")
    if code and "working_dir" in options:
        problems.append("working_dir and code are both set, and the code folder is the working directory. Keep one.")
    return problems


def _not_available(options: TrainingOptions, labels: Mapping[str, str]) -> list[str]:
    problems = [
        f"{name} is not available in this release. {_NOT_AVAILABLE[name]}" for name in options.given(*_NOT_AVAILABLE)
    ]
    if options.worker_count == AUTO:
        name = labels.get("worker_count", "worker_count")
        problems.append(f"{name} is 'auto', which is not available in this release. Give a number.")
    return problems
