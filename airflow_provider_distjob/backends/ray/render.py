"""What is sent to Ray for a job: two packages and a request."""

import json
import math
import posixpath
from dataclasses import dataclass
from typing import Any

from airflow_provider_distjob.backends.api import Request, Submission
from airflow_provider_distjob.backends.bundle import library_files, zipped
from airflow_provider_distjob.backends.code import IGNORE_FILE, code_files, largest
from airflow_provider_distjob.backends.submission import NODE_CHECKPOINT_ROOT
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.runtime.protocol import environment, ray_files
from airflow_provider_distjob.sizing.quantities import parse_quantity
from airflow_provider_distjob.sizing.ray_capacity import HEAD_MARK
from airflow_provider_distjob.spec.job import JobSpec

REF_KEY = "distjob/ref"
_MAX_PACKAGE_BYTES = 100 * 1024 * 1024
_MAX_REQUEST_BYTES = 60_000  # Ray passes the request on in one environment variable, and a job with a larger one hangs.
_STOPPING_SECONDS = 20


@dataclass(frozen=True, repr=False)
class RayRequest(Request):
    """The first document is the body for Ray's job API. The second shows what is in the packages."""

    packages: dict[str, bytes]


def checkpoint_dir(submission: Submission) -> str:
    root = None if submission.checkpoint_url else submission.spec.checkpoint_root
    return posixpath.join(root or NODE_CHECKPOINT_ROOT, submission.checkpoint_key)


def max_log_bytes(role: Role) -> int:
    return int(parse_quantity(role.envs.get(environment.MAX_LOG_SIZE, environment.DEFAULT_MAX_LOG_SIZE)))


def render(submission: Submission) -> RayRequest:
    """Reads the DAG's folder, so call it off the event loop."""
    spec, name = submission.spec, submission.ref.submission
    files = code_files(spec)
    code = {path: (file.read_bytes(), file.stat().st_mode) for path, file in files.items()}
    job_files = _settings_files(submission)
    library = {path: (content, 0o600) for path, content in {**library_files(spec), **job_files}.items()}
    packages = {f"{name}-code.zip": zipped(code), f"{name}-library.zip": zipped(library)}
    if len(packages[f"{name}-code.zip"]) >= _MAX_PACKAGE_BYTES:
        raise InvalidJobError(
            f"code is past the 100 MB that Ray takes. Its largest files are {largest(files)}. "
            f"List data in a {IGNORE_FILE} file."
        )
    if len(packages[f"{name}-library.zip"]) >= _MAX_PACKAGE_BYTES:
        raise InvalidJobError("The job's arguments are past the 100 MB that Ray takes. Pass data by its path.")

    users_env: Any = spec.options.runtime_env
    variables = {
        "RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(spec.stop_seconds) + _STOPPING_SECONDS),
        # By default Ray merges lines from different workers that differ only in their numbers.
        "RAY_DEDUP_LOGS": "0",
    }
    runtime_env = {
        "working_dir": f"gcs://{name}-code.zip",
        **users_env,
        "py_modules": [f"gcs://{name}-library.zip", *users_env.get("py_modules", [])],
        "env_vars": {**variables, **users_env.get("env_vars", {})},
    }
    request = {
        "submission_id": name,
        "entrypoint": "exec python -m airflow_provider_distjob.runtime.ray.supervisor",
        "runtime_env": runtime_env,
        "metadata": {REF_KEY: json.dumps(submission.ref.to_dict()), **submission.origin},
    }
    if len(json.dumps(request)) > _MAX_REQUEST_BYTES:
        raise InvalidJobError(f"runtime_env is past the {_MAX_REQUEST_BYTES:,} bytes that Ray takes. Use envs or code.")
    contents = {**{path: json.loads(content) for path, content in job_files.items()}, "code": sorted(code)}
    return RayRequest(
        submission, [request, contents], str(submission.checkpoint_url or checkpoint_dir(submission)), packages
    )


def _settings_files(submission: Submission) -> dict[str, bytes]:
    """The job's settings. Variables go in these files because Ray shows a request's to everyone and expands ``$``."""
    spec = submission.spec
    on_ray = {environment.ON_RAY: "1", **({environment.MAY_MOVE: "1"} if spec.pool and submission.ref.may_move else {})}
    roles = {
        role.name: {
            "bundle": _bundle(spec, role),
            "selectors": {} if describes_nodes(spec) else role.node_selectors,
            "working_dir": role.working_dir,
            "max_log_bytes": max_log_bytes(role),
            "env": {**submission.env(role, checkpoint_dir(submission)), **on_ray},
        }
        for role in spec.roles
    }
    settings = {
        "submission": submission.ref.submission,
        "limits": submission.limits,
        "announces_start": spec.function is not None,
        "roles": roles,
        "size": spec.size and spec.size.to_dict(),
    }
    is_ray_driver = spec.needs(Capability.RAY_CLUSTER)
    for_workers = submission.env(spec.roles[0], checkpoint_dir(submission)) if is_ray_driver else {}
    return {
        ray_files.PLAN_FILE: submission.plan(spec.python or "python", "").to_json().encode(),
        ray_files.SETTINGS_FILE: json.dumps(settings).encode(),
        ray_files.ENV_FILE: json.dumps({"secrets": dict(submission.secrets), "workers": for_workers}).encode(),
    }


def describes_nodes(spec: JobSpec) -> bool:
    """Whether a Ray job's resources are those of the nodes that it would bring, and not those of its driver."""
    return spec.needs(Capability.RAY_CLUSTER) and bool(spec.pool or spec.options.given("worker_count"))


def _bundle(spec: JobSpec, role: Role) -> dict[str, float]:
    asked = {
        "CPU": float(parse_quantity(role.cpu or "0")),
        "GPU": role.gpu_count,
        "memory": int(parse_quantity(role.memory or "0")),
    }
    bundle = {name: float(quantity) for name, quantity in asked.items() if quantity}
    if not spec.needs(Capability.RAY_CLUSTER):
        return {"CPU": 1, **bundle}
    if describes_nodes(spec):
        return {HEAD_MARK: 0.0001}
    # A driver that asks for no resources runs on the head node, and leaves every core to its tasks and actors.
    return bundle or ({"memory": 1} if role.node_selectors else {HEAD_MARK: 0.0001})
