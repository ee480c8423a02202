"""Which rank this process is. That is settled when it starts, since users' code may change its variables."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from airflow_provider_distjob.runtime.protocol import environment


class RankIdentity(NamedTuple):
    rank: int
    world_size: int
    local_rank: int

    @classmethod
    def from_standard_variables(cls, env: Mapping[str, str]) -> RankIdentity:
        return cls(int(env.get("RANK", "0")), int(env.get("WORLD_SIZE", "1")), int(env.get("LOCAL_RANK", "0")))

    @classmethod
    def parse(cls, text: str) -> RankIdentity:
        return cls(*map(int, text.split()))

    def __str__(self) -> str:
        return " ".join(map(str, self))


UNSETTLED = ""
"""What a launcher puts in place of its own identity, so that each process that it starts takes the one it is given."""

_at_start: dict[str, str] = {}
_is_launched = False


def settle() -> bool:
    """Call this when Python starts. Returns True in a rank that a launcher started, and not the node agent."""
    global _is_launched
    inherited = os.environ.get(environment.RANK)
    is_launched = os.environ.get("RANK", "").isdecimal()
    if is_launched and inherited:
        # A shell script can start more ranks than the job has, by giving each its variables.
        is_launched = environment.INSIDE_RANK not in os.environ and _is_beyond(RankIdentity.parse(inherited))
    if is_launched:
        os.environ[environment.RANK] = str(RankIdentity.from_standard_variables(os.environ))
    _at_start.update({name: value for name, value in os.environ.items() if name.startswith("DISTJOB_")})
    _is_launched = is_launched
    return is_launched


def claim_rank() -> bool:
    """Make this the rank's own process. Returns False if it is in no rank, or if that process has started it."""
    pid = str(os.getpid())
    if not _at_start.get(environment.RANK) or os.environ.setdefault(environment.INSIDE_RANK, pid) != pid:
        return False
    _at_start[environment.INSIDE_RANK] = pid
    return True


def change(new: RankIdentity) -> None:
    """Take the place that a new membership gives this rank. Processes that it starts from now on get it too."""
    _at_start[environment.RANK] = str(new)
    os.environ.update({environment.RANK: str(new), "RANK": str(new.rank), "WORLD_SIZE": str(new.world_size)})


def is_started_by_agent() -> bool:
    """False in a rank that a launcher has started, or that another rank has."""
    return not _is_launched and _at_start.get(environment.INSIDE_RANK) == str(os.getpid())


def job_variable(name: str) -> str | None:
    """One of this package's variables, even if the user's code has cleared its environment."""
    return os.environ.get(name, _at_start.get(name))


def current() -> RankIdentity:
    if not _at_start.get(environment.RANK):
        return RankIdentity.from_standard_variables(os.environ)
    settled = RankIdentity.parse(_at_start[environment.RANK])
    if _at_start.get(environment.INSIDE_RANK) == str(os.getpid()) or not os.environ.get("RANK", "").isdecimal():
        return settled
    # A child process counts as its rank, unless that rank has started more ranks, as torch.multiprocessing.spawn does.
    if _is_beyond(settled) or os.environ.get(environment.RANK) == UNSETTLED:
        return RankIdentity.from_standard_variables(os.environ)
    return settled


def _is_beyond(settled: RankIdentity) -> bool:
    """Whether this process's variables describe a larger world than the job's."""
    rank, world_size = os.environ["RANK"], os.environ.get("WORLD_SIZE", "1")
    return world_size.isdecimal() and max(int(world_size), int(rank) + 1) > settled.world_size
