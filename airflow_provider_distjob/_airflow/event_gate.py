"""When a trigger may fire. Airflow can fail a task because of an event that comes at the wrong moment."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from airflow.sdk import conf
from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.api_server import api_server
from airflow_provider_distjob._airflow.log_channel import until_log_has_room
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.submission.events import has_moved_on

_MARGIN_SECONDS = 2
_CANCEL_SECONDS = 20
"""Ample time for Airflow to cancel a trigger whose task has moved on."""


class EventGate:
    """Made when a trigger starts, and asked for its event when it has the answer."""

    def __init__(self, trigger: BaseTrigger) -> None:
        self._trigger = trigger
        self._began = time.monotonic()
        if sdk.in_triggerer():
            api_server().probe_unless_it_has_answered()

    async def event(self, payload: Mapping[str, Any]) -> TriggerEvent:
        ti, log = self._trigger.task_instance, self._trigger.log
        if sdk.in_triggerer() and ti is not None:
            # The worker that deferred can take a heartbeat to report its exit. If the task is queued again by then,
            # the scheduler takes that report for the next execution's, and fails the task.
            settling = conf.getfloat("workers", "min_heartbeat_interval", fallback=5) + _MARGIN_SECONDS
            await asyncio.sleep(self._began + settling - time.monotonic())
            await api_server().until_it_answers(log)
            await until_log_has_room()
            if await has_moved_on(TaskKey.of(ti), str(ti.id), AirflowServices(log)):
                # This trigger's id may be another's by now, whose task has only just deferred. If no cancel comes,
                # that task depends on this event to wake up, and can bear it by then.
                log.info("The task no longer waits for this trigger, so its event is held back.")
                await asyncio.sleep(settling + _CANCEL_SECONDS)
        try_id = payload.get("try_id") or (str(ti.id) if ti else "")
        return TriggerEvent({**payload, "try_id": try_id})
