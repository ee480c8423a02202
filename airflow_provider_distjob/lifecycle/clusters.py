"""Sets the nodes of a cluster, for a backend whose jobs keep their size."""

from __future__ import annotations

import asyncio
import time
from typing import ClassVar

from airflow_provider_distjob.exceptions import InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.connections import open_backend, reopen_backend
from airflow_provider_distjob.lifecycle.retry import retry_transient
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.spec.base import Stored
from airflow_provider_distjob.spec.scaling import ScaleArguments


class ClusterOrder(Stored):
    described_as: ClassVar[str] = "scale trigger"

    conn_id: str | None
    compute: str
    least: int
    most: int
    before: tuple[int, int]
    deadline: float
    try_id: str = ""


async def cluster_order(
    conn_id: str | None, arguments: ScaleArguments, deadline: float, services: Services
) -> ClusterOrder:
    log = services.log
    compute = arguments.compute or ""
    async with open_backend(conn_id, services) as backend:
        now = await retry_transient(lambda: backend.cluster(compute), log, "see the cluster")
    least = now.least if arguments.workers is None else arguments.workers
    most = now.most if arguments.max_workers is None else arguments.max_workers
    if least > most:
        raise InvalidJobError(f"workers is {least}, above the maximum of {most} of {compute}. Set max_workers.")
    return ClusterOrder(conn_id=conn_id, compute=compute, least=least, most=most, before=now[:2], deadline=deadline)


async def scale_cluster(order: ClusterOrder, services: Services) -> dict[str, int]:
    log = services.log
    async with reopen_backend(order.conn_id, services) as backend:

        async def set_to(least: int, most: int) -> None:
            await retry_transient(lambda: backend.set_cluster(order.compute, least, most), log, "change the cluster")

        await set_to(order.least, order.most)
        began, said = time.monotonic(), ""
        while True:
            cluster = await retry_transient(lambda: backend.cluster(order.compute), log, "see the cluster")
            if cluster.description != said:
                log.info("Azure says that %s.", said := cluster.description)
            if (cluster.least, cluster.most) == (order.least, order.most) and cluster.nodes >= order.least:
                return {"before": order.before[0], "after": order.least}
            if time.time() > order.deadline:
                await set_to(*order.before)
                raise ScaleError(
                    f"The cluster did not reach {order.least} nodes in time: {said.rstrip('.')}. "
                    f"Its minimum is back at {order.before[0]}."
                )
            await asyncio.sleep(min(15, max(0.5, (time.monotonic() - began) / 10)))
