"""What the state machine decides after a clear, a mark or a lost worker, step by step.

tests/live makes a whole Airflow do the same things, to check what Airflow reports to the provider.
"""

import pytest

from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, Observation, TaskStatus
from airflow_provider_distjob.spec import JobRef, JobState
from airflow_provider_distjob.spec.status import Stop, StopOrigin

REF = JobRef(name="job-0123456789", backend="local", nonce="00")
RUNNING = Observation(state=JobState.RUNNING)
RETRY = CurrentTry("second", max_tries=1)
AFTER_A_CLEAR = CurrentTry("second", max_tries=2)


def record(phase=Phase.SUBMITTED, outcome=None, try_id="first"):
    return TaskRecord(ref=REF, phase=phase, outcome=outcome, try_id=try_id, max_tries=1, checkpoint_key="key")


def stop_because(reason):
    return states.StopJob(Stop(reason=reason, origin=StopOrigin.TASK))


@pytest.mark.parametrize("state", [JobState.QUEUED, JobState.RUNNING, JobState.STOPPING])
def test_a_clear_stops_the_old_job_before_it_names_a_new_one(state):
    assert next_action(record(), AFTER_A_CLEAR, Observation(state=state)) == stop_because("its task was cleared")


def test_a_clear_replaces_a_stopped_job_and_keeps_its_checkpoints():
    stopped = JobState.CANCELLED
    assert next_action(record(), AFTER_A_CLEAR, Observation(state=stopped)) == states.SaveOutcome()
    assert next_action(record(Phase.FINISHED, stopped), AFTER_A_CLEAR, None) == states.Release()
    assert next_action(record(Phase.RELEASED, stopped), AFTER_A_CLEAR, None) == states.NameJob(keeps_checkpoints=True)


def test_a_clear_after_a_success_starts_with_fresh_checkpoints():
    succeeded = record(Phase.RELEASED, JobState.SUCCEEDED)
    assert next_action(succeeded, AFTER_A_CLEAR, None) == states.NameJob(keeps_checkpoints=False)


@pytest.mark.parametrize("state", ["failed", "success", "skipped"])
def test_marking_the_task_stops_its_job(state):
    marked = TaskStatus(state, ending=f"was marked {state}")
    assert next_action(record(), marked, None) == stop_because(f"its task was marked {state}")


def test_a_worker_that_is_stopped_in_the_last_try_stops_the_job():
    last_try = TaskStatus("running", ending="was ended, and will not run again")
    assert next_action(record(), last_try, None) == stop_because("its task was ended, and will not run again")


@pytest.mark.parametrize("state", ["running", "deferred", "up_for_retry"])
def test_a_stopped_worker_or_trigger_leaves_the_job_of_a_task_that_goes_on(state):
    assert next_action(record(), TaskStatus(state), None) == states.Leave()


@pytest.mark.parametrize("deferrable", [False, True])
def test_the_retry_after_a_lost_worker_adopts_the_running_job_and_watches_it(deferrable):
    assert next_action(record(), RETRY, None) == states.Look()
    assert next_action(record(), RETRY, RUNNING) == states.Adopt()
    adopter = CurrentTry("second", max_tries=1, deferrable=deferrable, is_starting=False)
    assert next_action(record(try_id="second"), adopter, RUNNING) == states.Watch(in_trigger=deferrable)


def test_a_retry_replaces_a_failed_job_and_keeps_its_checkpoints():
    assert next_action(record(Phase.RELEASED, JobState.FAILED), RETRY, None) == states.NameJob(True, is_retry=True)


@pytest.mark.parametrize(("runs_on_worker", "in_trigger"), [(True, False), (False, True)])
def test_only_a_job_on_an_ephemeral_worker_keeps_its_task_there(runs_on_worker, in_trigger):
    submitted = record().with_changes(runs_on_worker=runs_on_worker)
    current = CurrentTry("first", max_tries=1, deferrable=True, is_starting=False, ephemeral_worker="a pod")
    assert next_action(submitted, current, RUNNING) == states.Watch(in_trigger=in_trigger)
