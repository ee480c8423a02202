"""The one retry policy: exponential backoff with jitter, for anything that may work if it is tried again."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import tenacity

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


def _wait_seconds(failures: int) -> float:
    """The wait doubles with each failure. Half of it is random, so that a thousand triggers do not retry together."""
    doublings = min(failures - 1, 32)  # A watch can fail for days, which would overflow a float.
    return min(_FIRST_WAIT_SECONDS * 2.0**doublings, MAX_WAIT_SECONDS) * random.uniform(0.5, 1)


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
    """Call ``action`` again while it raises ``error_type``. After ``seconds`` the last error is raised."""
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(error_type),
        wait=lambda state: _wait_seconds(state.attempt_number),
        stop=tenacity.stop_after_delay(seconds),
        before_sleep=lambda state: backoff.warn(state.outcome.exception() if state.outcome else None),
        reraise=True,
    )
    async for attempt in retrying:
        with attempt:
            result = await action()
    return result


async def retry_transient(action: Callable[[], Awaitable[_T]], log: Logger, purpose: str) -> _T:
    """Retry a request to a backend or to Airflow. ``purpose`` completes the warning "Cannot ... for now"."""
    return await retry(action, TransientBackendError, _RETRY_LIMIT.get(RETRY_SECONDS), Backoff(log, purpose))


class Backoff:
    """The same waits for a stream or a watch, which never gives up and is reset whenever it makes progress."""

    def __init__(self, log: Logger | None = None, purpose: str = "") -> None:
        self._log = log
        self._purpose = purpose
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._warned_at = -float("inf")

    def warn(self, error: BaseException | None) -> None:
        if self._log and time.monotonic() - self._warned_at > _REMINDER_SECONDS:
            self._warned_at = time.monotonic()
            self._log.warning("Cannot %s for now; trying again. %s", self._purpose, error)

    async def wait(self, error: Exception | None = None, *, at_least: float = 0) -> None:
        self.warn(error)
        self._failures += 1
        await asyncio.sleep(max(_wait_seconds(self._failures), at_least))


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
