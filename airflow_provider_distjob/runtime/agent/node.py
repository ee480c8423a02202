"""Runs the processes of one node, labels their output and stops them together."""

from __future__ import annotations

import contextlib
import os
import resource
import selectors
import signal
import socket
import subprocess
import time
from pathlib import Path

from airflow_provider_distjob.frameworks.commands import commands_of
from airflow_provider_distjob.frameworks.layout import Process, RoleReplica
from airflow_provider_distjob.frameworks.pytorch import NODE_VARIABLE
from airflow_provider_distjob.runtime.agent.child import ChildProcess
from airflow_provider_distjob.runtime.agent.launcher_search import launchers_in
from airflow_provider_distjob.runtime.agent.launcher_shims import path_with_shims
from airflow_provider_distjob.runtime.agent.output import NodeLog
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree
from airflow_provider_distjob.runtime.agent.setup_hooks import SetupError, SetupHooks
from airflow_provider_distjob.runtime.elastic.start_barrier import StartBarrier
from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.protocol.exit_codes import STOPPED, signal_of
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor
from airflow_provider_distjob.runtime.ranks import log_forwarding
from airflow_provider_distjob.runtime.ranks.identity import RankIdentity
from airflow_provider_distjob.runtime.ranks.labelling import Labeller, file_identity

TICK_SECONDS = 0.05
SETTLE_SECONDS = 1.0
"""After a failure, the other ranks get this long to report their own errors. The first to exit may not be the cause."""

RELEASE_SIGNAL = signal.SIGUSR1
"""Tells a node that only serves the ranks that they have all ended, so it should exit successfully."""

_WAIT_SECONDS = 0.02
_CANNOT_START = 127
_CRASH_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
"""SIGABRT is not among them, because libraries for collectives abort when another node has stopped."""
_PIPE_BYTES = 16 * resource.getpagesize()
"""What a pipe holds, so one read gets all that a process wrote before it ended."""


class StoppedWhileWaitingError(Exception):
    """The node was told to stop while it had no ranks running."""


class NodeAgent:
    def __init__(
        self, plan: Plan, replica: RoleReplica, processes: list[Process], owner: str, *, supervised: bool
    ) -> None:
        self._plan = plan
        self._replica = replica
        self._owner = owner
        self.output = NodeLog(plan.nonce)
        self.setup = SetupHooks()
        self.gang = plan, replica
        """The nodes that start together, and which of them this is."""
        self._processes = processes
        self._children: list[ChildProcess] = []
        self._steps: list[ChildProcess] = []
        self._selector = selectors.DefaultSelector()
        self._rank_connections: set[log_forwarding.RankConnection] = set()
        self._stop_requested = False
        self._stopped_code = STOPPED
        self._stopping = False
        self._has_failed = False
        self._supervised = supervised
        if supervised:
            # Standard input is a socket to the supervisor. A byte on it asks the node to stop, and it closes when the
            # supervisor dies.
            self._selector.register(0, selectors.EVENT_READ)

    def run(self) -> int:
        self._catch_signals()
        try:
            code = self._run()
        except StoppedWhileWaitingError:
            self._stop_processes()
            code = self._stopped_code
        except SetupError as error:
            self._stop_processes()
            self._announce_failure(job_redactor()(str(error)))
            code = 1
        self.setup.close()
        if not self._supervised:
            self.output.wait_until_read()
        return code

    def start_step(self, process: Process) -> ChildProcess:
        self._steps.append(step := ChildProcess(process, self._plan.nonce, self.output))
        self._spawn(step, {**os.environ, **process.env, environment.OWNER: f"{self._owner}setup/"})
        return step

    def wait(self, *, even_if_stopping: bool = False) -> None:
        if self._stop_requested and not even_if_stopping:
            raise StoppedWhileWaitingError
        self._pump(_WAIT_SECONDS)

    def _run(self) -> int:
        barrier = StartBarrier(*self.gang, self.setup.prepare(), self.wait)
        self.setup.follow(barrier.leader_setup())
        self.setup.begin_round(self._plan, self.gang[1].name, 1, keeps_ranks=False)
        with barrier.passed():
            self._note_started()
            self._children = [ChildProcess(one, self._plan.nonce, self.output) for one in self._processes]
            for child in self._children:
                self._start(child)
        while not self._stop_requested and any(child.exit_code is None for child in self._children):
            self._handle_failure()
            if any(time.time() - child.ended_at > SETTLE_SECONDS for child in self._failures()):
                break
            self._pump(TICK_SECONDS)
        # If this agent was held up, the job may be stopping because of a crash here that it has yet to notice.
        self._pump(0)
        self._handle_failure()
        self._stop()
        return self._exit_code()

    def _announce_failure(self, summary: str) -> None:
        """Report a failure of the node itself in the messages that a rank's failure has."""
        nonce, when = self._plan.nonce, {"rank": None, "time": time.time()}
        error = messages.encode(nonce, "error", {**when, "summary": summary})
        ended = messages.encode(nonce, "exit", {**when, "code": 1, "stopped": False, "last_lines": []})
        self.output.write(b"".join([f"[distjob] {summary}\n".encode(errors="replace"), *error, *ended]))

    def _note_started(self) -> None:
        if environment.STARTED_FILE in os.environ and not self._plan.definition.has_replaceable_workers:
            Path(os.environ[environment.STARTED_FILE]).touch()

    def _catch_signals(self) -> None:
        # A process that a Ray actor starts inherits its blocked signals.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, RELEASE_SIGNAL):
            signal.signal(number, self._on_signal)

    def _exit_code(self) -> int:
        for child in self._failures():
            code = child.exit_code or 1
            return code if code > 0 else 128 - code
        return self._stopped_code if any(child.stopped for child in self._children) else 0

    def _handle_failure(self) -> None:
        """Report a failure to the supervisor at once, so that the other nodes do not wait for this one to stop."""
        if self._has_failed or not self._failures():
            return
        self._has_failed = True
        if self.setup.excuses_failure():
            self._stop_requested, self._stopped_code = True, 0
            for child in self._children:
                child.stopped = True
        else:
            self._warn_supervisor()

    def _warn_supervisor(self) -> None:
        """Without this, a node that exits after the job has begun to stop counts as stopped, not as failed."""
        if self._supervised:
            with contextlib.suppress(OSError):
                os.write(0, b"!")

    def _on_signal(self, number: int, _: object) -> None:
        self._stop_requested = True
        if number == RELEASE_SIGNAL and not self._replica.role.decides:
            self._stopped_code = 0

    def _failures(self) -> list[ChildProcess]:
        failed = [child for child in self._children if child.exit_code and not child.stopped]
        return sorted(failed, key=lambda child: child.ended_at)

    def _start(self, child: ChildProcess, owner: str | None = None) -> None:
        child.owner = owner or f"{self._owner}{self._children.index(child)}/"
        child.process = self.setup.adapt(child.process)
        env = self._environment(child)
        if NODE_VARIABLE in env:
            _prepare_for_launchers(child, env)
        if child.exit_code is None:
            self._spawn(child, env)

    def _spawn(self, child: ChildProcess, env: dict[str, str]) -> None:
        read_end, write_end = child.pipe.open(Path(env[environment.SCRATCH]))
        if child.pipe.path:
            env[environment.OUTPUT] = str(child.pipe.path)
        env[environment.OUTPUT_IDENTITY] = file_identity(write_end)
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
                # MPICH's ranks reach their launcher through an inherited file descriptor.
                close_fds="PMI_FD" not in env,
            )
        except OSError as error:
            child.labeller.take(f"Cannot start {child.process.argv[0]!r}: {error.strerror}.\n".encode(errors="replace"))
            child.exit_code, child.ended_at = _CANNOT_START, time.time()
        finally:
            os.close(write_end)

    def _environment(self, child: ChildProcess) -> dict[str, str]:
        role, number = self._replica
        env = {
            **self._plan.definition.default_variables(role),
            **os.environ,
            **child.process.env,
            environment.ROLE: role.name,
            environment.INDEX: str(number),
            environment.OWNER: child.owner,
        }
        is_rank = child.process.rank is not None or env.get("RANK") == "-1"
        return {**env, environment.RANK: str(RankIdentity.from_standard_variables(env)) if is_rank else ""}

    def _pump(self, timeout: float) -> bool:
        """Forward what the processes have printed, and note which have ended. Returns whether there was any output."""
        # Reap before reading, because a process's last message can change what its exit code means.
        exits = self._reap()
        events = self._selector.select(0 if exits else timeout)
        read_at = time.monotonic()
        for key, _ in events:
            if isinstance(key.fileobj, socket.socket):
                self._accept(key.fileobj, key.data)
            else:
                self._read(key.fd, key.data)
        for labeller in self._labellers():
            labeller.flush_if_stale(read_at)
        self.setup.poll()
        for child in self._steps + self._children:
            if child in exits and child.exit_code is None:
                child.note_exit(exits[child], stopped=self._was_stopped(exits[child]))
            child.check_exit()
        return bool(events)

    def _was_stopped(self, code: int) -> bool:
        """Whether an exit is due to a stop. The signal that asks the agent to stop may reach its processes too."""
        return self._stopping or (self._stop_requested and signal_of(code) not in _CRASH_SIGNALS)

    def _pump_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._pump(TICK_SECONDS)

    def _accept(self, server: socket.socket, child: ChildProcess) -> None:
        with contextlib.suppress(OSError):
            connection = log_forwarding.RankConnection(server.accept()[0], self._plan.nonce, child.write)
            self._selector.register(connection.connection.fileno(), selectors.EVENT_READ, connection)
            self._rank_connections.add(connection)

    def _read(self, descriptor: int, source: ChildProcess | log_forwarding.RankConnection | None) -> None:
        try:
            data = os.read(descriptor, _PIPE_BYTES)
        except BlockingIOError:
            return  # A named pipe looked closed, and a process has opened it since.
        except (ConnectionError, TimeoutError):
            data = b""
        if isinstance(source, log_forwarding.RankConnection):
            if not data or not source.take(data):
                self._selector.unregister(descriptor)
                self._rank_connections.remove(source)
                source.close()
        elif data and source:
            source.labeller.take(data)
        elif data:
            self._stop_requested = True
        elif not (source and source.pipe.keep_open()):
            self._selector.unregister(descriptor)
            if source:
                os.close(descriptor)
            else:
                self.output.write(b"[distjob] The job's supervisor is gone, so this node stops.\n")
                self._stop_requested = True

    def _labellers(self) -> list[Labeller]:
        of_connections = [one.labeller for one in self._rank_connections if one.labeller]
        return [*(child.labeller for child in self._steps + self._children), *of_connections]

    def _reap(self) -> dict[ChildProcess, int]:
        """The exit code of each process that has ended since the last call."""
        exits = {}
        # Reap every child, not just the ranks, because a container's first process inherits all orphans.
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._steps + self._children:
                    if child.popen and child.popen.pid == ended[0] and child.exit_code is None:
                        exits[child] = child.popen.returncode = os.waitstatus_to_exitcode(ended[1])
        return exits

    def _stop(self) -> None:
        self._stop_processes()
        for child in self._children:
            child.stopped |= child.exit_code is None
        try:
            self.setup.finish_round(self._children)
        finally:
            for child in self._children:
                child.announce_exit()

    def _stop_processes(self) -> None:
        """Stop every process that still runs, including any that a finished rank left behind."""
        self.setup.note_stop()
        self._stopping = True
        tree = ProcessTree(self._owner, groups=[os.getpid()])
        deadline = time.monotonic() + self._plan.grace_period
        while tree.stop_step(force=False) and time.monotonic() < deadline:
            self._pump_for(2 * TICK_SECONDS)
        tree.kill()
        wait_until = time.monotonic() + 5
        while time.monotonic() < wait_until:
            is_quiet = not self._pump(TICK_SECONDS if self._rank_connections else 0) and not self._rank_connections
            if is_quiet and all(child.exit_code is not None for child in self._children):
                break
        for labeller in self._labellers():
            labeller.flush()
        for child in self._steps + self._children:
            child.pipe.remove()
        # Close the listeners, since an elastic job starts a launcher for every size and each gets a new one.
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                self._selector.unregister(key.fileobj)
                key.fileobj.close()


def _prepare_for_launchers(child: ChildProcess, env: dict[str, str]) -> None:
    """Adapt a PyTorch process to the launchers in its command, or withdraw it if another copy will run them."""
    launchers, processes = list(launchers_in(commands_of(child.process.argv))), int(env["LOCAL_WORLD_SIZE"])
    sure = next((one for one in launchers if one.is_sure_to_start(processes)), None)
    if launchers and all(one.belongs_to_a_rank for one in launchers):
        del env[NODE_VARIABLE]  # Without it, no launcher takes over the node.
    elif sure and child.process.rank is not None and int(env["LOCAL_RANK"]) > 0:
        child.withdraw()
    elif launchers:
        env["PATH"] = path_with_shims(launchers, env)
        # torchrun finds its peers without our hooks, and the others do not.
        if sure and sure.name != "torchrun" and int(env["WORLD_SIZE"]) > 1:
            child.awaited_launcher = sure.name
