"""Adjusts a library right after the user's code has imported it, if it ever does."""

from __future__ import annotations

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


class _AfterImportFinder:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in self.actions else None
        if spec and spec.loader:
            run_module = spec.loader.exec_module

            def run_and_adjust(module: Any) -> None:
                run_module(module)
                for action in self.actions[name]:
                    action(module)

            spec.loader.exec_module = run_and_adjust
        return spec


_FINDER = _AfterImportFinder()


def after_import(module: str, action: Callable[[Any], None]) -> None:
    """``module`` must be inside a package. The package's own finder then still decides where it comes from."""
    _FINDER.actions.setdefault(module, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def intercept(module: str, function: str, replacement: Callable[..., Any]) -> None:
    """Have calls of a module's ``function`` or ``Class.method`` go to ``replacement``, with the original first."""

    def replace(imported: Any) -> None:
        class_name, _, name = function.rpartition(".")
        owner = getattr(imported, class_name, None) if class_name else imported
        if original := getattr(owner, name, None):

            @functools.wraps(original)
            def intercepted(*args: Any, **kwargs: Any) -> Any:
                return replacement(original, *args, **kwargs)

            setattr(owner, name, intercepted)

    after_import(module, replace)
