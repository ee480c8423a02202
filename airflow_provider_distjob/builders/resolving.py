"""Turns a rendered job and the shortcuts that override it into the spec that a backend runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_provider_distjob.builders.elasticity import initial_elastic_state
from airflow_provider_distjob.builders.job import in_our_terms, split_kind, standard_names
from airflow_provider_distjob.builders.kinds import JobKind, kind_named
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks import definition_of
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory
from airflow_provider_distjob.spec.checking import PARAMS_PREFIX, check_options, is_params_reference, refuse
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import MAX_REPLICAS, normalize_key, suggestion
from airflow_provider_distjob.spec.job import MASTERS, JobSpec, ShippedFunction
from airflow_provider_distjob.spec.options import AUTO, TrainingOptions

_MERGED_SHORTCUTS = ("envs", "secret_envs")
_WORKERS_OWN = {
    "worker_count": ("replicas",),
    "cpu": ("cpu", "cpulimit"),
    "memory": ("memory", "memorylimit"),
    "gpu_count": ("gpucount",),
}
_EVERY_ROLES_OWN = {"image": ("image",), "command": ("command", "args")}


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
    kind_name, given = split_kind(in_our_terms(job, "The job"))
    kind = _kind(kind_name, overrides.pop("framework", None))
    if not issubclass(kind.options, TrainingOptions):
        raise InvalidJobError(f"The job is a {kind.name} request. Give it to ElasticScaleOperator as its request.")
    labels = {"worker_count": "num_nodes"} if "num_nodes" in overrides else {}
    options = _overridden(
        kind,
        standard_names(given, kind.options.model_fields, "The job"),
        standard_names(overrides, kind.options.model_fields, "The task"),
    )
    options = fill_params(options, params or {}, labels)
    if "min_workers" in options and "worker_count" not in options:
        options["worker_count"], labels = options["min_workers"], {"worker_count": "min_workers"}
    valid, problems = check_options(kind.options, options, rendered=True, labels=labels)
    checked = kind.options.model_construct(**valid)
    problems += kind.conflicts(valid, options.keys()) + _what_to_run(options, function, code)
    if is_auto := checked.worker_count == AUTO:
        # Any number that leaves a worker beside a master will do until the real one is known.
        checked = checked.model_copy(update={"worker_count": 2})
    code_folder = (base_folder / Path(code).expanduser()).resolve() if code else None
    if code_folder and not code_folder.is_dir():
        problems.append(f"code is {code!r}, but {code_folder} is not a folder. It is relative to the DAG's file.")
    refuse("The job", list(dict.fromkeys(problems)))

    roles = [] if checked.manifest else _roles(kind, checked, has_function=function is not None)
    if "num_nodes" in overrides:
        roles = _with_master_among_workers(roles)
    spec = JobSpec(
        framework=Framework(kind.name),
        roles=tuple(roles),
        options=checked,
        function=function,
        code=code_folder,
        base_folder=base_folder,
        is_auto=is_auto,
        **settings,
    )
    if not checked.manifest:
        refuse("The job", _size_problems(spec) or spec.definition.check(spec.role_plans()))
    if is_auto or initial_elastic_state(spec):
        # A command must not count on one size.
        refuse("The job, whose size varies", spec.definition.check(spec.resized(spec.workers + 1).role_plans()))
    return spec


def _roles(kind: JobKind, options: TrainingOptions, *, has_function: bool) -> list[Role]:
    framework = definition_of(kind.name)
    roles = framework.roles(RoleFactory(options, has_function=has_function))
    names = framework.role_names or [role.name for role in roles]
    for name in sorted(options.roles.keys() - {*names}):
        refuse("The job", [f"roles: there is no task {name!r}; {suggestion(name, names)}"])
    return [role for role in roles if role.replicas]


def _overridden(kind: JobKind, options: Mapping[str, Any], shortcuts: Mapping[str, Any]) -> dict[str, Any]:
    """A shortcut also displaces the narrower options that would otherwise win over it."""
    displaced = {narrower for name in shortcuts for narrower in kind.narrower.get(name, ())}
    merged = {name: value for name, value in options.items() if name not in displaced}
    for name, value in shortcuts.items():
        both_dicts = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = {**merged[name], **value} if name in _MERGED_SHORTCUTS and both_dicts else value

    def what_stays(role: str, own: Any) -> Any:
        keys = {**_EVERY_ROLES_OWN, **(_WORKERS_OWN if role in ("worker", "executor") else {})}
        gone = {key for name in shortcuts for key in keys.get(name, ())}
        return (
            {key: item for key, item in own.items() if normalize_key(key) not in gone} if isinstance(own, dict) else own
        )

    if isinstance(merged.get("roles"), Mapping):
        merged["roles"] = {role: what_stays(role, own) for role, own in merged["roles"].items()}
    return merged


def _with_master_among_workers(roles: list[Role]) -> list[Role]:
    """``num_nodes`` counts a master or a chief, which the options of a job count apart."""
    masters = sum(role.replicas for role in roles if role.name in MASTERS)
    fewer = [replace(role, replicas=role.replicas - masters) if role.name == "worker" else role for role in roles]
    return [role for role in fewer if role.replicas]


def _size_problems(spec: JobSpec) -> list[str]:
    total = sum(role.replicas for role in spec.roles)
    if spec.is_auto and not spec.has_one_worker_role:
        return ["num_nodes is 'auto', but the job has no single role of workers to size. Give a number."]
    if total > MAX_REPLICAS + 1:  # A launcher or a driver is not counted.
        return [f"its roles have {total:,} replicas, and the limit is {MAX_REPLICAS:,}."]
    if (spec.options.min_available or 0) > total:
        return [f"min_available is {spec.options.min_available}, but the job has only {total} pod(s). Lower it."]
    return []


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
                hint = suggestion(step, others) if others else "give it a value in the DAG's params."
                raise InvalidJobError(f"{labels.get(name, name)} is {reference!r}, but there is no {step!r}; {hint}")
            found = found[step]
        filled[name] = found
    return filled


def _kind(of_job: Any, shortcut: Any) -> JobKind:
    if shortcut is not None:
        return kind_named(shortcut, "framework")
    return kind_named(Framework.PYTORCH if of_job is None else of_job)


def _what_to_run(options: Mapping[str, Any], function: ShippedFunction | None, code: str | None) -> list[str]:
    problems = [
        f"there is both a {name} and the function {function.name}. Keep one."
        for name in ("command", "jar", "manifest")
        if function and name in options
    ]
    if code and "manifest" in options:
        problems.append("a manifest is submitted as written, so code cannot be shipped with it. Put it in the image.")
    if code and "working_dir" in options:
        problems.append("working_dir and code are both set, and the code folder is the working directory. Keep one.")
    return problems
