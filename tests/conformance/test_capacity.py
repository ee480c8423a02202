import os

import pytest
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import ClusterCapacitySensor
from tests.support.resizing import Elastic, workers_that_fit
from tests.support.waiting import eventually

pytestmark = pytest.mark.ci_sites("local")


def test_a_job_takes_as_many_workers_as_the_sensor_says_fit(site, run, deferrable, monkeypatch):
    worker = site.little_room(monkeypatch)
    asked = {name: value for name, value in worker.items() if name != "processes_per_node"}
    sensors = [
        ClusterCapacitySensor(task_id=name, conn_id=site.conn_id, deferrable=deferrable, **asked, **rest)
        for name, rest in {"fits": {"workers": "{{ 2 }}"}, "too_many": {"workers": 3, "timeout": 1}}.items()
    ]
    job = site.task(job=worker, command="echo of $WORLD_SIZE", num_nodes="auto", trigger_rule="all_done")
    sensors >> job
    outcome = run()
    assert (outcome.value("fits"), outcome.value(), outcome.printed("rank 1")) == (2, None, ["of 2"])
    assert "waiting for 3" in outcome.failure(AirflowSensorTimeout, "too_many")
    assert outcome.logged(r"num_nodes is auto, which comes to 2: as many as fit\. .*(GPU|quota|at most 2)")


@pytest.mark.parametrize("site", ["local", "kubernetes", "ray"], indirect=True)
def test_a_running_job_grows_into_what_is_free(site, run, monkeypatch):
    worker = site.little_room(monkeypatch)
    job = Elastic(site, workers=1, **worker).submit()
    eventually(lambda: workers_that_fit(site, worker) == 1, "the backend has counted the job")
    ElasticScaleOperator(task_id="job", job=job.ref, workers="auto")
    outcome = run()
    assert (outcome.value(), job.finish()) == ({"before": 1, "after": 2}, 2)
    assert outcome.logged("workers is auto, which comes to 2: it has 1, 1 more fit")


def test_other_jobs_on_this_machine_take_up_its_cores(local_site, run):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    local_site.hook.submit(local_site.described(command="sleep 600", cpu=1))
    ClusterCapacitySensor(task_id="job", conn_id=local_site.conn_id, cpu="500m")
    assert run().value() == 2 * (cores - 1)
