"""Finds the ranks that are steadily slower than their peers."""

import statistics
from collections.abc import Collection, Mapping

from airflow_provider_distjob.lifecycle.watch.ranks import PACES_KEPT, Pace, RankSeen, describe_rank
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.status import BackendStatus

MAX_SLOW_RANKS = 8
_SLOWER_BY = 1.3
_SHARE_OF_STEP = 0.1
"""The difference must be this much of a step, so that it matters and is more than the noise of sampling."""


class SlowRank(Value):
    rank: int
    node: str
    seconds_per_step: float
    peer_seconds_per_step: float
    message: str


def slow_ranks(ranks: Mapping[int, RankSeen], status: BackendStatus, known: Collection[int]) -> list[SlowRank]:
    """The slowest first. A rank is named when all of its latest paces are slow, and stays so until none is."""
    paces = {rank: seen.paces for rank, seen in ranks.items() if seen.paces}
    if len(paces) < 2:
        return []
    found: dict[int, SlowRank] = {}
    # Ranks that wait for each other differ only in their working time. Others may also differ in the rest.
    for measure in Pace._fields:
        typical = {rank: statistics.median(getattr(one, measure) for one in own) for rank, own in paces.items()}
        peers = statistics.median(sorted(typical.values())[:-1])
        for rank, own in paces.items():
            slow = [
                getattr(one, measure) > max(_SLOWER_BY * peers, peers + _SHARE_OF_STEP * one.seconds) for one in own
            ]
            if any(slow) if rank in known else sum(slow) == PACES_KEPT:
                found[rank] = _described(rank, ranks[rank].node, typical[rank], peers, status)
    return sorted(found.values(), key=lambda one: -one.seconds_per_step)[:MAX_SLOW_RANKS]


def _described(rank: int, node: str, seconds: float, peers: float, status: BackendStatus) -> SlowRank:
    message = (
        f"{describe_rank(rank, node, status).replace('rank', 'Rank', 1)} is slower than its peers: it spends "
        f"{_step_time(seconds)} on a step, and they {_step_time(peers)}."
    )
    figures = {"seconds_per_step": round(seconds, 4), "peer_seconds_per_step": round(peers, 4)}
    return SlowRank(rank=rank, node=node, message=message, **figures)


def _step_time(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"
