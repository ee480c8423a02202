"""One actor of a pool: it builds the user's object once, and calls it for each item or batch."""

from __future__ import annotations

import asyncio
import functools
import gc
import importlib
import inspect
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from airflow_provider_distjob.runtime.protocol.errors import describe_exception
from airflow_provider_distjob.runtime.protocol.jsonable import to_jsonable

_PLAIN = frozenset({int, str, bool, type(None)})


class ChunkResult(NamedTuple):
    """The results of a chunk's first items, or of all of them."""

    results: list[Any]
    seconds: float
    error: dict[str, str] | None = None
    """The error of the call that came after those results, if it failed."""


class PoolActor:
    def __init__(self, batch_size: int | None) -> None:
        self._batch_size = batch_size

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def build(self, module: str, name: str, keywords: dict[str, Any]) -> dict[str, str] | None:
        """Import and construct the user's callable. Returns the error, if there is one."""
        try:
            target = getattr(importlib.import_module(module), name)
            call: Any = target(**keywords) if inspect.isclass(target) else functools.partial(target, **keywords)
        except (Exception, SystemExit) as error:
            return describe_exception(error)
        is_async = inspect.iscoroutinefunction(type(call).__call__ if inspect.isclass(target) else target)
        loop = asyncio.new_event_loop() if is_async else None
        self._call: Callable[[Any], Any] = (lambda item: loop.run_until_complete(call(item))) if loop else call
        gc.freeze()  # Otherwise the garbage collector would walk every imported object once in a few thousand results.
        return None

    def work(self, items: list[Any], budget: float) -> ChunkResult:
        """Process items until ``budget`` seconds have passed, so that the driver can share out the rest again.

        It also stops at an error. The driver retries the item, because a failed call may have changed this copy.
        """
        results: list[Any] = []
        size, began = self._batch_size or 1, time.perf_counter()
        while len(results) < len(items) and not (results and time.perf_counter() - began > budget):
            try:
                results += self._apply(items[len(results) : len(results) + size])
            except Exception as error:
                return ChunkResult(results, time.perf_counter() - began, describe_exception(error))
        return ChunkResult(results, time.perf_counter() - began)

    def _apply(self, batch: list[Any]) -> list[Any]:
        if self._batch_size is None:
            return [_as_json(self._call(batch[0]))]
        values = _as_json(self._call(list(batch)))
        if not isinstance(values, list) or len(values) != len(batch):
            got = f"{len(values)} result(s)" if isinstance(values, list) else f"a {type(values).__name__}"
            raise ValueError(f"A batch of {len(batch)} item(s) gave {got}. Return a list with one result for each.")
        return values


def _as_json(value: Any, depth: int = 0) -> Any:
    """A fast path for small, plain results, for which it is several times as fast as ``to_jsonable``."""
    kind = type(value)
    if kind in _PLAIN or (kind is float and math.isfinite(value)):
        return value
    if kind in (list, tuple) and depth < 4:
        return [_as_json(part, depth + 1) for part in value]
    if kind is dict and depth < 4 and all(type(key) is str for key in value):
        return {key: _as_json(part, depth + 1) for key, part in value.items()}
    return to_jsonable(value, "its result")
