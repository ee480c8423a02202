"""Runs the processes of one node, labels their output and stops them together."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from airflow_provider_distjob.frameworks.layout import Process, RoleReplica
from airflow_provider_distjob.runtime.agent.output import ChildProcess, NodeLog
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree
from airflow_provider_distjob.runtime.elastic.rendezvous import start_barrier
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.ranks import log_forwarding
from airflow_provider_distjob.runtime.ranks.labelling import UNFINISHED_LINE_SECONDS, identity

TICK_SECONDS = 0.05
SETTLE_SECONDS = 1.0
"""After a failure the other ranks get this long to tell their side, since the first to exit may not be the cause."""

RELEASE_SIGNAL = signal.SIGUSR1
"""Tells a node that serves the ranks that they are gone, so that its work is done."""

RUN_MODULE = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), None, '__main__')"
)
STOPPED_EXIT_CODE = 128 + signal.SIGTERM
_CANNOT_START = 127


class NodeAgent:
    def __init__(
        self, plan: Plan, replica: RoleReplica, processes: list[Process], owner: str, *, supervised: bool
    ) -> None:
        self._plan = plan
        self._replica = replica
        self._owner = owner
        self._output = NodeLog(plan.nonce)
        self._children = [ChildProcess(process, plan.nonce, self._output) for process in processes]
        self._selector = selectors.DefaultSelector()
        self._senders: set[log_forwarding.RankConnection] = set()
        self._told_to_stop = False
        self._is_at_barrier = True
        self._stopped_code = STOPPED_EXIT_CODE
        self._stopping = False
        self._owes_warning = self._supervised = supervised
        if supervised:
            # A byte on this socket asks the node to stop. It closes when the supervisor dies.
            self._selector.register(0, selectors.EVENT_READ)

    def run(self) -> int:
        self._catch_signals()
        with start_barrier(self._plan, self._replica):
            self._is_at_barrier = False
            if environment.STARTED_FILE in os.environ:
                Path(os.environ[environment.STARTED_FILE]).touch()
            for child in self._children:
                self._start(child)
        while not self._told_to_stop and any(child.exit_code is None for child in self._children):
            self._warn_of_failure()
            if any(time.time() - child.ended_at > SETTLE_SECONDS for child in self._failures()):
                break
            self._pump(TICK_SECONDS)
        self._stop()
        return self._exit_code()

    def _catch_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A Ray actor passes on blocked signals.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, RELEASE_SIGNAL):
            signal.signal(number, self._on_signal)

    def _exit_code(self) -> int:
        if not self._supervised:
            self._output.linger()
        for child in self._failures():
            code = child.exit_code or 1
            return code if code > 0 else 128 - code
        return self._stopped_code if any(child.stopped for child in self._children) else 0

    def _warn_of_failure(self) -> None:
        """So that the other nodes stop along with this one, not after its grace period."""
        if self._owes_warning and self._failures():
            self._owes_warning = False
            with contextlib.suppress(OSError):
                os.write(0, b"!")

    def _on_signal(self, number: int, _: object) -> None:
        self._told_to_stop = True
        if number == RELEASE_SIGNAL and not self._replica.role.decides:
            self._stopped_code = 0
        if self._is_at_barrier:
            sys.exit(self._stopped_code)

    def _failures(self) -> list[ChildProcess]:
        failed = [child for child in self._children if child.exit_code and not child.stopped]
        return sorted(failed, key=lambda child: child.ended_at)

    def _start(self, child: ChildProcess, owner: str | None = None) -> None:
        place = {environment.ROLE: self._replica.role.name, environment.INDEX: str(self._replica.number)}
        env = {**os.environ, **child.process.env, **place, environment.OWNER: owner or self._owner}
        read_end, write_end = os.pipe()
        if child.process.rank is None:
            env[environment.LAUNCHER_OUTPUT] = identity(write_end)
        if child.process.collects_ranks:
            server = log_forwarding.listen()
            env[environment.COLLECTOR] = "{} {}".format(*server.getsockname())
            self._selector.register(server, selectors.EVENT_READ, child)
        self._selector.register(read_end, selectors.EVENT_READ, child)
        try:
            child.popen = subprocess.Popen(
                child.process.argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=write_end,
                stderr=write_end,
                # MPICH's ranks reach their launcher through a descriptor.
                close_fds="PMI_FD" not in env,
            )
        except OSError as error:
            child.labeller.take(f"Cannot start {child.process.argv[0]!r}: {error.strerror}.\n".encode(errors="replace"))
            child.exit_code, child.ended_at = _CANNOT_START, time.time()
        finally:
            os.close(write_end)

    def _pump(self, timeout: float) -> bool:
        """Pass on what the processes have printed and note which have ended. Says whether there was output."""
        events = self._selector.select(timeout)
        for key, _ in events:
            if isinstance(key.fileobj, socket.socket):
                self._accept(key.fileobj, key.data)
            else:
                self._read(key.fd, key.data)
        self._flush(after=UNFINISHED_LINE_SECONDS)
        self._reap()
        return bool(events)

    def _accept(self, server: socket.socket, child: ChildProcess) -> None:
        with contextlib.suppress(OSError):
            sender = log_forwarding.RankConnection(server.accept()[0], self._plan.nonce, child.write)
            self._selector.register(sender.connection.fileno(), selectors.EVENT_READ, sender)
            self._senders.add(sender)

    def _read(self, descriptor: int, source: ChildProcess | log_forwarding.RankConnection | None) -> None:
        try:
            data = os.read(descriptor, 65536)
        except (ConnectionError, TimeoutError):
            data = b""
        if isinstance(source, log_forwarding.RankConnection):
            if not data or not source.take(data):
                self._selector.unregister(descriptor)
                self._senders.remove(source)
                source.close()
        elif data and source:
            source.labeller.take(data)
        elif data:
            self._told_to_stop = True
        else:
            self._selector.unregister(descriptor)
            if source:
                os.close(descriptor)
            else:
                self._output.write(b"[distjob] The job's supervisor is gone, so this node stops.\n")
                self._told_to_stop = True

    def _flush(self, after: float = 0) -> None:
        for labeller in [*(one.labeller for one in self._children), *(one.labeller for one in self._senders)]:
            if labeller:
                labeller.flush(after)

    def _reap(self) -> None:
        # Any child, not just the ranks: as a container's first process this one inherits the orphans.
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._children:
                    if child.popen and child.popen.pid == ended[0] and child.exit_code is None:
                        child.exit_code = child.popen.returncode = os.waitstatus_to_exitcode(ended[1])
                        child.ended_at, child.stopped = time.time(), self._stopping or self._told_to_stop

    def _stop(self) -> None:
        self._stop_processes()
        for child in self._children:
            child.stopped |= child.exit_code is None
            child.announce_exit()

    def _stop_processes(self) -> None:
        """End whatever still runs, leftovers of finished ranks included."""
        self._stopping = True
        tree = ProcessTree(self._owner, groups=[os.getpid()])
        deadline = time.monotonic() + self._plan.grace_period
        while tree.stop_step(force=False) and time.monotonic() < deadline:
            next_look = time.monotonic() + 2 * TICK_SECONDS
            while time.monotonic() < next_look:
                self._pump(TICK_SECONDS)
        tree.kill()
        give_up = time.monotonic() + 5
        while time.monotonic() < give_up:
            if (
                not self._pump(TICK_SECONDS if self._senders else 0)
                and not self._senders
                and all(child.exit_code is not None for child in self._children)
            ):
                break
        self._flush()
        # Each start of a launcher listens anew, and an elastic job starts one for every size.
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                self._selector.unregister(key.fileobj)
                key.fileobj.close()


def module_command(library: Path, module: str) -> list[str]:
    """Runs a module of the job's own copy of this package, untouched by the job's variables and files."""
    return [sys.executable, "-I", "-S", "-c", RUN_MODULE, str(library), f"airflow_provider_distjob.runtime.{module}"]
