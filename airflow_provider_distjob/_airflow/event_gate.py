"""Delays a trigger's event until it is safe to send. A badly timed event can make Airflow fail the task."""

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
"""Enough time for Airflow to cancel a trigger whose task no longer waits for it."""


class EventGate:
    """Create this first in a trigger's ``run``, because it also tells ``sdk`` that the process is a triggerer."""

    def __init__(self, trigger: BaseTrigger) -> None:
        self._trigger = trigger
        self._started_at = time.monotonic()
        if trigger.trigger_id is not None:  # The test commands run a trigger inline, without an id.
            sdk.mark_as_triggerer()
            api_server().probe_unless_seen_up()

    async def event(self, payload: Mapping[str, Any]) -> TriggerEvent:
        ti, log = self._trigger.task_instance, self._trigger.log
        if sdk.in_triggerer() and ti is not None:
            # The worker that deferred may need one heartbeat to report its exit. If the task has been queued again by
            # then, the scheduler attributes that exit to the new execution, and fails the task.
            settle_seconds = conf.getfloat("workers", "min_heartbeat_interval", fallback=5) + _MARGIN_SECONDS
            await asyncio.sleep(self._started_at + settle_seconds - time.monotonic())
            await api_server().wait_until_up(log)
            await until_log_has_room()
            if await has_moved_on(TaskKey.of(ti), str(ti.id), AirflowServices(log)):
                # Airflow may have reused this trigger's id for a task that has only just deferred. If no cancel
                # arrives, that task needs this event to wake up, and by then its worker has reported its exit.
                log.info("The task no longer waits for this trigger, so its event is held back.")
                await asyncio.sleep(settle_seconds + _CANCEL_SECONDS)
        try_id = payload.get("try_id") or (str(ti.id) if ti else "")
        return TriggerEvent({**payload, "try_id": try_id})
