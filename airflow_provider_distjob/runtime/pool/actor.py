"""One actor of a pool: it builds the user's object once, and calls it for each item or batch."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from airflow_provider_distjob.runtime.errors import describe_exception
from airflow_provider_distjob.runtime.jsonable import to_jsonable

_PLAIN = frozenset({int, str, bool, type(None)})


class Done(NamedTuple):
    """The first part of a chunk, or all of it."""

    results: list[Any]
    errors: dict[int, dict[str, str]]
    """By position. Those items have used up their retries."""
    seconds: float


class PoolActor:
    def __init__(self, batch_size: int | None, retries: int, stops_at_error: bool) -> None:
        self._batch_size = batch_size
        self._retries = retries
        self._stops_at_error = stops_at_error

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def build(self, module: str, name: str, keywords: dict[str, Any]) -> dict[str, str] | None:
        """Gives the error, if there is one."""
        try:
            target = getattr(importlib.import_module(module), name)
            call: Any = target(**keywords) if inspect.isclass(target) else functools.partial(target, **keywords)
        except (Exception, SystemExit) as error:
            return describe_exception(error)
        is_async = inspect.iscoroutinefunction(type(call).__call__ if inspect.isclass(target) else target)
        loop = asyncio.new_event_loop() if is_async else None
        self._call: Callable[[Any], Any] = (lambda item: loop.run_until_complete(call(item))) if loop else call
        return None

    def work(self, items: list[Any], tries_used: int, budget: float) -> Done:
        """Stops after the call that passes ``budget`` seconds, so that slow items are shared out again."""
        results: list[Any] = []
        errors: dict[int, dict[str, str]] = {}
        size, began = self._batch_size or 1, time.perf_counter()
        while len(results) < len(items) and not (errors and self._stops_at_error):
            batch = items[len(results) : len(results) + size]
            try:
                results += self._apply(batch)
                failure = None
            except Exception as error:
                failure = error
            # A bad batch is gone through item by item, to find the one at fault.
            for item in batch if failure is not None else ():
                if not (errors and self._stops_at_error):
                    self._try_alone(item, failure if len(batch) == 1 else None, tries_used, results, errors)
            if time.perf_counter() - began > budget:
                break
        return Done(results, errors, time.perf_counter() - began)

    def _try_alone(
        self, item: Any, error: Exception | None, tries_used: int, results: list[Any], errors: dict[int, dict[str, str]]
    ) -> None:
        for _ in range(tries_used + (error is not None), self._retries + 1):
            try:
                results += self._apply([item])
                return
            except Exception as again:
                error = again
        errors[len(results)] = describe_exception(error or RuntimeError("it has no tries left"))
        results.append(None)

    def _apply(self, batch: list[Any]) -> list[Any]:
        if self._batch_size is None:
            value = self._call(batch[0])
            return [value if type(value) in _PLAIN else to_jsonable(value, "its result")]
        values = to_jsonable(self._call(batch), "its result")
        if not isinstance(values, list) or len(values) != len(batch):
            got = f"{len(values)} result(s)" if isinstance(values, list) else f"a {type(values).__name__}"
            raise ValueError(f"A batch of {len(batch)} item(s) gave {got}. Return a list with one result for each.")
        return values
