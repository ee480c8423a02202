"""A small process beside each actor. It sends the actor's output to the driver, and stops the actor's processes.

Ray's own log forwarding lags, so it loses an actor's last lines, and Ray has no way to interrupt a busy actor.
Usage: ``python -m <this module> ACTOR_PID OWNER_MARK DRIVER_FD OUTPUT_FD LIFELINE_FD``
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time

from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree

LEFTOVER_SECONDS = 2
"""The time between SIGTERM and SIGKILL for the processes that an actor leaves behind."""


class ActorAgent:
    def __init__(self, pid: int, owner: str, driver: socket.socket, output: int, lifeline: int) -> None:
        """``lifeline`` is a pipe that only the actor holds open, so it closes when the actor's process ends."""
        self._pid = pid
        self._tree = ProcessTree(owner)
        self._driver = driver
        self._output = output
        self._lifeline = lifeline
        self._open = {driver.fileno(), output, lifeline}

    def run(self) -> None:
        while self._lifeline in self._open:
            self._pump(None)
        deadline = time.monotonic() + LEFTOVER_SECONDS
        while self._tree.stop_step(force=False) and time.monotonic() < deadline:
            self._pump(0.05)
        self._tree.kill()
        # A process that has dropped the owner's mark is still alive, and may print for ever.
        deadline = time.monotonic() + LEFTOVER_SECONDS
        while self._pump(0) and time.monotonic() < deadline:
            pass
        # Wait for the driver to close its end. Closing a socket that has unread data would discard what is unsent.
        with contextlib.suppress(OSError):
            self._driver.shutdown(socket.SHUT_WR)
            while self._driver.recv(1):
                pass

    def _pump(self, timeout: float | None) -> bool:
        """Handle whatever is ready to be read, and say whether anything was."""
        ready = select.select(list(self._open), [], [], timeout)[0]
        for source in ready:
            try:
                data = os.read(source, 65536)
            except OSError:
                data = b""
            if not data:
                self._open.remove(source)
            if source == self._output:
                with contextlib.suppress(OSError):
                    self._driver.sendall(data)
            elif source != self._lifeline and self._lifeline in self._open:
                # A byte asks the actor to stop. The connection closes when the driver has given up on it, or has died.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGTERM if data else signal.SIGKILL)
        return bool(ready)


def main(pid: str, owner: str, *descriptors: str) -> None:
    # Ray kills an actor's children when the actor ends, and this process has to outlive it.
    if os.fork():
        return
    # A job that is stopped gets SIGTERM, and its actors still have things to say.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    driver, output, lifeline = map(int, descriptors)
    ActorAgent(int(pid), owner, socket.socket(fileno=driver), output, lifeline).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
