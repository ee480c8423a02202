"""What a Ray job asks Kubernetes for, and the states that a one-node cluster cannot be brought into."""

import asyncio
import dataclasses
import json

import pytest
from airflow.sdk import DAG

from airflow_provider_distjob.backends.kubernetes.status.job_status import status_of
from airflow_provider_distjob.backends.kubernetes.status.views import Condition, JobView
from airflow_provider_distjob.cli.submit import places_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle import client
from airflow_provider_distjob.operators import RayActorPoolOperator
from tests.support.pod_views import deleted, disrupted, ended, pod
from tests.support.rendering import pods_of
from tests.support.services import SERVICES


def echo(item):
    return item


@pytest.fixture
def render(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES", json.dumps({"conn_type": "kubernetes", "extra": {"namespace": "ml"}}))
    monkeypatch.setenv("AIRFLOW_CONN_RAY", json.dumps({"conn_type": "distjob_ray", "host": "http://127.0.0.1:9"}))

    def dry_run(conn_id="kubernetes", **arguments):
        with DAG("d") as dag:
            task = RayActorPoolOperator(task_id="t", **{"actor": echo, "items": [1], "image": "ray", **arguments})
        dag.fileloc = str(tmp_path / "dag.py")
        spec = asyncio.run(places_of(task, None, is_dry_run=True)[0].make_spec())
        return asyncio.run(client.dry_run(spec, conn_id, SERVICES))

    return dry_run


GPU = "nvidia.com/gpu"


@pytest.mark.parametrize(
    ("arguments", "worker", "driver"),
    [
        ({}, {"cpu": "1"}, {}),
        ({"gpus": 0.25, "cpus": 2}, {"cpu": "8", GPU: "1"}, {}),
        ({"gpus": 2, "memory": "3Gi"}, {"cpu": "1", GPU: "2", "memory": "5120Mi"}, {}),
        ({"gpus": 0.4, "num_workers": 9, "num_nodes": 2}, {"cpu": "5", GPU: "3"}, {}),
        ({"gpus": 1, "job": {"gpu_count": 8}}, {"cpu": "8", GPU: "8"}, {}),
        ({"job": {"cpu": 64, "memory": "200Gi"}}, {"cpu": "64", "memory": "200Gi"}, {"cpu": "2", "memory": "8Gi"}),
    ],
)
def test_a_pools_workers_have_room_for_its_actors_and_its_head_is_small(render, arguments, worker, driver):
    requests = {
        role: one["containers"][0].get("resources", {}).get("requests", {})
        for role, one in pods_of(render(**arguments)).items()
    }
    assert requests == {"driver": driver, "worker": worker}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"gpus": 2, "job": {"gpu_count": 1}}, "an actor needs 1 CPUs, 2 GPUs, but a node offers 1 CPUs, 1 GPUs"),
        ({"output_path": "/data/out.parquet"}, "output_path is '/data/out.parquet', which is on no volume"),
        ({"image": None}, "image is missing"),
        ({"job": {"kind": "pytorch"}}, "job must be a dict of a Ray job's options"),
        ({"job": {"queue": "team"}}, "Kueue would admit each role's Job alone"),
        ({"items": "https://example.com/in.csv"}, "items starts with https://, but must be a path"),
        ({"items": "s3://key:planted@bucket/in.csv"}, "items must not hold a key or a token"),
        ({"output_path": "s3://b/out.csv", "output_format": "parquet"}, "but output_path ends like csv"),
        ({"items_format": "csv"}, "items_format has no effect unless items is a path"),
        ({"batch_format": "polars"}, "batch_format is 'polars', but must be one of rows, arrow, pandas, numpy"),
    ],
)
def test_what_cannot_work_is_refused(render, arguments, complaint):
    with pytest.raises(InvalidJobError, match=complaint) as refusal:
        render(**arguments)
    assert "planted" not in str(refusal.value)


def test_a_dry_run_shows_neither_the_token_nor_the_keys(render):
    secret = render(items="s3://lab@corpus/a?.parquet", job={"kubernetes_kind": "RayJob"})[-1]["data"]
    assert [secret[name] for name in ("job-key", "auth_token", "env-DISTJOB_ITEMS_STORE")] == ["Kioq"] * 3


def test_on_a_ray_connection_the_driver_does_not_reserve_a_nodes_resources(render):
    settings = render("ray", num_nodes=4, job={"gpu_count": 8, "cpu": 64})[1]["distjob_settings.json"]
    assert {name: list(role["bundle"]) for name, role in settings["roles"].items()} == {
        "driver": ["node:__internal_head__"]
    }


def driver(**changes):
    return pod(9, replica="driver-0", **changes)


WAITING = {"has_met_peers": False}
UNPLACED = {**WAITING, "scheduled_at": None, "started_at": None, "phase": "Pending", "node": None}
CASES = {
    "the head waits for a worker": ([driver(**WAITING), pod(0, **UNPLACED)], "queued", None),
    "one worker is enough for a pool": ([driver(), pod(0), pod(1, **UNPLACED)], "running", None),
    "a worker runs out of memory": ([driver(), pod(0, **ended(137, reason="OOMKilled"))], "running", None),
    "a late worker cannot install": ([driver(), pod(0), pod(1, **ended(1))], "running", None),
    "a first worker cannot install": ([driver(**WAITING), pod(0, **ended(1))], "stopping", "failed"),
    "a first worker is evicted": ([driver(**WAITING), pod(0, **disrupted(9), **ended(143))], "starting", None),
    "the head is killed": ([driver(**ended(137)), pod(0)], "stopping", "preempted"),
    "the head is evicted": ([driver(**disrupted(9), **deleted(90)), pod(0)], "stopping", "preempted"),
    "the head's node is silent": ([driver(**deleted(1)), pod(0)], "stopping", "preempted"),
    "the driver runs out of memory": ([driver(**ended(137, reason="OOMKilled")), pod(0)], "stopping", "failed"),
    "the driver fails, and is then evicted": (
        [driver(**ended(1, 50), **disrupted(60), **deleted(60)), pod(0)],
        "stopping",
        "failed",
    ),
    "the driver succeeds": ([driver(**ended(0)), pod(0, **ended(137))], "succeeded", None),
}


@pytest.fixture
def jobs(render):
    def view(item):
        return JobView.of(
            {**item, "metadata": {**item["metadata"], "uid": "u", "creationTimestamp": "1970-01-01T00:00:01Z"}}
        )

    return [view(item) for item in render(num_nodes=2) if item["kind"] == "Job"]


@pytest.mark.parametrize("case", CASES)
def test_state(jobs, case):
    pods, state, pending_outcome = CASES[case]
    status = status_of(jobs, pods, None, 101)
    assert (status.state, status.pending_outcome) == (state, pending_outcome)


def test_a_head_that_went_while_no_one_watched_is_a_preemption(jobs):
    failed = dataclasses.replace(jobs[0], conditions={"Failed": Condition("BackoffLimitExceeded", "", 50)})
    assert status_of([failed, jobs[1]], [pod(0)], None, 101).pending_outcome == "preempted"


@pytest.mark.parametrize(
    ("code", "condition", "outcome"), [(0, "Complete", None), (114, "Failed", "preempted"), (1, "Failed", "failed")]
)
def test_when_all_workers_have_ended_before_the_drivers_pod(jobs, code, condition, outcome):
    workers = dataclasses.replace(jobs[1], conditions={condition: Condition("", "", 100)})
    assert status_of([jobs[0], workers], [driver(), pod(0, **ended(code))], None, 101).pending_outcome == outcome


def test_the_wait_for_workers_is_not_running_time_and_a_lost_worker_is_not_to_blame(jobs):
    status = status_of(jobs, [driver(), pod(0, scheduled_at=70, started_at=80, **ended(137, 90))], None, 101)
    assert (status.started_at.timestamp(), status.replicas[1].stopped) == (80, True)
