"""A backend that is installed from another package, and found by its entry point."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_provider_distjob.backends.testing import BackendConformance
from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from airflow_provider_distjob.hooks import DistJobHook
from airflow_provider_distjob.operators import DistributedTrainingOperator

pytestmark = pytest.mark.system  # Building the package needs a package index.


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target, source = tmp_path_factory.mktemp("site-packages"), Path(__file__).with_name("example_backend")
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", target, source], check=True)
    return target


@pytest.fixture
def shell_connection(installed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    extra = {"folder": str(tmp_path / "jobs")}
    monkeypatch.setenv("AIRFLOW_CONN_SHELL", json.dumps({"conn_type": "distjob_shell", "extra": extra}))
    return {"conn_type": "distjob_shell", **extra}


class TestShellBackend(BackendConformance):
    @pytest.fixture
    def connection(self, shell_connection):
        return shell_connection

    def test_the_suite_fails_a_backend_that_runs_a_job_again(self, jobs, monkeypatch):
        module = importlib.import_module("distjob_shell")
        start = module._start

        def start_again(request):
            folder = module._folder(request.submission.ref)
            if (folder / "worker-0.exit").exists():
                folder.rename(folder.with_name(f"old-{len(jobs.submitted)}"))
            start(request)

        monkeypatch.setattr(module, "_start", start_again)
        with pytest.raises(AssertionError):
            self.test_a_repeated_submit_starts_no_second_job(jobs)


def test_a_task_runs_on_it_with_logs_and_blame(shell_connection, run, deferrable):
    command = 'echo "I am $RANK"; [ "$RANK" = 0 ] && sleep 600; sleep 1; exit 7'
    DistributedTrainingOperator(task_id="job", conn_id="shell", command=command, num_nodes=2, deferrable=deferrable)
    outcome = run()
    assert "rank 1 (worker-1) failed first, exit code 7" in outcome.failure(JobFailedError)
    assert (outcome.printed("rank 0")[0], outcome.xcom("job_ref")["backend"]) == ("I am 0", "shell")


def test_what_it_does_not_declare_is_refused_by_name(shell_connection):
    hook = DistJobHook("shell")
    assert hook.test_connection() == (True, "Reached a shell, which has 0 job(s).")
    with pytest.raises(InvalidJobError, match="on a shell: this mpi job cannot run here, since it needs a launcher"):
        hook.submit({"kind": "mpi", "command": "true"})
    with pytest.raises(InvalidJobError, match="a shell does not say what is free"):
        hook.submit({"kind": "pytorch", "command": "true", "num_nodes": "auto"})
    ref = hook.submit({"kind": "pytorch", "command": "true", "max_workers": 2})
    with pytest.raises(InvalidJobError, match="a shell cannot change a running job"):
        hook.scale(ref, by=1)
    assert hook.wait(ref) is None


def test_without_its_package_the_connection_type_is_unknown(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SHELL", json.dumps({"conn_type": "distjob_shell"}))
    assert "of type 'distjob_shell', on which this release cannot run" in DistJobHook("shell").test_connection()[1]
