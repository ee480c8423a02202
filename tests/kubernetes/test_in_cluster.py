import sys
from pathlib import Path

import pytest

import airflow_provider_distjob
from tests.support.cluster import item
from tests.support.sites import cannot_run
from tests.support.waiting import eventually

PROGRAM = """
from airflow_provider_distjob.hooks import DistJobHook
hook = DistJobHook("here")
job = hook.submit({"kind": "pytorch", "image": "kubelab.local/host:1", "command": "echo from the job"})
hook.wait(job)
print("ran in", job.location["namespace"])
"""


@pytest.mark.extended
def test_an_empty_connection_uses_the_pods_own_account_and_namespace(site):
    if not site.cluster.is_kubelab:
        cannot_run("needs an image that has Airflow")
    package = Path(airflow_provider_distjob.__file__).parent
    env = {"AIRFLOW_CONN_HERE": "kubernetes://", "AIRFLOW_HOME": "/tmp/airflow", "PYTHONPATH": "/src"}
    worker = {
        "name": "worker",
        "image": site.cluster.image,
        "command": [sys.executable, "-c", PROGRAM],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": "src", "mountPath": f"/src/{package.name}", "readOnly": True}],
    }
    volumes = [{"name": "src", "hostPath": {"path": str(package)}}]
    pod = {"serviceAccountName": "airflow", "restartPolicy": "Never", "containers": [worker], "volumes": volumes}
    eventually(lambda: site.get("configmaps"), "the namespace has the cluster's certificate")
    site.apply(item("v1", "Pod", "worker", spec=pod))

    def has_ended():
        return site.kubectl("get", "pod/worker", "-o", "jsonpath={.status.phase}") in ("Succeeded", "Failed")

    eventually(has_ended, "the worker ends", timeout=200)
    said = site.kubectl("logs", "worker")
    assert "[rank 0] from the job" in said
    assert f"ran in {site.namespace}" in said
