"""Fetches a node's code and installs its packages. It is a process of its own, so that the agent can stop it.

Usage: ``python -m <this module> PLAN_FILE RESULT_FILE``
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.agent.commands import library_folder, module_command
from airflow_provider_distjob.runtime.packages.cache import PackageCache, open_cache
from airflow_provider_distjob.runtime.packages.environments import Installer, Versions
from airflow_provider_distjob.runtime.packages.interpreter import Interpreter
from airflow_provider_distjob.runtime.packages.on_demand import STORE_CLIENT, requirements_for
from airflow_provider_distjob.runtime.packages.uv import InstallError
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.protocol.setup import Setup, StagedCode


class Prepared(NamedTuple):
    problem: str = ""
    base_python: str = ""
    environment: str = ""
    """The cache entry that has the job's requirements."""
    store_python: str = ""
    """An interpreter that has obstore."""
    store_environment: str = ""
    """Its cache entry, if it had to be installed."""

    @classmethod
    def read(cls, result_file: Path) -> Prepared:
        """Read the result and remove its file."""
        if not result_file.exists():
            return cls("The process that sets up the node has died. Its output is in the log.")
        prepared = cls(*json.loads(result_file.read_bytes()))
        result_file.unlink()
        return prepared


def cache_of(setup: Setup) -> PackageCache:
    return open_cache(setup.cache_dir, setup.cache_bytes)


def prepare(setup: Setup, python: str, leader: Versions | None) -> Prepared:
    """With the leader's versions, only the requirements are installed: the rest has been done by then."""
    cache, prepared = cache_of(setup), Prepared()
    try:
        if (setup.code or setup.checkpoints) and not leader:
            prepared = _with_store_client(cache)
        if setup.code and not leader:
            _fetch_code(setup.code, prepared.store_python)
        if setup.requirements:
            interpreter = Interpreter.named(python)
            installer = Installer(setup.requirements, interpreter, cache)
            try:
                own = installer.environment()
                entry = (installer.matching(own, leader) if leader else own).entry
            except InstallError as error:
                raise JobFailedError(f"The requirements cannot be installed: {error}") from None
            prepared = prepared._replace(base_python=interpreter.path, environment=str(entry))
        return prepared
    finally:
        cache.trim()


def _with_store_client(cache: PackageCache) -> Prepared:
    interpreter = Interpreter.named(sys.executable)
    if all(map(interpreter.has, STORE_CLIENT)):
        return Prepared(store_python=interpreter.path)
    try:
        installed = Installer(requirements_for(STORE_CLIENT), interpreter, cache).environment()
    except InstallError as error:
        raise JobFailedError(
            f"An object store needs obstore and certifi, which are not both in the image and cannot be installed. "
            f"Add them to the image or to the package index. {error}"
        ) from None
    return Prepared(store_python=str(installed.python), store_environment=str(installed.entry))


def _fetch_code(code: StagedCode, store_python: str) -> None:
    command = [*module_command(library_folder(), "storage.code", store_python), code.url, code.key, code.sha256]
    fetched = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", check=False)
    if fetched.returncode:
        raise JobFailedError(f"The job's code cannot be fetched: {fetched.stderr.strip()[-800:]}")


def main(plan_file: str, result_file: str) -> None:
    plan = Plan.from_json(Path(plan_file).read_text())
    assert plan.setup
    versions = os.environ.get(environment.VERSIONS)
    try:
        prepared = prepare(plan.setup, plan.python, Versions(*json.loads(versions)) if versions else None)
    except JobFailedError as error:
        prepared = Prepared(str(error))
    except (OSError, subprocess.CalledProcessError) as error:
        prepared = Prepared(f"The node cannot be set up: {error}. {environment.CACHE_DIR} says where packages go.")
    Path(result_file).write_text(json.dumps(prepared))


if __name__ == "__main__":
    main(*sys.argv[1:])
