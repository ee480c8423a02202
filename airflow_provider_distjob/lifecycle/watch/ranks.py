"""What each rank of a job has last said of its steps."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_provider_distjob.spec.status import BackendStatus

PACES_KEPT = 3
LONG_PAUSES_KEPT = 3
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
    pid: int | None = None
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

    @property
    def signs_of_training(self) -> tuple[bool, bool]:
        """Of a rank's processes, such as a function and the script that it runs, the one that trains has the most."""
        return self.step is not None, bool(self.collectives)


@dataclass
class RankSeen:
    """Its times are on the watcher's monotonic clock, unless they say otherwise."""

    node: str
    long_pause_seconds: float
    position: RankPosition = field(default_factory=RankPosition)
    heard_at: float = field(default_factory=time.monotonic)
    progress_seen_at: float = field(default_factory=time.monotonic)
    times_in_place: int = 0
    seconds_in_place: float = 0
    idle_seconds: float = 0
    """For how long it has used next to no CPU."""
    long_pause_ends: list[float] = field(default_factory=list)
    """The last times at which it took a step, or finished its steps, after a long time without one."""
    stacks: dict[int, float] = field(default_factory=dict)
    """When it was last seen without progress at each place, by the hash of the stack. The latest is last."""
    sent_at: float = 0
    """On the rank's own clock."""
    stepped_at: float = math.inf
    """On the rank's own clock."""
    paces: list[Pace] = field(default_factory=list)

    @property
    def progressed_at(self) -> float:
        """On the rank's own clock."""
        return self.sent_at - self.position.quiet_seconds

    @property
    def stacks_since_progress(self) -> list[int]:
        return [stack for stack, at in self.stacks.items() if at > self.progress_seen_at]

    def move_to(self, position: RankPosition, sent_at: float) -> None:
        before, self.heard_at = self.position, time.monotonic()
        elapsed = sent_at - self.sent_at if self.times_in_place else 0
        if position.signs_of_progress != before.signs_of_progress:
            self.progress_seen_at = self.heard_at
        else:
            self._note_stack(hash(position.detail))
        if position.step != before.step:
            self._note_step(sent_at - position.quiet_seconds)
        elif position.is_stepping != before.is_stepping:
            self._note_step(sent_at)
        is_idle = position.cpu_seconds - before.cpu_seconds < _IDLE_SHARE * elapsed
        self.idle_seconds = self.idle_seconds + elapsed if is_idle else 0
        is_in_place = position.place == before.place
        self.times_in_place = self.times_in_place + 1 if is_in_place else 1
        self.seconds_in_place = self.seconds_in_place + elapsed if is_in_place else 0
        self.position, self.sent_at = position, sent_at

    def _note_stack(self, stack: int) -> None:
        self.stacks.pop(stack, None)
        self.stacks[stack] = self.heard_at
        if len(self.stacks) > _MAX_STACKS:
            del self.stacks[next(iter(self.stacks))]

    def _note_step(self, at: float) -> None:
        if at - self.stepped_at >= self.long_pause_seconds:
            self.long_pause_ends = [*self.long_pause_ends[1 - LONG_PAUSES_KEPT :], self.heard_at]
        self.stepped_at = at


class RanksSeen(dict[int, RankSeen]):
    paces_heard = 0

    def __init__(self, rank_stall_timeout: float | None = None) -> None:
        super().__init__()
        self._long_pause_seconds = (rank_stall_timeout or math.inf) / 2

    def take(self, replica: str, kind: str, rank: int, body: dict[str, Any]) -> None:
        node = body.get("worker") or replica
        if (seen := self.get(rank)) is None or seen.node != node:
            seen = self[rank] = RankSeen(node, self._long_pause_seconds)
        if kind == "pace":
            seen.paces = [*seen.paces[1 - PACES_KEPT :], Pace(body["seconds"], body["working_seconds"])]
            self.paces_heard += 1
        elif kind == "rank_ended":
            quiet = body["time"] - seen.progressed_at
            seen.move_to(seen.position._replace(is_stepping=False, has_exited=True, quiet_seconds=quiet), body["time"])
        else:
            position = RankPosition(**{name: body[name] for name in RankPosition._fields if name in body})
            if position.pid == seen.position.pid or self._hand_over(seen, position, body["time"]):
                seen.move_to(position, body["time"])

    def _hand_over(self, seen: RankSeen, position: RankPosition, sent_at: float) -> bool:
        """Let another process speak for a rank, unless the one that trains still does. Returns whether it may."""
        is_still_heard = not seen.position.has_exited and sent_at - seen.sent_at < self._long_pause_seconds
        if is_still_heard and position.signs_of_training < seen.position.signs_of_training:
            return False
        # An elastic job gives its processes new ranks, and under its old one the process would look frozen.
        for rank in [rank for rank, one in self.items() if one.position.pid == position.pid and one.node == seen.node]:
            del self[rank]
        return True

    def forget(self, node: str) -> None:
        for rank in [rank for rank, seen in self.items() if seen.node == node]:
            del self[rank]


def describe_rank(rank: int, node: str, status: BackendStatus) -> str:
    host = next((one.host for one in status.replicas if one.name == node), None)
    return f"rank {rank} ({node}{f' on {host}' if host else ''})"
