"""Runs coroutines one effect at a time, with no event loop, so that a test can interleave them or kill one anywhere."""

import contextvars
import types

from airflow_provider_distjob.backends.api import TransientBackendError

CALLER = contextvars.ContextVar("the kind of process")


class ViolationError(BaseException):
    """A broken promise. It is no Exception, so the code under test cannot swallow it."""


class SigtermError(BaseException):
    pass


def require(condition, promise):
    if not condition:
        raise ViolationError(promise)


@types.coroutine
def pause(*_):
    """Gives whether the call that is under way fails."""
    return (yield)


async def effect(action, error=TransientBackendError):
    """A call to another system. It may fail before it has had its effect, or after."""
    if await pause():
        raise error("the request was lost")
    answer = action()
    if await pause():
        raise error("the answer was lost")
    return answer


class Process:
    def __init__(self, kind, task, coroutine):
        self.kind, self.task, self._coroutine = kind, task, coroutine
        self.is_alive, self.was_interrupted = True, False
        self._context = contextvars.Context()
        self._context.run(CALLER.set, kind)
        self.step()

    def step(self, *, fails=None):
        self._resume(self._coroutine.send, fails)

    def interrupt(self, error):
        self.was_interrupted = True
        self._resume(self._coroutine.throw, error)

    def kill(self):
        self.is_alive = False
        self._context.run(self._coroutine.close)

    def _resume(self, how, value):
        try:
            self._context.run(how, value)
        except StopIteration:
            self.is_alive = False
