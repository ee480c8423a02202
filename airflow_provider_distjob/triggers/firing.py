"""When a trigger may fire."""

from __future__ import annotations

import asyncio
import time

from airflow.sdk import conf

from airflow_provider_distjob.lifecycle.airflow_side import in_triggerer
from airflow_provider_distjob.lifecycle.log_channel import until_log_has_room

_MARGIN_SECONDS = 2


async def until_safe_to_fire(began: float) -> None:
    """``began`` is when the trigger started, on the monotonic clock.

    The worker that deferred can take a heartbeat to report its exit. If the task is queued again by then, the
    scheduler takes that report for the new stretch's, and fails the task.
    """
    if in_triggerer():
        heartbeat = conf.getfloat("workers", "min_heartbeat_interval", fallback=5)
        await asyncio.sleep(began + heartbeat + _MARGIN_SECONDS - time.monotonic())
    await until_log_has_room()
