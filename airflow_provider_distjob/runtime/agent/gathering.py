"""Holds a node back until every node of its job has started, however long the others wait for their machines.

A framework would give up first. The nodes then go stage by stage.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

from airflow_provider_distjob.frameworks.api import LOOPBACK
from airflow_provider_distjob.runtime.protocol import sockets
from airflow_provider_distjob.runtime.protocol.plan import Plan

_QUIET_SECONDS = 15
_HEAD_START_SECONDS = 1
_GO = b"go\n"


@contextlib.contextmanager
def turn(plan: Plan, name: str) -> Iterator[None]:
    """Waits until this node may start its processes, which it does inside the block."""
    if plan.rendezvous_address is None:
        yield
        return
    host, port = plan.rendezvous_address
    leader = None
    if name == plan.replicas[0].name:
        stages = {f"{plan.nonce} {replica.name}\n".encode(): replica.role.stage for replica in plan.replicas}
        server = sockets.listen(LOOPBACK if host == LOOPBACK else "", port)
        leader = threading.Thread(target=_lead, args=(server, stages), daemon=True)
        leader.start()
    with _join(LOOPBACK if leader else host, port, f"{plan.nonce} {name}\n".encode()):
        yield
    if leader:
        leader.join()


def _lead(server: socket.socket, stages: dict[bytes, int]) -> None:
    present: dict[bytes, socket.socket] = {}
    began, told = time.monotonic(), False
    with server:
        server.settimeout(1)
        while missing := stages.keys() - present.keys():
            with contextlib.suppress(OSError):
                connection = server.accept()[0]
                connection.settimeout(5)
                greeting = connection.makefile("rb").readline(200)
                if greeting in stages:
                    present[greeting] = connection
            if not told and time.monotonic() - began > _QUIET_SECONDS:
                told, example = True, min(missing).split()[1].decode()
                print(f"[distjob] Waiting for {len(missing)} node(s) to start, such as {example}.", flush=True)
    for stage in sorted(set(stages.values())):
        connections = [connection for greeting, connection in present.items() if stages[greeting] == stage]
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.sendall(_GO)
        is_last = stage == max(stages.values())
        for connection in connections:
            # A node hangs up once it has started its processes.
            with contextlib.suppress(OSError), connection:
                connection.settimeout(0 if is_last else 60)
                connection.recv(1)
        time.sleep(0 if is_last else _HEAD_START_SECONDS)


@contextlib.contextmanager
def _join(host: str, port: int, greeting: bytes) -> Iterator[None]:
    began, told = time.monotonic(), False
    with contextlib.ExitStack() as stack:
        while True:
            try:
                connection = stack.enter_context(sockets.connect(host, port, timeout=5))
                connection.sendall(greeting)
                if connection.recv(len(_GO), socket.MSG_WAITALL) == _GO:
                    break
            except OSError as error:
                if not told and time.monotonic() - began > _QUIET_SECONDS:
                    told = True
                    print(f"[distjob] Waiting for {host} to start and answer on port {port}: {error}", flush=True)
            stack.close()
            time.sleep(1 if told else 0.25)
        yield
