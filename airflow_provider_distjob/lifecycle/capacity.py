"""Waits for room on a backend. The same code runs in a waiting sensor and in a trigger."""

from __future__ import annotations

import asyncio
from typing import ClassVar

import pendulum

from airflow_provider_distjob.backends.base import Capacity
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.patience import patiently
from airflow_provider_distjob.spec.base import Moment, Stored
from airflow_provider_distjob.spec.size import Need


class Lookout(Stored):
    described_as: ClassVar[str] = "capacity trigger"

    conn_id: str | None = None
    need: Need
    workers: int
    interval: float
    deadline: Moment


async def wait_for_room(lookout: Lookout, log: Logger) -> Capacity:
    """Gives the last reading, which is too small if the deadline came first."""
    last = None
    async with open_backend(lookout.conn_id) as backend:
        while True:
            found = await patiently(lambda: backend.capacity(lookout.need), log, "see what is free")
            if last is None or found.workers != last.workers:
                log.info("%d worker(s) are wanted. %s", lookout.workers, (last := found).explanation)
            left = (lookout.deadline - pendulum.now()).total_seconds()
            if found.workers >= lookout.workers or left <= 0:
                return found
            await asyncio.sleep(min(left, lookout.interval))
