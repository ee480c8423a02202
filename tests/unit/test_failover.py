"""The clocks and the saved state of a job with several places."""

import math

import pendulum
import pytest

from airflow_provider_distjob.builders.elasticity import initial_elastic_state
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.lifecycle.resize.initial_size import with_size_from_last_place
from airflow_provider_distjob.lifecycle.submission.failover import Departure, Failover, PlaceRecord
from airflow_provider_distjob.lifecycle.verdict import FailoverTimer
from airflow_provider_distjob.spec.size import Resize
from airflow_provider_distjob.spec.status import BackendStatus

NOW = pendulum.now()


def places(**stores):
    return [PlaceRecord(conn_id=name, resumes_from=store) for name, store in stores.items()]


def failover(place=0, ran_at=None, **stores):
    return Failover(places=places(**stores), place=place, ran_at=ran_at, waiting_since=NOW, arrived_at=NOW)


@pytest.mark.parametrize(
    ("state", "has_output", "seconds_left"),
    [("queued", False, -400), ("starting", False, 590), ("starting", True, math.inf), ("running", True, math.inf)],
)
def test_a_job_that_gets_its_machines_has_as_long_again_to_start(state, has_output, seconds_left):
    now, replicas = pendulum.now(), [{"name": "a", "has_output": True}, {"name": "b", "has_output": has_output}]
    times = {"submitted_at": now.subtract(seconds=1000), "placed_at": now.subtract(seconds=10)}
    timer = FailoverTimer(seconds=600, waiting_since=now)
    assert timer.seconds_left(BackendStatus(state=state, replicas=replicas, **times)) == pytest.approx(
        seconds_left, abs=60
    )


@pytest.mark.parametrize(("ran_at", "others"), [(None, [2, 3, 0]), (1, [3]), (3, [3])])
def test_a_job_that_has_run_goes_only_where_its_checkpoint_is(ran_at, others):
    assert failover(1, ran_at, a=None, b="s3://x", c="s3://y", d="s3://x").other_places == others


def test_an_edited_list_keeps_a_job_with_its_checkpoint():
    edited = failover(1, 1, a=None, b=None).with_places(places(c=None, a=None, b=None))
    assert (edited.conn_id, edited.other_places) == ("b", [])
    assert failover(1, 1, a=None, b=None).with_places(places(a=None, c=None)).other_places == [1]


@pytest.mark.parametrize(("was_refused", "listed"), [(True, 2), (False, 40)])
def test_the_history_of_a_job_that_goes_round_for_days_stays_short(was_refused, listed):
    state = failover(a=None, b=None)
    for turn in range(1, 1001):
        departure = Departure(reason="full" * 1000, destination=state.next_place, was_refused=was_refused)
        state = state.after_turn(departure, f"job-r{turn}", NOW.add(seconds=turn))
    assert len(state.visits) == listed
    assert state.visits[0].since == NOW
    assert len(state.model_dump_json()) < 25_000


@pytest.mark.parametrize(("nodes_there", "expected"), [(2, 4), (3, 3)])
def test_a_resize_carries_over_to_a_place_with_the_same_size(nodes_there, expected):
    def elastic(nodes):
        spec = resolve({"command": "true"}, {"num_nodes": nodes, "min_workers": 1, "max_workers": 4})
        return spec.model_copy(update={"size": initial_elastic_state(spec)})

    resize = Resize(asker="a", attempt="1", before=2, after=4, deadline=0)
    size = elastic(2).size.with_resize_begun(resize).with_resize_ended().after_preemption()
    moved = with_size_from_last_place(elastic(nodes_there), 2, size)
    assert (moved.workers, moved.size.workers, moved.size.revision) == (expected, expected, 0)
