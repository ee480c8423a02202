"""The description of a job that its nodes read."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from airflow_provider_distjob.frameworks import WIRINGS
from airflow_provider_distjob.frameworks.api import Address, Layout, Process, RolePlan, RoleReplica, replicas_of


class ElasticPlan(NamedTuple):
    role: str
    """The one that grows and shrinks."""
    others: int
    """The nodes of other roles that count as workers: a master."""
    leader: str
    """The replica that the others call, at the meeting point. It is never removed."""
    restarts: bool
    """Whether the processes start anew for each size. If not, a launcher follows its list of hosts."""
    announces_start: bool
    address: Address = Address("", 0)
    """That of the node of the role which reads this. A # in it stands for the node's number."""


@dataclass(frozen=True)
class Plan(Layout):
    """Its addresses are empty until the job is placed."""

    wiring: str
    nonce: str
    grace_period: float
    rendezvous_address: Address | None = None
    """Where the nodes gather before any starts, on the first of them. None if they do not."""
    elastic: ElasticPlan | None = None

    @property
    def workers(self) -> int:
        return self.elastic.others + self.role(self.elastic.role).replicas if self.elastic else len(self.replicas)

    def resized(self, workers: int) -> Plan:
        """Its addresses stay as they are."""
        name, others = self.elastic[:2] if self.elastic else ("", 0)
        roles = [dataclasses.replace(one, replicas=workers - others) if one.name == name else one for one in self.roles]
        return dataclasses.replace(self, roles=roles)

    def with_address(self, address: Address) -> Plan:
        return dataclasses.replace(self, elastic=self.elastic and self.elastic._replace(address=address))

    @property
    def replicas(self) -> list[RoleReplica]:
        return list(replicas_of(self.roles))

    @property
    def has_stages(self) -> bool:
        return len({role.stage for role in self.roles}) > 1

    @property
    def has_rendezvous(self) -> bool:
        return self.has_stages or self.elastic is not None

    def ranks(self, replica: RoleReplica) -> Sequence[int]:
        return WIRINGS[self.wiring].ranks(replica, self.roles)

    def processes(self, replica: RoleReplica) -> list[Process]:
        return WIRINGS[self.wiring].wire(replica, self)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        data = json.loads(text)
        data["roles"] = [RolePlan(**role) for role in data["roles"]]
        data["addresses"] = {role: [Address(*pair) for pair in pairs] for role, pairs in data["addresses"].items()}
        data["meeting_point"] = data["meeting_point"] and Address(*data["meeting_point"])
        if elastic := data.get("elastic"):
            data["elastic"] = ElasticPlan(*elastic)._replace(address=Address(*elastic[-1]))
        return cls(**data)
