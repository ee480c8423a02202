"""What the nodes of a job tell its coordinator, and what the coordinator tells them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# The states of a node.
SETTING_UP = "setting up"
"""It is connected only to learn from the others, and does not count as present yet."""
IDLE, STARTED, READY, DONE, FAILED = "idle", "started", "ready", "done", "failed"
PAUSED = "paused"
"""All of its ranks are in an ``ElasticLoop``, and wait there for a round."""

# The phases of a round. FAILED is one too.
RUN, HALT, SUCCEEDED = "run", "halt", "succeeded"
WAIT = "wait"
"""Too few nodes are left to go on."""
OUT_OF_TIME, OUT_OF_LOSSES = "out of time", "out of losses"
FINAL_PHASES = (SUCCEEDED, FAILED, OUT_OF_TIME, OUT_OF_LOSSES)

FROZEN = "its ranks were frozen"
TOLD_TO_STOP = "it was told to stop"
"""The one departure that is no loss, since the node's ranks can finish their step."""


def node_id(name: str, number: int) -> str:
    """A node that replaces another has the same name, and an id that sorts after the other's."""
    return f"{name}/{number:020}"


def name_of(node: str) -> str:
    return node.partition("/")[0]


class WantedSize(NamedTuple):
    """The part of an ``ElasticState`` that the nodes go by."""

    revision: int = -1
    workers: int = 0
    nodes: int = 0
    settled: int = 0
    script: Mapping[str, Any] | None = None
    """A script for the launcher to run when its hosts change."""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> WantedSize:
        script = stored["changes"][-1]["notice"] if stored.get("changes") else None
        return cls(stored["revision"], stored["workers"], stored["nodes"], stored["settled"], script)


class NodeReport(NamedTuple):
    """What a node tells the coordinator about itself."""

    id: str
    address: Sequence[Any] = ()
    """The host and port that its framework uses. Empty in a job of a fixed size, whose plan has them."""
    predecessors: int = 0
    """How many nodes of its name have been lost."""
    round: int = 0
    state: str = IDLE
    departure: str = ""
    """Why it can no longer take part in its round."""
    holds_state: bool = False
    """Whether its ranks have the job's model in memory."""
    finished_round: int = 0
    """The last round that its ranks have left together with all others, between two steps."""
    collective_error: str = ""
    problem: str = ""
    """Why the launcher on this node could not take up its new hosts."""
    size: Sequence[Any] = WantedSize()
    """The newest size that the backend has told this node."""
    setup: Mapping[str, Any] = {}

    @property
    def has_notice(self) -> bool:
        return self.departure == TOLD_TO_STOP


class Membership(NamedTuple):
    """What the coordinator tells every node: the current round, who is in it, and whether to run."""

    round: int = 0
    phase: str = HALT
    members: Mapping[str, Sequence[Any]] = {}
    """Their addresses by id, in the order of their ranks. Empty for a job of a fixed size."""
    began_at: float = 0
    keeps_ranks: bool = False
    """Whether ranks that were running went on into this round. If not, all were started for it."""
    is_live: bool = False
    """Whether the ranks are in an ``ElasticLoop``, so that they can go on into the next round."""
    departed: Sequence[str] = ()
    """The members that have left this round."""
    is_broken: bool = False
    """Whether the step that is under way can no longer be finished."""
    has_loss: bool = False
    """Whether this round has been counted in ``losses``. Nodes that are lost together count once."""
    losses: int = 0
    paused_at: float = 0
    """When training stopped, for as long as it has not gone on."""
    first_began_at: float = 0
    """When the first round began. The two totals below count from there, and anew if all nodes are lost."""
    paused_seconds: float = 0
    """The total of the pauses that are over."""
    missing_node_seconds: float = 0
    """The total, over the rounds before this one, of the time for which lost nodes were not replaced."""
    missing_nodes: int = 0
    """How many nodes this round does without."""
    workers_before: int = 0
    """The number of workers that last trained."""
    events: Sequence[Sequence[Any]] = ()
    """The time, kind and text of the latest entries for the job's timeline."""
    size: Sequence[Any] = WantedSize()
    stage: int = 0
    """Roles of a later stage may not start yet."""
    setup: Mapping[str, Any] = {}
    """What the first node's setup has decided for all nodes, such as the versions of packages."""

    def includes(self, node: str) -> bool:
        return node in self.members and node not in self.departed


class NodesSeen(NamedTuple):
    """What the coordinator knows of the nodes at one moment."""

    reports: Mapping[str, NodeReport]
    """The last report of each node that follows it, or did until it was gone."""
    gone: Mapping[str, float]
    """The nodes that are dead or silent, each with the seconds for which it was waited for."""
    now: float
    """On the monotonic clock."""
    heard_from_all_at: float
    wall_time: float
    term: int = 1


class Coordinator:
    """Decides a job's memberships. It does no I/O."""

    def decide(self, current: Membership, seen: NodesSeen) -> Membership:
        raise NotImplementedError

    def node_names(self, size: WantedSize) -> list[str]:
        """All nodes that the backend runs for the job."""
        raise NotImplementedError

    def size_report(self, current: Membership, seen: NodesSeen) -> dict[str, Any]:
        """What tells watchers how a resize is going."""
        return {}
