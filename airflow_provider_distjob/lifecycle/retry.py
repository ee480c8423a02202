"""Waiting out a backend that does not answer."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from airflow_provider_distjob.backends.base import TransientBackendError
from airflow_provider_distjob.lifecycle.logger import Logger

_T = TypeVar("_T")
_LONGEST_PAUSE = 15
_CROWD_TRIES_A_SECOND = 400
_REMINDER_SECONDS = 300
PATIENCE_SECONDS = 300
_SHORTER: contextvars.ContextVar[float] = contextvars.ContextVar("patience")


@contextlib.contextmanager
def shortened_to(seconds: float) -> Iterator[None]:
    """Give up on a transient error sooner, as a person at a terminal would want."""
    token = _SHORTER.set(seconds)
    try:
        yield
    finally:
        _SHORTER.reset(token)


class Backoff:
    """Pauses for longer after each failure, and says so once in a while."""

    def __init__(self, log: Logger, doing: str) -> None:
        self._log = log
        self._doing = doing
        self.reset()

    def reset(self) -> None:
        self._pause = 0.5
        self._told_at = -float("inf")

    async def after(self, error: Exception) -> None:
        if time.monotonic() - self._told_at > _REMINDER_SECONDS:
            self._told_at = time.monotonic()
            self._log.warning("Cannot %s for now; trying again. %s", self._doing, error)
        await self._wait(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _wait(self, seconds: float) -> None:
        # Spread out, so that a thousand triggers do not come back in the same instant.
        await asyncio.sleep(seconds * random.uniform(0.5, 1))


class LoadAwareBackoff(Backoff):
    """For what every job's watcher does in an outage. The more that wait, the longer, or they would fill the loop."""

    _waiting = 0

    async def _wait(self, seconds: float) -> None:
        LoadAwareBackoff._waiting += 1
        try:
            await super()._wait(max(seconds, LoadAwareBackoff._waiting / _CROWD_TRIES_A_SECOND))
        finally:
            LoadAwareBackoff._waiting -= 1


async def retry_transient(action: Callable[[], Awaitable[_T]], log: Logger, doing: str) -> _T:
    backoff, give_up = Backoff(log, doing), time.monotonic() + _SHORTER.get(PATIENCE_SECONDS)
    while True:
        try:
            return await action()
        except TransientBackendError as error:
            if time.monotonic() >= give_up:
                raise
            await backoff.after(error)
