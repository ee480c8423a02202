"""One node of a Ray cluster that is started for a job. The driver's node then runs the command.

Usage: ``python -m airflow_provider_distjob.runtime.ray.cluster_node [COMMAND...]``
"""

from __future__ import annotations

import importlib.metadata
import logging
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.frameworks.ray import DRIVER, HEAD, WORKER
from airflow_provider_distjob.runtime.agent.commands import library_folder
from airflow_provider_distjob.runtime.protocol import environment, exit_codes
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.protocol.plan import LEADER_WAIT_SECONDS, PATIENT_NODE_SECONDS, Plan
from airflow_provider_distjob.runtime.ray import local_cluster
from airflow_provider_distjob.runtime.ray.kuberay import PlaceholderJob
from airflow_provider_distjob.runtime.ray.node_process import NodeError, RayProcess, answers
from airflow_provider_distjob.runtime.ray.release import ReleaseServer, ReleaseWatch
from airflow_provider_distjob.sizing.ray_capacity import HEAD_MARK

_FIRST_WITH_TOKENS = (2, 52)
_LATE_NODE_SECONDS = 30
"""How long a job that has its fewest nodes waits for the others before it starts."""
_FAILED_STARTS = 3
_LOST = exit_codes.KILLED[0]
_POLL_SECONDS = 0.3


class ClusterNode:
    def __init__(self, plan: Plan, role_name: str) -> None:
        self._plan = plan
        self._role = plan.role(role_name)
        self._has_controller = any(role.name == HEAD for role in plan.roles)
        self._is_head = role_name == (HEAD if self._has_controller else DRIVER)
        self._head = self._head_address()
        self._folder = Path(os.environ[environment.SCRATCH])
        self._is_stopping = False
        self._driver: subprocess.Popen[bytes] | None = None
        self._driver_variables = local_cluster.prepare_environment(self._folder)
        self._prepare_environment()
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def serve(self) -> int:
        """Keep Ray running here for as long as there is a head."""
        has_joined, failed_starts = False, 0
        linger = float(os.environ.get(environment.SERVER_LINGER, PATIENT_NODE_SECONDS))
        # A controller removes its own pods.
        is_released = ReleaseWatch(*self._head).is_released if not self._has_controller else lambda: False
        while self._is_head or self._wait_for_head(linger if has_joined else LEADER_WAIT_SECONDS):
            ray = self._start_ray()
            if ray.wait_until_serving(lambda: self._is_stopping):
                say("This node has joined the Ray cluster.")
                self._note_started()
                has_joined, failed_starts = True, 0
                while ray.is_alive and not self._is_stopping and not is_released():
                    time.sleep(_POLL_SECONDS)
            else:
                failed_starts += 1
            if self._is_stopping:
                ray.drain(lambda: answers(*self._head))
            ray.kill()
            if self._is_stopping:
                break
            if is_released():
                return 0
            if self._is_head and has_joined:
                return _LOST
            if failed_starts >= _FAILED_STARTS:
                raise NodeError(f"Ray does not start on this node:\n{ray.last_lines}")
            say("Ray has stopped on this node, and is started again if the head is still there.")
        if self._is_stopping:
            return exit_codes.STOPPED
        if not has_joined:
            raise NodeError(f"The Ray head did not answer at {self._head[0]} within {LEADER_WAIT_SECONDS:g} s.")
        say("The Ray head is gone, so this node stops.")
        return exit_codes.OUT_OF_TIME

    def drive(self, argv: list[str]) -> int:
        workers, ray = ReleaseServer(self._head[1]), self._start_ray()
        try:
            if not ray.wait_until_serving(lambda: self._is_stopping) and not self._is_stopping:
                raise NodeError(f"Ray does not start on this node:\n{ray.last_lines}")
            address = f"{socket.gethostbyname(self._head[0])}:{self._head[1]}"
            placeholder = PlaceholderJob() if self._has_controller else None
            self._wait_for_workers(address, ray)
            code = self._run_driver(argv, address, ray) if not self._is_stopping and ray.is_alive else 1
            if self._is_stopping:
                return code
            if code and not (ray.is_serving and answers(*self._head)):
                say(f"The Ray head is lost.\n{ray.last_lines}")
                return _LOST
            if placeholder:
                placeholder.finish(has_succeeded=code == 0)
            if exit_codes.is_lost_node(code):
                # The backend would take this code for a lost node, and submit the job again.
                say(f"The driver was ended by signal {exit_codes.signal_of(code)}, or exited with code {code}.")
                return 1
            return code
        finally:
            workers.release_all()
            ray.kill()

    def _run_driver(self, argv: list[str], address: str, ray: RayProcess) -> int:
        env = {**os.environ, **self._driver_variables, "RAY_ADDRESS": address}
        self._note_started()
        self._driver = local_cluster.start_driver(argv, env)
        if not self._driver:
            return 127
        while self._driver.poll() is None:
            if not ray.is_alive:
                self._driver.kill()
            time.sleep(0.05)
        return self._driver.returncode

    def _wait_for_workers(self, address: str, process: RayProcess) -> None:
        """The driver should see the whole cluster, since programs size their work by it."""
        import ray

        wanted = self._plan.role(WORKER).replicas
        fewest = self._plan.definition.fewest_workers(self._plan.roles) or wanted
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        signal.signal(signal.SIGTERM, self._on_sigterm)  # Ray has replaced it.
        start_at, joined = math.inf, 0
        while joined < wanted and time.monotonic() < start_at and process.is_alive and not self._is_stopping:
            time.sleep(0.2)
            own = ray.get_runtime_context().get_node_id()
            alive = [one for one in ray.nodes() if one["Alive"] and one["NodeID"] != own]
            joined = len([one for one in alive if HEAD_MARK not in one["Resources"]])
            start_at = min(start_at, time.monotonic() + _LATE_NODE_SECONDS) if joined >= fewest else math.inf
        total = ray.cluster_resources()
        resources = f"{total.get('CPU', 0):g} CPUs and {total.get('GPU', 0):g} GPUs"
        say(f"Ray {ray.__version__} has {joined} of {wanted} worker node(s), with {resources}.")
        ray.shutdown()

    def _start_ray(self) -> RayProcess:
        settings = self._role.settings
        flags: dict[str, object] = {name[2:]: value for name, value in settings.items() if name.startswith("--")}
        if self._role.name != WORKER:
            flags.update({"num-cpus": 0, "num-gpus": 0})
        if not self._has_controller:
            flags["dashboard-agent-listen-port"] = 0  # Pods on the host's network may share a machine.
        if self._is_head:
            flags.update({"head": True, "port": self._head[1], "disable-usage-stats": True, "dashboard-host": LOOPBACK})
            # KubeRay asks the dashboard how the job has ended.
            if host := "0.0.0.0" if self._has_controller else os.environ.get(environment.RAY_DASHBOARD_HOST):
                flags.update({"include-dashboard": "true", "dashboard-host": host})
            elif "no_dashboard" in settings:
                flags["include-dashboard"] = "false"
        else:
            flags["address"] = f"{self._head[0]}:{self._head[1]}"
        return RayProcess(flags, self._folder / "ray-start.log")

    def _head_address(self) -> tuple[str, int]:
        host, port = self._plan.addresses[DRIVER][0]
        if self._is_head:
            return os.environ[environment.IP], port
        # KubeRay chooses the name of the head's Service.
        variable = "RAY_DASHBOARD_ADDRESS" if self._role.name == DRIVER else "RAY_ADDRESS"
        return host or os.environ[variable].rpartition("//")[2].rpartition(":")[0], port

    def _prepare_environment(self) -> None:
        os.environ[environment.RAY_NODE] = "1"
        os.environ["RAY_AUTH_MODE"] = "token"
        # From a file, the token is in no variable that a job might print.
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(Path(self._plan.library, "job-key"))
        os.environ.setdefault("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", f"{max(0, self._plan.grace_period - 2):g}")
        if "shares_cores" in self._role.settings:
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray then sets it for each task and actor.

    def _wait_for_head(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_stopping and time.monotonic() < deadline:
            if answers(*self._head):
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def _note_started(self) -> None:
        Path(os.environ[environment.STARTED_FILE]).touch()

    def _on_sigterm(self, *_: object) -> None:
        self._is_stopping = True
        if self._driver:
            self._driver.terminate()


def _check_ray() -> None:
    remedy = "Use an image that has Ray 2.52 or later, or add ray[default] to requirements."
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise NodeError(f"{sys.executable} has no Ray. {remedy}") from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_WITH_TOKENS:
        raise NodeError(f"Ray {version} has no token authentication, so any pod could run code on it. {remedy}")


def main(argv: list[str]) -> int:
    os.environ.pop(environment.INSIDE_RANK, None)
    plan = Plan.from_json(library_folder().with_name("plan.json").read_text())
    try:
        _check_ray()
        node = ClusterNode(plan, os.environ[environment.ROLE])
        return node.drive(argv) if argv else node.serve()
    except NodeError as error:
        say(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
