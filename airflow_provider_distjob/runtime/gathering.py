"""Holds a node back until every node of its job has started, however long the others wait for their machines.

A framework would give up first. Usage: ``python -m airflow_provider_distjob.runtime.gathering PLAN_FILE REPLICA``
"""

from __future__ import annotations

import contextlib
import resource
import socket
import sys
import time
from pathlib import Path

from airflow_provider_distjob.runtime.plan import Plan

_QUIET_SECONDS = 15
_GO = b"go\n"


def gather(plan: Plan, name: str) -> None:
    first, *others = plan.replicas
    host, port = plan.addresses[first.role.name][0]
    # The port below the framework's own.
    if name == first.name:
        _lead(port - 1, {f"{plan.nonce} {replica.name}\n".encode() for replica in others})
    else:
        _join(host, port - 1, f"{plan.nonce} {name}\n".encode())


def _lead(port: int, awaited: set[bytes]) -> None:
    if not awaited:
        return
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    present: dict[bytes, socket.socket] = {}
    began, told = time.monotonic(), False
    with socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=4096) as server:
        server.settimeout(1)
        while missing := awaited - present.keys():
            with contextlib.suppress(OSError):
                connection = server.accept()[0]
                connection.settimeout(5)
                greeting = connection.makefile("rb").readline(200)
                if greeting in awaited:
                    present[greeting] = connection
            if not told and time.monotonic() - began > _QUIET_SECONDS:
                told, example = True, min(missing).split()[1].decode()
                print(f"[distjob] Waiting for {len(missing)} node(s) to start, such as {example}.", flush=True)
    for connection in present.values():
        with contextlib.suppress(OSError), connection:
            connection.sendall(_GO)


def _join(host: str, port: int, greeting: bytes) -> None:
    began, told = time.monotonic(), False
    while True:
        try:
            with socket.create_connection((host, port), timeout=5) as connection:
                connection.settimeout(None)
                # Idle for days, perhaps, through a network that forgets idle connections.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if hasattr(socket, "TCP_KEEPIDLE"):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
                connection.sendall(greeting)
                if connection.makefile("rb").readline(200) == _GO:
                    return
        except OSError as error:
            if not told and time.monotonic() - began > _QUIET_SECONDS:
                told = True
                print(f"[distjob] Waiting for {host} to start and answer on port {port}: {error}", flush=True)
        time.sleep(1 if told else 0.25)


if __name__ == "__main__":
    gather(Plan.from_json(Path(sys.argv[1]).read_text()), sys.argv[2])
