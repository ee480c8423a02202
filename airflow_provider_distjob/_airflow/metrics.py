"""What goes to Airflow's metrics when a submission has ended."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

from airflow.sdk.observability import stats

from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.spec.status import JobState


def record_ending(task: TaskKey, summary: Mapping[str, Any]) -> None:
    tags = {"dag_id": task.dag_id, "task_id": task.task_id, "backend": summary.get("backend")}
    for phase in ("queue", "run"):
        if (seconds := summary.get(f"{phase}_seconds")) is not None:
            stats.timing(f"distjob.{phase}_time", datetime.timedelta(seconds=seconds), tags=tags)
    if summary.get("state") == JobState.PREEMPTED:
        stats.incr("distjob.preemptions", tags=tags)


def record_resize(task: TaskKey) -> None:
    stats.incr("distjob.resizes", tags={"dag_id": task.dag_id, "task_id": task.task_id})
