"""Lets a cancelled trigger finish what it must.

Airflow cancels a stopped task's trigger again every second until it has ended. That cuts ``on_kill`` short, whatever
``[triggerer] on_kill_timeout`` says.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")
_UNWINDING_SECONDS = 3


async def see_through(task: asyncio.Task[Any], seconds: float) -> None:
    """Wait for a task, for at most that long, however often the caller is cancelled."""
    give_up = time.monotonic() + seconds
    while not task.done() and (left := give_up - time.monotonic()) > 0:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task], timeout=left)
    task.cancel()


async def cancelled_once(work: Coroutine[Any, Any, _T]) -> _T:
    """Airflow calls ``on_kill`` only if its own CancelledError comes back, which ``work`` may replace as it unwinds."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await see_through(task, _UNWINDING_SECONDS)
        raise
    return task.result()
