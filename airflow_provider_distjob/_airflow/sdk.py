"""Calls through Airflow's task SDK, from a worker or a triggerer, none of which blocks the event loop."""

from __future__ import annotations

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

from airflow_provider_distjob.lifecycle.services import (
    JOB_PROGRESS,
    JOB_TRY,
    LINKS,
    AirflowUnavailableError,
    TaskKey,
    TryEndedError,
)

_T = TypeVar("_T")

_TRIGGERER_THREADS = 8
_ALARM_MARGIN_SECONDS = 120
_REFUSALS = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.GONE)
_KEPT_IN_DATABASE = frozenset({JOB_PROGRESS, JOB_TRY, *LINKS.values()})
"""Small XComs that are written often, and that the UI reads. A custom backend would keep a file for each write."""


async def call(action: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Run something that talks to Airflow, off the event loop."""
    bound = functools.partial(contextvars.copy_context().run, action, *args, **kwargs)
    threads = _TRIGGERER_THREADS if in_triggerer() else 1
    return await asyncio.get_running_loop().run_in_executor(_pool(os.getpid(), threads), bound)


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """By process, because Airflow forks. The channel of `airflow tasks test` is safe for one thread only."""
    return ThreadPoolExecutor(threads, thread_name_prefix="distjob-airflow")


@contextlib.contextmanager
def api_errors() -> Iterator[None]:
    """Tells a call that Airflow has refused from one that is worth making again."""
    try:
        yield
    except (TypeError, ValueError, ImportError):
        raise  # A value that cannot be stored, or a process with no channel to Airflow.
    except Exception as error:
        detail = getattr(getattr(error, "error", None), "detail", None) or {}
        status = detail.get("status_code") or getattr(getattr(error, "response", None), "status_code", None)
        if status in _REFUSALS:
            raise TryEndedError(f"Airflow no longer takes calls from this try ({status}).") from error
        raise AirflowUnavailableError(f"A call to Airflow failed: {error}") from error


def in_triggerer() -> bool:
    return _channel_name() == "TriggerCommsDecoder"


def in_test_command() -> bool:
    """Whether this is `airflow tasks test` or `airflow dags test`, where a signal comes from the person watching."""
    return _channel_name() == "InProcessSupervisorComms"


def this_triggerer() -> int | None:
    """Tells one triggerer from another. Airflow has a ``triggerer_job_id`` for that, but never sets it."""
    return _number_of(os.getpid()) if in_triggerer() else None


@functools.cache
def _number_of(process: int) -> int:
    return secrets.randbits(48)


def _channel() -> Any:
    from airflow.sdk.execution_time import task_runner

    return getattr(task_runner, "SUPERVISOR_COMMS", None)


def _channel_name() -> str:
    return type(_channel()).__name__


def seconds_to_timeout() -> float:
    """Until Airflow's alarm for ``execution_timeout`` interrupts this worker."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or math.inf


def postpone_airflows_timeout(grace_period: float) -> None:
    """The watch enforces execution_timeout, grace period included. Airflow's own limit stays as a last resort."""
    from airflow.sdk.execution_time import comms

    if threading.current_thread() is not threading.main_thread() or math.isinf(seconds_to_timeout()):
        return
    seconds = seconds_to_timeout() + grace_period + _ALARM_MARGIN_SECONDS
    signal.setitimer(signal.ITIMER_REAL, seconds)
    # From Airflow 3.4 the task's supervisor keeps a clock of its own, and sends SIGTERM soon after it has run out.
    if message := getattr(comms, "SetExecutionTimeout", None):
        _channel().send(message(timeout_seconds=seconds))


def _xcom_class(key: str) -> Any:
    from airflow.sdk.bases.xcom import BaseXCom
    from airflow.sdk.execution_time.xcom import XCom

    return BaseXCom if key in _KEPT_IN_DATABASE else XCom


async def push_xcom(task: TaskKey, key: str, value: Any) -> None:
    xcom = _xcom_class(key)
    with api_errors():
        # A triggerer that is shutting down takes a request but never answers, which would hang a thread. But `aset`
        # runs a custom backend's upload on the event loop.
        if in_triggerer() and xcom is _xcom_class(JOB_PROGRESS):
            await xcom.aset(key, value, **task.to_dict())
        else:
            await call(xcom.set, key, value, **task.to_dict())


async def pull_xcom(task: TaskKey, key: str) -> Any:
    from airflow.sdk.execution_time.xcom import XCom

    with api_errors():
        value = await call(_xcom_class(key).get_one, key=key, **task.to_dict())
        if key == JOB_PROGRESS and isinstance(value, str):
            # The first release saved it through the custom backend, and this is that backend's reference.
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
    """True for remote logging to an object store. A handler with processors sends each line as it comes."""
    from airflow.sdk import conf
    from airflow.sdk.log import load_remote_log_handler

    if not conf.getboolean("logging", "remote_logging", fallback=False):
        return False
    return not getattr(load_remote_log_handler(), "processors", ())
