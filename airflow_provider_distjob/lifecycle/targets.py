"""Which job a task means, when another task or person submitted it."""

from __future__ import annotations

from typing import Any

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.settings import Settings
from airflow_provider_distjob.spec.fields import nearest


def job_task_of(operator: Any, own: TaskKey, settings: Settings) -> TaskKey | None:
    task_id, tasks = settings.job_task_id, operator.dag.task_dict
    if task_id is None:
        return None
    if task_id not in tasks:
        raise InvalidJobError(f"job_task_id is {task_id!r}, which is no task of this DAG; {nearest(task_id, tasks)}")
    if task_id == operator.task_id or task_id in operator.get_flat_relative_ids(upstream=False):
        raise InvalidJobError(f"job_task_id is {task_id!r}, which cannot start until this task has finished.")
    is_mapped = tasks[task_id].is_mapped or tasks[task_id].get_closest_mapped_task_group() is not None
    if is_mapped != (settings.job_map_index >= 0):
        mend = "is mapped: set job_map_index" if is_mapped else "is not mapped: leave job_map_index out"
        raise InvalidJobError(f"job_task_id is {task_id!r}, which {mend}.")
    return own.model_copy(update={"task_id": task_id, "map_index": settings.job_map_index})
