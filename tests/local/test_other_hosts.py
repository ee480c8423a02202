"""A local job, seen from a machine that has another name and none of its files."""

import socket

import pytest

from airflow_provider_distjob.backends.local import backend
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.triggers import JobTrigger


def move(patch, tmp_path):
    patch.setattr(socket, "gethostname", lambda: "elsewhere")
    patch.setattr(backend, "_root_of", lambda ref: backend.RootFolder(tmp_path / "another-disk"))


def test_a_triggerer_on_another_host_says_so_and_the_worker_waits_instead(local_site, run, monkeypatch, tmp_path):
    original = JobTrigger.run

    async def run_elsewhere(trigger):
        with pytest.MonkeyPatch.context() as patch:
            move(patch, tmp_path)
            event = await anext(original(trigger))
        yield event

    monkeypatch.setattr(JobTrigger, "run", run_elsewhere)
    local_site.task(command="sleep 1; echo done", deferrable=True)
    outcome = run()
    assert outcome.logged(f"was started on the host {socket.gethostname()}, and this is elsewhere")
    assert outcome.value() is None
    assert outcome.printed("rank 0") == ["done"]


def test_a_triggerer_with_the_same_name_and_another_disk_does_not_call_the_job_gone(
    local_site, run, monkeypatch, tmp_path
):
    original = JobTrigger.run

    async def run_in_another_container(trigger):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "_root_of", lambda ref: backend.RootFolder(tmp_path / "another-disk"))
            event = await anext(original(trigger))
        yield event

    monkeypatch.setattr(JobTrigger, "run", run_in_another_container)
    local_site.task(command="sleep 1", deferrable=True)
    assert run().value() is None


def test_a_retry_on_another_host_says_so_and_starts_no_second_job(local_site, run, monkeypatch, tmp_path):
    async def lose_the_worker(*_):
        move(monkeypatch, tmp_path)
        raise RuntimeError("the worker is lost")

    monkeypatch.setattr("airflow_provider_distjob.lifecycle.submission.runner.follow", lose_the_worker)
    local_site.task(command="sleep 600", retries=1)
    assert "and this is elsewhere" in run().failure(BackendError)
    assert len(local_site.live_jobs()) == 1
    assert not (tmp_path / "another-disk").exists()


def test_a_laptop_that_changes_its_name_keeps_its_job(local_site, monkeypatch):
    ref = local_site.hook.submit(local_site.described(command="sleep 1"))
    monkeypatch.setattr(socket, "gethostname", lambda: "on-another-network")
    assert local_site.hook.wait(ref) is None
