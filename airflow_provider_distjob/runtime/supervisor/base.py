"""Takes a job from waiting for machines to its final state, whether or not a task is watching."""

from __future__ import annotations

import abc
import contextlib
import json
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.frameworks.layout import Address, RoleReplica
from airflow_provider_distjob.runtime.agent.node import SETTLE_SECONDS, TICK_SECONDS
from airflow_provider_distjob.runtime.protocol import exit_codes
from airflow_provider_distjob.runtime.protocol.job_folder import NODES_FILE, SIZE_FILE, write_json
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.supervisor.roster import Roster

NODE_EXIT_SECONDS = 5
SUPERVISED_LIMITS = frozenset({"queue_timeout", "startup_timeout", "run_timeout", "execution_timeout"})


class JobEnding(NamedTuple):
    state: str
    reason: str = ""
    limit: str | None = None
    origin: str | None = None

    @classmethod
    def requested(cls, stop: Mapping[str, Any]) -> JobEnding:
        """Read a stored ``Stop``."""
        return cls(stop.get("ending", "cancelled"), stop.get("reason", ""), stop.get("limit"), stop.get("origin"))


class Supervisor(abc.ABC):
    """The logic that all supervisors share. A subclass starts the nodes, learns of their exits and stops them."""

    def __init__(
        self,
        plan: Plan,
        status_file: Path,
        limits: Mapping[str, float],
        size: dict[str, Any] | None,
        *,
        announces_start: bool,
    ) -> None:
        """With ``announces_start``, the job counts as running only once every rank has reported that it started."""
        self._size = size
        self._plan = plan
        self._status_file = status_file
        self._limits = limits
        self._announces_start = announces_start
        self._failed_at: dict[str, float] = {}
        self._signalled: int | None = None
        self._saved = ""
        self._replicas = {replica.name: _status_entry(plan, replica) for replica in plan.replicas}
        self._unsettled: set[str] = set()
        self._roster = Roster()
        self._status: dict[str, Any] = {"state": "queued", "submitted_at": time.time()}
        if size:
            self._status["elastic"] = {"size": size}
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> JobEnding:
        ending = self._wait_for_ending()
        self._status["stopping_at"] = time.time()
        # A successful job skips the state "stopping", so that a retry can still adopt it while its servers stop.
        if ending.state != "succeeded":
            self._update(state="stopping", reason=ending.reason)
        ending = self._stop_nodes(ending)
        # The final status must be written, so on a full disk keep trying.
        finished_at = time.time()
        while not self._update(**ending._asdict(), finished_at=finished_at) and self._status_file.parent.exists():
            time.sleep(1)
        return ending

    @abc.abstractmethod
    def _advance_start(self) -> None:
        """Take the next step towards starting the nodes, if any is left. An OSError fails the job."""

    @abc.abstractmethod
    def _collect_exits(self, *, stopped: bool) -> None:
        """Call ``_record_node`` for each node that has started and is not yet known to have ended."""

    @abc.abstractmethod
    def _has_started_ranks(self, name: str) -> bool:
        """Whether the node has been set up and has gone on to start its processes."""

    @abc.abstractmethod
    def _ready_ranks(self) -> int: ...

    @abc.abstractmethod
    def _requested_ending(self) -> JobEnding | None: ...

    @abc.abstractmethod
    def _stop_nodes(self, ending: JobEnding) -> JobEnding:
        """Stop all nodes and return the ending, which may change if a node turns out to have been lost."""

    @abc.abstractmethod
    def _stored_size(self, revision: int) -> dict[str, Any] | None:
        """Read that revision of an elastic job's size, if it has been stored yet."""

    @abc.abstractmethod
    def _publish(self, file_name: str, content: dict[str, Any]) -> None:
        """Write a file that every node of an elastic job reads."""

    @abc.abstractmethod
    def _add_node(self, replica: RoleReplica) -> str:
        """Take the next step towards starting a new node. Returns what the node is waiting for, if anything."""

    @abc.abstractmethod
    def _remove_node(self, name: str) -> bool:
        """Take the next step towards removing a node. Returns True once it is gone and its resources are free."""

    def _apply_size(self, size: dict[str, Any]) -> None:
        while newer := self._stored_size(size["revision"] + 1):
            self._publish(SIZE_FILE, newer)
            self._size = size = newer
        elastic: dict[str, Any] = {"size": size}
        self._status["elastic"] = elastic
        if not self._plan.elastic:
            return
        plan, waits = self._plan.resized(size["nodes"]), []
        wanted = {replica.name: replica for replica in plan.replicas}
        settled = {replica.name for replica in plan.resized(size["settled"]).replicas}
        self._unsettled = ({*wanted, *self._replicas} - settled) | self._roster.replaced.keys()
        for name, entry in self._replicas.items():
            if entry.get("is_leaving") or (name not in wanted and not entry.get("is_gone")):
                # A removed node stays in the list, so that its log can still be read.
                is_gone = self._remove_node(name)
                entry.update(ranks=[], decides=False, stopped=True, is_leaving=not is_gone, is_gone=is_gone)
        for name, replica in wanted.items():
            if self._replicas.get(name, {"is_gone": True}).get("is_gone"):
                has_log = {"has_output": True} if "has_output" in self._replicas.get(name, {}) else {}
                self._replicas[name] = {**_status_entry(plan, replica), **has_log}
            is_unstarted = not self._replicas[name].keys() & {"is_started", "exit_code", "is_leaving"}
            if is_unstarted and self._roster.may_start(name):
                waits.append(self._add_node(replica))
        present = [entry for entry in self._replicas.values() if not entry.get("is_gone")]
        running = [one for one in present if "is_started" in one and not one.keys() & {"exit_code", "is_leaving"}]
        ended = [entry for entry in present if entry.get("exit_code") and not entry.get("is_leaving")]
        waits = [f"{entry['name']} ended with exit code {entry['exit_code']}" for entry in ended] or waits
        launchers = len(wanted) - size["nodes"]
        counts = {"running": len(running) - launchers, "present": len(present) - launchers}
        reporter = self._roster.oldest(entry["name"] for entry in running)
        elastic.update(**counts, reason=next(filter(None, waits), ""), hopeless=bool(ended), reporter=reporter)
        self._roster.note_members(any(self._has_started_ranks(entry["name"]) for entry in running))

    def _enrol(self, name: str, contact: Address) -> dict[str, str]:
        """Tell the other nodes of an elastic job of one that is about to start. Returns the variables that it needs."""
        env = self._roster.add(name, contact)
        self._publish(NODES_FILE, self._roster.to_dict())
        return env

    def _lose_node(self, name: str) -> bool:
        """Have a node replaced, if the job goes on without it. Returns whether it does."""
        elastic = self._plan.elastic
        if not (elastic and elastic.heals and self._roster.is_started) or self._status["state"] == "stopping":
            return False
        if not self._replicas[name].get("is_leaving"):
            self._roster.note_lost(name)
            self._unsettled.add(name)
            self._replicas[name]["is_leaving"] = True
        self._roster.strike_off(name)
        with contextlib.suppress(OSError):
            self._publish(NODES_FILE, self._roster.to_dict())
        return True

    def _record_node(self, name: str, code: int | None, *, warned: bool, stopped: bool) -> None:
        """Record a node's state. ``warned`` means that one of its ranks has failed and it is stopping the others."""
        if code and not stopped and exit_codes.is_lost_node(code):
            self._lose_node(name)
        is_joining_or_leaving = name in self._unsettled
        if (warned or (code and not stopped)) and not is_joining_or_leaving:
            self._failed_at.setdefault(name, time.time())
        if code is not None:
            is_bystander = bool(self._plan.elastic) and code in exit_codes.ENDED_WITH_JOB
            was_stopped = (
                (stopped and name not in self._failed_at) or is_bystander or "is_leaving" in self._replicas[name]
            )
            has_finished = bool(self._plan.elastic) and code == 0 and self._replicas[name]["decides"]
            self._replicas[name].update(
                exit_code=code, finished_at=time.time(), stopped=was_stopped and not has_finished
            )

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = number

    def _wait_for_ending(self) -> JobEnding:
        while True:
            self._collect_exits(stopped=False)
            ending = self._ending_from_exits() or self._requested_ending() or self._ending_from_limits()
            if ending:
                return ending
            try:
                self._advance_start()
            except OSError as error:
                return JobEnding("failed", f"its nodes could not be started: {error}")
            if self._status["state"] == "starting" and self._all_started():
                self._status.update(state="running", started_at=time.time())
            if self._size and (self._status["state"] == "running" or self._roster.replaced):
                # A problem with a resize fails the resize, not the job.
                try:
                    self._apply_size(self._size)
                except OSError as error:
                    self._status["elastic"] = {"size": self._size, "reason": str(error), "hopeless": True}
            self._update()
            time.sleep(TICK_SECONDS)

    def _all_started(self) -> bool:
        if self._roster.replaced:
            # The job may go on without some of its nodes.
            has_ranks = (
                self._ready_ranks() > 0 if self._announces_start else any(map(self._has_started_ranks, self._replicas))
            )
            self._status["reason"] = "" if has_ranks else self._status.get("reason", "")
            return has_ranks
        if self._plan.setup:
            is_set_up = all(map(self._has_started_ranks, self._replicas))
            self._status["reason"] = "" if is_set_up else self._plan.setup.describe()
            if not is_set_up:
                return False
        replicas = self._replicas.values()
        ranks = sum(len(replica["ranks"]) for replica in replicas) if self._announces_start else 0
        return all("has_output" in replica for replica in replicas) and (not ranks or self._ready_ranks() >= ranks)

    def _ending_from_exits(self) -> JobEnding | None:
        # Only the deciding nodes count, because a node that serves the ranks often crashes when they disconnect.
        deciding = [replica for replica in self._replicas.values() if replica["decides"]]
        if (any if self._plan.elastic else all)(replica.get("exit_code") == 0 for replica in deciding):
            return JobEnding("succeeded")
        if ending := self._elastic_ending():
            return ending
        all_ended = all("exit_code" in replica for replica in self._replicas.values())
        if self._failed_at and (all_ended or time.time() - min(self._failed_at.values()) > SETTLE_SECONDS):
            return JobEnding("failed")
        return None

    def _elastic_ending(self) -> JobEnding | None:
        """What the job's nodes have decided, or what follows from none being left to decide."""
        if not (elastic := self._plan.elastic):
            return None
        codes = {replica.get("exit_code") for replica in self._replicas.values()}
        if exit_codes.OUT_OF_LOSSES in codes:
            return JobEnding("failed", exit_codes.REASONS[exit_codes.OUT_OF_LOSSES], "max_preemptions")
        if exit_codes.OUT_OF_TIME in codes or self._roster.seconds_without_members > elastic.wait_seconds:
            return JobEnding("preempted", exit_codes.REASONS[exit_codes.OUT_OF_TIME])
        has_failed_alone = self._roster.seconds_without_members and not all(map(exit_codes.is_lost_node, codes))
        return JobEnding("failed") if exit_codes.JOB_FAILED in codes or has_failed_alone else None

    def _ending_from_limits(self) -> JobEnding | None:
        phase_limit, since = {
            "queued": ("queue_timeout", "submitted_at"),
            "starting": ("startup_timeout", "placed_at"),
            "running": ("run_timeout", "started_at"),
        }[self._status["state"]]
        clocks = {phase_limit: since, "execution_timeout": "submitted_at", "active_deadline_seconds": "submitted_at"}
        for limit, start in clocks.items():
            if time.time() - self._status[start] > self._limits.get(limit, float("inf")):
                return JobEnding("timed_out", self._status.get("reason", ""), limit)
        return None

    def _update(self, **changes: Any) -> bool:
        """Save the status if it has changed. Returns whether the file is now up to date."""
        self._status.update(changes, replicas=list(self._replicas.values()))
        current = json.dumps(self._status)
        if current != self._saved:
            try:
                write_json(self._status_file, self._status)
            except OSError:
                return False
            self._saved = current
        return True


def _status_entry(plan: Plan, replica: RoleReplica) -> dict[str, Any]:
    return {"name": replica.name, "ranks": list(plan.ranks(replica)), "decides": replica.role.decides}
