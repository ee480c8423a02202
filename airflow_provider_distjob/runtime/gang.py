"""Takes a job from waiting for machines to its verdict, whether or not a task is watching."""

from __future__ import annotations

import abc
import json
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.job_folder import write_json
from airflow_provider_distjob.runtime.node import SETTLE_SECONDS, TICK
from airflow_provider_distjob.runtime.plan import Plan

NODE_EXIT_SECONDS = 5


class Ending(NamedTuple):
    state: str
    reason: str = ""
    limit: str | None = None


class Gang(abc.ABC):
    """A subclass has the machines: it starts the nodes, hears of their exits and stops them."""

    def __init__(self, plan: Plan, status_file: Path, limits: Mapping[str, float], *, announces_start: bool) -> None:
        """``announces_start`` says that the job counts as running only once each rank has said so."""
        self._plan = plan
        self._status_file = status_file
        self._limits = limits
        self._announces_start = announces_start
        self._failed_at: dict[str, float] = {}
        self._signalled: int | None = None
        self._saved = ""
        self._replicas: dict[str, dict[str, Any]] = {
            replica.name: {"name": replica.name, "ranks": list(plan.ranks(replica)), "decides": replica.role.decides}
            for replica in plan.replicas
        }
        self._status: dict[str, Any] = {"state": "queued", "submitted_at": time.time()}
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def run(self) -> Ending:
        ending = self._wait_for_ending()
        # A job that has done its work is not doomed, so a retry may still adopt it while the rest stops.
        if ending.state != "succeeded":
            self._update(state="stopping", reason=ending.reason)
        ending = self._stop_nodes(ending)
        # The verdict is worth waiting for: on a full disk, hold on until it can be written.
        finished_at = time.time()
        while not self._update(**ending._asdict(), finished_at=finished_at) and self._status_file.parent.exists():
            time.sleep(1)
        return ending

    @abc.abstractmethod
    def _advance_start(self) -> None:
        """Take the next step towards starting the nodes, if any is left. An OSError fails the job."""

    @abc.abstractmethod
    def _note_exits(self, *, stopped: bool) -> None:
        """Call `_note` for each node that has started and not yet ended."""

    @abc.abstractmethod
    def _ready_ranks(self) -> int: ...

    @abc.abstractmethod
    def _requested_ending(self) -> Ending | None: ...

    @abc.abstractmethod
    def _stop_nodes(self, ending: Ending) -> Ending:
        """Gives the ending, which what it learns meanwhile may change."""

    def _note(self, name: str, code: int | None, *, warned: bool, stopped: bool) -> None:
        """``warned`` says that a rank of the node has failed, although the node is still stopping the others."""
        if warned or (code and not stopped):
            self._failed_at.setdefault(name, time.time())
        if code is not None:
            was_stopped = stopped and name not in self._failed_at
            self._replicas[name].update(exit_code=code, finished_at=time.time(), stopped=was_stopped)

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = number

    def _wait_for_ending(self) -> Ending:
        while True:
            self._note_exits(stopped=False)
            ending = self._own_ending() or self._requested_ending() or self._limit_ending()
            if ending:
                return ending
            try:
                self._advance_start()
            except OSError as error:
                return Ending("failed", f"its nodes could not be started: {error}")
            if self._status["state"] == "starting" and self._all_started():
                self._status.update(state="running", started_at=time.time())
            self._update()
            time.sleep(TICK)

    def _all_started(self) -> bool:
        replicas = self._replicas.values()
        ranks = sum(len(replica["ranks"]) for replica in replicas) if self._announces_start else 0
        return all("has_output" in replica for replica in replicas) and (not ranks or self._ready_ranks() >= ranks)

    def _own_ending(self) -> Ending | None:
        # A node that serves the ranks may well break as they leave.
        if all(replica.get("exit_code") == 0 for replica in self._replicas.values() if replica["decides"]):
            return Ending("succeeded")
        all_ended = all("exit_code" in replica for replica in self._replicas.values())
        if self._failed_at and (all_ended or time.time() - min(self._failed_at.values()) > SETTLE_SECONDS):
            return Ending("failed")
        return None

    def _limit_ending(self) -> Ending | None:
        phase_limit, since = {
            "queued": ("queue_timeout", "submitted_at"),
            "starting": ("startup_timeout", "placed_at"),
            "running": ("run_timeout", "started_at"),
        }[self._status["state"]]
        clocks = {phase_limit: since, "execution_timeout": "submitted_at", "active_deadline_seconds": "submitted_at"}
        for limit, start in clocks.items():
            if time.time() - self._status[start] > self._limits.get(limit, float("inf")):
                return Ending("timed_out", self._status.get("reason", ""), limit)
        return None

    def _update(self, **changes: Any) -> bool:
        """Save the status if it has changed, and say whether the file is now up to date."""
        self._status.update(changes, replicas=list(self._replicas.values()))
        current = json.dumps(self._status)
        if current != self._saved:
            try:
                write_json(self._status_file, self._status)
            except OSError:
                return False
            self._saved = current
        return True
