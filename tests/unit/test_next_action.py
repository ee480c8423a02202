"""Decisions of the state machine that the model does not reach, since its tasks keep one connection that answers."""

import pytest

from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, Observation, Obstacle
from airflow_provider_distjob.spec import JobRef, JobState

REF = JobRef(name="job-0123456789", backend="local", nonce="00", conn_id="first", generation=1, max_generation=3)


def record(phase):
    return TaskRecord(ref=REF, phase=phase, try_id="1", max_tries=0, checkpoint_key="key")


@pytest.mark.parametrize(
    ("conn_id", "state", "has_arrived"),
    [
        ("first", JobState.MISSING, False),
        ("first", JobState.QUEUED, False),
        ("first", JobState.RUNNING, True),
        ("second", JobState.MISSING, False),
        ("second", JobState.QUEUED, True),
    ],
)
def test_a_preempted_job_is_submitted_again_whatever_connection_the_dag_names_by_now(conn_id, state, has_arrived):
    current = CurrentTry("1", 0, conn_ids=(conn_id,), is_starting=False)
    assert next_action(record(Phase.SUBMITTING), current, Observation(state=state)) == states.Submit(has_arrived)


def test_a_resubmit_is_not_settled_while_a_cancel_cannot_be_looked_for():
    current = CurrentTry("1", 0, conn_ids=("first",), is_starting=False)
    assert next_action(record(Phase.RESUBMITTED), current, Observation(obstacle=Obstacle.NO_ANSWER)) == states.Leave()
