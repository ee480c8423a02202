"""Lets a cancelled trigger finish its cleanup.

Airflow cancels a stopped task's trigger again every second until it has ended. That cuts ``on_kill`` short, whatever
``[triggerer] on_kill_timeout`` says.
"""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")
_UNWINDING_SECONDS = 3


async def wait_despite_cancels(task: asyncio.Task[Any], seconds: float) -> None:
    """Wait up to ``seconds`` for a task, however often the caller is cancelled, and then cancel the task."""
    deadline = time.monotonic() + seconds
    while not task.done() and (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task], timeout=left)
    task.cancel()


async def forward_first_cancel(work: Coroutine[Any, Any, _T]) -> _T:
    """Run ``work``, and re-raise the original CancelledError, without which Airflow does not call ``on_kill``."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        await wait_despite_cancels(task, _UNWINDING_SECONDS)
        raise
    return task.result()
