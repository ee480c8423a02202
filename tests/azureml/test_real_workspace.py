"""Opt-in, and it costs money: see docs/azureml.md."""

import os

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.hooks import DistJobHook

pytestmark = [pytest.mark.azureml, pytest.mark.extended]

CONN_ID = "real_workspace"


@pytest.mark.timeout(7200)
def test_two_nodes_train_and_a_second_job_is_cancelled(run, monkeypatch):
    monkeypatch.setenv(f"AIRFLOW_CONN_{CONN_ID.upper()}", os.environ["DISTJOB_TEST_AZURE_CONNECTION"])
    described = {"kind": "pytorch", "image": os.environ["DISTJOB_TEST_AZURE_IMAGE"], "active_deadline_seconds": 3000}

    @task.distributed_job(conn_id=CONN_ID, job=described, num_nodes=2, deferrable=True)
    def job():
        import torch

        torch.distributed.init_process_group("gloo")
        total = torch.tensor(10 ** runtime.rank())
        torch.distributed.all_reduce(total)
        (runtime.checkpoint_dir() / f"rank-{runtime.rank()}").write_text("saved")
        print("hello")
        return total

    job()
    outcome = run()
    assert outcome.value() == 11
    assert "hello" in outcome.printed("rank 1")

    hook = DistJobHook(CONN_ID)
    ref = hook.submit({**described, "command": "sleep 600"})
    assert hook.cancel(ref, "the test is over").reason == "the test is over"
    assert hook.find(ref.name) == ref
