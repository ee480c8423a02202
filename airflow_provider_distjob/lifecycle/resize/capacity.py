"""Reads and waits for free capacity on a backend. The same code runs in a waiting sensor and in a trigger."""

import asyncio
from typing import ClassVar

import pendulum

from airflow_provider_distjob.backends.api import Backend, Capacity, ReportsCapacity
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.spec.base import Stored, Timestamp
from airflow_provider_distjob.spec.size import WorkerResources


class CapacityRequest(Stored):
    described_as: ClassVar[str] = "capacity trigger"

    conn_id: str | None = None
    need: WorkerResources
    workers: int
    interval: float
    deadline: Timestamp
    try_id: str = ""


def capacity_source(backend: Backend) -> ReportsCapacity:
    if not isinstance(backend, ReportsCapacity):
        raise InvalidJobError(f"{backend.title} does not say what is free. Give the job a number of nodes instead.")
    return backend


async def read_capacity(backend: Backend, need: WorkerResources, log: Logger) -> Capacity:
    return await retry_transient(lambda: capacity_source(backend).capacity(need), log, "see what is free")


async def wait_for_capacity(request: CapacityRequest, services: Services) -> Capacity:
    """Poll until enough workers fit. Returns the last reading, which is too small if the deadline came first."""
    last, log = None, services.log
    async with open_backend(request.conn_id, services, existed=True) as backend:
        while True:
            found = await read_capacity(backend, request.need, log)
            if last is None or found.workers != last.workers:
                log.info("%d worker(s) are wanted. %s", request.workers, (last := found).explanation)
            left = (request.deadline - pendulum.now()).total_seconds()
            if found.workers >= request.workers or left <= 0:
                return found
            await asyncio.sleep(min(left, request.interval))
