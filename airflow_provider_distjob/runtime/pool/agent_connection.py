"""The driver's end of the connections to its actors' agents."""

from __future__ import annotations

import collections
import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from typing import NamedTuple

from airflow_provider_distjob.runtime.protocol import environment, messages, sockets
from airflow_provider_distjob.runtime.ranks.labelling import UNFINISHED_LINE_SECONDS, Labeller

_LAST_LINES = 30
_TOKEN_BYTES = 32
_GREETING_SECONDS = 60


class Invitation(NamedTuple):
    """Where an actor connects, and the token that it sends first."""

    host: str
    port: int
    token: bytes


def log(text: str) -> None:
    """Unlike ``print``, this writes the text and its newline at once, so that no actor's line comes between them."""
    sys.stdout.write(f"{text}\n")


class AgentConnection:
    """Copies one actor's output to the job's, and tells when the actor and its child processes have ended."""

    def __init__(self, invitation: Invitation) -> None:
        self.invitation = invitation
        self.has_ended = threading.Event()
        self._nonce = os.environ.get(environment.NONCE, "")
        self._socket: socket.socket | None = None
        self._label = b""
        self._is_open = threading.Event()
        self._has_label = threading.Event()
        self._last_lines: collections.deque[bytes] = collections.deque(maxlen=_LAST_LINES)

    @property
    def last_lines(self) -> str:
        return b"\n".join(self._last_lines.copy()).decode(errors="replace")

    def open(self, label: str) -> None:
        """Start copying, once the actor has said that it is connected. ``label`` goes before each line."""
        self._label = f"({label}) ".encode()
        self._has_label.set()
        self._is_open.wait(_GREETING_SECONDS)

    def terminate(self) -> None:
        """Send the actor SIGTERM."""
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.send(b".")

    def close(self) -> None:
        """The agent then kills the actor, if it is still alive."""
        self._has_label.set()
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def serve(self, connection: socket.socket) -> None:
        self._socket = connection
        self._is_open.set()
        self._has_label.wait()
        connection.settimeout(UNFINISHED_LINE_SECONDS)
        labeller = Labeller(self._nonce, None, self._write)
        with contextlib.suppress(OSError):
            while True:
                data = b""
                with contextlib.suppress(socket.timeout):
                    if not (data := connection.recv(65536)):
                        break
                read_at = time.monotonic()
                if data:
                    labeller.take(data)
                labeller.flush_if_stale(read_at)
        labeller.flush()
        self.has_ended.set()

    def _write(self, lines: list[bytes]) -> None:
        marker = messages.marker(self._nonce)
        for line in lines:
            if text := line.partition(marker)[0].rstrip():
                self._last_lines.append(text)
            # One write for each line keeps the lines of different actors apart.
            unwritten = self._label + line if text else line
            while unwritten:
                unwritten = unwritten[os.write(1, unwritten) :]


class AgentServer:
    def __init__(self, host: str) -> None:
        self._listener = sockets.listen(host, 0)
        self._invited: dict[bytes, AgentConnection] = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def invite(self) -> AgentConnection:
        host, port = self._listener.getsockname()[:2]
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._invited[token] = AgentConnection(Invitation(host, port, token))
        return self._invited[token]

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=self._greet, args=[self._listener.accept()[0]], daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_GREETING_SECONDS)
            token = b""
            while len(token) < _TOKEN_BYTES and (piece := connection.recv(_TOKEN_BYTES - len(token))):
                token += piece
            if invited := self._invited.pop(token, None):
                invited.serve(connection)
