"""The commands, for a task with several places."""

import json
import shutil

import pytest
import yaml

from airflow_provider_distjob.lifecycle.submission import interruption
from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner
from airflow_provider_distjob.operators import DistributedTrainingOperator
from tests.support.places import entry, unreachable, with_no_room
from tests.support.sites import assert_nothing_left
from tests.support.waiting import eventually

DAG = """
from airflow.sdk import DAG
from airflow_provider_distjob.operators import DistributedTrainingOperator

with DAG("placed"):
    places = [{"conn_id": "cluster", "image": "pytorch", "namespace": "research"}, "nowhere", None]
    DistributedTrainingOperator(task_id="fit", command="true", conn_id=places)
    DistributedTrainingOperator(task_id="bad", command="true", conn_id=[None, "cluster"])
"""


def test_a_dry_run_shows_each_place(distjob, airflow_home, monkeypatch):
    (airflow_home / "dags/placed.py").write_text(DAG)
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps({"conn_type": "kubernetes"}))
    unreachable(monkeypatch)
    cluster, ray, here = distjob("render", "--task", "placed", "fit", "-o", "json").rows
    assert [one["conn_id"] for one in (cluster, ray, here)] == ["cluster", "nowhere", None]
    assert cluster["documents"][0]["metadata"]["namespace"] == "research"
    assert "entrypoint" in ray["documents"][0]
    assert distjob("render", "--task", "placed", "fit", "-c", "nowhere", "-o", "json").rows == ray["documents"]

    text = distjob("render", "--task", "placed", "fit").out
    assert "# conn_id[2] (this machine)\n---\n" in text
    assert len(list(yaml.safe_load_all(text))) == sum(len(one["documents"]) for one in (cluster, ray, here))
    assert "conn_id[1] (cluster): " in distjob("render", "--task", "placed", "bad").code
    assert "must be one of the task's places" in distjob("render", "--task", "placed", "bad", "-c", "nowhere").code


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancel", "gc"])
def test_the_commands_follow_a_job_that_has_moved(distjob, local_site, other_local_site, ending, monkeypatch, run):
    watch = TaskRunner._watch

    async def die_at_the_second_place(runner, record):
        if record.ref.generation:
            raise RuntimeError("crash")
        await watch(runner, record)

    async def leave_it(*_):
        return False

    monkeypatch.setattr(TaskRunner, "_watch", die_at_the_second_place)
    monkeypatch.setattr(interruption, "stop_if_abandoned", leave_it)
    with with_no_room(local_site, monkeypatch) as full:
        # The machine now shows one GPU. With it the job could not grow.
        places, command = [full, entry(other_local_site, gpu_count=0)], "echo moved; sleep 600"
        DistributedTrainingOperator(task_id="fit", command=command, conn_id=places, failover_after=1, max_workers=2)
        name = run().xcom("job_ref", "fit")["name"]
    shutil.rmtree(local_site.root / "jobs" / name)  # As a cluster does.
    first = ("-c", local_site.conn_id)

    (row,) = distjob("list", *first, "-o", "json").rows
    assert (row["job"], row["conn_id"]) == (f"{name}-r1", other_local_site.conn_id)
    eventually(lambda: "moved" in distjob("logs", "fit", *first).out, "its log is shown")
    assert f"{name} is at {other_local_site.conn_id}" in distjob("logs", name).err
    assert "has no job of that name" in distjob("logs", "fit").code
    assert distjob("scale", "fit", "--by", 1, "--timeout", 60, *first, "-o", "json").rows[0]["after"] == 2
    words = {"cancel": ("cancel", "fit"), "gc": ("gc", "--delete")}[ending]
    assert distjob(*words, *first, "-o", "json").rows[0]["state"] == "cancelled"
    assert_nothing_left(other_local_site)
