"""Runs one stretch of a task on a worker, and decides what becomes of the job if the stretch is cut short."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_provider_distjob import exceptions
from airflow_provider_distjob.lifecycle import actions, airflow_side
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.judge import BY_AIRFLOW
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.spec.ref import JobRef

_T = TypeVar("_T")
_LAST_WORD_SECONDS = 60
_ALARM_MARGIN_SECONDS = 120


class WorkerStoppedError(exceptions.DistJobError):
    """The task's process was told to end."""


class Stretch:
    def __init__(self, log: Logger, *, interrupted: bool) -> None:
        self.in_test_command = airflow_side.in_test_command()
        self._log = log
        self._interrupted = interrupted
        self._cancel: Callable[[], object] | None = None

    def interrupt(self) -> None:
        """Safe in a signal handler. Airflow keeps `execute` running after SIGTERM, so it must be ended from here."""
        self._interrupted = True
        if self._cancel:
            self._cancel()

    def run(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        async def interruptible() -> _T:
            task = asyncio.ensure_future(work())
            loop = asyncio.get_running_loop()
            self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
            try:
                if self._interrupted:
                    task.cancel()
                return await task
            finally:
                self._cancel = None

        with contextlib.suppress(asyncio.CancelledError):
            outcome = asyncio.run(interruptible())
            if not self._interrupted:
                return outcome
        raise WorkerStoppedError("The task's process was told to end.")

    def settle(self, ref: JobRef, task: TaskKey, error: BaseException, *, runs_again: bool) -> None:
        """Stop the job if a person wants that or nobody will come back for it. Otherwise leave it to the next try."""
        signalled = isinstance(error, (WorkerStoppedError, KeyboardInterrupt))

        async def decide() -> None:
            if signalled and self.in_test_command:
                await actions.request_stop(ref, f"{BY_AIRFLOW}was interrupted", self._log)
            elif isinstance(error, AirflowTaskTimeout):
                await actions.request_stop(ref, f"{BY_AIRFLOW}reached its execution_timeout", self._log)
            elif not runs_again:
                await actions.request_stop(ref, f"{BY_AIRFLOW}was ended, and will not run again", self._log)
            elif not (signalled and await actions.stop_if_task_was_stopped(ref, task, self._log)):
                self._log.warning("%s is left as it is, for the next try to pick up.", ref.submission)

        asyncio.run(actions.or_warn_of_orphan(decide(), ref, _LAST_WORD_SECONDS, self._log))


class Interruptible(BaseOperator):
    _stretch: Stretch | None = None
    _killed = False

    def on_kill(self) -> None:
        self._killed = True
        if self._stretch:
            self._stretch.interrupt()

    def _new_stretch(self) -> Stretch:
        self._stretch = Stretch(self.log, interrupted=self._killed)
        return self._stretch

    def _run(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        return self._new_stretch().run(work)


def postpone_airflows_timeout(grace_period: float) -> None:
    """The watch enforces execution_timeout, grace period included. Airflow's alarm stays as a last resort."""
    if threading.current_thread() is threading.main_thread() and (left := signal.getitimer(signal.ITIMER_REAL)[0]):
        signal.setitimer(signal.ITIMER_REAL, left + grace_period + _ALARM_MARGIN_SECONDS)
