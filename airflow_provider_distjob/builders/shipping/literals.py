"""Writes plain data as source text. Data is shipped by value, since computing it may need Airflow."""

import collections
import datetime
import decimal
import math
import pathlib
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

_MAX_DEPTH = 50
_MUTABLE = (list, set, dict)
_CONTAINERS = (*_MUTABLE, tuple, frozenset)


def is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) not in _CONTAINERS:
        return _scalar(value) is not None
    return depth < _MAX_DEPTH and all(is_plain(item, depth + 1) for item in _items(value))


def is_mutable(plain: Any) -> bool:
    return any(type(part) in _MUTABLE for part in _parts(plain))


def has_text(plain: Any) -> bool:
    return any(type(part) in (str, bytes, pathlib.PosixPath, uuid.UUID) for part in _parts(plain))


class LiteralWriter:
    """Writes values so that a list, dict or set which several of them share is still one object in the job.

    The texts must run in the order in which they were written.
    """

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._uses = collections.Counter(id(part) for value in values for part in _parts(value))
        self._names: dict[int, str] = {}

    def write(self, value: Any) -> str:
        if type(value) not in _CONTAINERS:
            return str(_scalar(value))
        if id(value) in self._names:
            return self._names[id(value)]
        text = self._container(value)
        if type(value) in _MUTABLE and self._uses[id(value)] > 1:
            name = self._names[id(value)] = f"_distjob_shared_{len(self._names)}"
            return f"({name} := {text})"
        return text

    def _container(self, value: Any) -> str:
        if type(value) is dict:
            return "{" + ", ".join(f"{self.write(key)}: {self.write(item)}" for key, item in value.items()) + "}"
        items = ", ".join(map(self.write, value))
        if type(value) is tuple:
            return f"({items},)" if value else "()"
        return f"[{items}]" if type(value) is list else _builtin(f"{type(value).__name__}([{items}])")


def _items(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if type(container) is dict else container


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for item in _items(value) if type(value) in _CONTAINERS else ():
        yield from _parts(item)


def _builtin(call: str) -> str:
    """The DAG file may have given the name of a builtin to something else."""
    return f"__import__('builtins').{call}"


def _scalar(value: Any) -> str | None:
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes):
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else _builtin(f"float('{value}')")
    if kind is range:
        return _builtin(repr(value))
    if kind is pathlib.PosixPath:
        return f"__import__('pathlib').Path({str(value)!r})"
    if kind in (decimal.Decimal, uuid.UUID):
        return f"__import__({kind.__module__!r}).{value!r}"
    has_fixed_offset = kind in (datetime.datetime, datetime.time) and (
        value.tzinfo is None or type(value.tzinfo) is datetime.timezone
    )
    if has_fixed_offset or kind in (datetime.date, datetime.timedelta):
        return f"(lambda datetime: {value!r})(__import__('datetime'))"
    return None
