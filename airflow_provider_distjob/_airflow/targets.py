"""The base of the tasks that act on a job which another task or a person submitted."""

from collections.abc import Sequence
from typing import Any

from airflow_provider_distjob._airflow.conn_id_list import entries_of, plain_conn_id
from airflow_provider_distjob._airflow.execution import LifecycleOperator
from airflow_provider_distjob._airflow.settings import TaskSettings
from airflow_provider_distjob.builders.base import Items, Number, Switch, Table, Text
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.finding import find_job
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.lifecycle.watch.progress_store import start_progress
from airflow_provider_distjob.spec.fields import suggestion
from airflow_provider_distjob.spec.ref import JobRef


class ExistingJobOperator(LifecycleOperator):
    template_fields: Sequence[str] = ("job_task_id", "job_map_index", "job", "conn_id", "deferrable")

    def __init__(
        self,
        *,
        job_task_id: Text | None = None,
        job_map_index: Number | None = None,
        job: JobRef | Table | None = None,
        conn_id: Text | Items | None = None,
        deferrable: Switch | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job_task_id = job_task_id
        self.job_map_index = job_map_index
        self.job: Any = job.to_dict() if isinstance(job, JobRef) else job
        self.conn_id: Any = plain_conn_id(conn_id)
        self.deferrable = deferrable

    def _watch_request(self, job: Any, ti: Any, settings: TaskSettings, **rest: Any) -> WatchRequest:
        ref, task = None, TaskKey.of(ti)
        if job is not None:
            conn_ids = [entry.conn_id for entry in entries_of(self.conn_id)]
            ref = self._run(lambda: find_job(job, conn_ids, self._services))
        return WatchRequest(job=ref, job_task=self._job_task(task, settings), task=task, try_id=str(ti.id), **rest)

    def _start_progress(self, request: WatchRequest) -> None:
        if task := request.task:
            self._run(lambda: start_progress(task, self._services, job_task=request.job_task))

    def _job_task(self, this_task: TaskKey, settings: TaskSettings) -> TaskKey | None:
        task_id, tasks = settings.job_task_id, self.dag.task_dict
        if task_id is None:
            return None
        if task_id not in tasks:
            hint = suggestion(task_id, tasks)
            raise InvalidJobError(f"job_task_id is {task_id!r}, which is no task of this DAG; {hint}")
        if task_id == self.task_id or task_id in self.get_flat_relative_ids(upstream=False):
            raise InvalidJobError(f"job_task_id is {task_id!r}, which cannot start until this task has finished.")
        is_mapped = tasks[task_id].is_mapped or tasks[task_id].get_closest_mapped_task_group() is not None
        if is_mapped != (settings.job_map_index >= 0):
            advice = "is mapped: set job_map_index" if is_mapped else "is not mapped: leave job_map_index out"
            raise InvalidJobError(f"job_task_id is {task_id!r}, which {advice}.")
        return this_task.model_copy(update={"task_id": task_id, "map_index": settings.job_map_index})
