"""Finds the rank that has stalled, and writes the reports for ``stall_timeout`` and ``rank_stall_timeout``."""

import collections
import math
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor, label_of
from airflow_provider_distjob.lifecycle.watch.blame import Incident
from airflow_provider_distjob.lifecycle.watch.ranks import LONG_PAUSES_KEPT, RankSeen, describe_rank
from airflow_provider_distjob.spec.job import STACKS_PER_LIMIT
from airflow_provider_distjob.spec.status import BackendStatus

_MAX_LISTED = 16
_MAX_REPORT = 12_000
_BLOCKED_STACKS = 3
"""A rank that sends the same stack so often in a row is blocked there."""
_TIMER_TOLERANCE = 0.99
"""A rank's messages can span a little less than their intervals add up to."""
_FINISHING_LEAD = 0.1
"""The share of the limit by which ranks may differ in when they take their last step, as with uneven shards."""


def job_stall_report(status: BackendStatus, output: LogProcessor) -> str:
    now = time.monotonic()
    oldest_first = sorted(output.last_activity.items(), key=lambda pair: pair[1])
    signs = [f"{label} {duration(now - at)} ago" for label, at in oldest_first]
    silent = [
        label_of(replica, rank)
        for replica in status.replicas
        if label_of(replica) not in output.last_activity
        for rank in replica.ranks
        if label_of(replica, rank) not in output.last_activity
    ]
    listed = [*(f"{label} not seen" for label in silent), *signs][:_MAX_LISTED]
    return _with_stacks(f"no rank printed or reported anything. Last progress: {', '.join(listed)}.", output.ranks)


class RankStall(NamedTuple):
    culprit: Incident
    report: str


class RankStallCheck:
    """One look at a job's ranks. No time before ``since`` counts, when the watcher could not have heard from them."""

    def __init__(self, ranks: Mapping[int, RankSeen], status: BackendStatus, limit: float, since: float) -> None:
        self._gone = gone = {one.name for one in status.replicas if one.stopped or one.exit_code is not None}
        self._ranks = ranks
        self._alive = {rank: one for rank, one in ranks.items() if not one.position.has_exited and one.node not in gone}
        self._has_one_reporter = sum(one.position.step is not None for one in ranks.values()) == 1
        self._status = status
        self._limit = limit
        self._since = since
        self._now = time.monotonic()

    def stall(self) -> RankStall | None:
        overdue = [rank for rank, seen in self._alive.items() if self._is_overdue(seen)]
        if not overdue:
            return None
        ahead = self._ahead_in_a_group()
        waiting, absent = self._waiting_and_absent(ahead)
        if not self._is_held_up([self._ranks[rank] for rank in overdue], waiting):
            return None
        sharing = collections.Counter(one.position.detail for one in self._ranks.values())
        suspects = (absent or waiting) if waiting else overdue
        culprits = sorted(suspects, key=lambda rank: self._innocence(rank, rank in ahead, sharing))
        first, others = culprits[0], culprits[1:]
        if waiting and absent:
            wait = "wait" if len(waiting) > 1 else "waits"
            summary = f"did not arrive at the collective in which {_listed(waiting)} {wait}"
        elif len({self._ranks[rank].position.detail for rank in waiting}) > 1:
            summary = "is in a collective, as all ranks are. Check that it is the same one, and then the network"
        elif waiting:
            summary = "is in a collective that all ranks have started, so look at the network between them"
        else:
            summary = "has stopped taking steps"
        seen = self._ranks.get(first)
        node = seen.node if seen else next(one.name for one in self._status.replicas if first in one.ranks)
        sentences = [f"{describe_rank(first, node, self._status)} {summary}.", *self._facts(seen)]
        if not waiting and self._has_one_reporter and seen and seen.position.has_peers:
            sentences.append("No other rank reports steps, so it may be waiting for one of them.")
        if others:
            sentences.append(f"{'Also missing' if waiting and absent else 'Also stalled'}: {_listed(others)}.")
        stack = seen.position.detail if seen and first in self._alive else ""
        culprit = Incident(replica=node, rank=first, time=time.time(), summary=summary, detail=stack)
        return RankStall(culprit, _with_stacks(" ".join(sentences), self._alive, first))

    def _is_overdue(self, seen: RankSeen) -> bool:
        # The rank's own figure may be old history in a log that is being read again, so this watcher must agree.
        observed = self._now - max(seen.progress_seen_at, self._since)
        is_quiet = seen.position.quiet_seconds >= self._limit and observed >= self._limit / 2
        is_in_this_watch = self._now - self._since >= self._limit
        return seen.position.is_stepping and is_in_this_watch and (is_quiet or self._is_frozen(seen))

    def _is_frozen(self, seen: RankSeen) -> bool:
        # It may have taken a step just before its next message was due.
        return self._silence(seen) >= self._limit * (1 + 1 / STACKS_PER_LIMIT)

    def _silence(self, seen: RankSeen) -> float:
        return self._now - max(seen.heard_at, self._since)

    def _is_silent(self, seen: RankSeen) -> bool:
        return self._silence(seen) > 2 * self._limit / STACKS_PER_LIMIT

    def _is_blocked(self, seen: RankSeen) -> bool:
        return seen.times_in_place >= _BLOCKED_STACKS and not self._is_silent(seen)

    def _is_held_up(self, overdue: Sequence[RankSeen], waiting: Sequence[int]) -> bool:
        """False if the ranks have only all stopped stepping, as when they evaluate. That is for ``stall_timeout``."""
        stepping = [one for one in self._alive.values() if one.position.is_stepping]
        is_alone = len(self._ranks) == 1 and not stepping[0].position.has_peers
        # Where several ranks report steps, one that reports none has another job, such as to wait for requests.
        waiters = [self._ranks[rank] for rank in waiting]
        waiters = [one for one in waiters if self._has_one_reporter or one.position.step is not None]
        return (
            is_alone
            or any(map(self._is_frozen, stepping))
            or any(one.seconds_in_place >= _TIMER_TOLERANCE * self._limit for one in waiters)
            or self._is_left_behind(overdue)
            or self._has_lone_sleeper(stepping)
        )

    def _is_left_behind(self, overdue: Sequence[RankSeen]) -> bool:
        """True if a rank has gone on for the limit without an overdue one, or has finished well after it stopped."""
        first = min(overdue, key=lambda one: one.progressed_at)
        return any(
            self._goes_on_without(first, one)
            if rank in self._alive and one.position.is_stepping
            else self._has_finished_without(first, one)
            for rank, one in self._ranks.items()
            if not self._has_just_resumed(one, first.progress_seen_at)
        )

    def _goes_on_without(self, stopped: RankSeen, peer: RankSeen) -> bool:
        # A peer can take a step or two more before it has to wait, so an earlier step does not show that.
        is_lead_enough = peer.stepped_at - stopped.progressed_at >= self._limit
        return is_lead_enough and peer.sent_at - peer.stepped_at < self._limit / 2 and not self._is_silent(peer)

    def _has_finished_without(self, stopped: RankSeen, peer: RankSeen) -> bool:
        is_lead_enough = peer.progressed_at - stopped.progressed_at >= _FINISHING_LEAD * self._limit
        is_further = (peer.position.step or 0) > (stopped.position.step or 0)
        return is_lead_enough and is_further and not peer.position.is_stepping

    def _has_just_resumed(self, seen: RankSeen, stopped_at: float) -> bool:
        """Ranks leave an evaluation at different times, and say so at different times, so the first is not ahead yet.

        After several such pauses since another rank stopped, at ``stopped_at``, they are only this rank's pace.
        """
        delay = self._limit / STACKS_PER_LIMIT
        pauses_since = sum(end > stopped_at + delay for end in seen.long_pause_ends)
        is_recent = any(self._now - end < self._limit + delay for end in seen.long_pause_ends)
        return is_recent and pauses_since < LONG_PAUSES_KEPT

    def _has_lone_sleeper(self, stepping: Sequence[RankSeen]) -> bool:
        """True if a rank has slept since its last progress at a place that no other rank has passed in that time.

        That shows a wait that is no collective. Equal stacks alone do not, since every busy loop has a hot line.
        """
        peers = list(self._alive.values()) if self._has_one_reporter else stepping
        sleepers: dict[int, list[RankSeen]] = collections.defaultdict(list)
        passed_at: dict[int, float] = {}
        for one in peers:
            stacks = one.stacks_since_progress
            if one.position.is_stepping and len(stacks) == 1 and one.idle_seconds >= self._limit / 2:
                sleepers[stacks[0]].append(one)
            else:
                passed_at.update({stack: max(at, passed_at.get(stack, at)) for stack, at in one.stacks.items()})
        running = {rank for one in self._status.replicas if one.name not in self._gone for rank in one.ranks}
        # If the rank stopped before this watch began, those that are not heard may have finished with it.
        has_stepped_in_watch = any(one.position.quiet_seconds < self._now - self._since for one in stepping)
        unheard = len(running - self._ranks.keys()) if self._has_one_reporter and has_stepped_in_watch else 0
        return any(
            one.position.quiet_seconds >= self._limit and passed_at.get(stack, -math.inf) < one.progress_seen_at
            for stack, sharing in sleepers.items()
            # Ranks that all sleep at one place are in the same long call.
            if len(sharing) < len(peers) + unheard
            for one in sharing
        )

    def _ahead_in_a_group(self) -> set[int]:
        """The ranks that have started a collective which another has not."""
        counts = [(rank, *pair) for rank, one in self._ranks.items() for pair in one.position.collectives.items()]
        fewest: dict[str, int] = {}
        for _, group, count in counts:
            fewest[group] = min(count, fewest.get(group, count))
        return {rank for rank, group, count in counts if count > fewest[group]}

    def _waiting_and_absent(self, ahead: set[int]) -> tuple[list[int], list[int]]:
        """The counts of collectives also show a wait that no stack does, as in a backward pass or on a GPU."""
        blocked = {rank: one.position for rank, one in self._alive.items() if self._is_blocked(one)}
        most: dict[str, int] = {}
        for position in blocked.values():
            for group, count in position.collectives.items():
                most[group] = max(count, most.get(group, count))
        waiting, behind = [], []
        for rank, seen in sorted(self._ranks.items()):
            if any(count < most.get(group, 0) for group, count in seen.position.collectives.items()):
                behind.append(rank)
            elif rank in blocked and (rank in ahead or seen.position.is_in_collective):
                waiting.append(rank)
        everyone = {*self._ranks, *(rank for one in self._status.replicas if not one.stopped for rank in one.ranks)}
        return waiting, behind or sorted(everyone - {*waiting})

    def _innocence(self, rank: int, is_ahead: bool, ranks_per_stack: Mapping[str, int]) -> tuple[float, ...]:
        if (seen := self._ranks.get(rank)) is None:
            return 2, rank
        is_frozen, position = rank in self._alive and self._is_silent(seen), seen.position
        # Ranks that wait for one that is stuck share their stack.
        sharing = ranks_per_stack[position.detail]
        step = float("inf") if position.step is None else position.step
        return not is_frozen, is_ahead or position.is_in_collective, step, sharing, -position.quiet_seconds, rank

    def _facts(self, seen: RankSeen | None) -> list[str]:
        if seen is None:
            return ["It has never reported, so its stack is not known."]
        position, silence = seen.position, self._now - seen.heard_at
        if seen not in self._alive.values():
            return ["It has exited."]
        if self._is_silent(seen):
            return [
                f"Nothing has come from it for {duration(silence)}, so it is frozen, cut off, or in native code that "
                "holds Python's global interpreter lock. Its stack is from before that."
            ]
        if position.step is None:
            return []
        return [
            f"It reached step {position.step}, and has been quiet for {duration(position.quiet_seconds + silence)}."
        ]


def _with_stacks(heading: str, ranks: Mapping[int, RankSeen], first: int | None = None) -> str:
    ranks_by_stack = collections.defaultdict(list)
    for rank, seen in sorted(ranks.items()):
        if seen.position.detail and not seen.position.has_exited:
            ranks_by_stack[seen.position.detail].append(rank)
    # The stack that the fewest ranks share is usually the cause, so it comes first.
    stacks = sorted(ranks_by_stack.items(), key=lambda pair: (first not in pair[1], len(pair[1])))
    lines = [textwrap.indent(f"Stack of {_listed(sharing)}:\n{stack}", "  ") for stack, sharing in stacks]
    return "\n".join([heading, *lines])[:_MAX_REPORT]


def _listed(ranks: Sequence[int]) -> str:
    numbers = ", ".join(map(str, ranks[:_MAX_LISTED])) + (", ..." if len(ranks) > _MAX_LISTED else "")
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {numbers}"
