import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.backends import registry
from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.backends.kubernetes import validation
from airflow_provider_distjob.backends.kubernetes.render import manifests
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.spec.job import Limits
from airflow_provider_distjob.spec.ref import Owner, job_name
from tests.support.rendering import DNS_LABEL

TWO_ROLES = {"kind": "tensorflow", "worker_count": 2, "ps_count": 1}


def spec_of(settings=None, **options):
    return resolve({"command": "true", "image": "a", **options}, **settings or {})


def rendered(spec, name="job", origin=None, generation=0):
    ref = JobRef(name=name, backend="kubernetes", nonce="00", location={"namespace": "n"}, generation=generation)
    ref = ref.model_copy(
        update={"owner": origin and Owner(**origin, dag_id="d", map_index=-1, try_id="1", max_tries=0)}
    )
    return manifests.render(Submission(ref, spec, "key", {"TOKEN": "planted"}), {"start.sh": b""})


def pod_of(**options):
    return rendered(spec_of(**options))[0]["spec"]["template"]["spec"]


@given(st.text(), st.text())
def test_names_and_labels_are_valid_whatever_the_task_is_called(task_id, run_id):
    objects = rendered(spec_of(), job_name(task_id, run_id), {"task_id": task_id, "run_id": run_id}, generation=99)
    for one in objects:
        assert re.fullmatch(DNS_LABEL, one["metadata"]["name"] + "-9999")
        for value in one["metadata"]["labels"].values():
            assert re.fullmatch(r"(?a)([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?", value)
        assert one["metadata"]["annotations"].get("distjob/task-id", "-1") == task_id


def test_gpus_and_rdma_are_requested():
    (container,) = pod_of(gpu_count=8, enable_rdma=True)["containers"]
    assert container["resources"] == dict.fromkeys(["requests", "limits"], {"nvidia.com/gpu": "8", "rdma/hca": "1"})  # noqa: RUF024
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert "NVIDIA_VISIBLE_DEVICES" not in json.dumps(container)


def test_the_pod_template_is_merged_last(tmp_path):
    own = {"resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}, "env": [{"name": "A", "valueFrom": {}}]}
    template = {
        "securityContext": {"runAsUser": None},
        "hostNetwork": True,
        "containers": [{"name": "b", "image": "b"}, own],
    }
    pod = pod_of(cpu=1, envs={"A": "a"}, pod_template={"spec": template}, settings={"code": str(tmp_path)})
    main, other = pod["containers"]
    assert (main["name"], other["name"]) == ("main", "b")
    assert main["resources"]["limits"] == {"cpu": "1", "nvidia.com/mig-1g.5gb": 1}
    assert [one for one in main["env"] if one["name"] in ("A", "NVIDIA_VISIBLE_DEVICES")] == own["env"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert "runAsUser" not in pod["securityContext"]
    assert pod["dnsPolicy"] == "ClusterFirstWithHostNet"


def test_asking_for_root_is_enough_to_get_it(tmp_path):
    pod = pod_of(pod_template={"spec": {"securityContext": {"runAsUser": 0}}}, settings={"code": str(tmp_path)})
    assert "runAsNonRoot" not in pod["securityContext"]


def test_the_cluster_gets_the_nearest_deadline_and_a_ttl():
    spec = spec_of(active_deadline_seconds=100, settings={"limits": Limits(execution_timeout=59.5)})
    job = rendered(spec)[0]["spec"]
    assert (job["activeDeadlineSeconds"], job["ttlSecondsAfterFinished"]) == (60, 7 * 24 * 3600)


def test_each_role_is_a_job_and_a_secrets_value_is_only_in_the_secret():
    objects = rendered(spec_of(**TWO_ROLES, secret_envs={"TOKEN": "variable:a"}))
    assert [(one["kind"], one["metadata"]["name"]) for one in objects] == [
        ("Job", "job-worker"),
        ("Service", "job"),
        ("Service", "job-working"),
        ("Job", "job-ps"),
        ("Secret", "job-files"),
    ]
    assert objects.pop()["data"]["env-TOKEN"] == "cGxhbnRlZA=="
    assert not re.search("planted|cGxhbnRlZA", json.dumps(objects))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({**TWO_ROLES, "queue": "q"}, "Use a kubernetes_kind"),
        ({"min_available": 1}, "min_available is for Volcano"),
        ({"ttl_seconds_after_finished": 0}, "before its task has read the verdict"),
        ({"datas": {"a": "/data"}, "data_dirs": {"/b": "/data"}}, "/data is taken"),
        ({"pod_template": {"containers": []}}, "pod_template must look like"),
        ({"pod_template": {"spec": {"restartPolicy": "Always"}}}, "sets spec.restartPolicy"),
        ({"pod_template": {"spec": {"containers": [{"name": "pytorch"}]}}}, "named main, not pytorch"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, complaint):
    with pytest.raises(InvalidJobError, match=complaint):
        validation.check(spec_of(**options), "default")


@pytest.mark.parametrize(("root", "lasts"), [("/data/runs", True), ("/database", False), ("/data/../tmp", False)])
def test_checkpoints_last_only_on_a_volume(root, lasts):
    notes = validation.check(spec_of(datas={"claim": "/data"}, settings={"checkpoint_root": root}), "default")
    assert bool(notes) != lasts


def test_a_missing_extra_names_the_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("airflow_provider_distjob.backends.kubernetes")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(InvalidJobError, match=re.escape("pip install 'airflow-provider-distjob[kubernetes]'")):
        registry.create_backend("cluster", "kubernetes", {})
