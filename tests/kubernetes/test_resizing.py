"""The controllers here are stand-ins."""

import pytest

from airflow_provider_distjob.exceptions import BackendError, ScaleError
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import ClusterCapacitySensor
from tests.support.cluster import evict
from tests.support.resizing import Elastic, resize, the_only_job
from tests.support.sites import assert_nothing_left, in_background
from tests.support.waiting import eventually


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["PyTorchJob", "VolcanoJob"])
def test_a_controllers_job_re_forms_at_each_size(site, controller, kind):
    controller(kind)
    placed = {"pod_template": {"spec": {"schedulerName": "default-scheduler"}}}
    job = Elastic(site, kind="volcano" if kind == "VolcanoJob" else "pytorch", kubernetes_kind=kind, **placed).submit()
    assert resize(job.ref, "up", by=1) == {"before": 2, "after": 3}
    eventually(lambda: job.starts()[-1] == 3, "rank 0 has started anew")
    leader = site.pods(job.ref.name)[0]["metadata"]["uid"]
    assert resize(job.ref, "down", workers=2) == {"before": 3, "after": 2}
    assert [pod["metadata"]["uid"] for pod in site.pods(job.ref.name)][::2] == [leader]
    assert job.finish() == 2
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_job_that_loses_every_pod_comes_back_at_its_last_size(site, run):
    job = Elastic(site)
    site.task(job=job.options, num_nodes=2, deferrable=True)

    def grow_and_evict():
        ref = the_only_job(site)
        resize(ref, by=1)
        eventually(lambda: job.starts()[-1] == 3, "it has grown")
        for number in (2, 1, 0):
            evict(site, ref.name, number)
        eventually(lambda: site.live_jobs() == {f"{ref.name}-r1"}, "it is submitted again")
        again = resize(ref, by=1)
        (job.board / "finish").touch()
        return again

    acted = in_background(grow_and_evict)
    outcome = run()
    assert (acted.result(), outcome.value()) == ({"before": 2, "after": 3}, 3)
    assert (outcome.xcom("job_summary")["preemptions"], outcome.tries["job", -1]) == (1, 1)


@pytest.mark.extended
def test_a_new_worker_whose_image_is_missing_is_taken_back_at_once(site, run, controller):
    stand_in = controller("PyTorchJob")
    job = Elastic(site, kubernetes_kind="PyTorchJob").submit()
    stand_in.image_of_new_pods = "Not An Image"
    ElasticScaleOperator(task_id="job", job=job.ref, by=1)
    assert "the image Not An Image cannot be used" in run().failure(ScaleError)
    assert (job.finish(), job.starts()) == (2, [2])


def test_capacity_names_the_right_that_it_lacks(site, run):
    ClusterCapacitySensor(task_id="job", conn_id=site.conn_id, cpu=1)
    assert "needs a ClusterRole that lists nodes" in run().failure(BackendError)
