"""Where a job's time has gone. The lower bounds are what the job itself sleeps."""

import time

import pytest

from airflow_provider_distjob.exceptions import JobTimeoutError
from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import DistributedJobSensor
from tests.support.crashing import crash_once
from tests.support.resizing import Elastic

pytestmark = pytest.mark.ci_sites("local")


def life_of(site, ref):
    status = site.hook.status(ref)
    return (status.finished_at - status.submitted_at).total_seconds()


@pytest.mark.ci_sites("local", "azure")
def test_the_phases_add_up_to_the_jobs_life_although_a_retry_has_reattached(site, run, monkeypatch):
    crash_once(monkeypatch, TaskRunner, "_submit", after=True)
    site.task(command="sleep 3", retries=1, deferrable=True)
    outcome = run()
    seconds = outcome.xcom("job_summary")["time"]
    assert (list(seconds), outcome.tries["job", -1]) == (["queued", "starting", "running", "paused", "stopping"], 2)
    # Kubernetes counts whole seconds.
    assert sum(seconds.values()) == pytest.approx(life_of(site, outcome.xcom("job_ref")), abs=1)
    assert (seconds["running"] >= 2, seconds["paused"]) == (True, 0)
    assert len(outcome.logged(r"^job-\w+ took .*: queued .*, starting .*, running .*, paused 0 s, stopping ")) == 1


def test_a_job_that_is_slow_to_stop_is_stopping_and_holds_its_gpus_meanwhile(local_site, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    shape = {"num_nodes": 2, "gpu_count": 2, "processes_per_node": 1}
    local_site.task(command="trap '' TERM; sleep 600", run_timeout=1, grace_period=2, **shape)
    outcome = run()
    outcome.failure(JobTimeoutError)
    seconds, hours = (outcome.xcom("job_summary")[key] for key in ("time", "gpu_hours"))
    assert (seconds["running"] >= 1, seconds["stopping"] >= 2) == (True, True)
    assert 3600 * hours == pytest.approx(4 * (sum(seconds.values()) - seconds["queued"]), abs=0.02)
    assert outcome.logged(r" took .*; 0\.0\d+ GPU hours\.$")


@pytest.mark.slow
def test_a_sensor_that_comes_late_has_each_resize_at_its_time_with_its_pause_and_gpus(local_site, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    job = Elastic(local_site, gpu_count=1)
    submit = local_site.task(job=job.options, num_nodes=2, wait_for_completion=False)
    grow = ElasticScaleOperator(task_id="grow", job=submit.output, workers=4)
    shrink = ElasticScaleOperator(task_id="shrink", job=submit.output, workers=2, deferrable=True)
    attached = []

    def finish(_):
        attached.append(time.time())
        job.tell_to_finish()

    grow >> shrink >> DistributedJobSensor(task_id="wait", job=submit.output, log_ranks=[], pre_execute=finish)
    outcome = run()
    assert outcome.value("wait") == 2
    timeline = outcome.xcom("job_progress", "wait")["timeline"]
    events = [(at, f"{kind} {text}".strip()) for at, kind, text in timeline if kind != "restarted"]
    name = outcome.xcom("job_ref")["name"]
    resizes = ["resized from 2 to 4 workers", "resized from 4 to 2 workers"]
    assert [text for _, text in events] == [f"submitted {name}", "starting", "running", *resizes, "succeeded"]
    (_, placed, _, grown, shrunk, ended), summary = (at for at, _ in events), outcome.xcom("job_summary", "wait")
    assert placed < grown < shrunk < attached[0]
    assert 3600 * summary["gpu_hours"] == pytest.approx(2 * (ended - placed) + 2 * (shrunk - grown), abs=0.02)
    assert (summary["time"]["paused"] > 0, summary["checkpoint_dir"]) == (
        True,
        outcome.xcom("job_checkpoint")["checkpoint_dir"],
    )
    for task_id in ("job", "grow", "shrink"):
        assert outcome.xcom("job_progress", task_id)["submission"] == name
