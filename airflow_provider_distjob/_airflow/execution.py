"""One execution of a task on a worker: how it is interrupted, how it defers, and how it resumes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import pendulum
from airflow.sdk import BaseOperator

from airflow_provider_distjob import exceptions
from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.lifecycle.services import JOB_REF, JOB_RESULT, JOB_SUMMARY, JOB_TRY, RETURN_VALUE, TaskKey
from airflow_provider_distjob.lifecycle.submission.events import DeferredTry
from airflow_provider_distjob.lifecycle.submission.record import ClearMark

if TYPE_CHECKING:
    from airflow.sdk import Context
    from airflow.triggers.base import BaseTrigger

_T = TypeVar("_T")
_TRIGGER_FAILED = "__fail__"


class WorkerStoppedError(exceptions.DistJobError):
    """The task's process was told to end."""


class WorkerExecution:
    """Runs a coroutine so that a signal handler can end it."""

    def __init__(self, *, interrupted: bool) -> None:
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


class LifecycleOperator(BaseOperator):
    """The base of every task that calls the lifecycle, and may defer."""

    _execution: WorkerExecution | None = None
    _killed = False
    _try_started_at: pendulum.DateTime | None = None

    def on_kill(self) -> None:
        self._killed = True
        if self._execution:
            self._execution.interrupt()

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method not in ("execute_complete", _TRIGGER_FAILED):
            return super().resume_execution(next_method, next_kwargs, context)
        if not self._run(lambda: self._is_the_try_that_deferred(context["ti"])):
            self.log.info("The task was cleared as it resumed, so this try starts from the beginning.")
            return self.execute(context)
        if next_method == _TRIGGER_FAILED:
            details = next_kwargs or {}
            return self._resume_without_trigger(
                context, "".join(details.get("traceback") or [str(details.get("error"))])
            )
        return super().resume_execution(next_method, next_kwargs, context)

    def _resume_without_trigger(self, context: Context, cause: str) -> Any:
        """The trigger has crashed, which says nothing about what it waited for. Wait on this worker instead."""
        raise NotImplementedError

    @property
    def _services(self) -> AirflowServices:
        return AirflowServices(self.log)

    def _run(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        self._execution = WorkerExecution(interrupted=self._killed)
        return self._execution.run(work)

    def _started_at(self, context: Context) -> pendulum.DateTime:
        return self._try_started_at or pendulum.instance(context["ti"].start_date)

    def _defer_to(self, trigger: BaseTrigger, context: Context) -> NoReturn:
        ti = context["ti"]
        marker = DeferredTry(try_id=str(ti.id), started_at=self._started_at(context)).to_dict()
        self._run(lambda: retry_transient(lambda: sdk.push_xcom(TaskKey.of(ti), JOB_TRY, marker), self.log, "defer"))
        self.defer(trigger=trigger, method_name="execute_complete")

    def _is_own_event(self, event: Any, context: Context, *first_release_keys: str) -> bool:
        """True if the event names this try. The first release's named none, and are known by having one of the keys."""
        if isinstance(event, dict) and "version" in event:
            try_id = event.get("try_id")
            if try_id == str(context["ti"].id) if try_id else not event.keys().isdisjoint(first_release_keys):
                return True
        self.log.warning("The event that resumed this task comes from another task's or try's trigger. It is ignored.")
        return False

    async def _is_the_try_that_deferred(self, ti: Any) -> bool:
        """A task that is cleared as it resumes hands its event, its start date and its XComs on to its next try."""
        task = TaskKey.of(ti)
        saved = await retry_transient(lambda: sdk.pull_xcom(task, JOB_TRY), self.log, "read the XCom job_try")
        if not saved:
            return True
        deferred = DeferredTry.from_dict(saved)
        if deferred.try_id == str(ti.id):
            self._try_started_at = deferred.started_at
            return True
        self._try_started_at = pendulum.now()
        for key in (JOB_REF, JOB_SUMMARY, JOB_RESULT, RETURN_VALUE):
            await retry_transient(lambda: sdk.delete_xcom(task, key), self.log, f"delete the XCom {key}")  # noqa: B023
        return False


def clear_mark_of(context: Context) -> ClearMark | None:
    return ClearMark.of(getattr(context["ti"], "context_carrier", None), context["dag_run"].clear_number)
