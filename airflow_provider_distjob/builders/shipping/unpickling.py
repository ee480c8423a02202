"""Lets an ordinary task load what a job has pickled.

In a job the DAG file's classes belong to the shipped module, and pickle records that module's name. On an Airflow
worker, importing that name gives a module that looks the classes up in the DAG file.
"""

import importlib.abc
import importlib.machinery
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from airflow_provider_distjob.builders.shipping.modules import is_installed

DAG_MODULE_PREFIX = "unusual_prefix_"
# Users' checkpoints hold this name, so it must be importable for as long as they are kept.
_SHIPPED_MODULE = "distjob_function"


class _ShippedModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name == _SHIPPED_MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find_definition


def install_finder() -> None:
    """It is asked last, so it costs other imports nothing."""
    sys.meta_path.append(_ShippedModuleFinder())


def _find_definition(name: str) -> Any:
    """Look in the user's files that are running, nearest first, and then in the DAG file that is loaded."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    running = [frame.f_globals for frame in frames if not is_installed(Path(frame.f_code.co_filename))]
    loaded = [vars(module) for key, module in list(sys.modules.items()) if key.startswith(DAG_MODULE_PREFIX)]
    for found in (_definitions(name, running)[:1], _definitions(name, loaded)):
        if len(set(found)) == 1:
            return found[0]
    raise AttributeError(
        f"A job pickled {name}, which this task's DAG file does not define at its top level. "
        "Define it in a module that both import, and send that module with code."
    )


def _definitions(name: str, namespaces: list[dict[str, Any]]) -> list[Any]:
    values = [namespace.get(name) for namespace in namespaces]
    return [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
