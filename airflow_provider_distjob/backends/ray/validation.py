"""Checks a job's options against what Ray supports."""

from typing import Any

from airflow_provider_distjob.backends import containerless
from airflow_provider_distjob.backends.code import code_files
from airflow_provider_distjob.backends.ray.render import describes_nodes, max_log_bytes
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.runtime.protocol.environment import MAX_LOG_SIZE
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec

_HAS_EFFECT = ("memory", "selectors", "node_selectors", "task_memory")
_OWN_INTERPRETER = {"pip", "uv", "conda", "py_executable"}
_REFUSED = {
    "sync_mode": "Ship the folder with code, or give runtime_env a working_dir.",
    "enable_tensorboard": "Write the logs to shared storage, and point your own TensorBoard there.",
    "log_dir": "Only TensorBoard reads it: remove it.",
}


def check(spec: JobSpec) -> list[str]:
    options, problems = spec.options, containerless.problems(spec)
    problems += [f"{name} is not supported here. {_REFUSED[name]}" for name in options.given(*_REFUSED)]
    runtime_env: Any = options.runtime_env
    modules = runtime_env.get("py_modules", [])
    if spec.code and "working_dir" in runtime_env:
        problems.append("code and runtime_env's working_dir are both set. Keep one.")
    if not isinstance(runtime_env.get("env_vars", {}), dict) or not isinstance(modules, list):
        problems.append("runtime_env's env_vars must be a dict, and its py_modules a list of URIs.")
    elif paths := [one for one in [runtime_env.get("working_dir", "://"), *modules] if "://" not in str(one)]:
        problems.append(f"runtime_env names {paths[0]!r}, but Ray takes only URIs there. Ship a folder with code.")
    if spec.checkpoint_root and not spec.checkpoint_root.startswith("/") and not spec.checkpoint_store:
        problems.append(
            f"checkpoint_root is {spec.checkpoint_root!r}, but must be an absolute path on Ray's nodes, "
            "or a URL that starts with s3://, gs:// or abfs://."
        )
    if spec.installs_packages and (others := sorted(runtime_env.keys() & _OWN_INTERPRETER)):
        problems.append(f"requirements and runtime_env's {others[0]} are both set. Keep one.")
    sizes = {role.envs[MAX_LOG_SIZE]: max_log_bytes(role) for role in spec.roles if max_log_bytes(role) < 2**20}
    for given, size in sorted(sizes.items()):
        rule = "a size of 1Mi or more" if size or given == "0" else "written like 512Mi or 1Gi, with no B and no space"
        problems.append(f"envs has {MAX_LOG_SIZE}={given!r}, but that must be {rule}.")
    refuse("The job, on Ray", problems)
    code_files(spec)

    unused = containerless.unused(spec, but=_HAS_EFFECT)
    unused += options.given("cpu", "memory", "gpu_count", "node_selectors") if describes_nodes(spec) else []
    notes = [f"No effect on Ray: {', '.join(unused)}."] if unused else []
    if options.secret_envs:
        notes.append("Ray has no store for secrets: whoever can run a job on this cluster can read secret_envs.")
    for conn_id in dict.fromkeys(url.conn_id for url in (spec.checkpoint_store, *spec.data_stores.values()) if url):
        if conn_id:
            notes.append(f"Whoever can run a job on this Ray cluster can read the keys of the connection {conn_id}.")
    if spec.checkpoint_store and spec.needs(Capability.RAY_CLUSTER):
        notes.append("Only the driver's checkpoint_dir() is uploaded, and not that of workers on other Ray nodes.")
    if not spec.checkpoint_root and not spec.needs(Capability.RAY_CLUSTER):
        notes.append(
            "checkpoint_dir() is scratch space on each Ray node. To keep checkpoints, set checkpoint_root to a path "
            "that all nodes share, or to an object store."
        )
    return notes
