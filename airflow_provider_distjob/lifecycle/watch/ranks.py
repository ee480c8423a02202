"""What each rank of a job has last said of its steps."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_provider_distjob.spec.status import BackendStatus

PACES_KEPT = 3
_MAX_STACKS = 256
_IDLE_SHARE = 0.1


class Pace(NamedTuple):
    """The seconds that a step took, over some steps."""

    seconds: float
    working_seconds: float
    """Without the time spent waiting for other ranks."""


class RankPosition(NamedTuple):
    """A ``stack`` message. That of an earlier release's job has only the ``detail``."""

    detail: str = ""
    step: float | None = None
    is_stepping: bool = False
    has_exited: bool = False
    has_peers: bool = False
    signs_of_progress: int = 0
    quiet_seconds: float = 0
    cpu_seconds: float = 0
    is_in_collective: bool = False
    collectives: dict[str, int] = {}
    """How many it has started in each process group."""
    collectives_left: int = 0
    """How often it was seen to leave one. Only PyTorch has the exact counts above."""

    @property
    def place(self) -> tuple[Any, ...]:
        """This stays the same for as long as the rank is blocked."""
        return self.signs_of_progress, self.collectives, self.collectives_left, self.is_in_collective or self.detail


class QuietSpell(NamedTuple):
    """A time without progress, which ended in progress or in the rank's exit."""

    seconds: float
    ended_at: float


@dataclass
class RankSeen:
    """Its times are on the watcher's monotonic clock."""

    node: str
    position: RankPosition = field(default_factory=RankPosition)
    heard_at: float = field(default_factory=time.monotonic)
    progress_seen_at: float = field(default_factory=time.monotonic)
    times_in_place: int = 0
    seconds_in_place: float = 0
    idle_seconds: float = 0
    """For how long it has used next to no CPU."""
    pauses: list[QuietSpell] = field(default_factory=list)
    """Only those that are longer than all later ones."""
    stacks: set[int] = field(default_factory=set)
    """The hashes of where it has been seen since it last made progress."""
    sent_at: float = 0
    """On the rank's own clock."""
    paces: list[Pace] = field(default_factory=list)

    def move_to(self, position: RankPosition, sent_at: float) -> None:
        before, self.heard_at = self.position, time.monotonic()
        elapsed = sent_at - self.sent_at if self.times_in_place else 0
        has_progressed = position.signs_of_progress != before.signs_of_progress
        if has_progressed:
            self.progress_seen_at, self.stacks = self.heard_at, set()
        elif len(self.stacks) < _MAX_STACKS:
            self.stacks.add(hash(position.detail))
        if has_progressed or (position.has_exited and not before.has_exited):
            pause = QuietSpell(round(before.quiet_seconds, 1), self.heard_at)
            self.pauses = [*(one for one in self.pauses if one.seconds > pause.seconds), pause]
        is_idle = position.cpu_seconds - before.cpu_seconds < _IDLE_SHARE * elapsed
        self.idle_seconds = self.idle_seconds + elapsed if is_idle else 0
        is_in_place = position.place == before.place
        self.times_in_place = self.times_in_place + 1 if is_in_place else 1
        self.seconds_in_place = self.seconds_in_place + elapsed if is_in_place else 0
        self.position, self.sent_at = position, sent_at

    def end_of_last_pause(self, at_least: float) -> float:
        return max((one.ended_at for one in self.pauses if one.seconds >= at_least), default=-math.inf)


class RanksSeen(dict[int, RankSeen]):
    paces_heard = 0

    def take(self, replica: str, kind: str, rank: int, body: dict[str, Any]) -> None:
        node = body.get("worker") or replica
        if (seen := self.get(rank)) is None or seen.node != node:
            seen = self[rank] = RankSeen(node)
        if kind == "pace":
            seen.paces = [*seen.paces[1 - PACES_KEPT :], Pace(body["seconds"], body["working_seconds"])]
            self.paces_heard += 1
        elif kind == "rank_ended":
            seen.move_to(seen.position._replace(is_stepping=False, has_exited=True), body["time"])
        else:
            seen.move_to(
                RankPosition(**{name: body[name] for name in RankPosition._fields if name in body}), body["time"]
            )

    def forget(self, node: str) -> None:
        for rank in [rank for rank, seen in self.items() if seen.node == node]:
            del self[rank]


def describe_rank(rank: int, node: str, status: BackendStatus) -> str:
    host = next((one.host for one in status.replicas if one.name == node), None)
    return f"rank {rank} ({node}{f' on {host}' if host else ''})"
