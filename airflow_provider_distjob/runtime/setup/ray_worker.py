"""Starts a Ray worker in the job's environment, which it first installs if the worker's machine lacks it.

Usage: ``python -m <this module> ARGUMENT...``, as the ``py_executable`` of a Ray job.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from airflow_provider_distjob.runtime.agent.commands import library_folder, module_command
from airflow_provider_distjob.runtime.packages.environments import Environment, Versions
from airflow_provider_distjob.runtime.packages.job_environment import activate
from airflow_provider_distjob.runtime.protocol import environment, ray_files
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.setup.prepare import Prepared, cache_of


def start_workers_through_this_module(python: str, versions: Versions) -> None:
    """Change what ``ray.init()`` reads in this node's processes. A private Ray's workers inherit the environment."""
    if environment.ON_RAY in os.environ and environment.RAY_JOB_CONFIG in os.environ:
        config = json.loads(os.environ[environment.RAY_JOB_CONFIG])
        config["runtime_env"]["py_executable"] = shlex.join([python, "-m", __name__])
        config["runtime_env"].setdefault("env_vars", {})[environment.VERSIONS] = json.dumps(versions)
        os.environ[environment.RAY_JOB_CONFIG] = json.dumps(config)


def _prepare() -> Prepared:
    library = library_folder()
    setup = Plan.from_json((library / ray_files.PLAN_FILE).read_text()).setup
    assert setup
    role, *_ = json.loads((library / ray_files.SETTINGS_FILE).read_bytes())["roles"].values()
    env = {**os.environ, **role["env"], **json.loads((library / ray_files.ENV_FILE).read_bytes())["secrets"]}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    if environment.CACHE_DIR in env:
        os.environ[environment.CACHE_DIR] = env[environment.CACHE_DIR]
    with tempfile.TemporaryDirectory(prefix="distjob-") as folder:
        result_file = Path(folder, "prepared.json")
        command = [*module_command(library, "setup.prepare"), str(library / ray_files.PLAN_FILE), str(result_file)]
        while True:
            # Ray kills and replaces a worker that takes a minute to start. The install goes on, for the next one.
            subprocess.run(command, env=env, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
            prepared = Prepared.read(result_file)
            if prepared.problem or cache_of(setup).hold(Path(prepared.environment)):
                return prepared


def main(arguments: list[str]) -> None:
    prepared, python = _prepare(), sys.executable
    del os.environ[environment.VERSIONS]
    if prepared.problem:
        # Ray would start a worker that exits again and again, and never say why.
        os.environ[environment.SETUP_PROBLEM] = prepared.problem
    else:
        # Ray removes the library's folder when it is done with the job.
        installed = Environment(Path(prepared.environment))
        python = activate(installed, library_folder() / f"venv-{installed.entry.name}")
    os.execv(python, [python, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
