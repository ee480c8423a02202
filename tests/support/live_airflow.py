"""A whole Airflow on loopback: API server, scheduler, DAG processor and triggerer."""

import collections
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import httpx
import pendulum
import psutil
import pytest
import sqlalchemy

from tests.support.azure.certificates import authority_file
from tests.support.ports import free_port
from tests.support.postgres import postgres
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
PLANTED = f"planted-{secrets.token_hex(8)}"
# With -P the working directory is not searched, so PYTHONPATH can choose another release of this package.
_AIRFLOW = [sys.executable, "-P", "-m", "airflow"]
SERVICES = {
    "api-server": [],
    "dag-processor": [],
    # The log servers would listen on every interface.
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}
_SQLITE_WAIT = "?timeout=120"
"""How long each service but the API server waits for SQLite's lock. A service exits when it has waited in vain.

The API server can wait for the lock on its event loop, while the request that holds the lock needs that loop to commit.
Only its own timeout, the default of 5 seconds, ends that. So it must keep that one, and the others must outlast it.
"""
_LOOPBACK = """
import sys

if "scheduler" in sys.argv:
    # Its workers are forked from it, and each would spend seconds on these.
    import azure.ai.ml, azure.identity, kubernetes, kubernetes_asyncio

def name():
    return "127.0.0.1"
"""


class LiveAirflow:
    def __init__(self, home, database="postgresql", **overrides):
        """``overrides`` are settings, named as in CORE__PARALLELISM."""
        self.home, self.database = home, database
        self.services, self.stops = {}, collections.Counter()
        self._database = contextlib.ExitStack()
        self._writing = threading.Lock() if database == "sqlite" else contextlib.nullcontext()
        port, self.password = free_port(), secrets.token_hex(8)
        self.url = url = f"http://127.0.0.1:{port}"
        (home / "passwords.json").write_text(json.dumps(dict.fromkeys(["admin", "nobody"], self.password)))
        (home / "loopback.py").write_text(_LOOPBACK)
        (home / "dags").mkdir()
        for path in ("tests/live/dags/jobs.py", "dags_examples/train_digits.py", "dags_examples/resize_training.py"):
            shutil.copy(ROOT / path, home / "dags")
        settings = {
            "API__HOST": "127.0.0.1",
            "API__PORT": port,
            "API__BASE_URL": url,
            "API_AUTH__JWT_SECRET": secrets.token_hex(40),
            "CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
            "CORE__HOSTNAME_CALLABLE": "loopback.name",
            "CORE__DAGS_FOLDER": home / "dags",
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__PARALLELISM": 8,
            "CORE__TEST_CONNECTION": "Enabled",
            "CORE__MAX_ACTIVE_RUNS_PER_DAG": 64,
            "CORE__MAX_ACTIVE_TASKS_PER_DAG": 128,
            "CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,nobody:",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": home / "passwords.json",
            "LOGGING__WORKER_LOG_SERVER_PORT": free_port(),
            "LOGGING__TRIGGER_LOG_SERVER_PORT": free_port(),
            "DAG_PROCESSOR__PARSING_PROCESSES": 1,
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
            "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": 1,
            # So that a killed scheduler's tasks are soon tried again.
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": 40,
            "SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD": 20,
            "SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": 5,
            "WORKERS__MIN_HEARTBEAT_INTERVAL": 2,
            # Airflow fails a task whose worker gives up on a slow API server.
            "WORKERS__EXECUTION_API_TIMEOUT": 120,
            "TRIGGERER__JOB_HEARTBEAT_SEC": 1,
            "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": 25,
        }
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "AZURE"))},
            **{f"AIRFLOW__{name}": str(value) for name, value in {**settings, **overrides}.items()},
            "AIRFLOW_HOME": str(home),
            "AIRFLOW_VAR_PLANTED": PLANTED,
            "PYTHONPATH": str(home),
            "REQUESTS_CA_BUNDLE": authority_file(),
        }
        self.api = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def up(self):
        if self.database == "sqlite":
            url, options = f"sqlite:///{self.home}/airflow.db", {"timeout": 60}
        else:
            url, options = self._database.enter_context(postgres(self.home / "database")), {}
        self.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = url
        self.engine = sqlalchemy.create_engine(url, connect_args=options)
        self._database.callback(self.engine.dispose)
        self.command("db", "migrate")
        for name in SERVICES:
            self.start(name)

        def logs_in():
            assert not self.exits(), "\n".join(self.exits())
            return self.token_of("admin")

        token = eventually(logs_in, "the API server answers", timeout=180)
        self.api.headers["Authorization"] = f"Bearer {token}"
        self.until_api_answers()
        eventually(lambda: self.api.get("/api/v2/dags").json()["total_entries"] > 10, "the DAGs are parsed")
        assert not self.exits(), "\n".join(self.exits())

    def until_api_answers(self):
        def answers():
            with contextlib.suppress(httpx.TransportError):
                # The first request builds every version of the workers' API, and holds up all others meanwhile.
                return self.api.get("/execution/health", timeout=240).is_success

        eventually(answers, "the API server answers")

    def sql(self, text, **values):
        with self.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(text), values)
            return result.mappings().all() if result.returns_rows else result.rowcount

    def freeze(self, name):
        """A service and its workers hear of nothing more, until `stop` kills them."""
        service = self.services[name]
        for process in [service, *service.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.suspend()

    def command(self, *words):
        done = subprocess.run([*_AIRFLOW, *words], env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def dump(self):
        """Every row of every table."""
        with self.engine.connect() as connection:
            tables = sqlalchemy.inspect(connection).get_table_names()
            rows = [row for name in tables for row in connection.exec_driver_sql(f'SELECT * FROM "{name}"')]
        return b" ".join(
            bytes(one) if isinstance(one, memoryview) else str(one).encode() for row in rows for one in row
        )

    def said(self, name):
        return (self.home / f"{name}.log").read_text(errors="replace")

    def exits(self):
        """The last words of each service that has ended by itself."""
        ended = [name for name, service in list(self.services.items()) if service.poll() is not None]
        return [f"The {name} has exited:\n{self.said(name)[-1500:]}" for name in ended]

    def until_healthy(self, name):
        since = pendulum.now().add(seconds=2)

        def has_beaten():
            return (
                pendulum.parse(self.call("GET", "/monitor/health")[name][f"latest_{name}_heartbeat"] or "2000") > since
            )

        eventually(has_beaten, f"the {name} is up", timeout=180, longest_pause=2)

    def start(self, name):
        """A second of a kind is named as in "triggerer 2"."""
        kind, env = name.split()[0], dict(self.env)
        if self.database == "sqlite" and kind != "api-server":
            env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] += _SQLITE_WAIT
        with (self.home / f"{name}.log").open("ab" if name == kind else "wb") as log:
            self.services[name] = psutil.Popen(
                [*_AIRFLOW, kind, *SERVICES[kind]],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, name, how=signal.SIGKILL):
        service = self.services.pop(name)
        self.stops[name] += 1
        family = []
        # Unlike a bare id, a psutil.Process never stands for a later process with the same id.
        with contextlib.suppress(psutil.NoSuchProcess):
            family = service.children(recursive=True)
            service.send_signal(how)
        service.wait(60)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def down(self):
        for name in list(self.services):
            self.stop(name)
        self.api.close()
        self._database.close()

    def request(self, method, path, **body):
        """On SQLite, two requests that write can wait for each other until one fails, before it has done anything.

        So these go one at a time there, and one that has met a worker's request is sent again.
        """
        with self._writing:
            for _ in range(5):
                reply = self.api.request(method, f"/api/v2{path}", json=body or None)
                if (reply.status_code, self.database) != (500, "sqlite"):
                    break
                # Sent at once, it would block the server's event loop again before the other has committed.
                time.sleep(1)
        return reply

    def call(self, method, path, **body):
        reply = self.request(method, path, **body)
        assert reply.is_success, reply.text
        return reply.json()

    def add_connection(self, conn_id, connection):
        fields = {**connection, "extra": json.dumps(connection.get("extra", {}))}
        reply = self.request("POST", "/connections", connection_id=conn_id, **fields)
        assert reply.status_code in (201, 409), reply.text

    def trigger(self, dag_id, site, connection=None, **conf):
        run_id, connection = uuid.uuid4().hex, connection or site.connection
        conn_id = site.conn_id if connection is site.connection else f"other_{run_id}"
        self.add_connection(conn_id, connection)
        conf = {"conn_id": conn_id, "checkpoint_root": site.checkpoint_root, **conf}
        self.call("POST", f"/dags/{dag_id}/dagRuns", dag_run_id=run_id, logical_date=None, conf=conf)
        return LiveTask(self, dag_id, run_id, "job", conn_id)

    def token_of(self, user):
        with contextlib.suppress(httpx.TransportError):
            reply = self.api.post("/auth/token", json={"username": user, "password": self.password})
            return reply.json()["access_token"]


class LiveTask:
    def __init__(self, airflow, dag_id, run_id, task_id, conn_id=None):
        self._airflow, self._dag_id, self._task_id = airflow, dag_id, task_id
        self.run_id, self.conn_id = run_id, conn_id
        self._path = f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}"

    def beside(self, task_id):
        return LiveTask(self._airflow, self._dag_id, self.run_id, task_id)

    def details(self):
        """From the database, since tests ask often and Airflow's API is slow."""
        query = "SELECT * FROM task_instance WHERE run_id=:run AND task_id=:task ORDER BY try_number DESC"
        rows = self._airflow.sql(query, run=self.run_id, task=self._task_id)
        return rows[0] if rows else {"state": "deleted", "try_number": 0}

    def send_event(self, payload):
        """What the triggerer does with an event that has this task's trigger id. False if it is not deferred."""
        change = "state='scheduled', trigger_id=NULL, next_kwargs=:event"
        where = "run_id=:run AND task_id=:task AND state='deferred'"
        values = {"event": json.dumps({"event": payload}), "run": self.run_id, "task": self._task_id}
        return bool(self._airflow.sql(f"UPDATE task_instance SET {change} WHERE {where}", **values))

    def reaches(self, state, try_number=1):
        def look():
            details = self.details()
            return details["state"] == state and details["try_number"] == try_number

        try:
            eventually(look, f"{self._task_id} is {state} in try {try_number}", timeout=180)
        except AssertionError as error:
            raise AssertionError(f"{error}. {self.story()}") from None

    def story(self):
        """For the message of a failed test, which outlives the logs."""
        now = self.details()
        lines = [f"It is {now['state']} in try {now['try_number']}."]
        for number in range(1, now["try_number"] + 1):
            lines += [f"Try {number}:", *self.log(number)[-30 if number == now["try_number"] else -5 :]]
        decision = rf"(?:Marking task as|Reset the following.*\n).*{self.run_id}"
        lines += ["The scheduler:", *re.findall(decision, self._airflow.said("scheduler"))]
        return "\n".join([*lines, *self._airflow.exits()])

    def xcom(self, key):
        return self._airflow.api.get(f"/api/v2{self._path}/xcomEntries/{key}").json().get("value")

    def log(self, try_number=1):
        """The lines of the worker's and the triggerers' log files, in the order of their times."""
        folder = self._airflow.home / f"logs/dag_id={self._dag_id}/run_id={self.run_id}/task_id={self._task_id}"
        files = folder.glob(f"attempt={try_number}.log*")
        # Two triggers of one try can overlap and write to one file. The later truncates it, so the earlier leaves
        # NUL bytes and broken lines.
        lines = [line.lstrip("\0") for file in files for line in file.read_text().splitlines()]
        entries = []
        for line in lines:
            with contextlib.suppress(json.JSONDecodeError):
                entries.append(json.loads(line))
        return [
            entry["event"] + "".join(f" {error['exc_value']}" for error in entry.get("error_detail") or [])
            for entry in sorted(entries, key=lambda entry: entry["timestamp"])
        ]

    def clear(self):
        if self.details()["state"] in ("success", "failed"):
            # A clear that comes as the scheduler ends the run is never scheduled.
            run = f"/dags/{self._dag_id}/dagRuns/{self.run_id}"
            eventually(lambda: self._airflow.call("GET", run)["end_date"], "its run ends")
        body = {"dag_run_id": self.run_id, "task_ids": [self._task_id], "dry_run": False, "only_failed": False}
        self._airflow.call("POST", f"/dags/{self._dag_id}/clearTaskInstances", **body)

    def mark(self, state):
        self._airflow.call("PATCH", self._path, new_state=state)

    def fail_its_run(self):
        self._airflow.call("PATCH", f"/dags/{self._dag_id}/dagRuns/{self.run_id}", state="failed")

    def delete_its_run(self):
        self._airflow.request("DELETE", f"/dags/{self._dag_id}/dagRuns/{self.run_id}").raise_for_status()

    def signal_worker(self, number):
        workers = {one.pid: one for one in self._airflow.services["scheduler"].children(recursive=True)}
        workers[self.details()["pid"]].send_signal(number)


@contextlib.contextmanager
def running_airflow(home, **options):
    live = LiveAirflow(home, **options)
    try:
        live.up()
        yield live
    finally:
        live.down()


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    with running_airflow(tmp_path_factory.mktemp("airflow")) as live:
        yield live
