"""Bounds how long a rank may hang in Python's shutdown, during which no thread of its own could do so."""

from __future__ import annotations

import os
import signal
import time

from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.exit_codes import signal_of

_FAILED_RANK_SECONDS = 10  # The other ranks hold their GPUs until a failed one has exited.
_MAX_PERIODS = 30
_BUSY_SHARE = 0.02


class ExitWatch:
    """A rank that still uses the CPU, as one that uploads a checkpoint does, gets more time."""

    def __init__(self, owner: str, pid: int, code: int, is_finalizing: bool) -> None:
        """``is_finalizing`` says that the rank's threads and exit handlers have finished too."""
        self.warning = ""
        self._tree = ProcessTree(owner)
        self._process = self._tree.identify(pid)
        self._is_finalizing = is_finalizing
        self._code = code
        timeout = float(os.environ.get(environment.EXIT_TIMEOUT, environment.DEFAULT_EXIT_TIMEOUT))
        self._period = min(timeout, _FAILED_RANK_SECONDS) if code else timeout
        self._began = self._checked = time.monotonic()
        self._cpu_seconds = self._tree.cpu_seconds()
        self._was_killed = False

    def kill_if_hung(self) -> None:
        now = time.monotonic()
        if self._process is None or now - self._checked < self._period:
            return
        if self._tree.identify(self._process[0]) != self._process:
            self._process = None  # It has exited, and the shell that started it has gone on.
            return
        before, self._cpu_seconds, self._checked = self._cpu_seconds, self._tree.cpu_seconds(), now
        is_busy = self._cpu_seconds - before > _BUSY_SHARE * self._period
        if not is_busy or now - self._began > _MAX_PERIODS * self._period:
            self._tree.kill_member(self._process)
            self._was_killed = True
            self.warning = (
                f"had not exited {now - self._began:.0f} s after its code ended, and was killed. A thread, an exit "
                f"handler or a finalizer did not finish. If it needs more time, set {environment.EXIT_TIMEOUT} in envs."
            )

    def exit_code(self, code: int) -> int:
        """The exit code that counts, given the real one of the rank or of a program that wraps it."""
        signal_number = signal_of(code)
        # Native libraries can crash as they are unloaded, when the work is done and the files are flushed.
        if self._code == 0 and self._is_finalizing and signal_number in (signal.SIGABRT, signal.SIGSEGV):
            self.warning = f"crashed with {signal.Signals(signal_number).name} as it exited, after its code had ended."
            return 0
        return self._code if self._was_killed and signal_number == signal.SIGKILL else code
