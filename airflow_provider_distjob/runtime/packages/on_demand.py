"""Gives a running process the packages that this provider's own code needs, where its interpreter lacks them."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterable

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.protocol.setup import DEFAULT_CACHE_DIR, Requirements

STORE_CLIENT = ("obstore", "certifi")
_VERSIONS = {"obstore": ">=0.8.2,<0.13", "pyarrow": ">=19"}
_provided: dict[str, None] = {}


def requirements_for(packages: Iterable[str]) -> Requirements:
    return Requirements([f"{name}{_VERSIONS.get(name, '')}" for name in packages])


def provide(packages: Iterable[str]) -> None:
    _provided.update(dict.fromkeys(packages))
    if not (missing := [name for name in _provided if not importlib.util.find_spec(name)]):
        return
    from airflow_provider_distjob.runtime.packages.cache import open_cache
    from airflow_provider_distjob.runtime.packages.environments import Installer
    from airflow_provider_distjob.runtime.packages.interpreter import Interpreter
    from airflow_provider_distjob.runtime.packages.uv import InstallError

    try:
        cache = open_cache(DEFAULT_CACHE_DIR, sys.maxsize)
        installed = Installer(requirements_for(missing), Interpreter.named(sys.executable), cache).environment()
    except (InstallError, OSError) as error:
        raise JobFailedError(
            f"The pool's data needs {' and '.join(missing)}, which this Python lacks and cannot install. "
            f"Add that to the image or to the package index. {error}"
        ) from None
    sys.path.append(str(installed.site))
    importlib.invalidate_caches()


def provided() -> list[str]:
    """All that this process has asked for."""
    return list(_provided)
