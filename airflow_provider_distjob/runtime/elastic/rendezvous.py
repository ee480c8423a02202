"""Carries an elastic job's reports to its leader, and the leader's orders back, as lines of JSON."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import socket
import threading
import time
from typing import Any

from airflow_provider_distjob.runtime.elastic.rounds import Membership, NodeReport, RoundCoordinator
from airflow_provider_distjob.runtime.elastic.size_file import read_size
from airflow_provider_distjob.runtime.protocol import sockets

_HEARTBEAT_SECONDS = 10
_TICK = 0.05


class RendezvousServer(threading.Thread):
    def __init__(self, rounds: RoundCoordinator, server: socket.socket, key: bytes) -> None:
        super().__init__(daemon=True)
        self.announcement: dict[str, Any] = {}
        self.callers: dict[str, asyncio.StreamWriter] = {}
        self._rounds = rounds
        self._server = server
        self._key = key

    def run(self) -> None:
        asyncio.run(self._lead())

    async def _lead(self) -> None:
        await asyncio.start_server(self._serve, sock=self._server, backlog=4096)
        sent = self._rounds.orders
        while True:
            if size := read_size():
                self._rounds.aim_at(size)
            self._rounds.decide(time.monotonic())
            self.announcement = self._rounds.announcement()
            if self._rounds.orders is not sent:
                line = _line(sent := self._rounds.orders)
                for writer in self.callers.values():
                    writer.write(line)
            await asyncio.sleep(_TICK)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        name = None
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            if hmac.compare_digest((await asyncio.wait_for(reader.readline(), 30)).strip(), self._key):
                writer.write(_line(self._rounds.orders))
                async for line in reader:
                    report = NodeReport(*json.loads(line))
                    name = report.name
                    self.callers[name] = writer
                    self._rounds.hear(report, time.monotonic())
                    writer.write(b"\n")
        if name and self.callers.get(name) is writer:
            del self.callers[name]
            self._rounds.hung_up(name)


class RendezvousClient(threading.Thread):
    """A node's line to the leader. It calls again whenever the line breaks."""

    def __init__(self, host: str, port: int, key: bytes, report: NodeReport) -> None:
        super().__init__(daemon=True)
        self.orders = Membership()
        self.heard_at: float | None = None
        self.report = report
        self._address = (host, port)
        self._key = key

    def run(self) -> None:
        while True:
            with contextlib.suppress(OSError, ValueError), sockets.connect(*self._address, timeout=5) as connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(self._key + b"\n")
                self._talk(connection)
            time.sleep(0.1 + os.urandom(1)[0] / 1000)

    def _talk(self, connection: socket.socket) -> None:
        connection.settimeout(_TICK)
        said, said_at, answered_at, rest = None, 0.0, time.monotonic(), b""
        while time.monotonic() - answered_at < 6 * _HEARTBEAT_SECONDS:
            if said != self.report or time.monotonic() - said_at > _HEARTBEAT_SECONDS:
                said, said_at = self.report, time.monotonic()
                connection.sendall(_line(said))
            with contextlib.suppress(socket.timeout):
                if not (data := connection.recv(1 << 20)):
                    return
                *lines, rest = (rest + data).split(b"\n")
                self.heard_at = answered_at = time.monotonic()
                for line in filter(None, lines):
                    self.orders = Membership(*json.loads(line))


def _line(message: tuple[Any, ...]) -> bytes:
    return json.dumps(message).encode() + b"\n"
