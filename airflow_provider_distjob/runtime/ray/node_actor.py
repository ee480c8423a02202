"""The Ray actor that holds one node of a job, in its bundle of the placement group."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import ray

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.agent.commands import library_folder, module_command
from airflow_provider_distjob.runtime.agent.freeze_watch import FreezeWatch
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree, owner_mark
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import NODES_FILE, SIZE_FILE, read_json, write_json
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.ray.gpu_mask import assigned_gpus
from airflow_provider_distjob.runtime.supervisor.leases import PortLeases

LIBRARY = library_folder()
_POLL_SECONDS = 0.25
_MAX_BYTES = 1024 * 1024
# When an actor ends, Ray kills its children outright. The shell makes the agent a grandchild, which survives to stop
# its ranks gracefully.
_THROUGH_A_SHELL = ["/bin/sh", "-c", '"$@"; exit $?', "sh"]


class NodeAddress(NamedTuple):
    node_id: str
    host: str
    ports: list[int]


class NodeUpdate(NamedTuple):
    output: bytes
    exit_code: int | None
    warned: bool
    ready_ranks: int
    has_started_ranks: bool = False
    waiting: dict[str, str] | None = None
    """Set until a pool that may move has its first actors. The ``reason`` in it is empty unless they lack room."""


class DistJobNode:
    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="distjob-"))
        self._port_leases = PortLeases()
        self._control_socket, self._agent_end = socket.socketpair()
        self._output, self._agent_output = os.pipe()
        self._mark = ""
        self._freeze_watch: FreezeWatch | None = None

    def place(self) -> NodeAddress:
        ports = [self._port_leases.take() for _ in range(2)]
        return NodeAddress(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), ports)

    def start(
        self, plan_text: str, name: str, env: dict[str, str], folder: str | None, files: dict[str, Any] | None
    ) -> None:
        """``files`` is None unless the job can be resized."""
        self._write(files or {})
        plan = dataclasses.replace(Plan.from_json(plan_text), library=str(LIBRARY))
        plan_file = self._folder / "plan.json"
        plan_file.write_text(plan.to_json())
        (self._folder / "ready").mkdir()
        os.makedirs(env[environment.CHECKPOINT_DIR], exist_ok=True)
        self._mark = owner_mark(plan.nonce, env.get(environment.NODE_ID, name))
        python = plan.python if os.path.isabs(plan.python) else sys.executable
        agent_env = {
            "PATH": os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)]),
            "CUDA_VISIBLE_DEVICES": assigned_gpus(),
            **({"GLOO_SOCKET_IFNAME": "lo"} if ray.util.get_node_ip_address() == LOOPBACK else {}),
            **env,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(LIBRARY), env.get("PYTHONPATH"), os.getenv("PYTHONPATH")])),
            environment.READY_DIR: str(self._folder / "ready"),
            environment.STARTED_FILE: str(self._folder / "started"),
            environment.SCRATCH: str(self._folder),
        }
        if environment.MAY_MOVE in env:
            write_json(self._folder / "waiting", {"reason": ""})
            agent_env[environment.WAITING_FILE] = str(self._folder / "waiting")
        if files is not None:
            agent_env[environment.SIZE_FILE] = str(self._folder / SIZE_FILE)
            agent_env[environment.NODES_FILE] = str(self._folder / NODES_FILE)
        self._node = subprocess.Popen(
            [*_THROUGH_A_SHELL, *module_command(LIBRARY, "agent.main"), str(plan_file), name, "--supervised"],
            env={**os.environ, **agent_env},
            cwd=folder,
            stdin=self._agent_end.fileno(),
            stdout=self._agent_output,
            stderr=self._agent_output,
            start_new_session=True,
        )
        self._agent_end.close()
        if plan.elastic:
            tree = ProcessTree(self._mark, groups=[self._node.pid])
            self._freeze_watch = FreezeWatch(tree, plan.elastic.node_seconds, is_supervisor=True)

    def poll(self, stop: bool, files: dict[str, Any]) -> NodeUpdate:
        """Wait briefly for output. The exit code is returned only together with the last of the output."""
        self._write(files)
        if self._freeze_watch:
            self._freeze_watch.kill_if_frozen()
        warned, output, wait_until = False, bytearray(), time.monotonic() + _POLL_SECONDS
        if stop:
            with contextlib.suppress(OSError):
                self._control_socket.send(b".", socket.MSG_DONTWAIT)
        # The exit is read first, so that a warning that came just before it is not missed.
        code = self._node.poll()
        with contextlib.suppress(OSError):
            warned = bool(self._control_socket.recv(1, socket.MSG_DONTWAIT))
        while len(output) < _MAX_BYTES:
            timeout = 0 if code is not None else wait_until - time.monotonic()
            if timeout < 0 or not select.select([self._output], [], [], timeout)[0]:
                break
            output += os.read(self._output, 65536)
        else:
            code = None
        ready, has_started_ranks = len(list(self._folder.glob("ready/*"))), (self._folder / "started").exists()
        waiting = read_json(self._folder / "waiting")
        if code is not None:
            self.end()
        return NodeUpdate(bytes(output), code, warned, ready, has_started_ranks, waiting)

    def end(self) -> None:
        if self._mark:
            ProcessTree(self._mark).kill()
        self._port_leases.release(self._port_leases.ports)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, files: dict[str, Any]) -> None:
        for name, content in files.items():
            with contextlib.suppress(OSError):
                write_json(self._folder / name, content)
