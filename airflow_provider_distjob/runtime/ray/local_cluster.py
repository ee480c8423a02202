"""Runs a command as a Ray driver. Where there is no cluster it starts one of its own, which ends with the command.

Usage: ``python -m airflow_provider_distjob.runtime.ray.local_cluster COMMAND...``
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from airflow_provider_distjob.frameworks.ray import CPUS_VARIABLE, RUNTIME_ENV_VARIABLE
from airflow_provider_distjob.runtime.protocol import environment


def loopback_only_environment() -> dict[str, str]:
    """Makes Ray listen only on loopback, behind a new token."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def quiet_environment(folder: Path) -> dict[str, str]:
    """By default Ray contacts a cloud's metadata service and a usage server."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    # The dashboard asks for the cloud's metadata unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


def prepare_environment(folder: Path) -> dict[str, str]:
    """Set this process's variables for a Ray that it starts. Returns those that the driver must get back."""
    real_home = os.path.expanduser("~")
    # Ray's own Python processes must not take themselves for the job's rank.
    rank = {name: os.environ.pop(name) for name in ("RANK", environment.RANK) if name in os.environ}
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(quiet_environment(folder), **{environment.REAL_HOME: real_home})
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    # Ray lowers its workers' priority to protect a cluster's services. A job's ranks run at the usual one.
    os.environ.setdefault("RAY_worker_niceness", "0")
    for_driver = {"HOME": real_home, **rank}
    if given := os.environ.pop(RUNTIME_ENV_VARIABLE, None):
        for_driver[environment.RAY_JOB_CONFIG] = json.dumps({"runtime_env": json.loads(given), "metadata": {}})
    return for_driver


def main(argv: list[str]) -> int:
    os.environ.pop(environment.INSIDE_RANK, None)
    if environment.ON_RAY in os.environ:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(argv[0], argv)
    # The path must be short, since Ray puts Unix sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        for_driver = prepare_environment(Path(folder))
        os.environ.update(loopback_only_environment())
        import ray

        cpus = int(os.environ[CPUS_VARIABLE]) if CPUS_VARIABLE in os.environ else None
        ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        try:
            return _run(argv, {**os.environ, **for_driver, "RAY_ADDRESS": ray.get_runtime_context().gcs_address})
        finally:
            ray.shutdown()


def start_driver(argv: list[str], env: dict[str, str]) -> subprocess.Popen[bytes] | None:
    """If the command cannot be started, prints why and returns None."""
    try:
        return subprocess.Popen(argv, env=env)
    except OSError as error:
        print(f"Cannot start {argv[0]!r}: {error.strerror}.", file=sys.stderr)
        return None


def _run(argv: list[str], env: dict[str, str]) -> int:
    if not (driver := start_driver(argv, env)):
        return 127
    signal.signal(signal.SIGTERM, lambda *_: driver.terminate())
    code = driver.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
