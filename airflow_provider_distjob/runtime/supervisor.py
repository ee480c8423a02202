"""Looks after a job on this machine, from waiting for GPUs to its verdict, whether or not a task is watching.

Usage: ``python -m airflow_provider_distjob.runtime.supervisor JOB_FOLDER LOCK_DESCRIPTOR``
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.frameworks.base import LOOPBACK, Address, Replica
from airflow_provider_distjob.runtime import environment
from airflow_provider_distjob.runtime.companions import Companions
from airflow_provider_distjob.runtime.job_folder import JobFolder, read_json, write_json
from airflow_provider_distjob.runtime.leases import Leases
from airflow_provider_distjob.runtime.node import SETTLE_SECONDS, TICK, owner_mark
from airflow_provider_distjob.runtime.plan import Plan
from airflow_provider_distjob.runtime.process_tree import ProcessTree

_NODE_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Settings:
    """What the supervisor needs besides the plan."""

    lease_folder: str
    gpus: list[str]
    """The devices that the job may use."""
    gpus_by_role: dict[str, int]
    reserve_gpus: bool
    announces_start: bool
    """Whether the job counts as running only once each rank has said so."""
    limits: dict[str, float]
    """Seconds, by the limit's name."""
    env_by_role: dict[str, dict[str, str]]
    folder_by_role: dict[str, str]
    sync: list[str]
    """A command that must succeed before any node starts."""
    tensorboard: list[str]


class Ending(NamedTuple):
    state: str
    reason: str = ""
    limit: str | None = None


class Supervisor:
    def __init__(self, folder: JobFolder, lock: int) -> None:
        self._folder = folder
        self._lock = lock
        self._plan = Plan.from_json(folder.plan.read_text())
        self._settings = Settings(**json.loads(folder.settings.read_text()))
        self._leases = Leases(Path(self._settings.lease_folder))
        self._companions = Companions(folder, self._plan, self._settings.env_by_role[self._plan.roles[0].name])
        self._unstarted: list[tuple[Replica, list[str] | None]] = []
        self._nodes: dict[str, subprocess.Popen[bytes]] = {}
        self._lifelines: dict[str, socket.socket] = {}
        self._failed_at: dict[str, float] = {}
        self._signalled: int | None = None
        self._saved = ""
        self._replicas: dict[str, dict[str, Any]] = {
            replica.name: {
                "name": replica.name,
                "ranks": list(self._plan.ranks(replica)),
                "decides": replica.role.decides,
            }
            for replica in self._plan.replicas
        }
        self._status: dict[str, Any] = {"state": "queued", "submitted_at": time.time(), "pid": os.getpid()}
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        write_json(folder.status, self._status)

    def run(self) -> None:
        ending = self._wait_for_ending()
        # A job that has done its work is not doomed, so a retry may still adopt it while the rest stops.
        if ending.state != "succeeded":
            self._update(state="stopping", reason=ending.reason)
        self._stop_nodes()
        # The verdict is worth waiting for: on a full disk, hold on until it can be written.
        finished_at = time.time()
        while not self._update(**ending._asdict(), finished_at=finished_at) and self._folder.exists():
            time.sleep(1)

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = number

    def _wait_for_ending(self) -> Ending:
        while True:
            self._note_exits(stopped=False)
            ending = self._own_ending() or self._requested_ending() or self._limit_ending()
            if ending:
                return ending
            try:
                if self._status["state"] == "queued":
                    self._place()
                if self._unstarted and self._companions.has_code():
                    self._start_nodes()
            except OSError as error:
                return Ending("failed", f"its nodes could not be started: {error}")
            if self._status["state"] == "starting" and not self._unstarted and self._all_started():
                self._status.update(state="running", started_at=time.time())
            self._update()
            time.sleep(TICK)

    def _own_ending(self) -> Ending | None:
        deciding = [replica for replica in self._replicas.values() if replica["decides"]]
        # A node that serves the ranks may well break as they leave.
        if all(replica.get("exit_code") == 0 for replica in deciding):
            return Ending("succeeded")
        if self._failed_at:
            all_ended = all("exit_code" in replica for replica in self._replicas.values())
            return (
                Ending("failed") if all_ended or time.time() - min(self._failed_at.values()) > SETTLE_SECONDS else None
            )
        return None

    def _requested_ending(self) -> Ending | None:
        if self._signalled:
            return Ending("cancelled", f"its supervisor was sent {signal.Signals(self._signalled).name}")
        # A file system that fails for a moment is no news.
        with contextlib.suppress(OSError, ValueError):
            request = read_json(self._folder.stop_request)
            if request is not None:
                return Ending(request["ending"], request["reason"], request["limit"])
            if not self._folder.exists():
                return Ending("cancelled", "its folder was deleted")
        return None

    def _limit_ending(self) -> Ending | None:
        phase_limit, since = {
            "queued": ("queue_timeout", "submitted_at"),
            "starting": ("startup_timeout", "placed_at"),
            "running": ("run_timeout", "started_at"),
        }[self._status["state"]]
        clocks = {phase_limit: since, "execution_timeout": "submitted_at", "active_deadline_seconds": "submitted_at"}
        for limit, start in clocks.items():
            if time.time() - self._status[start] > self._settings.limits.get(limit, float("inf")):
                return Ending("timed_out", self._status.get("reason", ""), limit)
        return None

    def _place(self) -> None:
        settings, replicas = self._settings, self._plan.replicas
        devices = settings.gpus
        if settings.reserve_gpus:
            wanted = sum(settings.gpus_by_role.get(replica.role.name, 0) for replica in replicas)
            devices = self._leases.take_gpus(settings.gpus, wanted)
            if len(devices) < wanted:
                self._status["reason"] = f"it needs {wanted} of this machine's GPUs, and other jobs hold too many"
                return
        addresses = {
            role.name: [Address(LOOPBACK, self._leases.take_port()) for _ in range(role.replicas)]
            for role in self._plan.roles
        }
        meeting_point = Address(LOOPBACK, self._leases.take_port()) if self._plan.has_stages else None
        placed = dataclasses.replace(self._plan, addresses=addresses, meeting_point=meeting_point)
        self._folder.plan.write_text(placed.to_json())
        self._status.update(state="starting", reason="", placed_at=time.time())
        if settings.sync:
            self._companions.fetch_code(settings.sync)
            self._status["reason"] = "its code is being fetched"
        for replica in replicas:
            count = settings.gpus_by_role.get(replica.role.name)
            self._unstarted.append((replica, None if count is None else devices[:count]))
            devices = devices[count or 0 :]

    def _start_nodes(self) -> None:
        self._status["reason"] = ""
        if self._settings.tensorboard:
            link = self._companions.serve_tensorboard(self._settings.tensorboard, self._leases.take_port())
            self._status["links"] = {"TensorBoard": link}
        while self._unstarted:
            self._start_node(*self._unstarted.pop(0))

    def _start_node(self, replica: Replica, gpus: list[str] | None) -> None:
        env = {**os.environ, **self._settings.env_by_role[replica.role.name]}
        env[environment.OWNER] = owner_mark(self._plan.nonce, replica.name)
        if gpus is not None:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._lifelines[replica.name], nodes_end = socket.socketpair()
        with nodes_end, self._folder.log(replica.name).open("ab") as log:
            node = subprocess.Popen(
                [*own_command(self._folder, "node"), str(self._folder.plan), replica.name, "--supervised"],
                env=env,
                cwd=self._settings.folder_by_role[replica.role.name],
                stdin=nodes_end.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
                # If this process dies, the job stays alive and keeps its GPUs until the last node has stopped.
                pass_fds=[self._lock, *self._leases.descriptors],
            )
        self._nodes[replica.name] = node
        self._replicas[replica.name].update(pid=node.pid, has_output=True)

    def _all_started(self) -> bool:
        ranks = sum(len(replica["ranks"]) for replica in self._replicas.values())
        return (
            not self._settings.announces_start or len(glob.glob(f"{glob.escape(str(self._folder.ready))}/*")) >= ranks
        )

    def _note_exits(self, *, stopped: bool) -> None:
        for name, node in self._nodes.items():
            if "exit_code" in self._replicas[name]:
                continue
            code, warned = node.poll(), False
            with contextlib.suppress(OSError):
                warned = bool(self._lifelines[name].recv(1, socket.MSG_DONTWAIT))
            if warned or (code and not stopped):
                self._failed_at.setdefault(name, time.time())
            if code is not None:
                was_stopped = stopped and name not in self._failed_at
                self._replicas[name].update(exit_code=code, finished_at=time.time(), stopped=was_stopped)

    def _stop_nodes(self) -> None:
        # A node stops its own ranks. Those of a node that was killed outright are stopped from here.
        abandoned = [
            ProcessTree(owner_mark(self._plan.nonce, name), groups=[node.pid])
            for name, node in self._nodes.items()
            if node.returncode == -signal.SIGKILL
        ]
        for node in self._nodes.values():
            node.terminate()
        deadline = time.monotonic() + self._plan.grace_period + _NODE_EXIT_SECONDS
        while time.monotonic() < deadline:
            left = [tree for tree in abandoned if tree.stop_step(force=False)]
            self._note_exits(stopped=True)
            if not left and all(node.returncode is not None for node in self._nodes.values()):
                break
            time.sleep(TICK)
        for tree in [*abandoned, ProcessTree(owner_mark(self._plan.nonce))]:
            tree.kill()
        self._note_exits(stopped=True)

    def _update(self, **changes: Any) -> bool:
        """Save the status if it has changed, and say whether the file is now up to date."""
        self._status.update(changes, replicas=list(self._replicas.values()))
        current = json.dumps(self._status)
        if current != self._saved:
            try:
                write_json(self._folder.status, self._status)
            except OSError:
                return False
            self._saved = current
        return True


def own_command(folder: JobFolder, module: str) -> list[str]:
    """Runs a module of the job's own copy of this package, untouched by the job's variables and files."""
    start = (
        "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), None, '__main__')"
    )
    return [sys.executable, "-I", "-S", "-c", start, str(folder.library), f"{__package__}.{module}"]


def main() -> None:
    # The first process exits once the job has a status, which tells the submitter that it is on its way.
    read_end, write_end = os.pipe()
    if os.fork():
        os.close(write_end)
        os._exit(0 if os.read(read_end, 1) else 1)
    supervisor = Supervisor(JobFolder(Path(sys.argv[1])), int(sys.argv[2]))
    os.write(write_end, b".")
    supervisor.run()


if __name__ == "__main__":
    main()
