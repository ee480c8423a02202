"""Polyaxon's ``mxjob``, ``pytorchjob``, ``tfjob`` and ``mpijob`` as jobs: alone, in a component or in an operation."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.builders.polyaxon_replica import Reader, role_of
from airflow_provider_distjob.frameworks.roles import NO_ARGUMENT
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.fields import normalize_key, suggestion

_KINDS = {
    "mxjob": ("mxnet", ("worker", "scheduler", "server", "tuner", "tunerTracker", "tunerServer"), ("mode",)),
    "pytorchjob": ("pytorch", ("master", "worker"), ("nProcPerNode", "elasticPolicy")),
    "tfjob": ("tensorflow", ("chief", "worker", "ps", "evaluator"), ("successPolicy", "enableDynamicWorker")),
    "mpijob": ("mpi", ("launcher", "worker"), ("slotsPerWorker",)),
}
ROLE_KEYS = frozenset(normalize_key(role) for _, roles, _ in _KINDS.values() for role in roles)

_DESCRIPTIVE = ("version", "kind", "description", "tags", "outputs")
_OF_THE_PLATFORM = {
    **dict.fromkeys(["schedule", "events", "dependencies", "trigger", "conditions"], "The DAG does that."),
    **dict.fromkeys(["hubRef", "dagRef", "urlRef", "pathRef"], "Give the component's own file as the job."),
    **dict.fromkeys(["presets", "cache", "plugins", "build", "hooks", "runPatch"], "Only Polyaxon has that."),
    "matrix": "Map the task with expand().",
    "queue": "It names a Polyaxon agent. Use conn_id, or schedulingPolicy.queue.",
}
_REFERENCE = re.compile(r"\{\{\s*(?:(params|inputs|globals)\.)?(\w+)(?:\.(value|as_str|as_arg))?\s*\}\}")


def is_polyaxons(data: Mapping[str, Any]) -> bool:
    return any(
        normalize_key(key) in {"run", "component", *ROLE_KEYS} and isinstance(data[key], Mapping) for key in data
    )


def as_job(data: Mapping[str, Any], subject: str) -> dict[str, Any]:
    reader = Reader()
    job: dict[str, Any] = {}
    inputs: dict[str, dict[str, Any]] = {}
    params: dict[str, Any] = {}
    # From the outside in, so that an operation's word stands over its component's.
    while {"run", "component"} & set(map(normalize_key, data)):
        known = ("run", "component", "name", "namespace", "termination", "inputs", "params", *_DESCRIPTIVE)
        outer = reader.keys(data, "", known, _OF_THE_PLATFORM)
        ending = reader.keys(
            outer.get("termination"), "termination", ("timeout", "ttl"), {"maxRetries": "Use retries."}
        )
        own = {"active_deadline_seconds": ending.get("timeout"), "ttl_seconds_after_finished": ending.get("ttl")}
        job = {**_set(own | {"name": outer.get("name"), "namespace": outer.get("namespace")}), **job}
        params = {**reader.keys(outer.get("params"), "params", None), **params}
        for entry in reader.items(outer.get("inputs"), "inputs"):
            given = {normalize_key(key): value for key, value in reader.keys(entry, "inputs", None).items()}
            inputs[str(given.get("name"))] = given
        data = reader.keys(outer.get("run") or outer.get("component"), "run", None)

    for name, param in params.items():
        value = reader.keys(param, f"params.{name}", ("value",)).get("value") if isinstance(param, Mapping) else param
        if name not in inputs and not re.search(rf"\{{\{{[^}}]*\b{re.escape(str(name))}\b", repr(data)):
            hint = suggestion(str(name), inputs) if inputs else "remove it."
            reader.problems.append(f"params.{name} is no input, and nothing refers to it; {hint}")
        inputs.setdefault(name, {})["value"] = value
    envs = {given["toenv"]: _lookup(name, given) for name, given in inputs.items() if given.get("toenv")}
    job.update(_run(_with_inputs(data, inputs, reader), reader), **_set({"envs": envs or None}))
    refuse(subject, list(dict.fromkeys(reader.problems)))
    return job


def _run(data: Mapping[str, Any], reader: Reader) -> dict[str, Any]:
    kind = next((normalize_key(value) for key, value in data.items() if normalize_key(key) == "kind"), "")
    if kind not in _KINDS:
        reader.problems.append(f"run.kind is {kind!r}, which is not a Polyaxon run that loads: {', '.join(_KINDS)}.")
        return {}
    framework, role_keys, particular = _KINDS[kind]
    run = reader.keys(data, "run", ("kind", "name", "cleanPodPolicy", "schedulingPolicy", *role_keys, *particular))
    roles = {key.lower(): role_of(run[key], key, reader) for key in role_keys if key in run}
    if "master" in roles or "chief" in roles:
        roles.setdefault("worker", {"replicas": 0})
    elastic = reader.keys(run.get("elasticPolicy"), "elasticPolicy", ("minReplicas", "maxReplicas", "nProcPerNode"))
    if str(run.get("enableDynamicWorker", False)).lower() != "false":
        reader.problems.append("enableDynamicWorker cannot be honoured: a TensorFlow job keeps its size. Remove it.")
    if normalize_key(run.get("successPolicy", "")) not in ("", "default", "allworkers"):
        reader.problems.append(f"successPolicy is {run['successPolicy']!r}, but must be AllWorkers or Default.")
    options = {
        "name": run.get("name"),
        "clean_pod_policy": run.get("cleanPodPolicy"),
        "mode": run.get("mode"),
        "processes_per_node": run.get("slotsPerWorker") or run.get("nProcPerNode") or elastic.get("nProcPerNode"),
        "min_workers": elastic.get("minReplicas"),
        "max_workers": elastic.get("maxReplicas"),
    }
    if framework == "mpi":
        options.update(command_runs_on="launcher", processes_per_node=options["processes_per_node"] or 1)
    return {"kind": framework, **_set(options), **_scheduling(run.get("schedulingPolicy"), reader), "roles": roles}


def _scheduling(given: Any, reader: Reader) -> dict[str, Any]:
    refused = {"minResources": "The pods' own requests count.", "scheduleTimeoutSeconds": "Use queue_timeout."}
    policy = reader.keys(given, "schedulingPolicy", ("minAvailable", "queue", "priorityClass"), refused)
    gang = _set({"min_available": policy.get("minAvailable"), "queue": policy.get("queue")})
    return _set({**gang, "scheduler_name": "volcano" if gang else None, "priority": policy.get("priorityClass")})


def _with_inputs(value: Any, inputs: Mapping[str, Mapping[str, Any]], reader: Reader) -> Any:
    """An input is the DAG's parameter of that name, else the value in the document."""

    def replace(found: re.Match[str]) -> str:
        scope, name, form = found.groups()
        if scope == "globals":
            reader.problems.append(
                f"{found[0]} is Polyaxon's own. Use an Airflow template, or $DISTJOB_CHECKPOINT_DIR."
            )
        if name not in inputs:
            return found[0]
        given, lookup = inputs[name], _lookup(name, inputs[name])
        if form != "as_arg":
            return lookup
        is_flag, shown = _is_true(given.get("isflag")), f"({lookup[3:-3]})|string|lower"
        form = f"--{name}" if is_flag else str(given.get("argformat") or f"--{name}={{{{ value }}}}")
        is_set = f"{shown} == 'true'" if is_flag else f"{shown} not in ('', 'none')"
        nothing = NO_ARGUMENT if found[0] == found.string else ""
        return f"{{% if {is_set} %}}{_REFERENCE.sub(lambda _: lookup, form)}{{% else %}}{nothing}{{% endif %}}"

    if isinstance(value, Mapping):
        return {key: _with_inputs(item, inputs, reader) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_inputs(item, inputs, reader) for item in value]
    return _REFERENCE.sub(replace, value) if isinstance(value, str) else value


def _lookup(name: str, given: Mapping[str, Any]) -> str:
    if given.get("value") is None and not _is_true(given.get("isoptional")):
        return f"{{{{ params[{name!r}] }}}}"
    return f"{{{{ params.get({name!r}, {given.get('value', '')!r}) }}}}"


def _is_true(value: Any) -> bool:
    return str(value).lower() == "true"


def _set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
