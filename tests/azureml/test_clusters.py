from airflow_provider_distjob.exceptions import ScaleError
from airflow_provider_distjob.operators import ElasticScaleOperator


def test_a_cluster_is_warmed_and_released(site, service, run, deferrable):
    here = {"compute": "gpus", "conn_id": site.conn_id, "deferrable": deferrable}
    ElasticScaleOperator(task_id="warm", workers=6, max_workers=8, **here) >> ElasticScaleOperator(
        task_id="release", workers=0, **here
    )
    outcome = run()
    assert (outcome.value("warm"), outcome.value("release")) == ({"before": 0, "after": 6}, {"before": 6, "after": 0})
    assert service.cluster == {"minNodeCount": 0, "maxNodeCount": 8, "nodeIdleTimeBeforeScaleDown": "PT3M20S"}


def test_a_cluster_that_does_not_grow_is_set_back(site, service, run):
    service.cluster_errors = [{"error": {"code": "ClusterCoreQuotaReached", "message": "No cores are left."}}]
    ElasticScaleOperator(task_id="job", compute="gpus", conn_id=site.conn_id, workers=3, scale_timeout=2)
    assert "No cores are left" in run().failure(ScaleError)
    assert service.cluster["minNodeCount"] == 0


def test_a_running_job_cannot_change(site, service, run):
    service.hold = "Queued"
    ElasticScaleOperator(task_id="job", job=site.hook.submit(site.described(command="true", max_workers=4)), by=1)
    assert "Azure ML cannot change a running job" in run().failure(ScaleError)
