"""The sensor that waits for a job which something else submitted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pendulum
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.lifecycle.actions import find_job
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.follow import fetch_result, follow
from airflow_provider_distjob.lifecycle.journal import start_journal
from airflow_provider_distjob.lifecycle.settings import Settings
from airflow_provider_distjob.lifecycle.stretch import Stretch, invalid_is_final
from airflow_provider_distjob.lifecycle.targets import job_task_of
from airflow_provider_distjob.lifecycle.verdict import Assignment, Verdict
from airflow_provider_distjob.sensors.base import Sensor
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState
from airflow_provider_distjob.triggers import JobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, Number, Switch, Table, Text


class DistributedJobSensor(Sensor):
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

    def _advance(self, context: Context, verdict: Verdict | None) -> Any:
        stretch = self._new_stretch()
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
        return Assignment(
            job=None if self.job is None else stretch.run(lambda: find_job(self.job, self.conn_id, self.log)),
            job_task=job_task_of(self, TaskKey.of(ti), settings),
            until="running" if settings.until == "running" else "finished",
            task=TaskKey.of(ti),
            try_id=str(ti.id),
            deadline=self._deadline(context),
            log_ranks=settings.log_ranks,
        )

    def _wait(self, assignment: Assignment, stretch: Stretch) -> Verdict:
        if not self.reschedule:
            return stretch.run(lambda: follow(assignment, self.log))
        # Airflow wipes XComs between pokes, and the log's place with them, so only the last look shows it.
        glance = assignment.model_copy(update={"deadline": pendulum.now(), "log_ranks": ()})
        verdict = stretch.run(lambda: follow(glance, self.log))
        if verdict.state is not None and verdict.state.is_finished:
            return stretch.run(lambda: follow(assignment, self.log))
        if verdict.state is None and not verdict.out_of_reach:
            self._come_back_if_before(assignment.deadline)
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
        return self._fail(error)
