"""The description of a job that its nodes read."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_provider_distjob.frameworks import definition_of
from airflow_provider_distjob.frameworks.api import FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import Address, Layout, Process, RolePlan, RoleReplica, replicas_of
from airflow_provider_distjob.runtime.protocol.setup import Setup, stop_seconds

PATIENT_NODE_SECONDS = 360
"""How long a job that cannot go on without a node waits for it. Kubernetes gives up on an unreachable node sooner."""

LEADER_WAIT_SECONDS = 3600.0
"""How long a replaceable worker waits for the job's first node, which may have finished before the worker came."""


class ElasticPlan(NamedTuple):
    role: str
    """The name of the role that grows and shrinks."""
    others: int
    """How many nodes of other roles count as workers, such as a master."""
    leader: str
    """The name of the node that coordinates the first round."""
    restarts: bool
    """Whether the processes are started again for each size. If not, a launcher follows its list of hosts."""
    announces_start: bool
    """Whether each rank says when it has joined the others, as a function's ranks do."""
    address: Address = Address("", 0)
    """The address of the node that reads this plan. With a ``#`` for the number, that of any node in the role."""
    contact: Address = Address("", 0)
    """Where that node listens for the other nodes' agents. An empty host stands for the pod's address."""
    min_workers: int = 1
    max_losses: int | None = None
    """How often the job may lose nodes and go on. None if its backend does not replace them, so that it may not."""
    node_seconds: float = PATIENT_NODE_SECONDS
    """After this long, a node that is silent or frozen is left out."""
    wait_seconds: float = PATIENT_NODE_SECONDS
    """How long the job may have too few nodes."""

    @property
    def heals(self) -> bool:
        return self.max_losses is not None


@dataclass(frozen=True)
class Plan(Layout):
    """What every node agent is told about its job. ``addresses`` is empty until the job is placed."""

    framework: str
    nonce: str
    grace_period: float
    rendezvous_address: Address | None = None
    """The address of the rendezvous server on the leader node. None if the nodes do not wait for each other."""
    elastic: ElasticPlan | None = None
    job_id: str = ""
    setup: Setup | None = None

    @property
    def definition(self) -> FrameworkDefinition:
        return definition_of(self.framework).variant(self.roles)

    @property
    def workers(self) -> int:
        return self.elastic.others + self.role(self.elastic.role).replicas if self.elastic else len(self.replicas)

    def resized(self, workers: int) -> Plan:
        """The plan for that many workers. ``addresses`` is not updated."""
        name, others = self.elastic[:2] if self.elastic else ("", 0)
        roles = [dataclasses.replace(one, replicas=workers - others) if one.name == name else one for one in self.roles]
        return dataclasses.replace(self, roles=roles)

    def with_addresses(self, address_of: Callable[[RoleReplica], tuple[str, int]]) -> Plan:
        """The plan once it is known at which host and port each node can be reached."""
        addresses = {role.name: [Address(*address_of(one)) for one in replicas_of([role])] for role in self.roles}
        return dataclasses.replace(self, addresses=addresses)

    def with_nodes(self, nodes: Sequence[tuple[str, Sequence[Any]]]) -> Plan:
        """The plan for just these nodes, each given as its name and address, and numbered anew in this order."""
        addresses: dict[str, list[Address]] = {}
        for name, address in nodes:
            addresses.setdefault(self.replica(name).role.name, []).append(Address(*address))
        roles = [one for one in self.roles if one.name in addresses]
        roles = [dataclasses.replace(one, replicas=len(addresses[one.name])) for one in roles]
        return dataclasses.replace(self, roles=roles, addresses=addresses)

    def with_own_address(self, address: Address, contact: Address) -> Plan:
        elastic = self.elastic and self.elastic._replace(address=address, contact=contact)
        return dataclasses.replace(self, elastic=elastic)

    def address_of(self, name: str) -> Address:
        """The address of the node that reads this plan, or of any node where the addresses follow a pattern."""
        role, number = self.replica(name)
        if self.elastic and (role.name == self.elastic.role or "#" not in self.elastic.address.host):
            return Address(self.elastic.address.host.replace("#", str(number)), self.elastic.address.port)
        return self.addresses[role.name][number]

    @property
    def replicas(self) -> list[RoleReplica]:
        return list(replicas_of(self.roles))

    def replica(self, name: str) -> RoleReplica:
        """The node of that name. It may have been added after the job started, and so not be among ``replicas``."""
        role, _, number = name.rpartition("-")
        return RoleReplica(self.role(role), int(number))

    @property
    def leader(self) -> str:
        """The node at which the others meet when the job starts. A resize never removes it."""
        return self.elastic.leader if self.elastic else self.replicas[0].name

    @property
    def has_stages(self) -> bool:
        return len({role.stage for role in self.roles}) > 1

    @property
    def needs_start_barrier(self) -> bool:
        """Whether the nodes of a fixed-size job wait for each other. An elastic job's nodes meet in rounds instead."""
        return not self.elastic and (self.has_stages or (self.setup is not None and len(self.replicas) > 1))

    @property
    def stop_seconds(self) -> float:
        return stop_seconds(self.grace_period, uploads=bool(self.setup and self.setup.checkpoints))

    def ranks(self, replica: RoleReplica) -> Sequence[int]:
        return self.definition.ranks(replica, self.roles)

    def processes(self, replica: RoleReplica) -> list[Process]:
        return self.definition.processes(replica, self)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Plan:
        data = json.loads(text)
        data["roles"] = [RolePlan(**role) for role in data["roles"]]
        data["addresses"] = {role: [Address(*pair) for pair in pairs] for role, pairs in data["addresses"].items()}
        data["rendezvous_address"] = data["rendezvous_address"] and Address(*data["rendezvous_address"])
        if elastic := data.get("elastic"):
            elastic = ElasticPlan(*elastic)
            data["elastic"] = elastic._replace(address=Address(*elastic.address), contact=Address(*elastic.contact))
        data["setup"] = data.get("setup") and Setup.from_dict(data["setup"])
        return cls(**data)
