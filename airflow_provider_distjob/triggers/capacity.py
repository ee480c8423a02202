"""The trigger that waits for room."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob._airflow.event_gate import EventGate
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle.resize.capacity import CapacityRequest, wait_for_capacity


class CapacityTrigger(BaseTrigger):
    """Waits for a ``ClusterCapacitySensor``, whose arguments are that sensor's alone.

    The event has ``workers``, the number that fit at the last look, and ``explanation``; or ``error``.
    """

    def __init__(self, **lookout: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lookout = CapacityRequest.from_dict(lookout)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_distjob.triggers.CapacityTrigger", self._lookout.to_dict()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        gate = EventGate(self)
        try:
            event = (await wait_for_capacity(self._lookout, AirflowServices(self.log)))._asdict()
        except DistJobError as error:
            event = {"error": str(error)}
        yield await gate.event({"version": 1, "try_id": self._lookout.try_id, **event})
