"""The sensor that waits for a job which something else submitted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pendulum
from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSensorTimeout, AirflowSkipException

from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.lifecycle.actions import find_job
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.follow import fetch_result, follow
from airflow_provider_distjob.lifecycle.journal import start_journal
from airflow_provider_distjob.lifecycle.settings import Settings
from airflow_provider_distjob.lifecycle.stretch import Stretch, invalid_is_final
from airflow_provider_distjob.lifecycle.templating import KeepsPlainText
from airflow_provider_distjob.lifecycle.verdict import Assignment, Verdict
from airflow_provider_distjob.spec.fields import nearest
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState
from airflow_provider_distjob.triggers import JobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, Number, Switch, Table, Text


class DistributedJobSensor(KeepsPlainText, BaseSensorOperator):
    """Waits for a job, and returns its result if it has one. It never stops the job.

    :param job_task_id: the task of this run whose job to wait for. The sensor follows that task through its retries.
    :param job_map_index: which instance, if that task is mapped.
    :param job: instead, a job reference, or a job's name.
    :param conn_id: where to look a name up.
    :param until: ``"running"``, ``"succeeded"``, or ``"finished"`` in any way.
    :param log_ranks: the ranks whose lines are shown, for a job that its own task does not wait for.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    """

    template_fields: Sequence[str] = (
        "job_task_id",
        "job_map_index",
        "job",
        "conn_id",
        "until",
        "log_ranks",
        "deferrable",
    )
    ui_color = "#dcebfa"

    _stretch: Stretch | None = None
    _killed = False

    def __init__(
        self,
        *,
        job_task_id: Text | None = None,
        job_map_index: Number | None = None,
        job: JobRef | Table | None = None,
        conn_id: Text | None = None,
        until: Text = "succeeded",
        log_ranks: Items | None = None,
        deferrable: Switch | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job_task_id = job_task_id
        self.job_map_index = job_map_index
        self.job: Any = job.to_dict() if isinstance(job, JobRef) else job
        self.conn_id: Any = conn_id
        self.until = until
        self.log_ranks = log_ranks
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        return self._advance(context, None)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        return self._advance(context, Verdict.from_dict(event))

    def on_kill(self) -> None:
        self._killed = True
        if self._stretch:
            self._stretch.interrupt()

    def _advance(self, context: Context, verdict: Verdict | None) -> Any:
        stretch = self._stretch = Stretch(self.log, interrupted=self._killed)
        with invalid_is_final():
            settings = Settings.of(self, context["params"])
            if verdict is None or verdict.out_of_reach:
                assignment = self._assignment(context, settings, stretch)
                if verdict:
                    self.log.warning("This worker takes over from the trigger, which says: %s", verdict.message)
                else:
                    stretch.run(lambda: start_journal(TaskKey.of(context["ti"])))
                if settings.deferrable and not verdict:
                    return self.defer(trigger=JobTrigger(**assignment.to_dict()), method_name="execute_complete")
                verdict = self._wait(assignment, stretch)
            return self._conclude(verdict, settings, stretch, TaskKey.of(context["ti"]))

    def _assignment(self, context: Context, settings: Settings, stretch: Stretch) -> Assignment:
        if (self.job is None) == (settings.job_task_id is None):
            raise InvalidJobError(f"The task {self.task_id} needs either job_task_id or job, and not both.")
        ti = context["ti"]
        began = pendulum.instance((self.reschedule and ti.get_first_reschedule_date(context)) or ti.start_date)
        seconds = min(self.timeout, self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout)
        return Assignment(
            job=None if self.job is None else stretch.run(lambda: find_job(self.job, self.conn_id, self.log)),
            job_task=self._job_task(TaskKey.of(ti), settings),
            until="running" if settings.until == "running" else "finished",
            task=TaskKey.of(ti),
            try_id=str(ti.id),
            deadline=began + pendulum.duration(seconds=seconds),
            log_ranks=settings.log_ranks,
        )

    def _job_task(self, own: TaskKey, settings: Settings) -> TaskKey | None:
        task_id, tasks = settings.job_task_id, self.dag.task_dict
        if task_id is None:
            return None
        if task_id not in tasks:
            raise InvalidJobError(
                f"job_task_id is {task_id!r}, which is no task of this DAG; {nearest(task_id, tasks)}"
            )
        if task_id == self.task_id or task_id in self.get_flat_relative_ids(upstream=False):
            raise InvalidJobError(f"job_task_id is {task_id!r}, which cannot start until this sensor has finished.")
        is_mapped = tasks[task_id].is_mapped or tasks[task_id].get_closest_mapped_task_group() is not None
        if is_mapped != (settings.job_map_index >= 0):
            mend = "is mapped: set job_map_index" if is_mapped else "is not mapped: leave job_map_index out"
            raise InvalidJobError(f"job_task_id is {task_id!r}, which {mend}.")
        return own.model_copy(update={"task_id": task_id, "map_index": settings.job_map_index})

    def _wait(self, assignment: Assignment, stretch: Stretch) -> Verdict:
        if not self.reschedule:
            return stretch.run(lambda: follow(assignment, self.log))
        # Airflow wipes XComs between pokes, and the log's place with them, so only the last look shows it.
        glance = assignment.model_copy(update={"deadline": pendulum.now(), "log_ranks": ()})
        verdict = stretch.run(lambda: follow(glance, self.log))
        if verdict.state is not None and verdict.state.is_finished:
            return stretch.run(lambda: follow(assignment, self.log))
        if (
            verdict.state is None
            and not verdict.out_of_reach
            and assignment.deadline
            and assignment.deadline.is_future()
        ):
            raise AirflowRescheduleException(pendulum.now() + pendulum.duration(seconds=self.poke_interval))
        return verdict

    def _conclude(self, verdict: Verdict, settings: Settings, stretch: Stretch, task: TaskKey) -> Any:
        error: Exception
        if verdict.out_of_reach:
            error = BackendError(verdict.message)
        elif verdict.state is None:
            error = AirflowSensorTimeout(f"The sensor has timed out. {verdict.message} The job is left as it is.")
        elif verdict.state is JobState.SUCCEEDED:
            self.log.info("%s", verdict.message)
            return stretch.run(lambda: fetch_result(verdict, self.log, task))
        elif verdict.state is JobState.RUNNING or (settings.until == "finished" and verdict.job):
            self.log.info("%s", verdict.message)
            return None
        else:
            error = verdict.error()
        if self.soft_fail or self.never_fail:
            raise AirflowSkipException(f"Skipping, as the sensor is set not to fail. {error}")
        raise error
