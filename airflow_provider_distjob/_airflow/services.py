"""Implements the lifecycle's ``Services`` and its record store on top of Airflow."""

import asyncio
import datetime
from collections.abc import Mapping
from typing import Any

from airflow.sdk import NEVER_EXPIRE, BaseHook  # type: ignore[attr-defined]
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.observability import stats

from airflow_provider_distjob._airflow import log_channel, sdk
from airflow_provider_distjob._airflow.secrets import resolve_secrets
from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.registry import LOCAL_TYPE, create_backend
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.services import TaskKey, Whereabouts
from airflow_provider_distjob.lifecycle.submission.record import (
    OPEN_RECORD_RETENTION,
    RECORD_KEY,
    RESULT_KEY,
    TaskRecord,
)
from airflow_provider_distjob.lifecycle.submission.whereabouts import read_whereabouts
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, JobState


class AirflowServices:
    def __init__(self, log: Logger) -> None:
        self.log = log

    @property
    def in_triggerer(self) -> bool:
        return sdk.in_triggerer()

    async def create_backend(self, conn_id: str | None) -> Backend:
        if not (connection := (LOCAL_TYPE, {}) if conn_id is None else await self.find_connection(conn_id)):
            raise InvalidJobError(
                f"conn_id is {conn_id!r}, but Airflow has no such connection. "
                "Add it, or leave conn_id out to run on this machine."
            )
        return await asyncio.to_thread(create_backend, conn_id, *connection)

    async def find_connection(self, conn_id: str) -> tuple[str, dict[str, Any]] | None:
        return await sdk.call(read_connection, conn_id)

    async def resolve_secrets(self, secret_envs: Mapping[str, str]) -> dict[str, str]:
        return await sdk.call(resolve_secrets, secret_envs)

    async def push_xcom(self, task: TaskKey, key: str, value: Any) -> None:
        await sdk.push_xcom(task, key, value)

    async def pull_xcom(self, task: TaskKey, key: str) -> Any:
        return await sdk.pull_xcom(task, key)

    async def task_state(self, task: TaskKey, *, if_absent: str | None = None) -> str | None:
        return await sdk.task_state(task, if_absent=if_absent)

    async def whereabouts(self, ref: JobRef) -> Whereabouts:
        if sdk.has_channel():
            return await read_whereabouts(ref, self)
        from airflow_provider_distjob._airflow import database  # Tasks must not import Airflow's models.

        return await asyncio.to_thread(database.read_whereabouts, ref, self.log)

    async def until_log_has_room(self) -> None:
        await log_channel.until_log_has_room()

    async def loses_earlier_trigger_logs(self) -> bool:
        return await sdk.call(sdk.uploads_logs_when_finished)

    def seconds_to_timeout(self) -> float:
        return sdk.seconds_to_timeout()

    def record_ending(self, task: TaskKey, summary: Mapping[str, Any]) -> None:
        tags = {"dag_id": task.dag_id, "task_id": task.task_id, "backend": summary.get("backend")}
        for phase in ("queue", "run"):
            if (seconds := summary.get(f"{phase}_seconds")) is not None:
                stats.timing(f"distjob.{phase}_time", datetime.timedelta(seconds=seconds), tags=tags)
        if summary.get("state") == JobState.PREEMPTED:
            stats.incr("distjob.preemptions", tags=tags)
        if summary.get("limit") == FAILOVER_LIMIT:
            stats.incr("distjob.moves", tags=tags)

    def record_time(self, task: TaskKey, summary: Mapping[str, Any]) -> None:
        tags = {"dag_id": task.dag_id, "task_id": task.task_id, "backend": summary.get("backend")}
        # The phase is in the name, since plain StatsD has no tags.
        for phase, seconds in summary.get("time", {}).items():
            stats.timing(f"distjob.time.{phase}", datetime.timedelta(seconds=seconds), tags=tags)
        if hours := summary.get("gpu_hours"):
            stats.incr("distjob.gpu_seconds", count=round(3600 * hours), tags=tags)

    def record_resize(self, task: TaskKey) -> None:
        stats.incr("distjob.resizes", tags={"dag_id": task.dag_id, "task_id": task.task_id})


class TaskStateStore:
    """The task state store of the task that runs on this worker."""

    def __init__(self, accessor: Any) -> None:
        self._accessor = accessor

    async def get(self, key: str) -> Any:
        with sdk.api_errors():
            return await sdk.call(self._accessor.get, key)

    async def set(self, key: str, value: Any, **options: Any) -> None:
        with sdk.api_errors():
            await sdk.call(self._accessor.set, key, value, **options)

    async def load(self) -> TaskRecord | None:
        saved = await self.get(RECORD_KEY)
        return TaskRecord.from_dict(saved) if saved else None

    async def save(self, record: TaskRecord) -> None:
        retention = OPEN_RECORD_RETENTION if record.is_open else NEVER_EXPIRE
        await self.set(RECORD_KEY, record.to_dict(), retention=retention)

    async def load_result(self) -> dict[str, Any] | None:
        saved: dict[str, Any] | None = await self.get(RESULT_KEY)
        return saved

    async def save_result(self, result: dict[str, Any]) -> None:
        await self.set(RESULT_KEY, result)


def read_connection(conn_id: str) -> tuple[str, dict[str, Any]] | None:
    try:
        connection = BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        return None
    fields = {name: getattr(connection, name) for name in ("host", "port", "schema", "login", "password")}
    # A connection URI cannot hold an underscore in its scheme.
    return (connection.conn_type or "").replace("-", "_"), {**fields, **connection.extra_dejson}
