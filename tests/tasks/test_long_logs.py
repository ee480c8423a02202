"""A job ends while its log is still far behind."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from airflow.sdk import task

from airflow_provider_distjob._airflow import log_channel, sdk
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.hooks import DistJobHook
from airflow_provider_distjob.lifecycle.watch import watcher
from airflow_provider_distjob.operators import DistributedTrainingOperator
from airflow_provider_distjob.sensors import DistributedJobSensor

LINES = 5000
PRINT = f"seq -f %01000g {LINES}"
SET_RESULT = "python -c 'from airflow_provider_distjob import runtime; runtime.set_result(7)'"


@pytest.fixture
def hand_over(monkeypatch):
    """Makes the trigger slow, and does something to the job's folder before the worker goes on."""
    monkeypatch.setattr(AirflowServices, "in_triggerer", True)
    monkeypatch.setattr(watcher, "_TRIGGER_DRAIN_SECONDS", 0)
    monkeypatch.setattr(log_channel, "until_log_has_room", lambda: asyncio.sleep(0.7 * AirflowServices.in_triggerer))

    def arrange(meanwhile, kind=DistributedTrainingOperator):
        resume = kind.execute_complete

        def resume_later(self, context, event):
            monkeypatch.setattr(AirflowServices, "in_triggerer", False)
            meanwhile(Path(event["job"]["location"]["root"], "jobs", event["job"]["name"]))
            return resume(self, context, event)

        monkeypatch.setattr(kind, "execute_complete", resume_later)

    return arrange


def lose_the_nodes(folder, **changes):
    """As when a cluster keeps a job, but not its pods."""
    status = json.loads((folder / "status.json").read_text())
    replicas = [{"name": one["name"], "ranks": one["ranks"]} for one in status["replicas"]]
    (folder / "status.json").write_text(json.dumps({**status, "replicas": replicas, **changes}))
    for log in folder.rglob("*.log"):
        log.unlink()


@pytest.mark.parametrize("loss", [None, shutil.rmtree, lose_the_nodes])
def test_a_worker_goes_on_with_the_log_and_the_result_outlives_it(local_site, run, hand_over, loss):
    hand_over(loss or (lambda folder: None))
    local_site.task(command=f"{PRINT}; {SET_RESULT}", deferrable=True)
    outcome = run()
    assert outcome.value() == 7
    assert outcome.logged("This worker shows the rest of its log")
    shown = [int(line) for line in outcome.printed("rank 0")]
    assert shown == list(range(1, len(shown) + 1))
    is_noted = outcome.logged("the end of its log is missing") or outcome.logged("so its end is missing")
    assert (len(shown) < LINES, bool(is_noted)) == (bool(loss), bool(loss))


def test_a_function_that_returned_nothing_is_not_run_again(local_site, run, hand_over):
    @task.distributed_job(conn_id=local_site.conn_id, deferrable=True)
    def job():
        print(f"{'x' * 999}\n" * 5000)

    hand_over(shutil.rmtree, type(job().operator))
    outcome = run()
    assert outcome.logged("the end of its log is missing")
    assert outcome.value() is None


def test_the_triggers_verdict_stands(local_site, run, hand_over):
    hand_over(lambda folder: lose_the_nodes(folder, state="cancelled"))
    local_site.task(command=f"{PRINT}; exit 3", deferrable=True)
    summary = run().xcom("job_summary")
    assert (summary["state"], summary["first_failure"]["exit_code"]) == ("failed", 3)


def test_a_sensor_keeps_to_its_job_when_another_takes_the_name(local_site, run, hand_over):
    hook = DistJobHook(local_site.conn_id)
    hook.submit({"kind": "pytorch", "name": "nightly", "command": f"{PRINT}; {SET_RESULT}"})
    hand_over(lambda _: hook.submit({"kind": "pytorch", "name": "nightly", "command": "exit 1"}), DistributedJobSensor)
    DistributedJobSensor(task_id="job", job="nightly", conn_id=local_site.conn_id, deferrable=True)
    outcome = run()
    assert outcome.logged("This worker shows the rest of its log")
    assert outcome.value() == 7


def test_a_job_that_succeeded_in_time_does_not_time_out_over_its_log(local_site, run, monkeypatch):
    monkeypatch.setattr(log_channel, "until_log_has_room", lambda: asyncio.sleep(0.7))
    monkeypatch.setattr(sdk, "seconds_to_timeout", lambda: 0)
    local_site.task(command=f"{PRINT}; {SET_RESULT}")
    outcome = run()
    assert outcome.value() == 7
    assert outcome.logged("not shown, since execution_timeout is near")
