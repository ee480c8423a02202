"""Runs uv, and fetches it first where the image has none."""

from __future__ import annotations

import collections
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.packages.cache import PackageCache
from airflow_provider_distjob.runtime.packages.interpreter import Interpreter
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.messages import say

_REQUIREMENT = "uv>=0.9"
_FROM_PIP = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL", "PIP_CERT": "SSL_CERT_FILE"}
# These would send the install to the image's own environment, or run the job's start-up hooks inside a build.
_NOT_INHERITED = (
    "UV_SYSTEM_PYTHON",
    "UV_PYTHON",
    "UV_PROJECT",
    "UV_WORKING_DIR",
    "UV_NO_SYNC",
    "VIRTUAL_ENV",
    "PYTHONPATH",
)
_RUN_PIP = """
import glob, os, runpy, sys, sysconfig
# An interpreter without pip usually still has the copy from which it would install one.
bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
for folder in filter(None, [bundled, sysconfig.get_config_var("WHEEL_PKG_DIR")]):
    sys.path += glob.glob(os.path.join(folder, "pip-*.whl"))
runpy.run_module("pip", run_name="__main__")
"""


class InstallError(JobFailedError):
    """An installer has failed. The message is its own explanation."""


def settings() -> dict[str, str]:
    """The variables that steer uv. pip's are passed on too, since an image that uses a mirror often sets only those."""
    own = {name: value for name, value in os.environ.items() if name.startswith("UV_") and name not in _NOT_INHERITED}
    from_pip = {uv: os.environ[pip] for pip, uv in _FROM_PIP.items() if pip in os.environ and uv not in os.environ}
    if "UV_DEFAULT_INDEX" in own:
        from_pip.pop("UV_INDEX_URL", None)
    return {**from_pip, **own}


class Uv:
    def __init__(self, interpreter: Interpreter, cache: PackageCache, downloads: Path) -> None:
        self._interpreter = interpreter
        self._cache = cache
        # A package's build script must not see the keys of a store.
        hidden = {*_NOT_INHERITED, *environment.STORES, *environment.DATA_STORES}
        inherited = {name: value for name, value in os.environ.items() if name not in hidden}
        self._env = {"UV_CACHE_DIR": str(downloads), **inherited, **settings(), "UV_PYTHON_DOWNLOADS": "never"}
        search_path = os.pathsep.join([*interpreter.script_folders, os.environ.get("PATH", os.defpath)])
        self._program = shutil.which("uv", path=search_path) or str(cache.get("uv", self._fetch) / "bin/uv")

    def run(self, *arguments: str | Path, folder: Path, env: Mapping[str, str] | None = None) -> None:
        self._run([self._program, "--color=never", "--no-progress", *arguments], folder, env or {})

    def inconsistent_packages(self, python: Path) -> set[str]:
        """The packages of an environment whose own dependencies are missing from it, or have the wrong version."""
        command = [self._program, "--color=never", "pip", "check", "--python", str(python)]
        output = subprocess.run(command, env=self._env, cwd=python.parent, capture_output=True, check=False).stderr
        return set(re.findall(r"The package `([\w.-]+)` requires `", output.decode(errors="replace")))

    def locked_versions(self, project: Path, python: Path, without: Iterable[str] = ()) -> set[tuple[str, str]]:
        """The names and versions in a project's lock. ``without`` also leaves out what only those packages need."""
        command = [self._program, "export", "--frozen", "--no-dev", "--no-hashes", "--python", str(python)]
        command += [f"--prune={name}" for name in without]
        output = subprocess.run(command, env=self._env, cwd=project, capture_output=True, check=False).stdout
        return set(re.findall(r"(?m)^([\w.-]+)==([^\s;]+)", output.decode(errors="replace")))

    def _fetch(self, folder: Path) -> None:
        say("There is no uv on this node, so it is fetched with pip.")
        pip = [self._interpreter.path, "-c", _RUN_PIP, "install", "--quiet", "--no-input", "--no-cache-dir"]
        indexes = [self._env.get(name, "") for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")]
        env = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_USER": "0"}
        env["PIP_REQUIRE_VIRTUALENV"] = "0"
        if urls := [re.sub(r"^[\w-]+=", "", index) for index in " ".join(indexes).split()]:
            env["PIP_EXTRA_INDEX_URL"] = " ".join(urls)
            if any(indexes[:2]):
                env["PIP_INDEX_URL"] = urls[0]
        try:
            self._run([*pip, "--only-binary=:all:", "--target", folder, _REQUIREMENT], folder, env)
        except InstallError as error:
            raise InstallError(
                f"uv is not in the image, and pip cannot fetch it. Add uv to the image or to the index. {error}"
            ) from None

    def _run(self, command: Sequence[str | Path], folder: Path, env: Mapping[str, str]) -> None:
        last_lines: collections.deque[str] = collections.deque(maxlen=200)
        with subprocess.Popen(
            command,
            cwd=folder,
            env={**self._env, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            pass_fds=self._cache.build_locks,
        ) as process:
            for line in process.stdout or ():
                sys.stdout.write(line)
                sys.stdout.flush()
                last_lines.append(line.strip())
        if process.returncode:
            raise InstallError(_explanation(list(last_lines)) or f"The installer's exit code is {process.returncode}.")


def _explanation(lines: list[str]) -> str:
    """The start of the installer's error, which names the package, and its end, where a failed build says why."""
    start = next((at for at, line in enumerate(lines) if re.match(r"error:|ERROR:|\xd7", line)), max(0, len(lines) - 3))
    error = [line for line in lines[start:] if line.strip("^~ ")]
    return " ".join(error if len(error) <= 8 else [*error[:3], "...", *error[-5:]])
