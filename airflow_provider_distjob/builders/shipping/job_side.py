"""Functions that run in the job. A shipped module carries the source of those that it calls.

Each one stands alone, imports what it needs and runs on Python 3.9. Its globals are those of the shipped module.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def _distjob_annotation(text: str, *forms: Callable[[], Any]) -> Any:
    """The first form of an annotation that can be evaluated here, or else its text."""
    import contextlib

    for form in forms:
        with contextlib.suppress(Exception):
            return form()
    return text


def _distjob_run(
    source: str, line: int, skippable_as: str = "", keep: Sequence[str] = (), extends: Sequence[str] = ()
) -> None:
    """Run a statement of the DAG file as if it stood at ``line`` of the module.

    :param skippable_as: if set, a failure is only reported, and this is what the report calls the statement.
    :param keep: the environment variables that the statement may not change.
    :param extends: the variables that it adds to. One that the job inherited with that addition stays as it is.
    """
    import os
    import sys

    at_start = globals().setdefault("_distjob_environment", dict(os.environ))
    inherited = {name: value for name in extends if (value := os.environ.get(name)) and value == at_start.get(name)}
    kept = {name: os.environ.get(name) for name in keep}
    caller = sys._getframe(1)
    try:
        flags = caller.f_code.co_flags & __import__("__future__").annotations.compiler_flag
        exec(compile("\n" * (line - 1) + source, caller.f_code.co_filename, "exec", flags), globals())
    except Exception as error:
        if not skippable_as:
            raise
        print(f"[distjob] Skipped {skippable_as}, which failed here: {error!r}", file=sys.stderr)
    for name, old in inherited.items():
        before, found, after = os.environ.get(name, "").partition(old)
        if found and before in old and after in old:
            kept[name] = old
    for name, value in kept.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _distjob_on_demand(module_pattern: str, sources: Sequence[str], definitions: Mapping[str, Sequence[int]]) -> None:
    """Let pickle find the DAG file's classes, under this module's name and under the name that Airflow gives the file.

    :param definitions: for each name that the function does not use itself, which of ``sources`` define it. They
        run when the name is first asked for, since they may import a library that the job lacks.
    """
    import importlib.util
    import re
    import sys

    namespace, done = globals(), set()

    def define(name: str) -> Any:
        for index in definitions.get(name, ()):
            if index not in done:
                exec(sources[index], namespace)
                done.add(index)
        if name not in namespace:
            raise AttributeError(
                f"{name} was not sent to the job. If the DAG file defines it, name it in the function."
            )
        return namespace[name]

    class Alias:
        def find_spec(self, name: str, *_: Any) -> Any:
            loader: Any = self
            return importlib.util.spec_from_loader(name, loader) if re.fullmatch(module_pattern, name) else None

        def create_module(self, _: Any) -> None:
            return None

        def exec_module(self, module: Any) -> None:
            sys.modules[module.__name__] = sys.modules[namespace["__name__"]]

    namespace["__getattr__"] = define
    sys.meta_path.append(Alias())


def _distjob_define_all(names: Sequence[str]) -> None:
    """Define every name that can be defined here, for code that looks names up in ``globals()``."""
    import contextlib

    for name in names:
        with contextlib.suppress(Exception):
            globals()["__getattr__"](name)
