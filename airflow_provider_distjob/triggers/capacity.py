"""The trigger that waits for free capacity."""

from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob._airflow.event_gate import EventGate
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle.resize.capacity import CapacityRequest, wait_for_capacity


class CapacityTrigger(BaseTrigger):
    """Waits on behalf of a ``ClusterCapacitySensor``. The arguments are internal to that sensor.

    The event has ``workers``, the number that fit at the last check, and ``explanation``; or ``error``.
    """

    def __init__(self, **request: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._request = CapacityRequest.from_dict(request)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_distjob.triggers.CapacityTrigger", self._request.to_dict()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        gate = EventGate(self)
        try:
            event = (await wait_for_capacity(self._request, AirflowServices(self.log)))._asdict()
        except DistJobError as error:
            event = {"error": str(error)}
        yield await gate.event({"version": 1, "try_id": self._request.try_id, **event})
