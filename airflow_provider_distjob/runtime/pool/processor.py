"""Builds the user's object once, and calls it for each item or batch."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import importlib
import inspect
import time
import types
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.data.input_format import Rows
from airflow_provider_distjob.runtime.data.pieces import Piece
from airflow_provider_distjob.runtime.pool.actor_data import ActorData
from airflow_provider_distjob.runtime.protocol.errors import describe_exception


class ChunkResult(NamedTuple):
    """The results of a chunk's first items, or of all of them."""

    finished: int
    """The number of those items."""
    results: list[Any]
    seconds: float
    error: dict[str, str] | None = None
    """The error of the call that came after those results, if it failed."""
    piece: Piece | None = None
    """Where the results are instead, if the pool has an output."""
    bytes_each: int = 0
    """The size of an item that the actor has read."""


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

    def work(self, items: Rows, data: ActorData, budget: float) -> ChunkResult:
        """Process items until ``budget`` seconds have passed, so that the driver can share out the rest again.

        It also stops at an error. The driver retries the item, because a failed call may have changed this copy.
        """
        results: list[Any] = []
        size, total, finished, began = self._batch_size, len(items), 0, time.perf_counter()
        try:
            while finished < total and not (finished and time.perf_counter() - began > budget):
                if size is None:
                    results.append(data.take_result(self._result_of(items[finished])))
                    finished += 1
                else:
                    count = min(size, total - finished)
                    results += data.take_batch(self._result_of(data.present(items[finished : finished + count])), count)
                    finished += count
        except BaseException as error:
            return ChunkResult(finished, results, time.perf_counter() - began, describe_exception(error))
        return ChunkResult(finished, results, time.perf_counter() - began)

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

    def _result_of(self, argument: Any) -> Any:
        value = self._call(argument)
        if type(value) is not types.CoroutineType:
            return value
        asyncio.set_event_loop(self._loop)  # A constructor that called ``asyncio.run`` has unset it.
        return self._loop.run_until_complete(value)
