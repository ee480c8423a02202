"""The helper processes of a local job: fetching its code before the nodes start, and TensorBoard."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.agent.process_tree import owner_mark
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import JobFolder
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.protocol.redaction import Redactor


class Sidecars:
    """These processes carry the job's owner mark, so they are stopped with it."""

    def __init__(self, folder: JobFolder, plan: Plan, env: Mapping[str, str]) -> None:
        self._folder = folder
        self._first_log = folder.log(plan.replicas[0].name)
        self._env = {**os.environ, **env, environment.OWNER: owner_mark(plan.nonce, "sidecars")}
        self._sync: subprocess.Popen[bytes] | None = None

    def fetch_code(self, argv: Sequence[str]) -> None:
        self._sync = self._start("sync", argv)

    def has_code(self) -> bool:
        """Whether the code has been fetched. Raises ``OSError`` if the fetch has failed."""
        if self._sync is None or self._sync.poll() is None:
            return self._sync is None
        redact = Redactor(self._env[name] for name in self._env[environment.SECRET_NAMES].split())
        output = redact(self._folder.log("sync").read_text(errors="replace"))[-2000:].strip()
        if self._sync.returncode:
            raise OSError(f"sync_source could not be fetched.\n{output}")
        self._first_log.write_text("".join(f"(sync) {line}\n" for line in output.splitlines() if line))
        return True

    def serve_tensorboard(self, argv: Sequence[str], port: int) -> str:
        self._start("tensorboard", [*argv, "--host", LOOPBACK, "--port", str(port)])
        return f"http://{LOOPBACK}:{port}/"

    def _start(self, name: str, argv: Sequence[str]) -> subprocess.Popen[bytes]:
        with self._folder.log(name).open("ab") as log:
            return subprocess.Popen(argv, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
