"""The trigger that resizes a job."""

from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob._airflow.event_gate import EventGate
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.exceptions import DistJobError, InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.resize.clusters import ClusterResizeRequest
from airflow_provider_distjob.lifecycle.resize.jobs import JobResizeRequest, scale


class ScaleTrigger(BaseTrigger):
    """Resizes on behalf of an ``ElasticScaleOperator``. The arguments are internal to that operator.

    The event has ``sizes``; or ``error``, with ``kind`` ``"refused"``, ``"failed"`` or ``"unreachable"``.
    """

    def __init__(self, **request: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        request_type = ClusterResizeRequest if "compute" in request else JobResizeRequest
        self._request: JobResizeRequest | ClusterResizeRequest = request_type.from_dict(request)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_distjob.triggers.ScaleTrigger", self._request.to_dict()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        gate = EventGate(self)
        event: dict[str, Any]
        try:
            event = {"sizes": await scale(self._request, AirflowServices(self.log))}
        except DistJobError as error:
            kind = {InvalidJobError: "refused", ScaleError: "failed"}.get(type(error), "unreachable")
            event = {"error": str(error), "kind": kind}
        yield await gate.event({"version": 1, "try_id": self._request.try_id, **event})
