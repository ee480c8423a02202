"""Connects a node agent to those of its ranks that are in an ``ElasticLoop``. It runs on the rendezvous's thread."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
from collections.abc import Callable

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.elastic.election import Peer
from airflow_provider_distjob.runtime.elastic.membership import (
    FINAL_PHASES,
    PAUSED,
    READY,
    RUN,
    STARTED,
    TOLD_TO_STOP,
    WAIT,
    Membership,
    NodeReport,
    name_of,
)
from airflow_provider_distjob.runtime.protocol import sockets
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.protocol.rank_link import RankReport, RoundView


def ranks_of(plan: Plan, membership: Membership) -> dict[str, range]:
    """The ranks of each member, if the agents start them."""
    ranks, first = {}, 0
    for node in membership.members:
        ranks[node] = range(first, first := first + plan.replica(name_of(node)).role.processes)
    return ranks


class RankLinks:
    def __init__(self, plan: Plan, processes: int) -> None:
        self.has_had_loop = False
        """If so, only the ranks themselves can say when they are ready."""
        self._plan = plan
        self._processes = processes
        self._listener = sockets.listen(LOOPBACK, 0)
        self._token = ""
        self._reports: dict[int, RankReport] = {}
        self._views: dict[asyncio.StreamWriter, RoundView | None] = {}
        self._wake: Callable[[], None] = lambda: None

    @property
    def reports(self) -> list[RankReport]:
        return list(self._reports.copy().values())

    @property
    def are_all_linked(self) -> bool:
        return len(self._reports) == self._processes

    def reset(self) -> str:
        """Forget the ranks so far. Returns what new ones need in order to connect."""
        self._token, self._reports = os.urandom(16).hex(), {}
        return f"{self._listener.getsockname()[1]} {self._token}"

    async def serve(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        await asyncio.start_server(self._serve, sock=self._listener)

    def added_to(self, report: NodeReport, membership: Membership) -> NodeReport:
        """The node's report, with what its ranks say while they run. This spares a regroup the agent's polling."""
        ranks = self.reports
        if len(ranks) < self._processes or report.state not in (STARTED, READY):
            return report
        if report.id not in membership.members and any(one.holds_state for one in ranks):
            return report  # They were left out, and the agent is about to stop them.
        states = {(one.round, one.state) for one in ranks}
        number, state = states.pop() if len(states) == 1 else (max(one.round for one in ranks), STARTED)
        error = next((one.collective_error for one in ranks if one.collective_error), "")
        is_stopping = any(one.is_stopping for one in ranks)
        return report._replace(
            round=number,
            state=state if state in (PAUSED, READY) else STARTED,
            holds_state=all(one.holds_state for one in ranks),
            finished_round=min(one.finished_round for one in ranks),
            collective_error=error,
            departure=report.departure or (TOLD_TO_STOP if is_stopping else ""),
        )

    def publish(self, peer: Peer) -> None:
        if not self._views:
            return
        view = self._view(peer)
        for writer, sent in self._views.items():
            if sent != view:
                self._views[writer] = view
                writer.write(json.dumps(view).encode() + b"\n")

    def _view(self, peer: Peer) -> RoundView:
        membership = peer.record.membership
        is_left_out = peer.id in membership.departed and not peer.report.has_notice
        if peer.id not in membership.members or is_left_out or peer.is_replaced:
            return RoundView(membership.round)
        ranks = ranks_of(self._plan, membership)
        first, (host, port) = next(iter(membership.members.items()))
        return RoundView(
            membership.round,
            first_rank=ranks[peer.id].start,
            world_size=sum(map(len, ranks.values())),
            store=(peer.record.contacts.get(first, [host])[0], port),
            is_halting=membership.phase != RUN,
            is_broken=membership.is_broken or membership.phase in (WAIT, *FINAL_PHASES),
            is_waiting=membership.phase == WAIT,
            # Rounding down spares the ranks a message at every tick.
            lease_until=max(0, peer.lease_until) // peer.heartbeat_seconds * peer.heartbeat_seconds,
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            reports = self._reports
            if hmac.compare_digest(await reader.readline(), f"{self._token}\n".encode()):
                self._views[writer], self.has_had_loop = None, True
                async for line in reader:
                    report = RankReport(*json.loads(line))
                    reports[report.local_rank] = report
                    self._wake()
        self._views.pop(writer, None)
