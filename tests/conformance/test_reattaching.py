"""One job per task, wherever a try is cut short; and the hook and the sensor on jobs that others submitted."""

import asyncio

import pytest
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_distjob.exceptions import InvalidJobError, JobCancelledError, JobFailedError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner
from airflow_provider_distjob.operators import DistributedTrainingOperator, RayActorPoolOperator
from airflow_provider_distjob.sensors import DistributedJobSensor
from airflow_provider_distjob.spec import JobState
from tests.support.crashing import crash_once
from tests.support.services import SERVICES
from tests.support.sites import assert_nothing_left, script
from tests.support.waiting import eventually

pytestmark = pytest.mark.ci_sites("local")

COUNTS_ITS_RUNS = """
    import time
    from airflow_provider_distjob import runtime
    with (runtime.checkpoint_dir() / "runs").open("a") as runs:
        runs.write("x")
    time.sleep(2)
    runtime.set_result((runtime.checkpoint_dir() / "runs").read_text())
"""


@pytest.mark.parametrize(
    ("step", "call", "after"),
    [
        pytest.param("_save", 1, False, id="before the name is saved"),
        pytest.param("_save", 1, True, id="after the name is saved"),
        pytest.param("_save", 2, False, id="after the create", marks=pytest.mark.ci_sites("local", "azure")),
        pytest.param("_submit", 1, True, id="before waiting"),
        pytest.param("_conclude", 1, True, id="before the clean-up"),
        pytest.param("_report", 1, True, id="after the clean-up"),
    ],
)
def test_the_job_runs_once_wherever_the_first_try_crashes(site, run, monkeypatch, step, call, after):
    crash_once(monkeypatch, TaskRunner, step, call=call, after=after)
    site.task(command=script(COUNTS_ITS_RUNS), retries=1)
    outcome = run()
    assert outcome.tries["job", -1] == 2
    assert outcome.value() == "x"


def test_a_crash_in_the_last_try_stops_the_job(site, run, monkeypatch):
    crash_once(monkeypatch, TaskRunner, "_submit", after=True)
    site.task(command="sleep 600")
    outcome = run()
    outcome.failure(RuntimeError)
    ref = outcome.xcom("job_ref")
    eventually(lambda: site.hook.status(ref).state is JobState.CANCELLED, "the job is cancelled")
    assert_nothing_left(site)


@pytest.mark.ci_sites("local", "kubernetes", "azure")
def test_a_log_resumes_from_any_cursor(site):
    ref = site.hook.submit(site.described(command=script("for n in range(1000): print('number', n)")))
    site.hook.wait(ref)

    async def read(cursor):
        async with open_backend(site.conn_id, SERVICES) as backend:
            return [chunk async for chunk in backend.logs(ref, "worker-0", cursor) if chunk.lines]

    chunks = asyncio.run(read(None))
    assert len(chunks) > 4
    for index in (0, 3, len(chunks) - 1):
        rest = asyncio.run(read(chunks[index].cursor))
        assert [line for c in rest for line in c.lines] == [line for c in chunks[index + 1 :] for line in c.lines]


@pytest.mark.ci_sites("local", "kubernetes")
def test_the_hook_finds_by_name_and_cancels_twice(site):
    ref = site.hook.submit(site.described(name="My Model", command="sleep 600"))
    eventually(lambda: site.hook.status(ref.to_dict()).state is JobState.RUNNING, "it runs")
    assert site.hook.find("My Model") == site.hook.find(ref.name) == ref
    with pytest.raises(InvalidJobError, match="no job of that name"):
        site.hook.find("my")

    assert site.hook.cancel(ref, "first reason").state is JobState.CANCELLED
    assert_nothing_left(site)
    assert site.hook.cancel(ref, "second reason").reason == "first reason"
    with pytest.raises(JobCancelledError, match="first reason"):
        site.hook.wait(ref)
    assert site.hook.test_connection()[0]


def test_cancelling_a_finished_or_unknown_job_changes_nothing(site):
    ref = site.hook.submit(site.described(command="true"))
    site.hook.wait(ref)
    assert site.hook.cancel(ref).state is JobState.SUCCEEDED
    assert site.hook.cancel({**ref.to_dict(), "name": "never-submitted"}).state is JobState.MISSING


def test_submit_then_sense(site, run, deferrable):
    source = (
        "import time; from airflow_provider_distjob import runtime; time.sleep(4); print('hi'); runtime.set_result(7)"
    )
    job = site.task(command=script(source), wait_for_completion=False)
    running = DistributedJobSensor(task_id="running", job_task_id="job", until="running", deferrable=deferrable)
    by_name = DistributedJobSensor(task_id="by_name", job="job", conn_id=site.conn_id, deferrable=deferrable)
    job >> running >> by_name >> DistributedJobSensor(task_id="by_ref", job=job.output, log_ranks=[])
    outcome = run()
    assert outcome.value() == outcome.xcom("job_ref")
    assert outcome.value("by_name") == outcome.value("by_ref") == 7
    assert outcome.printed("rank 0") == ["hi"]


def test_a_sensor_fails_with_its_job_unless_any_end_will_do(site, run):
    job = site.task(command="echo oops; exit 3", wait_for_completion=False)
    job >> DistributedJobSensor(task_id="finished", job_task_id="job", until="finished")
    job >> DistributedJobSensor(task_id="soft", job_task_id="job", soft_fail=True, deferrable=True)
    job >> DistributedJobSensor(task_id="succeeded", job_task_id="job")
    outcome = run()
    assert outcome.value("finished") is None
    assert outcome.states["soft", -1] == "skipped"
    assert "exit code 3" in outcome.failure(JobFailedError, "succeeded")


def test_a_sensor_that_times_out_leaves_the_job_running(site, run, deferrable):
    job = site.task(command="sleep 600", wait_for_completion=False)
    job >> DistributedJobSensor(task_id="sense", job=job.output, timeout=2, deferrable=deferrable)
    outcome = run()
    assert "left as it is" in outcome.failure(AirflowSensorTimeout, "sense")
    eventually(lambda: site.hook.status(outcome.value()).state is JobState.RUNNING, "it runs on")


def test_a_retry_that_is_refused_stops_the_job_of_a_submit_that_was_cut_short(local_site, run, monkeypatch):
    describe, calls = DistributedTrainingOperator._build_spec, []

    def refused_the_second_time(*arguments):
        if calls:
            raise InvalidJobError("the DAG has changed")
        calls.append(None)
        return describe(*arguments)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    holder = local_site.hook.submit(local_site.described(command="sleep 600", gpu_count=1))
    eventually(lambda: local_site.hook.status(holder).state is JobState.RUNNING, "the GPU is taken")
    crash_once(monkeypatch, TaskRunner, "_save", call=2, after=False)
    monkeypatch.setattr(DistributedTrainingOperator, "_build_spec", refused_the_second_time)
    local_site.task(command="sleep 600", gpu_count=1, retries=2)
    run().failure(InvalidJobError)
    eventually(lambda: local_site.live_jobs() == {holder.name}, "the queued job is stopped", timeout=60)


def test_a_sensor_gets_the_result_of_a_pool_with_no_items(run):
    RayActorPoolOperator(task_id="pool", actor=len, items=[]) >> DistributedJobSensor(task_id="job", job_task_id="pool")
    assert run().value() == []
