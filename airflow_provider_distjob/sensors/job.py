"""The sensor that waits for a job which something else submitted."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pendulum
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_distjob._airflow import lineage, outlets
from airflow_provider_distjob._airflow.links import JOB_LINKS
from airflow_provider_distjob._airflow.non_retryable import no_retry_if_invalid
from airflow_provider_distjob._airflow.settings import TaskSettings
from airflow_provider_distjob._airflow.targets import ExistingJobOperator
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.builders.base import Items, Text
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError, JobFailedError
from airflow_provider_distjob.lifecycle.accounting import describe_time
from airflow_provider_distjob.lifecycle.follow import follow, follow_on_worker, is_outdated
from airflow_provider_distjob.lifecycle.results import fetch_checkpoint_dir, fetch_result
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem, WatchRequest
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_SUMMARY
from airflow_provider_distjob.sensors.base import LifecycleSensor
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState
from airflow_provider_distjob.triggers import JobTrigger


class DistributedJobSensor(ExistingJobOperator, LifecycleSensor):
    """Waits for a job, and returns its result if it has one. The sensor never stops the job.

    :param job_task_id: the task of this run whose job to wait for. The sensor follows that task through its retries.
    :param job_map_index: which instance, if that task is mapped.
    :param job: instead, a job reference, or a job's name.
    :param conn_id: where to look a name up.
    :param until: ``"running"``, ``"succeeded"``, or ``"finished"`` in any way.
    :param log_ranks: the ranks whose lines are shown, for a job that its own task does not wait for.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    """

    template_fields: Sequence[str] = (*ExistingJobOperator.template_fields, "until", "log_ranks")
    operator_extra_links = JOB_LINKS
    _checkpoint_made: str | None = None
    """None if the job's own task waits for it, since that task then has the checkpoint as its output."""

    def __init__(self, *, until: Text = "succeeded", log_ranks: Items | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.until = until
        self.log_ranks = log_ranks

    def execute(self, context: Context) -> Any:
        return self._advance(context, None, is_starting=True)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        if not self._is_own_event(event, context, "result_at"):
            return self._advance(context, None)
        # The first release's event names no try, so it could be about any job.
        return self._advance(context, Verdict.from_dict(event) if event.get("try_id") else Verdict())

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return lineage.lineage_of(self, task_instance, [], [self._checkpoint_made])

    def _resume_without_trigger(self, context: Context, cause: str) -> Any:
        return self._advance(context, Verdict(problem=WatchProblem.CRASHED, message=cause))

    def _advance(self, context: Context, event: Verdict | None, *, is_starting: bool = False) -> Any:
        with no_retry_if_invalid():
            settings = TaskSettings.of(self, context["params"])
            # Prefer the job that the trigger watched, because its name may refer to a newer job by now.
            request = self._request(context, settings, event.job if event and self.job is not None else None)
            if is_starting:
                self._start_progress(request)
            if event and not self._run(lambda: is_outdated(event, request, self._services)):
                verdict = self._run(lambda: follow_on_worker(request, event, self._services))
            elif settings.deferrable:
                self._defer_to(JobTrigger(**request.to_dict()), context)
            else:
                verdict = self._wait(request)
            return self._conclude(verdict, settings, context)

    def _request(self, context: Context, settings: TaskSettings, found: JobRef | None = None) -> WatchRequest:
        if (self.job is None) == (settings.job_task_id is None):
            raise InvalidJobError(f"The task {self.task_id} needs either job_task_id or job, and not both.")
        return self._watch_request(
            found or self.job,
            context["ti"],
            settings,
            until="running" if settings.until == "running" else "finished",
            deadline=self._deadline(context),
            log_ranks=settings.log_ranks,
        )

    def _wait(self, request: WatchRequest) -> Verdict:
        if not self.reschedule:
            return self._run(lambda: follow(request, self._services))
        # Airflow wipes XComs, and so the log position, between pokes. Only the last poke shows the job's log.
        single_check = request.model_copy(update={"deadline": pendulum.now(), "log_ranks": ()})
        verdict = self._run(lambda: follow(single_check, self._services))
        if verdict.has_finished:
            return self._run(lambda: follow(request, self._services))
        if verdict.state is None and not verdict.problem:
            self._reschedule_if_before(request.deadline)
        return verdict

    def _conclude(self, verdict: Verdict, settings: TaskSettings, context: Context) -> Any:
        if verdict.problem:
            self._fail(BackendError(verdict.message))
        if verdict.state is None:
            self._fail(AirflowSensorTimeout(f"The sensor has timed out. {verdict.message} The job is left as it is."))
        task = TaskKey.of(context["ti"])
        is_awaited = verdict.state in (JobState.SUCCEEDED, JobState.RUNNING) or (
            settings.until == "finished" and verdict.job
        )
        if is_awaited:
            self.log.info("%s", verdict.message)
        if verdict.has_finished and verdict.job:
            self._push_summary(verdict, verdict.job, task)
        if not is_awaited:
            self._fail(verdict.error())
        if verdict.state is not JobState.SUCCEEDED:
            return None
        try:
            result = self._run(lambda: fetch_result(verdict, self._services, task))
        except (BackendError, JobFailedError) as error:
            self._fail(error)
        outlets.fill_events(self.outlets, context, result, self._summary)
        return result

    def _push_summary(self, verdict: Verdict, ref: JobRef, task: TaskKey) -> None:
        self._checkpoint_made = self._run(lambda: fetch_checkpoint_dir(ref, self._services))
        self._summary = summary = verdict.job_summary(self._checkpoint_made)
        push = functools.partial(self._services.push_xcom, task, JOB_SUMMARY, summary)
        self._run(lambda: retry_transient(push, self.log, f"save the XCom {JOB_SUMMARY}"))
        if line := describe_time(summary):
            self.log.info("%s", line)
        if ref.detached:  # Otherwise the job's own task has reported it.
            self._services.record_time(task, summary)
