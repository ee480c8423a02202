"""What a framework is given, and what it answers. A framework knows nothing of any backend."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Address(NamedTuple):
    """Where the other replicas reach a replica."""

    host: str
    port: int


@dataclass(frozen=True)
class RoleShape:
    """A set of like replicas."""

    name: str
    replicas: int
    processes: int
    argv: Sequence[str]
    decides: bool = True
    """Whether the job waits for this role. The others are stopped once the deciding roles finish."""


class Replica(NamedTuple):
    """One node of a job."""

    role: RoleShape
    number: int

    @property
    def name(self) -> str:
        return f"{self.role.name}-{self.number}"


@dataclass(frozen=True)
class Process:
    """One process to start on a node."""

    argv: Sequence[str]
    env: Mapping[str, str]
    rank: int | None
    """None for a launcher, which starts the ranks itself."""


class Wiring(Protocol):
    """What a framework's module provides. Every function is pure."""

    def check(self, roles: Sequence[RoleShape]) -> list[str]:
        """Say what is wrong with these roles, if anything."""

    def ranks(self, replica: Replica) -> Sequence[int]:
        """The ranks that run on a replica; empty if they are settled only once the job runs."""

    def wire(self, replica: Replica, addresses: Mapping[str, Sequence[Address]]) -> list[Process]:
        """The processes of a replica, given the address of every replica by role."""


def replicas_of(roles: Sequence[RoleShape]) -> Iterator[Replica]:
    for role in roles:
        for number in range(role.replicas):
            yield Replica(role, number)
