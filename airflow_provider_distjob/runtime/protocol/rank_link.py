"""What a rank in an ``ElasticLoop`` and its node agent tell each other, as JSON lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class RoundView(NamedTuple):
    """The current round, as far as it concerns one node."""

    round: int = 0
    first_rank: int | None = None
    """None if the node is not in the round."""
    world_size: int = 0
    store: Sequence[Any] = ()
    """The host and port at which the round's ranks meet."""
    is_halting: bool = True
    is_broken: bool = True
    """Whether the step that is under way must be given up."""
    is_waiting: bool = False
    """Whether too few nodes are left to train."""
    lease_until: float = 0
    """Until when, on the machine's monotonic clock, the job cannot have gone on without this node."""


class RankReport(NamedTuple):
    local_rank: int
    round: int
    state: str
    """One of a node's states: started while it joins a round, then ready, then paused."""
    holds_state: bool = False
    finished_round: int = 0
    collective_error: str = ""
    is_stopping: bool = False
