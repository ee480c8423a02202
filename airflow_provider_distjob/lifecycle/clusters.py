"""Sets the nodes of a cluster, for a backend whose jobs keep their size."""

from __future__ import annotations

import asyncio
import time
from typing import Any, ClassVar

from airflow_provider_distjob.exceptions import InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.patience import patiently
from airflow_provider_distjob.spec.base import Stored
from airflow_provider_distjob.spec.scaling import ScaleArguments

_STATE_KEY = "distjob_cluster"


class ClusterOrder(Stored):
    described_as: ClassVar[str] = "scale trigger"

    conn_id: str | None
    compute: str
    least: int
    most: int
    before: tuple[int, int]
    deadline: float


class FirstSize(Stored):
    """Kept in the task state store: the cluster's minimum and maximum as the task's first try found them."""

    described_as: ClassVar[str] = "scale task's state"

    max_tries: int
    before: tuple[int, int]


async def cluster_order(conn_id: str | None, arguments: ScaleArguments, deadline: float, log: Logger) -> ClusterOrder:
    compute = arguments.compute or ""
    async with open_backend(conn_id) as backend:
        now = await patiently(lambda: backend.cluster(compute), log, "see the cluster")
    least = now.least if arguments.workers is None else arguments.workers
    most = now.most if arguments.max_workers is None else arguments.max_workers
    if least > most:
        raise InvalidJobError(f"workers is {least}, above the maximum of {most} of {compute}. Set max_workers.")
    return ClusterOrder(conn_id=conn_id, compute=compute, least=least, most=most, before=now[:2], deadline=deadline)


def with_first_tries_size(order: ClusterOrder, store: Any, max_tries: int) -> ClusterOrder:
    """A retry finds the cluster as an earlier try left it, which is not the size to go back to."""
    saved = store.get(_STATE_KEY)
    if saved and (first := FirstSize.from_dict(saved)).max_tries == max_tries:
        return order.model_copy(update={"before": first.before})
    store.set(_STATE_KEY, FirstSize(max_tries=max_tries, before=order.before).to_dict())
    return order


async def scale_cluster(order: ClusterOrder, log: Logger) -> dict[str, int]:
    async with open_backend(order.conn_id) as backend:

        async def set_to(least: int, most: int) -> None:
            await patiently(lambda: backend.set_cluster(order.compute, least, most), log, "change the cluster")

        await set_to(order.least, order.most)
        began, said = time.monotonic(), ""
        while True:
            cluster = await patiently(lambda: backend.cluster(order.compute), log, "see the cluster")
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
