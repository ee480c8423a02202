"""What a task makes of the event that resumes it, of a trigger that crashes, and of a failed call to Airflow."""

import pytest
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.operators import DistributedTrainingOperator, ElasticScaleOperator
from airflow_provider_distjob.sensors import ClusterCapacitySensor, DistributedJobSensor
from tests.support.resizing import Elastic
from tests.support.sites import assert_nothing_left, script

RETURNS_7 = "import time; from airflow_provider_distjob import runtime; time.sleep(3); runtime.set_result(7)"
KINDS = ["job", "sensor", "scale", "capacity"]
STRANGER = {"name": "stranger-0123456789", "backend": "local", "nonce": "00"}
STRAY_EVENTS = {
    "job": {"version": 1, "try_id": "another", "job": STRANGER, "state": "succeeded", "result_at": {}},
    "scale": {"version": 1, "try_id": "another", "sizes": {"before": 8, "after": 9}},
    "capacity": {"version": 1, "try_id": "another", "workers": 0, "explanation": "None fit."},
    "not ours": "2030-01-01T00:00:00Z",
}


@pytest.fixture
def deferring(local_site, monkeypatch):
    """Adds a deferrable task of a kind. Gives it, and the value that it must return."""

    def add(kind):
        common = {"task_id": "job", "deferrable": True}
        if kind == "job":
            return local_site.task(command=script(RETURNS_7), deferrable=True), 7
        if kind == "sensor":
            ref = local_site.hook.submit(local_site.described(command=script(RETURNS_7)))
            return DistributedJobSensor(job=ref, **common), 7
        if kind == "scale":
            ref = Elastic(local_site, workers=1).submit().ref
            return ElasticScaleOperator(job=ref, by=1, **common), {"before": 1, "after": 2}
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
        return ClusterCapacitySensor(conn_id=local_site.conn_id, gpu_count=2, **common), 1

    return add


def resume_at_once(monkeypatch, task, resumption):
    """In place of its first deferral. `resumption` gives the method and its arguments, from the trigger's."""
    kind = type(task)
    defer, execute, deferrals = kind.defer, kind.execute, []

    class NotDeferredError(BaseException):
        pass

    def defer_all_but_the_first(self, *, trigger, **options):
        deferrals.append(trigger.serialize()[1])
        if len(deferrals) == 1:
            raise NotDeferredError
        defer(self, trigger=trigger, **options)

    def execute_and_resume(self, context):
        try:
            return execute(self, context)
        except NotDeferredError:
            return self.resume_execution(*resumption(deferrals[0]), context)

    monkeypatch.setattr(kind, "defer", defer_all_but_the_first)
    monkeypatch.setattr(kind, "execute", execute_and_resume)
    return deferrals


@pytest.mark.parametrize(
    ("kind", "event"),
    [("job", "job"), ("job", "not ours"), ("sensor", "job"), ("scale", "scale"), ("capacity", "capacity")],
)
def test_a_task_that_gets_anothers_event_defers_again(run, deferring, monkeypatch, kind, event):
    task, value = deferring(kind)
    deferrals = resume_at_once(monkeypatch, task, lambda _: ("execute_complete", {"event": STRAY_EVENTS[event]}))
    assert (run().value(), len(deferrals)) == (value, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_whose_trigger_crashes_waits_on_the_worker(run, deferring, monkeypatch, kind):
    task, value = deferring(kind)
    crash = {"error": "Trigger failure", "traceback": ["MemoryError"]}
    deferrals = resume_at_once(monkeypatch, task, lambda _: ("__fail__", crash))
    outcome = run()
    assert (outcome.value(), len(deferrals)) == (value, 1)
    assert outcome.logged("takes over from the trigger, which says: MemoryError")


@pytest.mark.parametrize("seconds", [0, 3], ids=["has failed", "still runs"])
@pytest.mark.parametrize("kind", [DistributedTrainingOperator, DistributedJobSensor])
def test_not_even_its_own_event_makes_a_failed_job_succeed(run, local_site, monkeypatch, kind, seconds):
    def claims_success(arguments):
        if not seconds:
            with pytest.raises(JobFailedError):
                local_site.hook.wait(arguments["job"])
        event = {**STRAY_EVENTS["job"], "job": arguments["job"], "try_id": arguments["try_id"]}
        return "execute_complete", {"event": event}

    job = local_site.described(command=f"sleep {seconds}; exit 3")
    given = local_site.hook.submit(job) if kind is DistributedJobSensor else job
    task = kind(task_id="job", job=given, conn_id=local_site.conn_id, deferrable=True)
    resume_at_once(monkeypatch, task, claims_success)
    assert "exit code 3" in run().failure(JobFailedError)
    assert_nothing_left(local_site)


def test_a_sensor_whose_trigger_saw_the_job_run_succeeds_although_it_has_failed_since(run, local_site, monkeypatch):
    def saw_it_run(arguments):
        local_site.hook.cancel(ref)
        event = {**STRAY_EVENTS["job"], "job": arguments["job"], "try_id": arguments["try_id"], "state": "running"}
        return "execute_complete", {"event": event}

    ref = local_site.hook.submit(local_site.described(command="sleep 600"))
    task = DistributedJobSensor(task_id="job", job=ref, until="running", deferrable=True)
    resume_at_once(monkeypatch, task, saw_it_run)
    assert run().value() is None


def test_a_sensor_defers_again_if_its_task_was_cleared_after_the_event(run, local_site, monkeypatch):
    def ended_and_cleared(arguments):
        looks.append({})
        return "execute_complete", {"event": {**STRAY_EVENTS["job"], "try_id": arguments["try_id"]}}

    original, looks = RuntimeTaskInstance.get_task_states, []
    patched = staticmethod(lambda **arguments: looks.pop() if looks else original(**arguments))
    monkeypatch.setattr(RuntimeTaskInstance, "get_task_states", patched)
    task = DistributedJobSensor(task_id="job", job_task_id="train", deferrable=True)
    local_site.task("train", command=script(RETURNS_7)) >> task
    deferrals = resume_at_once(monkeypatch, task, ended_and_cleared)
    assert (run().value(), len(deferrals)) == (7, 2)


def test_a_sensor_outlasts_a_failed_call_to_airflow(run, local_site, monkeypatch):
    original, calls = RuntimeTaskInstance.get_task_states, []

    def fails_once(**arguments):
        calls.append(None)
        if len(calls) == 1:
            raise ConnectionError("the API server is away")
        return original(**arguments)

    monkeypatch.setattr(RuntimeTaskInstance, "get_task_states", staticmethod(fails_once))
    local_site.task("train", command=script(RETURNS_7)) >> DistributedJobSensor(task_id="job", job_task_id="train")
    assert (run().value(), len(calls)) == (7, 2)
