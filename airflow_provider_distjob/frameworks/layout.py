"""Where the nodes of a job are, and the processes that a framework starts on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    """The host and port at which other nodes reach a node."""

    host: str
    port: int


@dataclass(frozen=True)
class RolePlan:
    """As much of a role as its nodes need to know."""

    name: str
    replicas: int
    processes: int
    argv: Sequence[str]
    """Empty if the role was given nothing to run."""
    decides: bool = True
    """Whether the job waits for this role. The others are stopped once the deciding roles finish."""
    stage: int = 0
    """A role starts after those of lower stages."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Values that only the framework reads."""


class RoleReplica(NamedTuple):
    """One node of a job."""

    role: RolePlan
    number: int

    @property
    def name(self) -> str:
        return f"{self.role.name}-{self.number}"


@dataclass(frozen=True)
class Layout:
    """The roles of a job, and the address of each of their nodes."""

    roles: Sequence[RolePlan]
    python: str
    library: str
    """The folder, on every node, that has the scripts of this package."""
    addresses: Mapping[str, Sequence[Address]]
    """The addresses of each role's nodes, by the role's name."""
    job_id = ""  # Not a field here, so that a subclass can add fields that have no default.

    def role(self, name: str) -> RolePlan:
        return next(role for role in self.roles if role.name == name)


@dataclass(frozen=True)
class Process:
    """One process to start on a node."""

    argv: Sequence[str]
    """The same for every replica of a role. Empty stands for the image's own entry point."""
    env: Mapping[str, str]
    rank: int | None
    """None for a launcher, which starts the ranks itself, and for a process that serves them."""
    collects_ranks: bool = False
    """True for a launcher whose ranks send their output to this node's agent."""


def replicas_of(roles: Sequence[RolePlan]) -> Iterator[RoleReplica]:
    for role in roles:
        for number in range(role.replicas):
            yield RoleReplica(role, number)


def node_number(replica: RoleReplica, roles: Sequence[RolePlan]) -> int | None:
    """The replica's position among all replicas of these roles. None if it belongs to another role."""
    before = 0
    for role in roles:
        if role.name == replica.role.name:
            return before + replica.number
        before += role.replicas
    return None
