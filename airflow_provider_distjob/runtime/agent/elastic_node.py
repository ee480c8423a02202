"""The agent of a node in an elastic job. It starts, keeps or stops its ranks as each membership requires."""

from __future__ import annotations

import dataclasses
import math
import os
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.frameworks.layout import Process, RoleReplica
from airflow_provider_distjob.runtime.agent.child import ChildProcess
from airflow_provider_distjob.runtime.agent.freeze_watch import FreezeWatch
from airflow_provider_distjob.runtime.agent.membership_log import MembershipLog
from airflow_provider_distjob.runtime.agent.node import (
    SETTLE_SECONDS,
    TICK_SECONDS,
    NodeAgent,
    StoppedWhileWaitingError,
)
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree, owner_mark
from airflow_provider_distjob.runtime.agent.setup_hooks import SetupError
from airflow_provider_distjob.runtime.elastic import membership as states
from airflow_provider_distjob.runtime.elastic.membership import (
    TOLD_TO_STOP,
    Membership,
    NodeReport,
    WantedSize,
    name_of,
    node_id,
)
from airflow_provider_distjob.runtime.elastic.rank_links import RankLinks, ranks_of
from airflow_provider_distjob.runtime.elastic.rendezvous import Rendezvous
from airflow_provider_distjob.runtime.elastic.rounds import RoundCoordinator
from airflow_provider_distjob.runtime.protocol import environment, exit_codes
from airflow_provider_distjob.runtime.protocol.plan import PATIENT_NODE_SECONDS, ElasticPlan, Plan

_FINAL_OUTPUT_SECONDS = 0.3
_UNACKNOWLEDGED_FAILURE_SECONDS = 30
_LONGEST_RESTART_PAUSE_SECONDS = 60
_STATUS_DELAY_SECONDS = 3
_EXIT_CODES = {states.OUT_OF_TIME: exit_codes.OUT_OF_TIME, states.OUT_OF_LOSSES: exit_codes.OUT_OF_LOSSES}


class ElasticNodeAgent(NodeAgent):
    def __init__(self, plan: Plan, elastic: ElasticPlan, replica: RoleReplica, *, supervised: bool) -> None:
        self._id = os.environ.pop(environment.NODE_ID, "") or node_id(replica.name, time.time_ns())
        # The mark has the id, since the node that this one replaces may still be stopping on the same machine.
        super().__init__(plan, replica, [], owner_mark(plan.nonce, self._id), supervised=supervised)
        self._elastic = elastic
        predecessors = sum(map(int, os.environ.pop(environment.EARLIER_NODES, "").split()))
        # It may have started after the job ended. The first nodes know that the others are still queued.
        self._may_be_late = not supervised and (predecessors > 0 or replica.number >= replica.role.replicas)
        self._has_predecessors_log = predecessors > 0
        report = NodeReport(self._id, plan.address_of(replica.name), predecessors, state=states.SETTING_UP)
        self._coordinator = RoundCoordinator(plan, elastic, supervised=supervised, started_at=time.time())
        self._links = RankLinks(plan, replica.role.processes)
        self._rendezvous = Rendezvous(plan, report, self._coordinator, self._links, supervised=supervised)
        self._log = MembershipLog(plan.nonce, self.output)
        self._freeze_watch = FreezeWatch(ProcessTree(self._owner), elastic.node_seconds)
        self._ranks: list[ChildProcess] = []
        self._round = 0
        """The round that the ranks are in. It is 0 while they get ready to join one, and while there are none."""
        self._host_update: ChildProcess | None = None
        self._layout = plan
        self._began = time.monotonic()
        self._standby_at, self._standby_pause = 0.0, 0.0

    def _run(self) -> int:
        self._rendezvous.start()
        try:
            own_setup = self.setup.prepare()
            self._rendezvous.update(setup=own_setup, state=states.SETTING_UP if own_setup else states.IDLE)
            self._began = time.monotonic()
            self._follow_rounds()
        except StoppedWhileWaitingError:
            pass
        except SetupError:
            self._await_verdict()
            self._end()
            raise
        return self._end()

    def _follow_rounds(self) -> None:
        while not self._stop_requested and not self._is_over(membership := self._rendezvous.membership):
            if self._rendezvous.report.state != states.SETTING_UP:
                self._apply(membership)
                self._watch_ranks(membership)
            elif membership.setup:
                self.setup.follow(membership.setup)
                self._rendezvous.update(state=states.IDLE, setup={})
            self._announce()
            self._pump(TICK_SECONDS)

    def _is_over(self, membership: Membership) -> bool:
        if membership.phase == states.SUCCEEDED:
            # A node that only serves the ranks keeps running until its backend stops it, as in a job of a fixed size.
            return self._replica.role.decides or self._id not in membership.members
        if membership.phase in states.FINAL_PHASES or self._rendezvous.peer.is_replaced:
            return True
        if self._rendezvous.report.state == states.FAILED and not self._round:
            return True
        if is_over := time.monotonic() - (self._rendezvous.led_at or self._began) > self._patience(membership):
            self._log.say("The job's other nodes do not answer, so this node stops.")
        return is_over

    def _patience(self, membership: Membership) -> float:
        """For how many seconds the node goes on without a coordinator."""
        if self._rendezvous.report.state == states.FAILED:
            return _UNACKNOWLEDGED_FAILURE_SECONDS
        if membership.round:
            return max(self._elastic.wait_seconds, 2 * self._elastic.node_seconds)
        return PATIENT_NODE_SECONDS if self._may_be_late else math.inf

    def _apply(self, membership: Membership) -> None:
        is_member, report = membership.includes(self._id), self._rendezvous.report
        if self._ranks and not self._keeps_ranks(membership):
            self._halt(membership)
        if report.departure and not is_member and not self._ranks:
            self._rendezvous.update(departure="")
        if is_member and membership.round > self._round and self._takes_part(membership):
            self._begin(membership)
        elif not self._ranks and not (is_member and membership.phase == states.RUN):
            # The coordinator waits for this, also from a node that never saw the round begin.
            self._round = 0
            self._rendezvous.update(round=membership.round, state=states.IDLE)
            is_due = membership.is_live and self._id not in membership.members and time.monotonic() >= self._standby_at
            if is_due and self._replica.name in self._coordinator.wanted_names(membership):
                self._start_standby(membership)

    def _takes_part(self, membership: Membership) -> bool:
        """Ranks in a loop follow the rounds by themselves, so they may be in one that has already been halted."""
        return membership.phase == states.RUN or (membership.is_live and bool(self._ranks))

    def _keeps_ranks(self, membership: Membership) -> bool:
        if not self._round:
            return membership.is_live
        if not membership.includes(self._id):
            # A launcher that follows a list of hosts lets go of a worker in its own time.
            return not (self._elastic.restarts or self._rendezvous.report.departure) and membership.phase == states.RUN
        if membership.phase == states.RUN:
            return True
        # A rank's own exception fails the job, unless the loss of a node may have caused it.
        is_excused = self._rendezvous.report.state == states.FAILED and bool(membership.departed)
        return membership.is_live and self._links.are_all_linked and not is_excused

    def _begin(self, membership: Membership) -> None:
        earlier, (self._layout, place) = self._layout, self._layout_with(membership.members)
        self._round, self._standby_pause = membership.round, 0
        if self._has_predecessors_log:
            self._has_predecessors_log = False
            self._log.disown_ranks()
        self._log.note_round(
            membership,
            ranks_of(self._plan, membership)[self._id] if membership.is_live else self._layout.ranks(place),
            self._master(membership),
        )
        self.setup.begin_round(self._layout, place.name, membership.round, keeps_ranks=membership.keeps_ranks)
        if not self._ranks:
            self._start_ranks(self._layout, place)
        elif not self._elastic.restarts and place.role.decides:
            script = WantedSize(*membership.size).script
            self._update_hosts(self._layout.definition.host_update(earlier, self._layout, script))
        self._rendezvous.update(round=membership.round, state=states.STARTED, problem="")

    def _master(self, membership: Membership) -> str:
        """The node in whose log the job's result will be."""
        return next((one for one in map(name_of, membership.members) if self._plan.replica(one).role.decides), "")

    def _start_standby(self, membership: Membership) -> None:
        """Start ranks that will wait in their loop until the coordinator takes them in."""
        self.setup.restore()
        self._start_ranks(
            *self._layout_with({**membership.members, self._id: self._rendezvous.report.address}), is_standby=True
        )
        self._rendezvous.update(state=states.STARTED)
        # Ranks that keep dying before they join are started ever more slowly.
        self._standby_at = time.monotonic() + self._standby_pause
        self._standby_pause = min(2 * self._standby_pause + 5, _LONGEST_RESTART_PAUSE_SECONDS)

    def _layout_with(self, members: Mapping[str, Sequence[Any]]) -> tuple[Plan, RoleReplica]:
        """The plan for these nodes, and this node's place in it. The places have no gaps, unlike the nodes' names."""
        layout = self._plan.with_nodes([(name_of(node), address) for node, address in members.items()])
        role = layout.role(self._replica.role.name)
        peers = [node for node in members if self._plan.replica(name_of(node)).role.name == role.name]
        return layout, RoleReplica(role, peers.index(self._id))

    def _start_ranks(self, layout: Plan, place: RoleReplica, *, is_standby: bool = False) -> None:
        os.environ["workers"] = str(len(layout.addresses.get(self._elastic.role, ())))  # noqa: SIM112
        link = {environment.AGENT_LINK: f"{self._links.reset()} {is_standby:d}"}
        self._note_started()
        self._ranks = [
            self._start_child(one if one.rank is None else dataclasses.replace(one, env={**one.env, **link}))
            for one in layout.processes(place)
        ]

    def _update_hosts(self, process: Process) -> None:
        owner = f"{self._owner}hosts/"
        if self._host_update:
            ProcessTree(owner).kill()
            self._host_update.pipe.remove()
            self._children.remove(self._host_update)
        self._host_update = self._start_child(process, owner)

    def _start_child(self, process: Process, owner: str | None = None) -> ChildProcess:
        self._children.append(child := ChildProcess(process, self._plan.nonce, self.output))
        self._start(child, owner)
        return child

    def _halt(self, membership: Membership) -> None:
        report = self._rendezvous.peer.report
        self._rendezvous.update(state=states.STARTED)
        self._announce()
        self._log.say("The job's nodes change, so the ranks of this node stop.")
        # Ranks that the job has gone on without must not write anything more.
        is_left_out = self._id in membership.departed or (self._round and self._id not in membership.members)
        if is_left_out and not report.departure and report.state != states.PAUSED:
            ProcessTree(self._owner).kill()
        self._stop_processes()
        self._log.disown_ranks()
        self._links.reset()
        if tokens := " ".join(token for child in self._ranks for token in child.run_tokens).strip():
            os.environ[environment.EARLIER_RUNS] = tokens
        self.setup.finish_round(self._ranks)
        self._children, self._ranks, self._host_update, self._round, self._stopping = [], [], None, 0, False

    def _watch_ranks(self, membership: Membership) -> None:
        report, host_update = self._rendezvous.report, self._host_update
        if report.state not in (states.STARTED, states.READY) or report.departure or not (self._round or self._ranks):
            return
        is_updating_hosts = host_update and host_update.exit_code is None
        awaits_ranks = self._elastic.announces_start and self._elastic.restarts
        if loss := self._loss(membership):
            self._log.say(f"This node leaves the job: {loss}.")
            if self._round:
                self._rendezvous.update(departure=loss)
            else:
                self._halt(membership)
        elif any(child.exit_code for child in self._ranks):
            self._rendezvous.update(state=states.FAILED)
        elif all(child.exit_code == 0 for child in self._ranks):
            # The job ends when all nodes are done, so their last upload has to come first.
            self.setup.finish_round(self._ranks)
            self._rendezvous.update(state=states.DONE)
        elif host_update and host_update.exit_code:
            output = " ".join(host_update.last_text_lines(3))[-1000:]
            self._rendezvous.update(problem=f"its script ended with exit code {host_update.exit_code}: {output}")
        elif (
            not is_updating_hosts
            and not self._links.has_had_loop
            and not (awaits_ranks and self._has_ranks_yet_to_join())
        ):
            self._rendezvous.update(state=states.READY)

    def _loss(self, membership: Membership) -> str:
        """What has happened to the ranks through no fault of their code, if the job goes on after such a thing."""
        if not self._elastic.heals:
            return ""
        if self._freeze_watch.kill_if_frozen():
            return states.FROZEN
        reports = self._links.reports
        if any(one.is_stopping for one in reports):
            return TOLD_TO_STOP
        for child in self._ranks:
            number = exit_codes.signal_of(child.first_exit_code)
            # Libraries for collectives abort when a peer has failed, which a loop keeps them from doing.
            if number in exit_codes.SIGNALS and (number != signal.SIGABRT or membership.is_live):
                return f"a rank was killed by {signal.Signals(number).name}"
        is_partly_done = any(one.state == states.PAUSED for one in reports) and any(
            one.exit_code == 0 for one in self._ranks
        )
        return "some of its ranks finished while others were still training" if is_partly_done else ""

    def _has_ranks_yet_to_join(self) -> bool:
        role = self._plan.role(self._elastic.role)
        ranks = len(self._layout.addresses.get(role.name, ())) * role.processes
        launched = sum(ranks for child in self._ranks if child.process.collects_ranks)
        direct = [child for child in self._ranks if child.process.rank is not None and child.exit_code is None]
        return sum(child.ranks_joined for child in self._ranks) < launched or not all(c.ranks_joined for c in direct)

    def _announce(self) -> None:
        self._log.note_changes(self._rendezvous.membership, self._rendezvous.peer.size_report)

    def _await_verdict(self) -> None:
        """Have the job fail with this member, which would otherwise count as lost when it exits."""
        self._rendezvous.update(round=self._round, state=states.FAILED)
        while self._rendezvous.membership.phase == states.RUN and not self._stop_requested:
            if self._is_over(self._rendezvous.membership):
                return
            self._pump(TICK_SECONDS)

    def _end(self) -> int:
        phase = self._rendezvous.membership.phase
        if self._stop_requested:
            self._rendezvous.update(departure=TOLD_TO_STOP)
        elif self._rendezvous.peer.is_replaced:
            ProcessTree(self._owner).kill()
        is_orderly = self._stop_requested or phase == states.SUCCEEDED
        self._pump_for(_FINAL_OUTPUT_SECONDS if is_orderly else SETTLE_SECONDS)
        self._announce()
        if self._host_update:
            self._host_update.pipe.remove()
        self._children = self._ranks
        self._stop()
        membership = self._rendezvous.membership
        self._announce()
        if membership.phase in states.FINAL_PHASES:
            self._outlast_others()
        return self._final_code(membership)

    def _outlast_others(self) -> None:
        """The other nodes must learn the outcome from the coordinator. Kubernetes ends a Job with its first pod."""
        peer, first = self._rendezvous.peer, self._plan.replicas[0].name
        if self._replica.name != first and peer.leader != self._id:
            return

        def awaited() -> list[str]:
            names = [
                name
                for name in map(name_of, peer.connected)
                if name != first and (peer.leader == self._id or name == name_of(peer.leader))
            ]
            has_succeeded = self._rendezvous.membership.phase == states.SUCCEEDED
            return [name for name in names if not has_succeeded or self._plan.replica(name).role.decides]

        wait_until = time.monotonic() + self._plan.grace_period + 5
        while awaited() and not self._stop_requested and time.monotonic() < wait_until:
            self._pump(TICK_SECONDS)
        if self._replica.name == first != self._master(self._rendezvous.membership) and not self._supervised:
            # The result is in another pod's log, which is deleted unless that pod is known to have ended.
            self._pump_for(_STATUS_DELAY_SECONDS)

    def _final_code(self, membership: Membership) -> int:
        if membership.phase == states.SUCCEEDED:
            # A node that was leaving anyway has not waited for the others, so it must not be the one to end the job.
            is_leaver = self._stop_requested and self._id not in membership.members
            return self._stopped_code if is_leaver else 0
        if membership.phase in _EXIT_CODES:
            return _EXIT_CODES[membership.phase]
        # A member's failure that no coordinator has confirmed may only show that the node is cut off.
        is_confirmed = membership.phase == states.FAILED or not self._round
        heals, has_failed = self._elastic.heals, self._rendezvous.report.state == states.FAILED and is_confirmed
        if self._failures() and (has_failed or not heals):
            self._warn_supervisor()
            code = self._exit_code()
            return 1 if heals and code in exit_codes.RESERVED else code
        if membership.phase == states.FAILED:
            return exit_codes.JOB_FAILED
        if self._stop_requested or membership.round:
            return self._stopped_code
        return exit_codes.FOUND_NO_JOB if heals else 0
