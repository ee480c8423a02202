"""Carries the messages between a node and its peers, as JSON lines, on a thread of its own."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import hmac
import json
import math
import os
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.layout import LOOPBACK, Address
from airflow_provider_distjob.runtime.elastic.election import Peer, PeerMessage, PeerStatus
from airflow_provider_distjob.runtime.elastic.membership import Coordinator, Membership, NodeReport, WantedSize, name_of
from airflow_provider_distjob.runtime.elastic.rank_links import RankLinks
from airflow_provider_distjob.runtime.elastic.size_file import read_nodes, read_size
from airflow_provider_distjob.runtime.protocol import environment, sockets
from airflow_provider_distjob.runtime.protocol.plan import PATIENT_NODE_SECONDS, Plan

EXPLAIN_AFTER_SECONDS = 15
_TICK_SECONDS = 0.1
_CONNECT_SECONDS = 5
_LONGEST_REDIAL_SECONDS = 1
"""A node may wait hours for its machine, and each attempt is a DNS query."""
_SILENT_HEARTBEATS = 8
_MAX_LINE_BYTES = 2**24


@dataclasses.dataclass(eq=False)
class _Connection:
    writer: asyncio.StreamWriter
    heard_at: float
    node: str | None = None
    version: tuple[int, ...] = (0, 0)
    """The newest version of the job's record that the other side has, or has been sent."""
    sent: tuple[PeerStatus, bool] | None = None
    sent_at: float = -math.inf


class Rendezvous(threading.Thread):
    """A node proves that it belongs to the job by sending the job's key first."""

    def __init__(
        self,
        plan: Plan,
        report: NodeReport,
        coordinator: Coordinator,
        ranks: RankLinks | None = None,
        *,
        supervised: bool = False,
    ) -> None:
        super().__init__(daemon=True)
        self.report = report
        self.led_at: float | None = None
        """When this node last knew that it belongs to a live job."""
        self._plan = plan
        self._ranks = ranks
        self._supervised = supervised
        self._key = Path(plan.library, "job-key").read_bytes()
        self._listener, contact = _listen(plan, name_of(report.id))
        self._has_usual_port = not contact or contact[1] == _own_contact(plan).port
        self.peer = Peer(
            report,
            contact,
            coordinator,
            first_leader=plan.leader,
            timeout=plan.elastic.node_seconds if plan.elastic else PATIENT_NODE_SECONDS,
            breaks_ties=not supervised,
            now=time.monotonic(),
        )
        self._connections: set[_Connection] = set()
        self._dialling: dict[tuple[Any, ...], asyncio.Task[None]] = {}
        self._last_error = ""
        self._size = WantedSize()
        self._nodes: dict[str, Any] = {}
        self._files_read_at = -math.inf
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._changed: asyncio.Event | None = None

    @property
    def membership(self) -> Membership:
        return self.peer.record.membership

    def update(self, **changes: Any) -> None:
        """Change this node's report."""
        if (report := self.report._replace(**changes)) != self.report:
            self.report = report
            self._loop.call_soon_threadsafe(self._wake)

    def close(self) -> None:
        self._is_closed = True
        self._loop.call_soon_threadsafe(self._wake)

    def explain_wait(self) -> str:
        if self.peer.leader == self.peer.id and not self.membership.round and (missing := self.peer.missing_names()):
            return f"Waiting for {len(missing)} node(s) to start, such as {missing[0]}."
        if self.led_at is None and (address := self._plan.rendezvous_address):
            return f"Waiting for {address.host} to start and answer on port {address.port}: {self._last_error}"
        return ""

    def run(self) -> None:
        self._loop.run_until_complete(self._run())

    async def _run(self) -> None:
        self._changed = asyncio.Event()
        server = None
        if self._listener:
            server = await asyncio.start_server(self._accept, sock=self._listener, backlog=4096, limit=_MAX_LINE_BYTES)
        if self._ranks:
            await self._ranks.serve(self._wake)
        while not self._is_closed:
            self._changed.clear()
            self._tick(time.monotonic())
            # Let the reports of a large job accumulate, since each decision goes through all of them.
            await asyncio.sleep(len(self._connections) / 5000)
            timer = self._loop.call_later(min(_TICK_SECONDS, self.peer.heartbeat_seconds), self._wake)
            await self._changed.wait()
            timer.cancel()
        if server:
            server.close()
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _wake(self) -> None:
        if self._changed:
            self._changed.set()

    def _tick(self, now: float) -> None:
        peer = self.peer
        if self._plan.elastic and now - self._files_read_at >= _TICK_SECONDS:
            self._files_read_at = now
            self._exchange_files(now)
        report = self.report._replace(size=self._size)
        peer.report = self._ranks.added_to(report, self.membership) if self._ranks else report
        peer.connected = {one.node for one in self._connections if one.node}
        peer.tick(now, time.time())
        if peer.has_lease if self.membership.round else peer.awaits_first_round():
            self.led_at = now
        if self._ranks:
            self._ranks.publish(peer)
        status = peer.status
        for connection in list(self._connections):
            self._send(connection, status, now)
        wanted = self._contacts_to_dial()
        for contact in self._dialling.keys() - wanted:
            self._dialling.pop(contact).cancel()
        for contact in wanted - self._dialling.keys():
            self._dialling[contact] = asyncio.ensure_future(self._dial(contact))

    def _exchange_files(self, now: float) -> None:
        if (stored := read_size()) and stored["revision"] > self._size.revision:
            self._size = WantedSize.of(stored)
        if (nodes := read_nodes()) != self._nodes:
            self.peer.note_roster(nodes, now)
            self._nodes = nodes
        # A liveness probe deletes this file, and fails if it is not back by the next time.
        if (alive := os.environ.get(environment.ALIVE_FILE)) and not os.path.exists(alive):
            with contextlib.suppress(OSError):
                Path(alive).touch()

    def _send(self, connection: _Connection, status: PeerStatus, now: float) -> None:
        heartbeat = self.peer.heartbeat_seconds
        if now - connection.heard_at > _SILENT_HEARTBEATS * heartbeat:
            # After a partition, a new connection works long before TCP tries the old one again.
            connection.writer.transport.abort()
        elif connection.sent != (status, connection.node is None) or now - connection.sent_at >= heartbeat:
            # The record can be large, so it is sent only once the other side has said which version it has.
            known = connection.version if connection.node else self.peer.record.version
            message = self.peer.message_to(connection.node, known, now)
            connection.writer.write(json.dumps(message).encode() + b"\n")
            connection.sent, connection.sent_at = (status, connection.node is None), now
            connection.version = message.record.version if message.record else connection.version

    def _contacts_to_dial(self) -> set[tuple[Any, ...]]:
        peer = self.peer
        names = peer.missing_names() if peer.leader == peer.id and not self._has_usual_port else peer.names_to_dial()
        wanted = peer.contacts_to_dial() | {tuple(contact) for name in names if (contact := self._contact_of(name))}
        # A task is named after the node that it has reached, which may have more than one address.
        return wanted | {one for one, task in self._dialling.items() if peer.needs_connection_to(task.get_name())}

    def _contact_of(self, name: str) -> Sequence[Any] | None:
        """Where a node of that name would listen, as far as the backend says."""
        if self._supervised and self._plan.elastic:
            return next((contact for node, contact in self._nodes.items() if name_of(node) == name), None)
        if name == self._plan.leader or not self._plan.elastic:
            return self._plan.rendezvous_address
        return self._plan.address_of(name).host, self._plan.elastic.contact.port

    async def _dial(self, contact: tuple[Any, ...]) -> None:
        pause = 0.005
        while True:
            try:
                opening = asyncio.open_connection(*contact, limit=_MAX_LINE_BYTES)
                reader, writer = await asyncio.wait_for(opening, _CONNECT_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                self._last_error = str(error) or "timed out"
                if isinstance(error, ConnectionRefusedError):
                    self.peer.note_refused(contact, time.monotonic())
                    self._wake()
            else:
                writer.write(self._key + b"\n")
                if await self._converse(reader, writer):
                    pause = 0.005
            await asyncio.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_REDIAL_SECONDS)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Connections that are still open when the server ends are cancelled, which asyncio would print in the log.
        endings = (OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*endings):
            if hmac.compare_digest(
                await asyncio.wait_for(reader.readexactly(len(self._key) + 1), 30), self._key + b"\n"
            ):
                await self._converse(reader, writer)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Returns whether a node of this job has answered."""
        self._connections.add(connection := _Connection(writer, time.monotonic()))
        self._wake()
        try:
            with contextlib.suppress(OSError, ValueError, TypeError):
                async for line in reader:
                    message, connection.heard_at = PeerMessage.from_json(json.loads(line)), time.monotonic()
                    connection.node = message.status.report.id
                    connection.version = max(connection.version, tuple(message.status.version))
                    if task := asyncio.current_task():
                        task.set_name(connection.node)
                    self.peer.receive(message, connection.heard_at)
                    self._wake()
        finally:
            self._connections.discard(connection)
            writer.close()
            self._wake()
        return connection.node is not None


def _own_contact(plan: Plan) -> Address:
    return plan.elastic.contact if plan.elastic else plan.rendezvous_address or Address("", 0)


def _listen(plan: Plan, name: str) -> tuple[socket.socket | None, Sequence[Any]]:
    """The node's listener and its address. In a job of a fixed size, only the leader has one."""
    if not plan.elastic and name != plan.leader:
        return None, ()
    host, port = _own_contact(plan)
    interface = LOOPBACK if host == LOOPBACK else ""
    try:
        listener = sockets.listen(interface, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE or not plan.elastic:
            raise
        # Pods on the host's network may share a machine. The one that has the port tells callers who leads.
        listener = sockets.listen(interface, 0)
    # A pod's name stops resolving when it ends, but its address refuses connections, which shows that it has.
    return listener, (host or os.environ[environment.IP], listener.getsockname()[1])
