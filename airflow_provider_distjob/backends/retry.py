"""The one retry policy: exponential backoff with jitter, for anything that may work if it is tried again."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.backends.logger import Logger

_T = TypeVar("_T")
RETRY_SECONDS = 300
BRIEF_RETRY_SECONDS = 10
"""For a person at a terminal, or a caller that has other places to ask."""
MAX_WAIT_SECONDS = 15
_REMINDER_SECONDS = 300
_MAX_RETRIES_PER_SECOND = 400
_FIRST_WAIT_SECONDS = 0.25
_RETRY_LIMIT: contextvars.ContextVar[float] = contextvars.ContextVar("retry_limit")


@contextlib.contextmanager
def retry_limit(seconds: float) -> Iterator[None]:
    """Make ``retry_transient`` give up sooner inside this block."""
    token = _RETRY_LIMIT.set(seconds)
    try:
        yield
    finally:
        _RETRY_LIMIT.reset(token)


async def retry(
    action: Callable[[], Awaitable[_T]], error_type: type[Exception], seconds: float, backoff: Backoff
) -> _T:
    """Call ``action`` again while it raises ``error_type``. After ``seconds`` the last error is raised.

    This is a plain loop because tenacity leaves a reference cycle behind for each call. With thousands of triggers,
    those lengthen the garbage collections that block the event loop.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await action()
        except error_type as error:
            if time.monotonic() >= deadline:
                raise
            await backoff.wait(error)


async def retry_transient(action: Callable[[], Awaitable[_T]], log: Logger, purpose: str) -> _T:
    """Retry a request to a backend or to Airflow. ``purpose`` completes the warning "Cannot ... for now"."""
    return await retry(action, TransientBackendError, _RETRY_LIMIT.get(RETRY_SECONDS), Backoff(log, purpose))


class Backoff:
    """The waits between tries. A stream or a watch never gives up, and resets this whenever it makes progress."""

    def __init__(self, log: Logger | None = None, purpose: str = "") -> None:
        self._log = log
        self._purpose = purpose
        self.reset()

    def reset(self) -> None:
        self._longest_wait = _FIRST_WAIT_SECONDS
        self._warned_at = -float("inf")

    def warn(self, error: BaseException | None) -> None:
        if self._log and time.monotonic() - self._warned_at > _REMINDER_SECONDS:
            self._warned_at = time.monotonic()
            self._log.warning("Cannot %s for now; trying again. %s", self._purpose, error)

    async def wait(self, error: Exception | None = None, *, at_least: float = 0) -> None:
        self.warn(error)
        # Half of the wait is random, so that a thousand triggers do not all retry at the same instant.
        seconds = self._longest_wait * random.uniform(0.5, 1)
        self._longest_wait = min(2 * self._longest_wait, MAX_WAIT_SECONDS)
        await asyncio.sleep(max(seconds, at_least))


class LoadAwareBackoff(Backoff):
    """Waits longer the more watchers are waiting, so that in an outage their retries cannot fill the event loop."""

    _waiting = 0

    async def wait(self, error: Exception | None = None, *, at_least: float = 0) -> None:
        LoadAwareBackoff._waiting += 1
        try:
            share = LoadAwareBackoff._waiting / _MAX_RETRIES_PER_SECOND * random.uniform(0.5, 1)
            await super().wait(error, at_least=max(at_least, share))
        finally:
            LoadAwareBackoff._waiting -= 1
