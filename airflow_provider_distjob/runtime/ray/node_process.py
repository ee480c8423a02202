"""Runs ``ray start`` on one node of a cluster that belongs to a job."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from airflow_provider_distjob.runtime.protocol import environment, sockets

_CONNECT_SECONDS = 3
_LAST_LINES = 25


class NodeError(Exception):
    """The node cannot do its part. The message is for the job's log."""


def answers(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), sockets.connect(host, port, _CONNECT_SECONDS):
        return True
    return False


class RayProcess:
    def __init__(self, flags: Mapping[str, object], log: Path) -> None:
        with sockets.listen("", 0) as unused:
            self._port = unused.getsockname()[1]
        flags = {**flags, "node-ip-address": os.environ[environment.IP], "node-manager-port": self._port}
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
        self._log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *words],
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_serving(self) -> bool:
        return self.is_alive and answers(os.environ[environment.IP], self._port)

    @property
    def last_lines(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-_LAST_LINES:])

    def wait_until_serving(self, should_stop: Callable[[], bool]) -> bool:
        while self.is_alive and not should_stop():
            if self.is_serving:
                return True
            time.sleep(0.1)
        return False

    def drain(self, is_worth_waiting: Callable[[], bool]) -> None:
        """On SIGTERM, Ray lets the cluster know, and gives the node's tasks and actors time to finish."""
        self._process.terminate()
        while self.is_alive and is_worth_waiting():
            time.sleep(0.5)

    def kill(self) -> None:
        """Ray's services are in the process group that this object made, and its workers end with them."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
