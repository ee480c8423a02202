"""Turns a rendered job and the shortcuts that override it into the spec that a backend runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_provider_distjob.builders.elasticity import initial_elastic_state
from airflow_provider_distjob.builders.job import canonical_keys, convert_foreign_job, split_kind
from airflow_provider_distjob.builders.kinds import JobKind, kind_named
from airflow_provider_distjob.builders.manifests import is_manifest
from airflow_provider_distjob.builders.requirements import project_folder, read_requirements
from airflow_provider_distjob.builders.scalar_types import typed_for_kubernetes
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks import definition_of
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory
from airflow_provider_distjob.spec.checking import PARAMS_PREFIX, check_options, is_params_reference, refuse
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import MAX_REPLICAS, normalize_key, suggestion
from airflow_provider_distjob.spec.job import MASTERS, JobSpec, ShippedFunction
from airflow_provider_distjob.spec.options import AUTO, TrainingOptions, is_submitted_as_written
from airflow_provider_distjob.spec.paths import locate

_MERGED = ("envs", "secret_envs", "op_kwargs", "actor_kwargs")
# The settings in `roles` that each shortcut overrides: for the workers only, and for every role.
_WORKER_KEYS = {
    "worker_count": ("replicas",),
    "cpu": ("cpu", "cpulimit"),
    "memory": ("memory", "memorylimit"),
    "gpu_count": ("gpucount",),
}
_ANY_ROLE_KEYS = {"image": ("image",), "command": ("command", "args")}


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
    """Validate a job and build its spec, reporting all problems together. ``settings`` are further spec fields."""
    overrides = {name: value for name, value in (shortcuts or {}).items() if value is not None}
    kind_name, given = split_kind(convert_foreign_job(job, "The job"))
    kind = _kind(kind_name, overrides.pop("framework", None))
    if not issubclass(kind.options, TrainingOptions):
        raise InvalidJobError(f"The job is a {kind.name} request. Give it to ElasticScaleOperator as its request.")
    labels = {"worker_count": "num_nodes"} if "num_nodes" in overrides else {}
    options = _apply_shortcuts(
        kind,
        canonical_keys(given, kind.options.model_fields, "The job"),
        canonical_keys(overrides, kind.options.model_fields, "The task"),
    )
    options = fill_params(options, params or {}, labels)
    if isinstance(manifest := options.get("manifest"), Mapping) and is_manifest(manifest):
        for name in options.keys() & {"manifest", "companions"}:
            options[name] = typed_for_kubernetes(options[name], (name,))
    if "min_workers" in options and "worker_count" not in options:
        options["worker_count"], labels = options["min_workers"], {"worker_count": "min_workers"}
    valid, problems = check_options(kind.options, options, rendered=True, labels=labels)
    checked = kind.options.model_construct(**valid)
    problems += kind.conflicts(valid, options.keys())
    if is_auto := checked.worker_count == AUTO:
        # A placeholder until the real size is known. With 2, there is a worker beside the master.
        checked = checked.model_copy(update={"worker_count": 2})
    code_folder = code_folder_of(code, checked.requirements, base_folder)
    problems += _entry_point_problems(options, function, code_folder)
    if code_folder and not code_folder.is_dir():
        problems.append(f"code is {code!r}, but {code_folder} is not a folder. It is relative to the DAG's file.")
    refuse("The job", list(dict.fromkeys(problems)))

    roles = [] if checked.manifest else _roles(kind, checked, has_function=function is not None)
    if "num_nodes" in overrides:
        roles = _with_master_among_workers(roles)
    wanted = checked.requirements
    spec = JobSpec(
        framework=Framework(kind.name),
        roles=tuple(roles),
        options=checked,
        function=function,
        code=code_folder,
        requirements=None if wanted is None else read_requirements(wanted, base_folder, code_folder),
        base_folder=base_folder,
        is_auto=is_auto,
        **settings,
    )
    if not checked.manifest:
        refuse("The job", _size_problems(spec) or spec.definition.check(spec.role_plans()))
    if is_auto or initial_elastic_state(spec):
        # Check a second size too, because the command must work at any.
        refuse("The job, whose size varies", spec.definition.check(spec.resized(spec.workers + 1).role_plans()))
    return spec


def code_folder_of(code: str | None, requirements: object, base_folder: Path) -> Path | None:
    """The folder that is shipped. A project that ``requirements`` names is shipped even if ``code`` is not set."""
    return locate(base_folder, code) if code else project_folder(requirements, base_folder)


def _roles(kind: JobKind, options: TrainingOptions, *, has_function: bool) -> list[Role]:
    framework = definition_of(kind.name)
    roles = framework.roles(RoleFactory(options, has_function=has_function))
    names = framework.role_names or [role.name for role in roles]
    if unknown := sorted(options.roles.keys() - {*names}):
        raise InvalidJobError(f"The job: roles: there is no task {unknown[0]!r}; {suggestion(unknown[0], names)}")
    return [role for role in roles if role.replicas]


def with_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Variables and keyword arguments are added to those that are there. Any other value is replaced."""
    merged = dict(values)
    for name, value in overrides.items():
        both_dicts = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = {**merged[name], **value} if name in _MERGED and both_dicts else value
    return merged


def _apply_shortcuts(kind: JobKind, options: Mapping[str, Any], shortcuts: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the shortcuts, and drop the more specific options that would otherwise take precedence over them."""
    displaced = {specific for name in shortcuts for specific in kind.overrides.get(name, ())}
    merged = with_overrides({name: value for name, value in options.items() if name not in displaced}, shortcuts)
    if isinstance(merged.get("roles"), Mapping):
        merged["roles"] = roles = dict(merged["roles"])
        for role, settings in roles.items():
            if isinstance(settings, dict):
                keys = {**_ANY_ROLE_KEYS, **_WORKER_KEYS} if role in ("worker", "executor") else _ANY_ROLE_KEYS
                dropped = {key for name in shortcuts for key in keys.get(name, ())}
                roles[role] = {key: item for key, item in settings.items() if normalize_key(key) not in dropped}
    return merged


def _with_master_among_workers(roles: list[Role]) -> list[Role]:
    """Subtract the master or chief from the workers, because ``num_nodes`` includes it."""
    masters = sum(role.replicas for role in roles if role.name in MASTERS)
    fewer = [replace(role, replicas=role.replicas - masters) if role.name == "worker" else role for role in roles]
    return [role for role in fewer if role.replicas]


def _size_problems(spec: JobSpec) -> list[str]:
    total = sum(role.replicas for role in spec.roles)
    if spec.is_auto and not spec.has_one_worker_role and not spec.definition.with_own_cluster():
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


def _kind(job_kind: Any, shortcut: Any) -> JobKind:
    if shortcut is not None:
        return kind_named(shortcut, "framework")
    return kind_named(Framework.PYTORCH if job_kind is None else job_kind)


def _entry_point_problems(options: Mapping[str, Any], function: ShippedFunction | None, code: Path | None) -> list[str]:
    problems = [
        f"there is both a {name} and the function {function.name}. Keep one."
        for name in ("command", "jar", "manifest")
        if function and name in options
    ]
    if code and "manifest" in options:
        as_written = is_submitted_as_written(options["manifest"])
        problems.append(f"{as_written}, so code cannot be shipped with it. Put it in the image, or in the file's code.")
    if code and "working_dir" in options:
        problems.append("working_dir and code are both set, and the code folder is the working directory. Keep one.")
    return problems
