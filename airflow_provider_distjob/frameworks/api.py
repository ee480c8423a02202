"""What a framework is given, and what it answers. A framework knows nothing of any backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

LOOPBACK = "127.0.0.1"
NO_RANK = -1
"""The ``RANK`` of a process that serves the ranks, such as a parameter server."""


class Address(NamedTuple):
    """Where the other replicas reach a replica."""

    host: str
    port: int


@dataclass(frozen=True)
class RolePlan:
    """A set of like replicas."""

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
    """What only its framework reads."""


class RoleReplica(NamedTuple):
    """One node of a job."""

    role: RolePlan
    number: int

    @property
    def name(self) -> str:
        return f"{self.role.name}-{self.number}"


@dataclass(frozen=True)
class Layout:
    """A job as it has been placed."""

    roles: Sequence[RolePlan]
    python: str
    library: str
    """The folder, on every node, that has the scripts of this package."""
    addresses: Mapping[str, Sequence[Address]]
    """By role."""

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
    """Whether its node is to take in the output of the ranks that it starts."""


class Wiring(Protocol):
    """What a framework's module provides. Every function is pure."""

    def check(self, roles: Sequence[RolePlan]) -> list[str]:
        """Say what is wrong with these roles, if anything."""

    def ranks(self, replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
        """The ranks that run on a replica; empty if it has none, or they are settled only once the job runs."""

    def wire(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        """The processes of a replica."""


def replicas_of(roles: Sequence[RolePlan]) -> Iterator[RoleReplica]:
    for role in roles:
        for number in range(role.replicas):
            yield RoleReplica(role, number)


def node_number(replica: RoleReplica, roles: Sequence[RolePlan]) -> int | None:
    """Its place among the replicas of these roles, if it is one of them."""
    before = 0
    for role in roles:
        if role.name == replica.role.name:
            return before + replica.number
        before += role.replicas
    return None


def one_process_each(roles: Sequence[RolePlan], framework: str) -> list[str]:
    if most := max(role.processes for role in roles) - 1:
        return [
            f"processes_per_node is {most + 1}, but {framework} runs one process on a node, with all of its GPUs. "
            "Remove it, or add nodes."
        ]
    return []


def single_process(argv: Sequence[str], env: Mapping[str, str], rank: int | None, world_size: int) -> list[Process]:
    counts = {"RANK": str(NO_RANK if rank is None else rank), "WORLD_SIZE": str(world_size), "LOCAL_RANK": "0"}
    return [Process(argv, {**env, **counts}, rank)]
