"""Every call to Airflow that the lifecycle makes. What is not Airflow's public API is imported only here."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import os
import secrets
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from airflow_provider_distjob.spec.base import Value

_T = TypeVar("_T")

_TRIGGERER_THREADS = 8

JOB_REF = "job_ref"
JOB_SUMMARY = "job_summary"
JOB_PROGRESS = "job_progress"
JOB_RESULT = "job_result"
RETURN_VALUE = "return_value"
LINKS = {"Ray dashboard": "_link_ray", "Azure ML Studio": "_link_azureml", "TensorBoard": "_link_tensorboard"}

STILL_WAITING_STATES = frozenset({"scheduled", "queued", "running", "deferred", "up_for_retry"})
"""The states of a task that no person has stopped."""


class TaskKey(Value):
    """Names a task instance, across its tries."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1

    @classmethod
    def of(cls, ti: Any) -> TaskKey:
        index = -1 if ti.map_index is None else ti.map_index
        return cls(dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=index)


async def call(action: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Run something that talks to Airflow, off the event loop."""
    bound = functools.partial(contextvars.copy_context().run, action, *args, **kwargs)
    threads = _TRIGGERER_THREADS if in_triggerer() else 1
    return await asyncio.get_running_loop().run_in_executor(_pool(os.getpid(), threads), bound)


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """By process, because Airflow forks. The channel of `airflow tasks test` is safe for one thread only."""
    return ThreadPoolExecutor(threads, thread_name_prefix="distjob-airflow")


def in_triggerer() -> bool:
    return _channel_name() == "TriggerCommsDecoder"


def this_triggerer() -> int | None:
    """Tells one triggerer from another. Airflow has a ``triggerer_job_id`` for that, but never sets it."""
    return _number_of(os.getpid()) if in_triggerer() else None


@functools.cache
def _number_of(process: int) -> int:
    return secrets.randbits(48)


def _channel_name() -> str:
    from airflow.sdk.execution_time import task_runner

    return type(getattr(task_runner, "SUPERVISOR_COMMS", None)).__name__


def seconds_to_timeout() -> float:
    """Until Airflow's alarm for ``execution_timeout`` ends this worker's stretch."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or math.inf


def in_test_command() -> bool:
    """Whether this is `airflow tasks test` or `airflow dags test`, where a signal comes from the person watching."""
    return _channel_name() == "InProcessSupervisorComms"


async def push(task: TaskKey, key: str, value: Any) -> None:
    from airflow.sdk.execution_time.xcom import XCom

    if in_triggerer():
        # A triggerer that is shutting down still takes the request but never answers, which would hang a thread.
        await XCom.aset(key, value, **task.to_dict())
    else:
        await call(XCom.set, key, value, **task.to_dict())


async def pull(task: TaskKey, key: str) -> Any:
    from airflow.sdk.execution_time.xcom import XCom

    return await call(XCom.get_one, key=key, **task.to_dict())


async def state_of(task: TaskKey, *, if_absent: str | None = None) -> str | None:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    states = await call(
        RuntimeTaskInstance.get_task_states,
        dag_id=task.dag_id,
        task_ids=[task.task_id],
        run_ids=[task.run_id],
        map_index=task.map_index,
    )
    key = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
    state = states.get(task.run_id, {}).get(key, if_absent)
    return None if state is None else str(getattr(state, "value", state))
