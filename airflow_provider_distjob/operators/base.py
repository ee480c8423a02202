"""What the tasks that own a job have in common."""

from __future__ import annotations

import asyncio
import datetime
import os
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.execution import LifecycleOperator, WorkerStoppedError, clear_mark_of
from airflow_provider_distjob._airflow.refusals import invalid_is_final
from airflow_provider_distjob._airflow.services import TaskStateStore
from airflow_provider_distjob._airflow.settings import Settings, chosen_conn_id
from airflow_provider_distjob._airflow.templating import KeepsPlainText
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.submission import interruption
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.submission.runner import Done, JobRequest, TaskRunner
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, TaskStatus
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem
from airflow_provider_distjob.operators.links import AzureMLStudioLink, RayDashboardLink, TensorBoardLink
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import literal_secrets
from airflow_provider_distjob.triggers import JobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, Number, Quantity, Switch, Table, Text

    Duration = datetime.timedelta | Quantity

_LAST_WORD_SECONDS = 60


class JobOperator(KeepsPlainText, LifecycleOperator):
    """Its arguments are described at ``DistributedTrainingOperator``."""

    template_fields: Sequence[str] = (
        *("code", "python", "envs", "secret_envs"),
        *("conn_id", "deferrable", "wait_for_completion", "queue_timeout", "startup_timeout", "run_timeout"),
        *("stall_timeout", "grace_period", "max_preemptions", "checkpoint_root", "log_ranks"),
    )

    operator_extra_links = (RayDashboardLink(), AzureMLStudioLink(), TensorBoardLink())

    _deferred_inline = False
    _links: Mapping[str, str] = {}

    def __init__(
        self,
        *,
        code: Text | os.PathLike[str] | None = None,
        python: Text | os.PathLike[str] | None = None,
        envs: Table | None = None,
        secret_envs: Table | None = None,
        conn_id: Text | None = None,
        deferrable: Switch | None = None,
        wait_for_completion: Switch = True,
        queue_timeout: Duration | None = None,
        startup_timeout: Duration | None = None,
        run_timeout: Duration | None = None,
        stall_timeout: Duration | None = None,
        grace_period: Duration = 30,
        max_preemptions: Number = 3,
        checkpoint_root: Text | os.PathLike[str] | None = None,
        log_ranks: Items | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.code = code
        self.python = python
        self.envs = envs
        self.secret_envs = secret_envs
        self.conn_id: Any = conn_id
        self.deferrable = deferrable
        self.wait_for_completion = wait_for_completion
        self.queue_timeout = queue_timeout
        self.startup_timeout = startup_timeout
        self.run_timeout = run_timeout
        self.stall_timeout = stall_timeout
        self.grace_period = grace_period
        self.max_preemptions = max_preemptions
        self.checkpoint_root = checkpoint_root
        self.log_ranks = log_ranks
        refuse(f"The task {self.task_id}", literal_secrets(secret_envs))

    def execute(self, context: Context) -> Any:
        return self._advance(context, None, is_starting=True)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        is_own = self._is_own_event(event, context, "result_at")
        return self._advance(context, Verdict.from_dict(event) if is_own else None)

    def on_kill(self) -> None:
        super().on_kill()
        if self._deferred_inline:
            signal.raise_signal(signal.SIGINT)

    def _resume_without_trigger(self, context: Context, cause: str) -> Any:
        return self._advance(context, Verdict(problem=WatchProblem.CRASHED, message=cause))

    def _describe(self, settings: Settings, context: Context) -> JobSpec:
        raise NotImplementedError

    def _advance(self, context: Context, event: Verdict | None, *, is_starting: bool = False) -> Any:
        with invalid_is_final():
            runner = self._runner(context, is_starting=is_starting)
            try:
                outcome = self._run(lambda: runner.run(event))
            except BaseException as error:
                if (record := runner.record) and not record.has_finished:
                    stopping = self._stop_if_abandoned(record, context, error)
                    asyncio.run(interruption.warn_if_stop_fails(stopping, record.ref, _LAST_WORD_SECONDS, self.log))
                raise
            finally:
                self._links = runner.links
        if isinstance(outcome, Done):
            return outcome.value
        self._deferred_inline = sdk.in_test_command()
        return self._defer_to(JobTrigger(**outcome.to_dict()), context)

    def _runner(self, context: Context, *, is_starting: bool) -> TaskRunner:
        ti, settings = context["ti"], Settings.of(self, context["params"])
        if settings.execution_timeout:
            sdk.postpone_airflows_timeout(settings.grace_period)
        request = JobRequest(
            task=TaskKey.of(ti),
            started_at=self._started_at(context),
            make_spec=lambda: sdk.call(self._describe, settings, context),
            limits=settings.limits,
            log_ranks=settings.log_ranks,
            max_preemptions=settings.max_preemptions,
            wait=settings.wait_for_completion,
        )
        current = CurrentTry(
            id=str(ti.id),
            max_tries=ti.max_tries,
            clear_mark=clear_mark_of(context),
            conn_id=chosen_conn_id(self.conn_id),
            deferrable=settings.deferrable,
            is_starting=is_starting,
            has_all_retries=ti.max_tries - (ti.try_number - 1) == (self.retries or 0),
            is_test_command=sdk.in_test_command(),
        )
        return TaskRunner(request, current, TaskStateStore(context["task_state_store"]), self._services)

    async def _stop_if_abandoned(self, record: TaskRecord, context: Context, error: BaseException) -> None:
        """Stop the job if a person wants that or nobody will come back for it. Otherwise leave it to the next try."""
        if isinstance(error, (WorkerStoppedError, KeyboardInterrupt)) and sdk.in_test_command():
            status = TaskStatus(None, ending="was interrupted")
        elif isinstance(error, AirflowTaskTimeout):
            status = TaskStatus(None, ending="reached its execution_timeout")
        else:
            task, store = TaskKey.of(context["ti"]), TaskStateStore(context["task_state_store"])
            runs_again = self._runs_again(context, error)
            status = await interruption.status_after_error(
                record.ref, task, store, self._services, runs_again=runs_again
            )
        if not await interruption.stop_if_abandoned(record, status, self._services):
            self.log.warning("%s is left as it is, for the next try to pick up.", record.ref.submission)

    def _runs_again(self, context: Context, error: BaseException) -> bool:
        ti = context["ti"]
        # `airflow tasks test` runs try 0 and no other.
        if isinstance(error, (InvalidJobError, AirflowFailException)) or not ti.try_number:
            return False
        policy = self.retry_policy
        action = policy.evaluate(error, ti.try_number, ti.max_tries, context).action.value if policy else "default"
        # From Airflow 3.4 a policy can reschedule the try, which takes no retry.
        return action == "reschedule" or (action != "fail" and ti.try_number <= ti.max_tries)
