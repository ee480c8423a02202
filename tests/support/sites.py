"""The places where the conformance suite runs. A backend joins it by adding a `<name>_site` fixture to SITES."""

import abc
import contextlib
import glob
import json
import os
import shutil
import subprocess
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import eventually

SITES = ["local", "kubernetes", "ray", "azure"]
FRAMEWORKS = Path(__file__).parents[2] / ".frameworks"


class Site(abc.ABC):
    """What it says of jobs comes from the system that runs them, never from the provider."""

    conn_id: str
    connection: dict
    job: dict
    """Options that every job needs here."""
    checkpoint_root: str | None = None
    clean_up_seconds = 30

    def task(self, task_id="job", job=None, **arguments):
        from airflow_provider_distjob.operators import DistributedTrainingOperator

        return DistributedTrainingOperator(task_id=task_id, **self.arguments(job, **arguments))

    def arguments(self, job=None, **arguments):
        here = {"conn_id": self.conn_id, "checkpoint_root": self.checkpoint_root, "grace_period": 5}
        return {**here, "job": self.described(**job or {}), **arguments}

    def described(self, **options):
        return {"kind": "pytorch", **self.job, **options}

    @property
    def hook(self):
        from airflow_provider_distjob.hooks import DistJobHook

        return DistJobHook(self.conn_id)

    @abc.abstractmethod
    def live_jobs(self) -> set[str]:
        """The names of the jobs that have a process."""

    @abc.abstractmethod
    def stop_from_outside(self, name): ...

    @abc.abstractmethod
    def delete_from_outside(self, name): ...

    def reaching_loopback(self):
        """A context in which jobs can reach the test's own servers, and have no shared volume."""
        return contextlib.nullcontext()

    def kill_node(self, ref, *entries):
        """Kill all processes of each node. An entry has the node's number as `node`."""
        agents = [self.agent(ref, entry) for entry in entries]
        for process in [one for agent in agents for one in (agent, *agent.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def give_notice(self, ref, entry):
        self.agent(ref, entry).terminate()

    def agent(self, ref, entry):
        """The job's id is random, so this finds only a process that the test has had started."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                is_agent = "python" in process.name() and any(word.endswith("agent.main") for word in words)
                is_ours = is_agent and process.environ().get("DISTJOB_JOB_ID") == ref.submission
                if is_ours and f"worker-{entry['node']}" in words:
                    return process
        return cannot_run("the job's nodes are not on this machine")

    def has_started(self, name):
        """Whether every node of a live job has."""
        return True

    @abc.abstractmethod
    def clear_away(self): ...


class LocalSite(Site):
    def __init__(self, root):
        self.root = root
        self.conn_id = f"local_{os.urandom(4).hex()}"
        self.connection = {"conn_type": "distjob_local", "extra": {"root": str(root)}}
        self.job = {}

    def processes(self):
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                if env.get("DISTJOB_READY_DIR", "").startswith(f"{self.root}/"):
                    found[process] = env["DISTJOB_JOB_ID"]
        return found

    def process(self, pid):
        """The process of that id, which must be one of this site's jobs'."""
        return {one.pid: one for one in self.processes()}[pid]

    def live_jobs(self):
        return {name for process, name in self.processes().items() if not self._is_leaving(process, name)}

    def _is_leaving(self, process, name):
        """A supervisor writes the verdict, so it is the one process that outlives its job, by a moment."""
        with contextlib.suppress(OSError):
            saved = self.saved_status(name)
            return process.pid == saved["pid"] and "finished_at" in saved
        return False

    def shared_folder(self):
        """A new folder, as the test and as a job see it."""
        folder = tempfile.mkdtemp(dir=self.root.parent)
        return Path(folder), folder

    def little_room(self, monkeypatch):
        """Gives the options of a worker of which exactly two fit."""
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")
        return {"gpu_count": 2, "processes_per_node": 1}

    def saved_status(self, name):
        return json.loads((self.root / "jobs" / name / "status.json").read_text())

    def stop_from_outside(self, name):
        self.process(self.saved_status(name)["pid"]).terminate()

    def delete_from_outside(self, name):
        # The job may write a file while its folder is being emptied.
        while (folder := self.root / "jobs" / name).exists():
            shutil.rmtree(folder, ignore_errors=True)

    def clear_away(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def use(site, monkeypatch):
    monkeypatch.setenv(f"AIRFLOW_CONN_{site.conn_id.upper()}", json.dumps(site.connection))
    yield site
    site.clear_away()


@pytest.fixture
def local_site(tmp_path_factory, monkeypatch):
    yield from use(LocalSite(tmp_path_factory.mktemp("jobs")), monkeypatch)


@pytest.fixture
def other_local_site(tmp_path_factory, monkeypatch):
    yield from use(LocalSite(tmp_path_factory.mktemp("other-jobs")), monkeypatch)


@pytest.fixture(params=SITES)
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def connected_site(site):
    with site.reaching_loopback():
        yield site


@pytest.fixture(params=[False, True], ids=["waiting", "deferred"])
def deferrable(request):
    return request.param


def assert_nothing_left(site):
    eventually(lambda: not site.live_jobs(), "the job's processes end", timeout=site.clean_up_seconds)


def when_running(site, action):
    """Call `action(name)` from another thread, once the site's one job has had time to start its ranks."""

    def wait_and_act():
        (name,) = eventually(site.live_jobs, "a job starts")
        eventually(lambda: site.has_started(name), "all of its nodes start")
        time.sleep(2)
        return action(name)

    return in_background(wait_and_act)


def beside_the_job(site, action):
    """Call `action` from another thread. If it raises, the site's jobs are stopped, so that the test does not hang."""

    def act():
        try:
            return action()
        except BaseException:
            site.clear_away()
            raise

    return in_background(act)


def in_background(action):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(action)
    pool.shutdown(wait=False)
    return future


def script(source):
    """A command that runs Python source."""
    return ["python", "-c", textwrap.dedent(source)]


def oldest_python():
    """Python 3.9, the oldest that jobs may use, with neither Airflow nor this package."""
    pyenv = glob.glob(os.path.expanduser("~/.pyenv/versions/3.9*/bin/python"))
    for candidate in filter(None, [os.environ.get("DISTJOB_TEST_PYTHON39"), *pyenv, shutil.which("python3.9")]):
        if subprocess.run([candidate, "-V"], capture_output=True, text=True).stdout.startswith("Python 3.9"):
            return candidate
    return cannot_run("no Python 3.9 was found: set DISTJOB_TEST_PYTHON39")


def cannot_run(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
