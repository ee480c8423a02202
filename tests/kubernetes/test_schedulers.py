"""Against Volcano's own schema. Volcano itself is not running."""

import os
from pathlib import Path

import pytest

from tests.support.sites import cannot_run
from tests.support.waiting import eventually


@pytest.fixture
def pod_groups(site):
    if not os.environ.get("DISTJOB_TEST_CRDS"):
        pytest.skip("set DISTJOB_TEST_CRDS to a folder with podgroups.scheduling.volcano.sh.yaml")
    schema = Path(os.environ["DISTJOB_TEST_CRDS"], "podgroups.scheduling.volcano.sh.yaml")
    if not site.cluster.is_kubelab:
        cannot_run("it would replace this cluster's own PodGroup definition")
    site.kubectl("create", "-f", str(schema))
    site.kubectl("wait", "--for=condition=Established", "-f", str(schema))
    yield
    site.kubectl("delete", "-f", str(schema))


def test_a_volcano_job_is_one_gang_in_its_queue(site, pod_groups):
    ref = site.hook.submit(site.described(command="true", worker_count=3, scheduler_name="volcano", queue="research"))
    (group,) = site.get("podgroups")
    assert (group["spec"]["minMember"], group["spec"]["queue"]) == (3, "research")
    assert group["metadata"]["ownerReferences"][0]["name"] == f"{ref.name}-worker"
    pod = eventually(lambda: site.pods(ref.name), "its pods exist")[0]
    assert pod["spec"]["schedulerName"] == "volcano"
    assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == group["metadata"]["name"]
