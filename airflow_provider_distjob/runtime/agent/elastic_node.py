"""A node of an elastic job. It starts its processes anew for each size, when the job's leader says so."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks import mpi
from airflow_provider_distjob.frameworks.api import LOOPBACK, Address, Process, RoleReplica
from airflow_provider_distjob.runtime.agent.node import (
    SETTLE_SECONDS,
    STOPPED_EXIT_CODE,
    TICK_SECONDS,
    ChildProcess,
    NodeAgent,
    owner_mark,
)
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree
from airflow_provider_distjob.runtime.elastic import rounds
from airflow_provider_distjob.runtime.elastic.rendezvous import RendezvousClient, RendezvousServer
from airflow_provider_distjob.runtime.elastic.rounds import Membership, NodeReport, RoundCoordinator
from airflow_provider_distjob.runtime.protocol import environment, messages, sockets
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan

_LAST_WORD_SECONDS = 0.3
_UNHEARD_FAILURE_SECONDS = 30


class ElasticNodeAgent(NodeAgent):
    def __init__(self, plan: Plan, elastic: ElasticPlan, name: str, *, supervised: bool) -> None:
        role, _, number = name.rpartition("-")
        replica = RoleReplica(plan.role(role), int(number))
        super().__init__(plan, replica, [], owner_mark(plan.nonce, name), supervised=supervised)
        self._elastic = elastic
        self._is_late = replica.number >= replica.role.replicas
        self._ranks: list[ChildProcess] = []
        self._rehosting: ChildProcess | None = None
        self._layout = plan
        self._announced: dict[str, Any] = {}
        self._leader: RendezvousServer | None = None
        self._began = time.monotonic()

        key, (host, port) = Path(plan.library, "job-key").read_bytes(), plan.rendezvous_address or ("", 0)
        if name == elastic.leader:
            self._leader = RendezvousServer(
                RoundCoordinator(plan), sockets.listen(LOOPBACK if host == LOOPBACK else "", port), key
            )
        own = elastic.address if role == elastic.role else plan.addresses[role][replica.number]
        report = NodeReport(name, [own.host.replace("#", number), own.port])
        self._link = RendezvousClient(LOOPBACK if self._leader else host, port, key, report)

    def run(self) -> int:
        self._gathering = False
        self._catch_signals()
        for thread in filter(None, [self._leader, self._link]):
            thread.start()
        while not self._told_to_stop and not self._is_over(orders := self._link.orders):
            if orders.phase == rounds.HALT and self._link.report.state != rounds.IDLE:
                self._announce()
                self._halt()
            elif orders.phase == rounds.RUN and orders.round > self._link.report.round:
                self._begin(orders)
            self._look_at_processes()
            self._announce()
            self._pump(TICK_SECONDS)
        return self._end()

    def _is_over(self, orders: Membership) -> bool:
        report, heard_at = self._link.report, self._link.heard_at
        if orders.phase == rounds.SUCCEEDED:
            # A node that serves the ranks is stopped by its backend, as in any job.
            return self._replica.role.decides or self._replica.name not in orders.addresses
        # One that was added may have come after the job's end. The others wait for their machines, however long.
        silence = time.monotonic() - (heard_at or self._began) if heard_at or self._is_late else 0
        patience = _UNHEARD_FAILURE_SECONDS if report.state == rounds.FAILED else rounds.SILENCE_SECONDS
        if silence > patience:
            self._output.write(f"[distjob] {self._elastic.leader} does not answer, so this node stops.\n".encode())
        return orders.phase == rounds.FAILED or silence > patience

    def _begin(self, orders: Membership) -> None:
        if self._replica.name not in orders.addresses:
            return
        sized, earlier = self._plan.resized(orders.workers), self._layout
        addresses = {
            role.name: [Address(*orders.addresses[f"{role.name}-{number}"]) for number in range(role.replicas)]
            for role in sized.roles
        }
        self._layout = layout = dataclasses.replace(sized, addresses=addresses)
        replica = RoleReplica(layout.role(self._replica.role.name), self._replica.number)
        os.environ["workers"] = str(layout.role(self._elastic.role).replicas)  # noqa: SIM112
        if self._link.report.state == rounds.IDLE:
            if environment.STARTED_FILE in os.environ:
                Path(os.environ[environment.STARTED_FILE]).touch()
            self._ranks = [self._start_child(process) for process in layout.processes(replica)]
        elif replica.role.decides:
            self._rehost(mpi.rehosting(earlier, layout, orders.notice))
        self._link.report = self._link.report._replace(round=orders.round, state=rounds.STARTED, problem="")

    def _rehost(self, process: Process) -> None:
        owner = f"{self._owner}hosts/"
        if self._rehosting:
            ProcessTree(owner).kill()
            self._children.remove(self._rehosting)
        self._rehosting = self._start_child(process, owner)

    def _start_child(self, process: Process, owner: str | None = None) -> ChildProcess:
        self._children.append(child := ChildProcess(process, self._plan.nonce, self._output))
        self._start(child, owner)
        return child

    def _halt(self) -> None:
        self._output.write(b"[distjob] The job changes its size, so the ranks of this node stop.\n")
        self._stop_processes()
        # Whatever they raised meanwhile is not held against them.
        self._output.write(b"".join(messages.encode(self._plan.nonce, "halted", {"round": self._link.report.round})))
        self._children, self._ranks, self._stopping = [], [], False
        self._link.report = self._link.report._replace(state=rounds.IDLE)

    def _look_at_processes(self) -> None:
        report, helper = self._link.report, self._rehosting
        if report.state == rounds.IDLE:
            return
        is_waited_for = self._elastic.announces_start and self._elastic.restarts
        if any(child.exit_code for child in self._ranks):
            report = report._replace(state=rounds.FAILED)
        elif all(child.exit_code == 0 for child in self._ranks):
            report = report._replace(state=rounds.DONE)
        elif helper and helper.exit_code:
            said = " ".join(helper.last_words(3))[-1000:]
            report = report._replace(problem=f"its script ended with exit code {helper.exit_code}: {said}")
        elif not (helper and helper.exit_code is None) and not (is_waited_for and self._has_ranks_to_come()):
            report = report._replace(state=rounds.READY)
        self._link.report = report

    def _has_ranks_to_come(self) -> bool:
        role = self._layout.role(self._elastic.role)
        launched = role.replicas * role.processes
        return any(
            child.ranks_joined < (launched if child.process.collects_ranks else child.process.rank is not None)
            for child in self._ranks
        )

    def _announce(self) -> None:
        if self._leader and (news := self._leader.announcement) != self._announced:
            self._announced = news
            self._output.repeat(b"".join(messages.encode(self._plan.nonce, "size", news)))

    def _end(self) -> int:
        has_succeeded = self._link.orders.phase == rounds.SUCCEEDED
        if self._told_to_stop:
            self._link.report = self._link.report._replace(state=rounds.LEFT)
        self._pump_for(_LAST_WORD_SECONDS if self._told_to_stop or has_succeeded else SETTLE_SECONDS)
        self._announce()
        self._children = self._ranks
        self._stop()
        # The others must hear how it ended, and a backend takes this node's exit for the job's.
        give_up = time.monotonic() + self._plan.grace_period + 5
        while self._leader and len(self._leader.callers) > 1 and not self._told_to_stop and time.monotonic() < give_up:
            self._pump(TICK_SECONDS)
        code = self._exit_code()
        never_joined = self._link.heard_at is None and not self._told_to_stop
        return code or (
            0 if has_succeeded or never_joined else self._stopped_code if self._told_to_stop else STOPPED_EXIT_CODE
        )

    def _pump_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._pump(TICK_SECONDS)
