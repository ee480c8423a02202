"""A real Ray cluster of several nodes with logical GPUs, on loopback.

The cluster belongs to a separate process, which runs ray_holder.py and reads commands from its standard input. It has
the Ray of the Python in DISTJOB_TEST_RAY_PYTHON, or else the tests' own.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
from tenacity import Retrying, stop_after_attempt

from tests.support.ports import free_port
from tests.support.sites import LocalSite, use
from tests.support.waiting import eventually

WORKER = {"num_cpus": 4, "num_gpus": 2}
_TRIES_TO_START_A_NODE = 3


class RayCluster:
    def __init__(self, port=None, token=None):
        from airflow_provider_distjob.runtime.ray.local_cluster import loopback_only_environment, quiet_environment

        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.port = port or free_port()
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        env.update(quiet_environment(self.folder))
        env.update(loopback_only_environment(), **({"RAY_AUTH_TOKEN": token} if token else {}))
        env.update(AUTOSCALER_METRIC_PORT=str(free_port()), DASHBOARD_METRIC_PORT=str(free_port()))
        self.python = os.environ.get("DISTJOB_TEST_RAY_PYTHON", sys.executable)
        env.update(
            PATH=f"{Path(self.python).parent}:{env['PATH']}",
            # Idle workers cost more than they save here, and a lost node should be noticed soon.
            RAY_enable_worker_prestart="0",
            RAY_health_check_initial_delay_ms="0",
            RAY_health_check_period_ms="1000",
            RAY_health_check_failure_threshold="8",
            RAY_memory_monitor_refresh_ms="0",
        )
        self.token, self.address = env["RAY_AUTH_TOKEN"], f"http://127.0.0.1:{self.port}"
        holder = Path(__file__).with_name("ray_holder.py")
        command = [self.python, "-P", holder, *map(str, [self.port, free_port(), _TRIES_TO_START_A_NODE])]
        self._holder = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        try:
            self._answer()
        except AssertionError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def add_node(self, variables=None, **resources):
        """``variables`` are set for that node's raylet, and so for its workers."""
        return self._order("add", resources, variables or {})

    def lose_node(self, node_id):
        self._order("lose", node_id)

    def drain_node(self, node_id):
        self._order("drain", node_id)

    def listed(self, kind):
        """Ray's own list of its "nodes" or "actors"."""
        return self.call("GET", f"/api/v0/{kind}?limit=10000")["data"]["result"]["result"]

    def call(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.address + path, data, {"Authorization": f"Bearer {self.token}"}, method=method
        )
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60))

    def close(self):
        family = psutil.Process(self._holder.pid).children(recursive=True)
        for process in [self._holder, *family]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._holder.communicate()
        psutil.wait_procs(family, timeout=10)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _order(self, *words):
        print(json.dumps(words), file=self._holder.stdin, flush=True)
        return self._answer()

    def _answer(self):
        for line in self._holder.stdout:
            if line.startswith("answer "):
                return line.split()[1]
            assert not line.startswith("error "), line
        raise AssertionError("the process that holds the Ray cluster has ended")


class RaySite(LocalSite):
    def __init__(self, cluster, root):
        super().__init__(root)
        self.cluster = cluster
        self.conn_id = f"ray_{os.urandom(4).hex()}"
        self.connection = {"conn_type": "distjob_ray", "host": cluster.address, "password": cluster.token}
        self.checkpoint_root = str(root)
        self._earlier = {job["submission_id"] for job in cluster.call("GET", "/api/jobs/")}
        self._added_nodes, self._lost_nodes = set(), set()

    def add_node(self, **resources):
        """Adds a node that is removed after the test."""
        self._added_nodes.add(node_id := self.cluster.add_node(**resources))
        return node_id

    def lose_node(self, node_id):
        self._lost_nodes.add(node_id)
        self.cluster.lose_node(node_id)

    def ray_node_of(self, pid):
        actors = {actor["pid"]: actor["node_id"] for actor in self.cluster.listed("actors")}
        return next(actors[parent.pid] for parent in psutil.Process(pid).parents() if parent.pid in actors)

    def processes(self):
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                is_here = env.get("RAY_TMPDIR") == str(self.cluster.folder) and "DISTJOB_OWNER" in env
                if is_here and env["DISTJOB_JOB_ID"] not in self._earlier:
                    found[process] = env["DISTJOB_JOB_ID"]
        return found

    def little_room(self, monkeypatch):
        self.wait_for_gpus_in_use(0)
        return {"gpu_count": 2, "processes_per_node": 1}

    def wait_for_gpus_in_use(self, count):
        """Ray updates its figures only every few seconds."""

        def in_use():
            usage = self.cluster.call("GET", "/nodes?view=summary&nocache=1")["data"]["nodeLogicalResources"]
            figures = re.findall(r"(?m)^([\d.]+)/[\d.]+ GPU", "\n".join(usage.values()))
            return sum(map(float, figures)) if figures else None

        eventually(lambda: in_use() == count, f"Ray counts {count} GPUs in use")

    def upstream(self):
        return self.cluster.address, self.cluster.token, True

    def connection_through(self, url):
        return {**self.connection, "host": url}

    def record(self, name):
        return self.cluster.call("GET", f"/api/jobs/{name}")

    def submitted_jobs(self):
        """The names of the Ray jobs that have been submitted during this test."""
        return {job["submission_id"] for job in self.cluster.call("GET", "/api/jobs/")} - self._earlier

    def kill_driver(self, name):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_driver = process.cmdline()[-1:] == ["airflow_provider_distjob.runtime.ray.supervisor"]
                if is_driver and name in process.environ()["RAY_JOB_CONFIG_JSON_ENV_VAR"]:
                    process.kill()

    def stop_from_outside(self, name):
        self.cluster.call("POST", f"/api/jobs/{name}/stop")

    def delete_from_outside(self, name):
        self.stop_from_outside(name)
        eventually(lambda: self.record(name)["status"] == "STOPPED", "it stops")
        self.cluster.call("DELETE", f"/api/jobs/{name}")

    def clear_away(self):
        with contextlib.suppress(urllib.error.URLError):
            for job in self.cluster.call("GET", "/api/jobs/"):
                if job["submission_id"] and job["status"] in ("PENDING", "RUNNING"):
                    self.stop_from_outside(job["submission_id"])
        super().clear_away()

    def remove_added_nodes(self):
        def alive():
            return {node["node_id"] for node in self.cluster.listed("nodes") if node["state"] == "ALIVE"}

        for node_id in self._added_nodes - self._lost_nodes:
            self.lose_node(node_id)
        # Until Ray notices, the next test would count these nodes and could be placed on them.
        if self._added_nodes:
            eventually(lambda: not alive() & self._added_nodes, "Ray notices that the nodes are gone")


@pytest.fixture(scope="session")
def ray_cluster():
    # The head, too, gives up if it is slow to start, as when other tests already keep the machine busy.
    start = Retrying(stop=stop_after_attempt(_TRIES_TO_START_A_NODE), reraise=True)
    with contextlib.closing(start(RayCluster)) as cluster:
        for _ in range(2):
            cluster.add_node(**WORKER)
        yield cluster


@pytest.fixture
def ray_site(ray_cluster, tmp_path_factory, monkeypatch):
    site = RaySite(ray_cluster, tmp_path_factory.mktemp("checkpoints"))
    yield from use(site, monkeypatch)
    site.remove_added_nodes()
