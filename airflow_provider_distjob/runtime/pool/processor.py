"""Builds the user's object once, and calls it for each item or batch."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import importlib
import inspect
import math
import time
import types
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.protocol.errors import describe_exception
from airflow_provider_distjob.runtime.protocol.jsonable import to_jsonable

_PLAIN = frozenset({int, str, bool, type(None)})


class ChunkResult(NamedTuple):
    """The results of a chunk's first items, or of all of them."""

    results: list[Any]
    seconds: float
    error: dict[str, str] | None = None
    """The error of the call that came after those results, if it failed."""


class ItemProcessor:
    def __init__(self, batch_size: int | None, module: str) -> None:
        self._batch_size = batch_size
        self._module = module
        self._call: Any = None
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def build(self, name: str, keywords: dict[str, Any]) -> dict[str, str] | None:
        """Import and construct the user's callable. Returns the error, if there is one."""
        try:
            target = getattr(importlib.import_module(self._module), name)
            self._call = target(**keywords) if inspect.isclass(target) else functools.partial(target, **keywords)
        except BaseException as error:
            return describe_exception(error)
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
            except BaseException as error:
                return ChunkResult(results, time.perf_counter() - began, describe_exception(error))
        return ChunkResult(results, time.perf_counter() - began)

    def release(self) -> None:
        """Cancel what ``asyncio.run`` would, and let go of the user's object.

        The loop stays open, since clients use it to close themselves at exit.
        """
        # The user's code may have closed the loop.
        with contextlib.suppress(RuntimeError):
            if tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._call = None

    def _apply(self, batch: list[Any]) -> list[Any]:
        if self._batch_size is None:
            return [_as_json(self._result_of(batch[0]))]
        values = _as_json(self._result_of(list(batch)))
        if not isinstance(values, list) or len(values) != len(batch):
            got = f"{len(values)} result(s)" if isinstance(values, list) else f"a {type(values).__name__}"
            raise ValueError(f"A batch of {len(batch)} item(s) gave {got}. Return a list with one result for each.")
        return values

    def _result_of(self, argument: Any) -> Any:
        value = self._call(argument)
        if type(value) is not types.CoroutineType:
            return value
        asyncio.set_event_loop(self._loop)  # A constructor that called ``asyncio.run`` has unset it.
        return self._loop.run_until_complete(value)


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
