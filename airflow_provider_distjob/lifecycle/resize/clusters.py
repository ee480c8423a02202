"""Sets the range of nodes of a compute cluster, on a backend that cannot resize jobs."""

import asyncio
import time
from typing import ClassVar

from pydantic import Field

from airflow_provider_distjob.backends.api import Backend, ScalesClusters
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.spec.base import Stored
from airflow_provider_distjob.spec.scaling import ScaleArguments

_POLLING = Polling(shortest=0.5, longest=15, share_of_age=1 / 10)


class ClusterResizeRequest(Stored):
    described_as: ClassVar[str] = "scale trigger"

    conn_id: str | None
    compute: str
    min_nodes: int = Field(alias="least")
    max_nodes: int = Field(alias="most")
    before: tuple[int, int]
    deadline: float
    try_id: str = ""


def _scaler(backend: Backend, compute: str) -> ScalesClusters:
    if not isinstance(backend, ScalesClusters):
        raise InvalidJobError(
            f"compute is {compute!r}, which names an Azure ML cluster, but conn_id is not Azure ML's."
        )
    return backend


async def plan_cluster_resize(
    conn_id: str | None, arguments: ScaleArguments, deadline: float, services: Services
) -> ClusterResizeRequest:
    log = services.log
    compute = arguments.compute or ""
    async with open_backend(conn_id, services) as backend:
        now = await retry_transient(lambda: _scaler(backend, compute).cluster_size(compute), log, "see the cluster")
    min_nodes = now.min_nodes if arguments.workers is None else arguments.workers
    max_nodes = now.max_nodes if arguments.max_workers is None else arguments.max_workers
    if min_nodes > max_nodes:
        raise InvalidJobError(
            f"workers is {min_nodes}, above the maximum of {max_nodes} of {compute}. Set max_workers."
        )
    return ClusterResizeRequest(
        conn_id=conn_id, compute=compute, min_nodes=min_nodes, max_nodes=max_nodes, before=now[:2], deadline=deadline
    )


async def scale_cluster(request: ClusterResizeRequest, services: Services) -> dict[str, int]:
    log = services.log
    async with open_backend(request.conn_id, services, existed=True) as backend:
        scaler = _scaler(backend, request.compute)

        async def set_to(min_nodes: int, max_nodes: int) -> None:
            await retry_transient(
                lambda: scaler.set_cluster_size(request.compute, min_nodes, max_nodes), log, "change the cluster"
            )

        await set_to(request.min_nodes, request.max_nodes)
        began, description = time.monotonic(), ""
        while True:
            cluster = await retry_transient(lambda: scaler.cluster_size(request.compute), log, "see the cluster")
            if cluster.description != description:
                log.info("Azure says that %s.", description := cluster.description)
            has_range = (cluster.min_nodes, cluster.max_nodes) == (request.min_nodes, request.max_nodes)
            if has_range and cluster.nodes >= request.min_nodes:
                return {"before": request.before[0], "after": request.min_nodes}
            if time.time() > request.deadline:
                await set_to(*request.before)
                raise ScaleError(
                    f"The cluster did not reach {request.min_nodes} nodes in time: {description.rstrip('.')}. "
                    f"Its minimum is back at {request.before[0]}."
                )
            await asyncio.sleep(_POLLING.pause(began))
