"""Holds the nodes of a job of a fixed size until all are up and set up.

Nodes can wait hours for their machines, and a framework's own rendezvous would time out first.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from airflow_provider_distjob.frameworks.layout import RoleReplica
from airflow_provider_distjob.runtime.agent.setup_hooks import SetupError
from airflow_provider_distjob.runtime.elastic.membership import (
    IDLE,
    RUN,
    SETTING_UP,
    SUCCEEDED,
    Coordinator,
    Membership,
    NodeReport,
    NodesSeen,
    WantedSize,
    name_of,
    node_id,
)
from airflow_provider_distjob.runtime.elastic.rendezvous import EXPLAIN_AFTER_SECONDS, Rendezvous
from airflow_provider_distjob.runtime.protocol import messages
from airflow_provider_distjob.runtime.protocol.plan import LEADER_WAIT_SECONDS, Plan

_STAGE_TIMEOUT_SECONDS = 60
_STAGE_HEAD_START_SECONDS = 1
_LAST_STAGE_TIMEOUT_SECONDS = 5


class StageCoordinator(Coordinator):
    """Lets the roles start stage by stage. The job has one round, which has succeeded once every node has started."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stage_ends_at = math.inf

    def decide(self, current: Membership, seen: NodesSeen) -> Membership:
        reports = {name_of(node): report for node, report in sorted(seen.reports.items())}
        if not current.round:
            current = current._replace(setup=current.setup or reports[self._plan.leader].setup)
            if all(name in reports and reports[name].state == IDLE for name in self.node_names(WantedSize())):
                first = min(role.stage for role in self._plan.roles)
                return self._begin_stage(current._replace(round=1, phase=RUN), first, seen.now)
            return current
        if self._plan.definition.has_replaceable_workers:
            return current  # The round stays open for those that come later.
        # A node disconnects once it has started its ranks, and the leader says that it has.
        waiting = {name for name, report in reports.items() if report.round == 0}
        later = [role.stage for role in self._plan.roles if role.stage > current.stage]
        if not any(one.role.stage == current.stage and one.name in waiting for one in self._plan.replicas):
            self._stage_ends_at = min(self._stage_ends_at, seen.now + (_STAGE_HEAD_START_SECONDS if later else 0))
        if seen.now < self._stage_ends_at:
            return current
        return self._begin_stage(current, min(later), seen.now) if later else current._replace(phase=SUCCEEDED)

    def node_names(self, size: WantedSize) -> list[str]:
        if self._plan.definition.has_replaceable_workers:
            return [self._plan.leader]
        return [replica.name for replica in self._plan.replicas]

    def _begin_stage(self, current: Membership, stage: int, now: float) -> Membership:
        is_last = stage == max(role.stage for role in self._plan.roles)
        self._stage_ends_at = now + (_LAST_STAGE_TIMEOUT_SECONDS if is_last else _STAGE_TIMEOUT_SECONDS)
        return current._replace(stage=stage)


class StartBarrier:
    def __init__(self, plan: Plan, replica: RoleReplica, setup: Mapping[str, Any], wait: Callable[[], None]) -> None:
        self._stage = replica.role.stage
        self._setup = setup
        self._wait = wait
        self._is_leader = replica.name == plan.leader
        self._stays_open = plan.definition.has_replaceable_workers
        self._explain_at = time.monotonic() + EXPLAIN_AFTER_SECONDS
        self._give_up_at = time.monotonic() + LEADER_WAIT_SECONDS if self._stays_open else math.inf
        self._rendezvous: Rendezvous | None = None
        if plan.rendezvous_address:
            state, leaders_setup = SETTING_UP if setup else IDLE, setup if self._is_leader else {}
            report = NodeReport(node_id(replica.name, time.time_ns()), state=state, setup=leaders_setup)
            self._rendezvous = Rendezvous(plan, report, StageCoordinator(plan))
            self._rendezvous.start()

    def leader_setup(self) -> Mapping[str, Any]:
        if not self._rendezvous or not self._setup:
            return self._setup
        return self._wait_until(self._rendezvous, lambda membership: bool(membership.setup)).setup

    @contextlib.contextmanager
    def passed(self) -> Iterator[None]:
        """Wait until it is this node's turn. Start the ranks in the block."""
        if rendezvous := self._rendezvous:
            rendezvous.update(state=IDLE)
            self._wait_until(rendezvous, lambda membership: membership.round > 0 and membership.stage >= self._stage)
        yield
        if rendezvous and not (self._is_leader and self._stays_open):
            rendezvous.update(round=1)
            while self._is_leader and rendezvous.membership.phase != SUCCEEDED:
                time.sleep(0.01)
            rendezvous.close()

    def _wait_until(self, rendezvous: Rendezvous, is_reached: Callable[[Membership], bool]) -> Membership:
        while not is_reached(rendezvous.membership):
            if time.monotonic() > self._give_up_at and not self._is_leader:
                raise SetupError(f"The job's first node was not ready within {LEADER_WAIT_SECONDS:g} s.")
            if time.monotonic() > self._explain_at:
                self._explain_at = math.inf
                if explanation := rendezvous.explain_wait():
                    messages.say(explanation)
            self._wait()
        return rendezvous.membership
