"""A whole Airflow on loopback: API server, scheduler, DAG processor and triggerer."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.azure.certificates import authority_file
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
SERVICES = {
    "api-server": [],
    "dag-processor": [],
    # The log servers would listen on every interface.
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class LiveAirflow:
    def __init__(self, home):
        self.home = home
        self.services = {}
        port, self._password = free_port(), secrets.token_hex(8)
        url = f"http://127.0.0.1:{port}"
        (home / "passwords.json").write_text(json.dumps({"admin": self._password}))
        (home / "loopback.py").write_text("def name():\n    return '127.0.0.1'\n")
        settings = {
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": url,
            "API_AUTH__JWT_SECRET": secrets.token_hex(40),
            "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
            "CORE__HOSTNAME_CALLABLE": "loopback.name",
            "CORE__DAGS_FOLDER": ROOT / "tests/live/dags",
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__PARALLELISM": 3,
            "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": home / "passwords.json",
            "LOGGING__WORKER_LOG_SERVER_PORT": free_port(),
            "LOGGING__TRIGGER_LOG_SERVER_PORT": free_port(),
            "DAG_PROCESSOR__PARSING_PROCESSES": 1,
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 0.2,
            "WORKERS__MIN_HEARTBEAT_INTERVAL": 1,
            "TRIGGERER__JOB_HEARTBEAT_SEC": 1,
            "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": 10,
        }
        self._env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")},
            **{f"AIRFLOW__{name}": str(value) for name, value in settings.items()},
            "AIRFLOW_HOME": str(home),
            "PYTHONPATH": str(home),
            "REQUESTS_CA_BUNDLE": authority_file(),
        }
        self.api = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def up(self):
        subprocess.run(
            [sys.executable, "-m", "airflow", "db", "migrate"], env=self._env, check=True, capture_output=True
        )
        for name in SERVICES:
            self.start(name)
        token = eventually(self._log_in, "the API server answers", timeout=180)
        self.api.headers["Authorization"] = f"Bearer {token}"
        eventually(lambda: self.api.get("/api/v2/dags").json()["total_entries"], "the DAGs are parsed")

    def start(self, name):
        """A second of a kind is named as in "triggerer 2"."""
        kind = name.split()[0]
        with (self.home / f"{name}.log").open("ab") as log:
            self.services[name] = subprocess.Popen(
                [sys.executable, "-m", "airflow", kind, *SERVICES[kind]],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, name, how=signal.SIGKILL):
        service = self.services.pop(name)
        family = psutil.Process(service.pid).children(recursive=True)
        service.send_signal(how)
        service.wait(60)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def down(self):
        for name in list(self.services):
            self.stop(name)
        self.api.close()

    def call(self, method, path, **body):
        reply = self.api.request(method, f"/api/v2{path}", json=body or None)
        assert reply.is_success, reply.text
        return reply.json()

    def trigger(self, dag_id, site, **conf):
        connection = {**site.connection, "extra": json.dumps(site.connection.get("extra", {}))}
        self.call("POST", "/connections", connection_id=site.conn_id, **connection)
        run_id = uuid.uuid4().hex
        conf = {"conn_id": site.conn_id, "checkpoint_root": site.checkpoint_root, **conf}
        self.call("POST", f"/dags/{dag_id}/dagRuns", dag_run_id=run_id, logical_date=None, conf=conf)
        return LiveTask(self, dag_id, run_id, "job")

    def _log_in(self):
        with contextlib.suppress(httpx.TransportError):
            reply = self.api.post("/auth/token", json={"username": "admin", "password": self._password})
            return reply.json()["access_token"]


class LiveTask:
    def __init__(self, airflow, dag_id, run_id, task_id):
        self._airflow, self._dag_id, self._run_id, self._task_id = airflow, dag_id, run_id, task_id
        self._path = f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}"

    def beside(self, task_id):
        return LiveTask(self._airflow, self._dag_id, self._run_id, task_id)

    def details(self):
        return self._airflow.call("GET", self._path)

    def reaches(self, state, try_number=1):
        def look():
            details = self.details()
            return details["state"] == state and details["try_number"] == try_number

        eventually(look, f"{self._task_id} is {state} in try {try_number}", timeout=120)

    def xcom(self, key):
        return self._airflow.api.get(f"/api/v2{self._path}/xcomEntries/{key}").json().get("value")

    def log(self, try_number=1):
        """The lines of the worker's and the triggerers' log files, in the order of their times."""
        folder = self._airflow.home / f"logs/dag_id={self._dag_id}/run_id={self._run_id}/task_id={self._task_id}"
        files = folder.glob(f"attempt={try_number}.log*")
        entries = [json.loads(line) for file in files for line in file.read_text().splitlines(True) if line[-1] == "\n"]
        return [
            entry["event"] + "".join(f" {error['exc_value']}" for error in entry.get("error_detail") or [])
            for entry in sorted(entries, key=lambda entry: entry["timestamp"])
        ]

    def clear(self):
        body = {"dag_run_id": self._run_id, "task_ids": [self._task_id], "dry_run": False, "only_failed": False}
        self._airflow.call("POST", f"/dags/{self._dag_id}/clearTaskInstances", **body)

    def mark(self, state):
        self._airflow.call("PATCH", self._path, new_state=state)

    def signal_worker(self, number):
        os.kill(self.details()["pid"], number)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    live = LiveAirflow(tmp_path_factory.mktemp("airflow"))
    try:
        live.up()
        yield live
    finally:
        live.down()
