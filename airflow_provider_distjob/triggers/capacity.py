"""The trigger that waits for room."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle.capacity import Lookout, wait_for_room
from airflow_provider_distjob.triggers.firing import until_safe_to_fire


class CapacityTrigger(BaseTrigger):
    """Waits for a ``ClusterCapacitySensor``, whose arguments are that sensor's alone.

    The event has ``workers``, the number that fit at the last look, and ``explanation``; or ``error``.
    """

    def __init__(self, **lookout: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lookout = Lookout.from_dict(lookout)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_distjob.triggers.CapacityTrigger", self._lookout.to_dict()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = time.monotonic()
        try:
            event = (await wait_for_room(self._lookout, self.log))._asdict()
        except DistJobError as error:
            event = {"error": str(error)}
        await until_safe_to_fire(began)
        yield TriggerEvent({"version": 1, **event})
