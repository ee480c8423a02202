"""Decides when the nodes of an elastic job start, stop for a new size, and end. Pure; the job's leader runs it.

A round is one start of the job's processes at one size. Only this knows whether a round was halted on purpose, so only
this calls a rank's failure the job's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.protocol.plan import Plan

SILENCE_SECONDS = 360
"""Longer than Kubernetes waits for a node that is out of touch."""

IDLE, STARTED, READY, DONE, FAILED, LEFT = "idle", "started", "ready", "done", "failed", "left"
RUN, HALT, SUCCEEDED = "run", "halt", "succeeded"


class NodeReport(NamedTuple):
    """What a node says of itself."""

    name: str
    address: list[Any]
    round: int = 0
    state: str = IDLE
    problem: str = ""
    """Why a launcher could not take in a change."""


class Membership(NamedTuple):
    round: int = 0
    phase: str = HALT
    workers: int = 0
    addresses: Mapping[str, list[Any]] = {}
    """Of the round's members, by name."""
    notice: Mapping[str, Any] | None = None


class RoundCoordinator:
    def __init__(self, plan: Plan) -> None:
        self.orders = Membership()
        self._plan = plan
        self._restarts = bool(plan.elastic and plan.elastic.restarts)
        self._deciding = {role.name for role in plan.roles if role.decides}
        self._reports: dict[str, NodeReport] = {}
        self._heard_at: dict[str, float] = {}
        self._size: Mapping[str, Any] = {
            "revision": -1,
            "workers": plan.workers,
            "settled": plan.workers,
            "changes": [],
        }
        self._wanted = self._settled = self._names(plan.workers)

    def hear(self, report: NodeReport, now: float) -> None:
        self._reports[report.name], self._heard_at[report.name] = report, now

    def hung_up(self, name: str) -> None:
        """A member may call again. One that only stood by is not counted on."""
        if name not in self.orders.addresses:
            self._reports.pop(name, None)

    def aim_at(self, size: Mapping[str, Any]) -> None:
        if size["revision"] > self._size["revision"]:
            self._size, self._wanted, self._settled = size, self._names(size["workers"]), self._names(size["settled"])

    def decide(self, now: float) -> None:
        orders = self.orders
        if orders.phase not in (RUN, HALT):
            return
        # A launcher that follows its hosts copes with the loss of one by itself.
        needed = [name for name in orders.addresses if self._restarts or self._decides(name)]
        gone = {
            name for name in needed if now - self._heard_at[name] > SILENCE_SECONDS or self._reports[name].state == LEFT
        }
        if not gone.isdisjoint(self._settled):
            self.orders = orders._replace(phase=FAILED)
        elif orders.phase == RUN and gone:
            # A newcomer that is taken back, or lost, costs a restart and not the job.
            self.orders = orders._replace(phase=HALT)
        elif orders.phase == RUN:
            self._look_at_round(needed)
        elif all(name in gone or self._reports[name].state == IDLE for name in orders.addresses):
            for name in gone:
                self._reports[name] = self._reports[name]._replace(state=LEFT)
            # Nodes that are yet to join hold up nothing, not even the first round.
            for workers in (self._size["workers"], orders.workers or self._plan.workers, self._size["settled"]):
                if not self._missing(names := self._names(workers)):
                    self._begin(workers, names)
                    break

    def announcement(self) -> dict[str, Any]:
        """``workers`` is the size at which the job runs, or None while it is between sizes."""
        orders, missing = self.orders, self._missing(self._wanted)
        late = [name for name in orders.addresses if self._state(name) not in (READY, DONE)]
        has_formed = orders.phase in (RUN, SUCCEEDED) and not late
        if missing:
            note = f"{len(missing)} node(s) have not called in, such as {missing[0]}"
        elif orders.phase == HALT:
            note = "its ranks are stopping, to start again"
        elif orders.workers != self._size["workers"]:
            note = "some of its ranks have finished, so it does not start anew"
        elif late and not self._restarts:
            note = "its launcher is reaching the new hosts, or running the request's script"
        else:
            note = f"the ranks of {len(late)} node(s) are starting" if late else ""
        problems = [one.problem for one in self._reports.values() if one.problem and one.round == orders.round]
        return {
            "revision": max(0, self._size["revision"]),
            "workers": orders.workers if has_formed else None,
            "note": note,
            "problem": "".join(problems[:1]) if orders.workers == self._size["workers"] else "",
        }

    def _look_at_round(self, needed: list[str]) -> None:
        finished = [self._state(name) == DONE for name in self.orders.addresses if self._decides(name)]
        if all(finished):
            self.orders = self.orders._replace(phase=SUCCEEDED)
        elif any(self._state(name) == FAILED for name in needed):
            self.orders = self.orders._replace(phase=FAILED)
        elif self._size["workers"] != self.orders.workers and not any(finished) and not self._missing(self._wanted):
            if self._restarts:
                self.orders = self.orders._replace(phase=HALT)
            else:
                self._begin(self._size["workers"], self._wanted)

    def _begin(self, workers: int, names: list[str]) -> None:
        changes = self._size["changes"]
        notice = changes[-1]["notice"] if changes else None
        addresses = {name: self._reports[name].address for name in names}
        self.orders = Membership(self.orders.round + 1, RUN, workers, addresses, notice)

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self._reports or self._reports[name].state == LEFT]

    def _state(self, name: str) -> str:
        report = self._reports[name]
        return report.state if report.round == self.orders.round else STARTED

    def _decides(self, name: str) -> bool:
        return name.rpartition("-")[0] in self._deciding

    def _names(self, workers: int) -> list[str]:
        return [replica.name for replica in self._plan.resized(workers).replicas]
