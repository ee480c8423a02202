"""What a launcher reports of the ranks that it starts."""

import os
import signal
import subprocess

import pytest

from airflow_provider_distjob.runtime.ranks import launcher_hooks
from tests.support.waiting import eventually


@pytest.fixture
def sent(monkeypatch):
    messages = []
    monkeypatch.setattr(launcher_hooks.api, "send", lambda kind, **body: messages.append((kind, body)))
    return messages


def start_rank(rank, command):
    return subprocess.Popen(["sh", "-c", command], env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)})


def test_a_killed_rank_is_reported_although_the_launcher_never_looks_at_it(sent):
    with launcher_hooks._reporting_failed_ranks():
        killed = start_rank(1, "kill -KILL $$")
        eventually(lambda: sent, "the kill is reported", timeout=20)
    assert sent == [("rank_failed", {"rank": 1, "code": -signal.SIGKILL})]
    os.kill(killed.pid, signal.SIGTERM)  # It is not reaped, so the launcher can still signal it.
    assert killed.poll() == -signal.SIGKILL


@pytest.mark.parametrize("has_waitid", [True, False])
def test_only_failures_are_reported_and_all_before_the_launcher_ends(sent, monkeypatch, has_waitid):
    if not has_waitid:
        monkeypatch.delattr(os, "waitid", raising=False)
    with launcher_hooks._reporting_failed_ranks():
        ranks = [start_rank(rank, command) for rank, command in enumerate(["exit 0", "kill -TERM $$", "exit 3"])]
        assert [rank.wait() for rank in ranks] == [0, -signal.SIGTERM, 3]
    assert sent == [("rank_failed", {"rank": 2, "code": 3})]


def test_a_failure_is_reported_before_the_restart_that_cancels_it(sent):
    with launcher_hooks._reporting_failed_ranks():
        start_rank(0, "exit 3").wait()
        start_rank(0, "exit 0").wait()
    assert [kind for kind, _ in sent] == ["rank_failed", "halted"]
