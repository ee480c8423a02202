"""Carries the output of ranks that a launcher started to the launcher's node, each over a connection of its own.

mpirun passes output on in pieces and mixes them, which would break both lines and messages.
Usage, to run a command whose output goes this way: ``python -c "from <this module> import main; main()" COMMAND...``
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import socket
import sys
from collections.abc import Callable

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.protocol import environment, sockets
from airflow_provider_distjob.runtime.ranks import identity
from airflow_provider_distjob.runtime.ranks.labelling import Labeller


def listen() -> socket.socket:
    return sockets.listen(os.environ.get(environment.IP, LOOPBACK), 0)


class RankConnection:
    """The agent's end of one rank's connection. The rank's first line is the job's nonce and its rank."""

    def __init__(self, connection: socket.socket, nonce: str, write: Callable[[list[bytes]], None]) -> None:
        self.connection = connection
        self.labeller: Labeller | None = None
        self._nonce = nonce
        self._write = write

    def take(self, data: bytes) -> bool:
        """Process received data. Returns False if the peer is not a rank of this job."""
        if self.labeller is None:
            greeting = re.match(rb"%s (\d{1,9})\n" % self._nonce.encode(), data)
            if not greeting:
                return False
            self.labeller, data = Labeller(self._nonce, int(greeting[1]), self._write), data[greeting.end() :]
        self.labeller.take(data)
        return True

    def close(self) -> None:
        if self.labeller:
            self.labeller.flush()
        self.connection.close()


def write_frames(frames: list[bytes]) -> None:
    """Write a message to the launcher's agent if there is one, else to this node's agent, else to standard output."""
    connection = _connect(os.getpid())
    with contextlib.ExitStack() as stack:
        target = connection.fileno() if connection else 1
        if not connection and (pipe := identity.job_variable(environment.OUTPUT)):
            # The pipe is out of reach from another container or as another user.
            with contextlib.suppress(OSError):
                target = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
                stack.callback(os.close, target)
                os.set_blocking(target, True)
        for frame in frames:
            os.write(target, frame)


@functools.cache
def _connect(_pid: int) -> socket.socket | None:
    collector = identity.job_variable(environment.COLLECTOR)
    if not collector or not identity.job_variable(environment.RANK):
        return None
    host, port = collector.split()
    try:
        connection = sockets.connect(host, int(port), timeout=30)
        connection.sendall(f"{identity.job_variable(environment.NONCE)} {identity.current().rank}\n".encode())
    except OSError:
        return None
    return connection


def main() -> None:
    if connection := _connect(os.getpid()):
        os.dup2(connection.fileno(), 1)
        os.dup2(connection.fileno(), 2)
    os.environ.pop(environment.INSIDE_RANK, None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores SIGPIPE, and the command would inherit that.
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        print(f"Cannot start {sys.argv[1]!r}: {error.strerror}.", file=sys.stderr)
        sys.exit(127)
