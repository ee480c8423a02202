"""The description of a job that its nodes read."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_provider_distjob.frameworks import WIRINGS
from airflow_provider_distjob.frameworks.base import Address, Layout, Process, Replica, RoleShape, replicas_of

VERSION = 1


@dataclass(frozen=True)
class Plan(Layout):
    """Its addresses are empty until the job is placed."""

    wiring: str
    nonce: str
    grace_period: float
    meeting_point: Address | None = None
    """Where the nodes gather before any starts, on the first of them. None if they do not."""
    version: int = VERSION

    @property
    def replicas(self) -> list[Replica]:
        return list(replicas_of(self.roles))

    @property
    def has_stages(self) -> bool:
        return len({role.stage for role in self.roles}) > 1

    def ranks(self, replica: Replica) -> Sequence[int]:
        return WIRINGS[self.wiring].ranks(replica, self.roles)

    def processes(self, replica: Replica) -> list[Process]:
        return WIRINGS[self.wiring].wire(replica, self)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        data = json.loads(text)
        data["roles"] = [RoleShape(**role) for role in data["roles"]]
        data["addresses"] = {role: [Address(*pair) for pair in pairs] for role, pairs in data["addresses"].items()}
        data["meeting_point"] = data["meeting_point"] and Address(*data["meeting_point"])
        return cls(**data)
