"""One execution of a task on a worker: rendering its templates, interrupting it, deferring and resuming."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import jinja2
import pendulum
from airflow.sdk import BaseOperator, Context
from airflow.triggers.base import BaseTrigger

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.submission.events import DeferredTry
from airflow_provider_distjob.lifecycle.submission.record import ClearMark
from airflow_provider_distjob.lifecycle.xcom_keys import (
    JOB_REF,
    JOB_RESULT,
    JOB_SUMMARY,
    JOB_SUMMARY_COPY,
    JOB_TRY,
    RETURN_VALUE,
)
from airflow_provider_distjob.spec.checking import is_template

_T = TypeVar("_T")
_TRIGGER_FAILED = "__fail__"
_IN_FIELD = "The template is in "
# Azure ML's placeholders, and the shell's ${#name}, which Jinja would take for the start of a comment.
_NOT_JINJA = re.compile(r"""(?<!\{\{ ["'])(?<!\{\{["'])\$(?:\{\{.*?\}\}|\{#)""")


class WorkerStoppedError(DistJobError):
    """The task's process was told to end."""


class WorkerExecution:
    """Runs a coroutine so that a signal handler can end it."""

    def __init__(self, *, interrupted: bool) -> None:
        self._interrupted = interrupted
        self._cancel: Callable[[], object] | None = None

    def interrupt(self) -> None:
        """Cancel the coroutine, since Airflow keeps `execute` running after SIGTERM. Safe in a signal handler."""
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


@contextlib.contextmanager
def _naming_field(key: str) -> Iterator[None]:
    """Adds a note to Jinja's error that says where the template is. The template itself may hold a secret."""
    try:
        yield
    except jinja2.TemplateError as error:
        inner = getattr(error, "__notes__", None)
        advice = "If those braces are not Airflow's, put {% raw %} and {% endraw %} around them."
        error.__notes__ = [
            inner[0].replace(_IN_FIELD, f"{_IN_FIELD}{key}.") if inner else f"{_IN_FIELD}{key}. {advice}"
        ]
        raise


class LifecycleOperator(BaseOperator):
    """The base of all our operators and sensors: it runs lifecycle coroutines, and handles deferral."""

    _execution: WorkerExecution | None = None
    _killed = False
    _summary: Mapping[str, Any] = {}
    """That of the job, for the task's links and its lineage, which Airflow asks for after ``execute``."""
    _try_started_at: pendulum.DateTime | None = None

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        """Leave plain text alone. Jinja would drop a final newline, and native rendering turns "1.10" into 1.1."""
        if isinstance(content, str):
            if not is_template(_NOT_JINJA.sub("", content)) or id(content) in (seen_oids or ()):
                return content
            if "raw %}" not in content:
                content = _NOT_JINJA.sub(r"{% raw %}\g<0>{% endraw %}", content)
        if isinstance(content, dict) and id(content) not in (seen_oids or ()):
            jinja_env, rendered = jinja_env or self.get_template_env(), {}
            for key, value in content.items():
                with _naming_field(str(key)):
                    rendered[key] = self.render_template(value, context, jinja_env, seen_oids)
            return rendered
        return super().render_template(content, context, jinja_env, seen_oids)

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
            cause = "".join(details.get("traceback") or [str(details.get("error"))])
            return self._resume_without_trigger(context, cause)
        return super().resume_execution(next_method, next_kwargs, context)

    def _resume_without_trigger(self, context: Context, cause: str) -> Any:
        """Keep waiting on this worker after the trigger has crashed, because the job itself may be fine."""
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
        """True if the event is for this try. The first release's events name no try, so they are known by a key."""
        if isinstance(event, dict) and "version" in event:
            try_id = event.get("try_id")
            is_own = try_id == str(context["ti"].id) if try_id else any(key in event for key in first_release_keys)
            if is_own:
                return True
        self.log.warning("The event that resumed this task comes from another task's or try's trigger. It is ignored.")
        return False

    async def _is_the_try_that_deferred(self, ti: Any) -> bool:
        """Detect a clear during a resume, which leaves the new try with the old one's event, start date and XComs."""
        task = TaskKey.of(ti)
        saved = await retry_transient(lambda: sdk.pull_xcom(task, JOB_TRY), self.log, "read the XCom job_try")
        if not saved:
            return True
        deferred = DeferredTry.from_dict(saved)
        if deferred.try_id == str(ti.id):
            self._try_started_at = deferred.started_at
            return True
        self._try_started_at = pendulum.now()
        for key in (JOB_REF, JOB_SUMMARY, JOB_SUMMARY_COPY, JOB_RESULT, RETURN_VALUE):
            await retry_transient(lambda: sdk.delete_xcom(task, key), self.log, f"delete the XCom {key}")  # noqa: B023
        return False


def clear_mark_of(context: Context) -> ClearMark | None:
    return ClearMark.of(getattr(context["ti"], "context_carrier", None), context["dag_run"].clear_number)
