"""The supervisor of a job on this machine.

Usage: ``python -m airflow_provider_distjob.runtime.supervisor.local JOB_FOLDER LOCK_DESCRIPTOR``
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.layout import LOOPBACK, Address, RoleReplica
from airflow_provider_distjob.runtime.agent.commands import module_command
from airflow_provider_distjob.runtime.agent.freeze_watch import FreezeWatch
from airflow_provider_distjob.runtime.agent.node import TICK_SECONDS
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree, owner_mark
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import JobFolder, read_json, write_json
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.supervisor.base import NODE_EXIT_SECONDS, JobEnding, Supervisor
from airflow_provider_distjob.runtime.supervisor.leases import GpuLeases, PortLeases
from airflow_provider_distjob.runtime.supervisor.sidecars import Sidecars


@dataclass(frozen=True)
class SupervisorSettings:
    """What the supervisor needs besides the plan."""

    lease_folder: str
    gpus: list[str]
    """The devices that the job may use."""
    gpus_by_role: dict[str, int]
    reserve_gpus: bool
    announces_start: bool
    limits: dict[str, float]
    """Seconds, by the limit's name."""
    env_by_role: dict[str, dict[str, str]]
    folder_by_role: dict[str, str]
    sync: list[str]
    """A command that must succeed before any node starts."""
    tensorboard: list[str]
    cpus_by_role: dict[str, float]
    """How many CPUs each node counts as using when the machine's free capacity is estimated."""
    size: dict[str, Any] | None


class LocalSupervisor(Supervisor):
    def __init__(self, folder: JobFolder, lock: int) -> None:
        self._settings = settings = SupervisorSettings(**json.loads(folder.settings.read_text()))
        plan = Plan.from_json(folder.plan.read_text())
        super().__init__(plan, folder.status, settings.limits, settings.size, announces_start=settings.announces_start)
        self._folder = folder
        self._lock = lock
        self._port_leases = PortLeases()
        self._gpu_leases = GpuLeases(Path(settings.lease_folder))
        self._sidecars = Sidecars(folder, plan, settings.env_by_role[plan.roles[0].name])
        self._unstarted: list[tuple[RoleReplica, list[str] | None]] = []
        self._nodes: dict[str, subprocess.Popen[bytes]] = {}
        self._control_sockets: dict[str, socket.socket] = {}
        self._gpus: dict[str, list[str]] = {}
        self._node_ports: dict[str, list[int]] = {}
        """The ports of each node of an elastic job, which are free again when the node leaves."""
        self._freeze_watches: dict[str, FreezeWatch] = {}
        self._orphaned: dict[str, ProcessTree] = {}
        """The processes of each node whose agent was killed. Any other agent stops its own ranks."""
        self._status["pid"] = os.getpid()
        write_json(folder.status, self._status)

    def _requested_ending(self) -> JobEnding | None:
        if self._signalled:
            return JobEnding("cancelled", f"its supervisor was sent {signal.Signals(self._signalled).name}")
        # A temporary file system error is not a request to stop.
        with contextlib.suppress(OSError, ValueError):
            if self._folder.stop_request.exists() and not self._folder.stop_request.stat().st_size:
                return JobEnding("cancelled", "it was told to stop while its disk was full")
            request = read_json(self._folder.stop_request)
            if request is not None:
                return JobEnding.requested(request)
            if not self._folder.exists():
                return JobEnding("cancelled", "its folder was deleted")
        return None

    def _advance_start(self) -> None:
        if self._status["state"] == "queued":
            self._place()
        if self._unstarted and self._sidecars.has_code():
            self._start_nodes()

    def _place(self) -> None:
        settings, replicas = self._settings, self._plan.replicas
        devices = settings.gpus
        if settings.reserve_gpus:
            wanted = sum(settings.gpus_by_role.get(replica.role.name, 0) for replica in replicas)
            devices = self._gpu_leases.take(settings.gpus, wanted)
            if len(devices) < wanted:
                self._status["reason"] = f"it needs {wanted} of this machine's GPUs, and other jobs hold too many"
                return
        placed = self._plan.with_addresses(lambda _: (LOOPBACK, self._port_leases.take()))
        rendezvous_address = Address(LOOPBACK, self._port_leases.take()) if placed.needs_start_barrier else None
        self._plan = dataclasses.replace(placed, rendezvous_address=rendezvous_address)
        self._folder.plan.write_text(self._plan.to_json())
        self._status.update(state="starting", reason="", placed_at=time.time())
        if settings.sync:
            self._sidecars.fetch_code(settings.sync)
            self._status["reason"] = "its code is being fetched"
        for replica in replicas:
            count = settings.gpus_by_role.get(replica.role.name)
            self._unstarted.append((replica, None if count is None else devices[:count]))
            devices = devices[count or 0 :]

    def _start_nodes(self) -> None:
        self._status["reason"] = ""
        if self._settings.tensorboard:
            link = self._sidecars.serve_tensorboard(self._settings.tensorboard, self._port_leases.take())
            self._status["links"] = {"TensorBoard": link}
        while self._unstarted:
            self._start_node(*self._unstarted.pop(0))

    def _start_node(self, replica: RoleReplica, gpus: list[str] | None) -> None:
        env = {**os.environ, **self._settings.env_by_role[replica.role.name]}
        env[environment.OWNER] = owner_mark(self._plan.nonce, replica.name)
        if self._plan.setup or self._plan.elastic:
            self._folder.started(replica.name).unlink(missing_ok=True)
            env[environment.STARTED_FILE] = str(self._folder.started(replica.name))
        if gpus is not None:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._gpus[replica.name], plan_file = gpus or [], self._folder.plan
        if self._plan.elastic:
            plan_file = plan_file.with_name(f"plan-{replica.name}.json")
            if replica.name not in self._node_ports:
                self._node_ports[replica.name] = [self._port_leases.take(), self._port_leases.take()]
            address, contact = (Address(LOOPBACK, port) for port in self._node_ports[replica.name])
            plan_file.write_text(self._plan.with_own_address(address, contact).to_json())
            env.update(self._enrol(replica.name, contact))
            env[environment.OWNER] = owner_mark(self._plan.nonce, env[environment.NODE_ID])
            tree, seconds = ProcessTree(env[environment.OWNER]), self._plan.elastic.node_seconds
            self._freeze_watches[replica.name] = FreezeWatch(tree, seconds, is_supervisor=True)
        ports_of_others = {port for name, ports in self._node_ports.items() if name != replica.name for port in ports}
        ports = set(self._port_leases.ports) - ports_of_others
        self._control_sockets[replica.name], agent_end = socket.socketpair()
        with agent_end, self._folder.log(replica.name).open("ab") as log:
            node = subprocess.Popen(
                [*module_command(self._folder.library, "agent.main"), str(plan_file), replica.name, "--supervised"],
                env=env,
                cwd=self._settings.folder_by_role[replica.role.name],
                stdin=agent_end.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
                # The agent inherits the locks, so that if the supervisor dies the job keeps its GPUs until the last
                # node has stopped.
                pass_fds=[self._lock, *self._port_leases.descriptors(ports), *self._gpu_leases.descriptors(gpus or [])],
            )
        self._nodes[replica.name] = node
        self._replicas[replica.name].update(pid=node.pid, has_output=True, is_started=True)

    def _stored_size(self, revision: int) -> dict[str, Any] | None:
        return read_json(self._folder.size_revision(revision))

    def _publish(self, file_name: str, content: dict[str, Any]) -> None:
        write_json(self._folder.path / file_name, content)

    def _add_node(self, replica: RoleReplica) -> str:
        count, in_use = self._settings.gpus_by_role.get(replica.role.name), {*itertools.chain(*self._gpus.values())}
        free = [device for device in self._settings.gpus if device not in in_use]
        if count and self._settings.reserve_gpus:
            free = self._gpu_leases.take(free, count)
        if len(free) < (count or 0):
            return f"{replica.name} needs {count} of this machine's GPUs, and {len(free)} are free"
        self._start_node(replica, None if count is None else free[:count])
        return ""

    def _remove_node(self, name: str) -> bool:
        if name in self._nodes and "exit_code" not in self._replicas[name]:
            self._nodes[name].terminate()
            return False
        if name in self._orphaned:
            self._orphaned.pop(name).kill()
        if self._nodes.pop(name, None):
            self._control_sockets.pop(name).close()
        if name in self._node_ports:
            self._port_leases.release(self._node_ports.pop(name))
        self._gpu_leases.release(self._gpus.pop(name, []))
        return True

    def _has_started_ranks(self, name: str) -> bool:
        return self._folder.started(name).exists()

    def _ready_ranks(self) -> int:
        return len(list(self._folder.ready.glob("*")))

    def _collect_exits(self, *, stopped: bool) -> None:
        for name, node in self._nodes.items():
            if "exit_code" in self._replicas[name]:
                continue
            if name in self._freeze_watches:
                self._freeze_watches[name].kill_if_frozen()
            code, warned = node.poll(), False
            if code and code < 0:
                # Look up the agent's process group now, before the kernel can reuse that id for another process.
                self._orphaned[name] = ProcessTree(owner_mark(self._plan.nonce, name), groups=[node.pid])
            with contextlib.suppress(OSError):
                warned = bool(self._control_sockets[name].recv(1, socket.MSG_DONTWAIT))
            self._record_node(name, code, warned=warned, stopped=stopped)

    def _stop_nodes(self, ending: JobEnding) -> JobEnding:
        for node in self._nodes.values():
            node.terminate()
        deadline = time.monotonic() + self._plan.stop_seconds + NODE_EXIT_SECONDS
        while time.monotonic() < deadline:
            self._collect_exits(stopped=True)
            left = [tree for tree in self._orphaned.values() if tree.stop_step(force=False)]
            if not left and all(node.returncode is not None for node in self._nodes.values()):
                break
            time.sleep(TICK_SECONDS)
        for tree in [*self._orphaned.values(), ProcessTree(owner_mark(self._plan.nonce))]:
            tree.kill()
        self._collect_exits(stopped=True)
        # Release the leases before the final status is written, since its reader may ask at once what is free.
        self._port_leases.release(self._port_leases.ports)
        self._gpu_leases.release(self._settings.gpus)
        with contextlib.suppress(OSError):
            self._folder.reserve.unlink()
        return ending


def main() -> None:
    # Fork into the background. The parent exits once the job has a status, which tells the submitter that it started.
    read_end, write_end = os.pipe()
    if os.fork():
        os.close(write_end)
        os._exit(0 if os.read(read_end, 1) else 1)
    supervisor = LocalSupervisor(JobFolder(Path(sys.argv[1])), int(sys.argv[2]))
    os.write(write_end, b".")
    supervisor.run()


if __name__ == "__main__":
    main()
