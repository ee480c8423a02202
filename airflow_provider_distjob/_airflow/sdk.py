"""Calls Airflow's task SDK from a worker or a triggerer, without blocking the event loop."""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

from airflow_provider_distjob.lifecycle.services import AirflowUnavailableError, TaskKey, TryEndedError
from airflow_provider_distjob.lifecycle.xcom_keys import (
    JOB_PROGRESS,
    JOB_SEEN,
    JOB_SUMMARY,
    JOB_SUMMARY_COPY,
    JOB_TRY,
    LINKS,
)

_T = TypeVar("_T")

_TRIGGERER_THREADS = 8
_ALARM_MARGIN_SECONDS = 120
_REFUSED_STATUSES = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.GONE)
_KEPT_IN_DATABASE = frozenset({JOB_PROGRESS, JOB_SUMMARY_COPY, JOB_TRY, *LINKS.values()})
"""Small, frequently written XComs that the UI reads. A custom XCom backend would keep a file for each write."""

_triggerer_id: int | None = None


async def call(action: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Run a blocking call to Airflow in a thread."""
    bound = functools.partial(contextvars.copy_context().run, action, *args, **kwargs)
    threads = _TRIGGERER_THREADS if in_triggerer() else 1
    return await asyncio.get_running_loop().run_in_executor(_pool(os.getpid(), threads), bound)


@functools.cache
def _pool(pid: int, threads: int) -> ThreadPoolExecutor:
    """Cached per process, because Airflow forks. Under `airflow tasks test`, only one thread may call Airflow."""
    return ThreadPoolExecutor(threads, thread_name_prefix="distjob-airflow")


@contextlib.contextmanager
def api_errors() -> Iterator[None]:
    """Raise ``TryEndedError`` if Airflow refuses a call, and ``AirflowUnavailableError`` if it can be retried."""
    try:
        yield
    except (TypeError, ValueError, ImportError):
        raise  # The value cannot be stored, or this process has no channel to Airflow.
    except Exception as error:
        detail = getattr(getattr(error, "error", None), "detail", None) or {}
        status = detail.get("status_code") or getattr(getattr(error, "response", None), "status_code", None)
        if status in _REFUSED_STATUSES:
            raise TryEndedError(f"Airflow no longer takes calls from this try ({status}).") from error
        # A timeout often has no text.
        raise AirflowUnavailableError(f"A call to Airflow failed: {str(error) or type(error).__name__}") from error


def mark_as_triggerer() -> None:
    """Record that this process is a triggerer. Only a trigger can tell, through its ``trigger_id``."""
    global _triggerer_id
    if _triggerer_id is None:
        _triggerer_id = secrets.randbits(48)


def triggerer_id() -> int | None:
    """A random id for this triggerer process, or None elsewhere. Airflow leaves its ``triggerer_job_id`` empty."""
    return _triggerer_id


def in_triggerer() -> bool:
    return _triggerer_id is not None


def in_test_command() -> bool:
    """True under `airflow tasks test` and `airflow dags test`, which Airflow has no public way to detect."""
    return type(_channel()).__name__ == "InProcessSupervisorComms"


def has_channel() -> bool:
    """False outside tasks and triggers, as in a command or a script, where only the database can be asked."""
    return _channel() is not None


def _channel() -> Any:
    from airflow.sdk.execution_time import task_runner

    return getattr(task_runner, "SUPERVISOR_COMMS", None)


def seconds_to_timeout() -> float:
    """The time until Airflow's alarm for ``execution_timeout`` interrupts this worker."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or math.inf


def postpone_execution_timeout(grace_period: float) -> None:
    """Give the watcher time to enforce ``execution_timeout`` itself. Airflow's alarm remains as a last resort."""
    from airflow.sdk.execution_time import comms

    if threading.current_thread() is not threading.main_thread() or math.isinf(seconds_to_timeout()):
        return
    seconds = seconds_to_timeout() + grace_period + _ALARM_MARGIN_SECONDS
    signal.setitimer(signal.ITIMER_REAL, seconds)
    # From Airflow 3.4 the task's supervisor has its own timer, and sends SIGTERM soon after that expires.
    if message := getattr(comms, "SetExecutionTimeout", None):
        _channel().send(message(timeout_seconds=seconds))


def _xcom_class(key: str) -> Any:
    from airflow.sdk.bases.xcom import BaseXCom
    from airflow.sdk.execution_time.xcom import XCom

    return BaseXCom if key in _KEPT_IN_DATABASE or key.startswith(JOB_SEEN) else XCom


async def push_xcom(task: TaskKey, key: str, value: Any) -> None:
    xcom = _xcom_class(key)
    if key == JOB_SUMMARY and xcom is not _xcom_class(JOB_SUMMARY_COPY):
        await push_xcom(task, JOB_SUMMARY_COPY, value)
    with api_errors():
        # A triggerer that is shutting down never answers a request, which would hang a thread, so `aset` is preferred.
        # With a custom XCom backend, however, `aset` would block the event loop during the upload.
        if in_triggerer() and xcom is _xcom_class(JOB_PROGRESS):
            await xcom.aset(key, value, **task.to_dict())
        else:
            await call(xcom.set, key, value, **task.to_dict())


async def pull_xcom(task: TaskKey, key: str) -> Any:
    from airflow.sdk.execution_time.xcom import XCom

    with api_errors():
        value = await call(_xcom_class(key).get_one, key=key, **task.to_dict())
        if key == JOB_PROGRESS and isinstance(value, str):
            # The first release saved progress through the custom XCom backend, and this is the reference it left.
            return await call(XCom.get_one, key=key, **task.to_dict())
        return value


async def delete_xcom(task: TaskKey, key: str) -> None:
    if await pull_xcom(task, key) is not None:
        with api_errors():
            await call(_xcom_class(key).delete, key=key, **task.to_dict())


async def task_state(task: TaskKey, *, if_absent: str | None = None) -> str | None:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    with api_errors():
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


def uploads_logs_when_finished() -> bool:
    """True for remote logging to an object store. Handlers that have processors stream each line instead."""
    from airflow.sdk import conf
    from airflow.sdk.log import load_remote_log_handler

    if not conf.getboolean("logging", "remote_logging", fallback=False):
        return False
    return not getattr(load_remote_log_handler(), "processors", ())


def is_in_versioned_bundle(context: Any) -> bool:
    """Whether the task's DAG comes from a bundle, such as a Git repository, that has a folder for each version."""
    return bool(getattr(getattr(context.get("ti"), "bundle_instance", None), "supports_versioning", False))
