"""The description of a job that its nodes read."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from airflow_provider_distjob.frameworks import WIRINGS
from airflow_provider_distjob.frameworks.base import Address, Process, Replica, RoleShape, replicas_of

VERSION = 1


@dataclass(frozen=True)
class Plan:
    framework: str
    roles: Sequence[RoleShape]
    nonce: str
    grace_period: float
    addresses: Mapping[str, Sequence[Address]] = field(default_factory=dict)
    """By role. Empty until the job is placed."""
    version: int = VERSION

    @property
    def replicas(self) -> list[Replica]:
        return list(replicas_of(self.roles))

    def ranks(self, replica: Replica) -> Sequence[int]:
        return WIRINGS[self.framework].ranks(replica)

    def processes(self, replica: Replica) -> list[Process]:
        return WIRINGS[self.framework].wire(replica, self.addresses)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        data = json.loads(text)
        data["roles"] = [RoleShape(**role) for role in data["roles"]]
        data["addresses"] = {role: [Address(*pair) for pair in pairs] for role, pairs in data["addresses"].items()}
        return cls(**data)
