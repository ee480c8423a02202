"""What the tasks that own a job have in common."""

from __future__ import annotations

import datetime
import os
import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pendulum
from airflow.sdk import RetryAction
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.connections import chosen_conn_id
from airflow_provider_distjob.lifecycle.settings import Settings
from airflow_provider_distjob.lifecycle.task_job import Done, Request, TaskJob
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.operators.links import AzureMLStudioLink, RayDashboardLink, TensorBoardLink
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import literal_secrets
from airflow_provider_distjob.task_parts.refusals import invalid_is_final
from airflow_provider_distjob.task_parts.stretch import Interruptible, postpone_airflows_timeout
from airflow_provider_distjob.task_parts.templating import KeepsPlainText
from airflow_provider_distjob.triggers import JobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, Number, Quantity, Switch, Table, Text

    Duration = datetime.timedelta | Quantity


class JobOperator(KeepsPlainText, Interruptible):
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
        return self._advance(context, None)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        return self._advance(context, Verdict.from_dict(event))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        # The trigger broke, which says nothing about the job.
        details = next_kwargs or {}
        cause = "".join(details.get("traceback") or [str(details.get("error"))])
        return self._advance(context, Verdict(out_of_reach=True, message=cause))

    def on_kill(self) -> None:
        super().on_kill()
        if self._deferred_inline:
            signal.raise_signal(signal.SIGINT)

    def _describe(self, settings: Settings, context: Context) -> JobSpec:
        raise NotImplementedError

    def _advance(self, context: Context, verdict: Verdict | None) -> Any:
        stretch = self._new_stretch()
        with invalid_is_final():
            request = self._request(context)
            job = TaskJob(request, self.log)
            try:
                outcome = stretch.run(lambda: job.advance(verdict))
            except BaseException as error:
                own = job.record and job.record.try_id == request.try_id
                was_refused = (
                    isinstance(error, InvalidJobError) and job.record and own and not job.record.checkpoint_dir
                )
                if job.record and job.record.outcome is None and not was_refused:
                    stretch.settle(job.record.ref, request.task, error, runs_again=self._runs_again(context, error))
                raise
            finally:
                self._links = job.links
        if isinstance(outcome, Done):
            return outcome.value
        self._deferred_inline = stretch.in_test_command
        return self.defer(trigger=JobTrigger(**outcome.to_dict()), method_name="execute_complete")

    def _request(self, context: Context) -> Request:
        ti, settings = context["ti"], Settings.of(self, context["params"])
        if settings.execution_timeout:
            postpone_airflows_timeout(settings.grace_period)
        return Request(
            task=TaskKey.of(ti),
            try_id=str(ti.id),
            max_tries=ti.max_tries,
            started_at=pendulum.instance(ti.start_date),
            store=context["task_state_store"],
            make_spec=lambda: self._describe(settings, context),
            conn_id=chosen_conn_id(self.conn_id),
            limits=settings.limits,
            log_ranks=settings.log_ranks,
            max_preemptions=settings.max_preemptions,
            wait=settings.wait_for_completion,
            defer=settings.deferrable,
            has_all_retries=ti.max_tries - (ti.try_number - 1) == (self.retries or 0),
        )

    def _runs_again(self, context: Context, error: BaseException) -> bool:
        ti = context["ti"]
        # `airflow tasks test` runs try 0 and no other.
        if isinstance(error, (InvalidJobError, AirflowFailException)) or not 0 < ti.try_number <= ti.max_tries:
            return False
        if self.retry_policy is None:
            return True
        decision = self.retry_policy.evaluate(error, ti.try_number, ti.max_tries, context)
        return decision.action != RetryAction.FAIL
