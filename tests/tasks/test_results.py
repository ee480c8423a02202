"""A job's result is that of its last run, and a job that has succeeded never runs again for it."""

import shutil
from pathlib import Path

import pytest

from airflow_provider_distjob.backends.local import backend
from airflow_provider_distjob.exceptions import JobFailedError
from tests.support.resizing import Elastic, resize, the_only_job
from tests.support.sites import in_background, script
from tests.support.waiting import eventually

LARGE = """
    from airflow_provider_distjob import runtime
    with (runtime.checkpoint_dir() / "runs").open("a") as runs:
        runs.write("x")
    runtime.set_result("y" * 100_000)
"""
ONLY_AT_FIRST = """
    import os, pathlib, time
    from airflow_provider_distjob import runtime
    if runtime.world_size() == 1:
        runtime.set_result("from before the resize")
        pathlib.Path(os.environ["BOARD"], "starts").write_text("1")
    while not pathlib.Path(os.environ["BOARD"], "finish").exists():
        time.sleep(0.1)
"""


@pytest.fixture
def dies_after_the_release(monkeypatch):
    """The backend deletes the job, as Kubernetes does with clean_pod_policy All."""
    releases = []

    class DeletingBackend(backend.LocalBackend):
        async def release(self, ref):
            shutil.rmtree(Path(ref.location["root"], "jobs", ref.submission), ignore_errors=True)
            releases.append(ref)
            if len(releases) == 1:
                raise RuntimeError("the worker dies")

    monkeypatch.setattr(backend, "LocalBackend", DeletingBackend)


def runs(site):
    return "".join(path.read_text() for path in site.root.rglob("runs"))


@pytest.mark.usefixtures("dies_after_the_release")
def test_a_large_result_outlives_its_job_and_its_worker(local_site, run):
    local_site.task(command=script(LARGE), retries=1)
    outcome = run()
    assert (outcome.value(), outcome.tries["job", -1], runs(local_site)) == ("y" * 100_000, 2, "x")


@pytest.mark.usefixtures("dies_after_the_release")
def test_a_job_whose_large_result_has_expired_is_not_run_again(local_site, run):
    local_site.task(
        command=script(LARGE),
        retries=1,
        pre_execute=lambda context: context["task_state_store"].delete("distjob_result"),
    )
    assert "has succeeded, but its result can no longer be read" in run().failure(JobFailedError)
    assert runs(local_site) == "x"


@pytest.mark.parametrize("log_ranks", [None, []], ids=["log is read", "log is searched"])
def test_a_result_from_before_a_resize_does_not_count(local_site, run, log_ranks):
    job = Elastic(local_site, command=script(ONLY_AT_FIRST))

    def grow_and_finish():
        eventually(job.starts, "the result is set")
        resize(the_only_job(local_site), by=1)
        (job.board / "finish").touch()

    local_site.task(job={"worker_count": 1, **job.options}, log_ranks=log_ranks)
    resizing = in_background(grow_and_finish)
    assert (run().value(), resizing.result()) == (None, None)
