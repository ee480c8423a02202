"""When a trigger may fire. Airflow can fail a task because of an event that comes at the wrong moment."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from airflow.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.log_channel import until_log_has_room
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.submission.events import has_moved_on

_MARGIN_SECONDS = 2
_CANCEL_SECONDS = 20
"""Ample time for Airflow to cancel a trigger whose task has moved on."""
_OUTAGE_SECONDS = 30 * 60
_PROBE_SECONDS = 5
_FRESH_SECONDS = 1
_UNREACHED_PROBE_INTERVAL = 60


class Firing:
    """Made when a trigger starts, and asked for its event when it has the answer."""

    def __init__(self, trigger: BaseTrigger) -> None:
        self._trigger = trigger
        self._began = time.monotonic()
        if sdk.in_triggerer():
            _api_server().get_acquainted()

    async def event(self, payload: Mapping[str, Any]) -> TriggerEvent:
        ti, log = self._trigger.task_instance, self._trigger.log
        if sdk.in_triggerer() and ti is not None:
            # The worker that deferred can take a heartbeat to report its exit. If the task is queued again by then,
            # the scheduler takes that report for the next execution's, and fails the task.
            settling = conf.getfloat("workers", "min_heartbeat_interval", fallback=5) + _MARGIN_SECONDS
            await asyncio.sleep(self._began + settling - time.monotonic())
            await _api_server().until_it_answers(log)
            await until_log_has_room()
            if await has_moved_on(TaskKey.of(ti), str(ti.id), AirflowServices(log)):
                # This trigger's id may be another's by now, whose task has only just deferred. If no cancel comes,
                # that task depends on this event to wake up, and can bear it by then.
                log.info("The task no longer waits for this trigger, so its event is held back.")
                await asyncio.sleep(settling + _CANCEL_SECONDS)
        try_id = payload.get("try_id") or (str(ti.id) if ti else "")
        return TriggerEvent({**payload, "try_id": try_id})


class ApiServer:
    """The server that workers report to. A task that resumes while it is away fails before any of our code runs.

    The triggerer does not use that server, and may have no route to it. So silence counts only after a first answer.
    """

    def __init__(self, health_url: str) -> None:
        self._url = health_url
        self._has_answered = False
        self._probe: asyncio.Task[bool] | None = None
        self._probed_at = -math.inf

    def get_acquainted(self) -> None:
        if not self._has_answered:
            self._shared_probe(_UNREACHED_PROBE_INTERVAL)

    async def until_it_answers(self, log: Logger) -> None:
        give_up, has_warned = time.monotonic() + _OUTAGE_SECONDS, False
        while self._has_answered and time.monotonic() < give_up:
            if await asyncio.shield(self._shared_probe(_FRESH_SECONDS)):
                return
            if not has_warned:
                has_warned = True
                log.warning("Airflow's API server does not answer. The task resumes when it is back.")
            await asyncio.sleep(_FRESH_SECONDS)

    def _shared_probe(self, max_age: float) -> asyncio.Task[bool]:
        """One request serves every trigger that asks at about the same time."""
        if self._probe is None or (self._probe.done() and time.monotonic() - self._probed_at > max_age):
            self._probe = asyncio.create_task(self._answers())
        return self._probe

    async def _answers(self) -> bool:
        is_up = await asyncio.to_thread(_is_healthy, self._url)
        self._has_answered |= is_up
        self._probed_at = time.monotonic()
        return is_up


def _is_healthy(url: str) -> bool:
    import ssl
    import urllib.request

    # Nothing is sent, and only the status is read, so a certificate of a private authority need not be checked.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    try:
        with urllib.request.urlopen(url, timeout=_PROBE_SECONDS, context=tls) as reply:
            return bool(reply.status == HTTPStatus.OK)
    except Exception:
        return False


@functools.cache
def _api_server() -> ApiServer:
    from airflow.executors.base_executor import get_execution_api_server_url

    return ApiServer(f"{get_execution_api_server_url().rstrip('/')}/health")
