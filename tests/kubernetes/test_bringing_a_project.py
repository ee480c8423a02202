"""A project that is too large for a Secret, on a cluster with no shared volume."""

import hashlib
import json
import os
import time

import pytest

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.operators import DistributedTrainingOperator
from tests.support.cluster import evict
from tests.support.package_index import write_files, write_project
from tests.support.sites import beside_the_job
from tests.support.waiting import eventually

TRAIN = """
def main():
    import hashlib, os, time, greeting
    from airflow_provider_distjob import runtime

    folder, is_on_ray = runtime.checkpoint_dir(), "DISTJOB_ON_RAY" in os.environ
    shards = sorted(int(path.read_text()) for path in folder.glob("shard-*"))
    print("resumed from", shards, greeting.VERSION, hashlib.sha256(open("weights.bin", "rb").read()).hexdigest())
    if is_on_ray:
        return runtime.set_result(shards)
    (folder / f"shard-{runtime.rank()}").write_text(str(max(shards, default=0) + 1))
    runtime.commit_checkpoint()
    time.sleep(600)
"""


@pytest.fixture
def site(kubernetes_site, s3, monkeypatch):
    connection = kubernetes_site.connection
    connection["extra"]["staging_root"] = f"{s3.url}/staging"
    monkeypatch.setenv(f"AIRFLOW_CONN_{kubernetes_site.conn_id.upper()}", json.dumps(connection))
    with kubernetes_site.reaching_loopback():
        yield kubernetes_site


@pytest.mark.extended
def test_it_resumes_from_the_store_after_an_eviction_and_then_on_ray(site, ray_site, s3, index, tmp_path, run):

    index.publish("greeting", "1.0")
    weights = os.urandom(20_000_000)
    index.lock(write_files(write_project(tmp_path / "trainer", TRAIN), {"weights.bin": weights}))
    DistributedTrainingOperator(
        task_id="job",
        conn_id=f"{{{{ '{site.conn_id}' if ti.try_number == 1 else '{ray_site.conn_id}' }}}}",
        job=site.described(),
        command=["fit"],
        requirements="trainer/uv.lock",
        checkpoint_root=s3.url,
        num_nodes=2,
        max_preemptions=1,
        retries=1,
        deferrable=True,
    )

    def evict_after_each_checkpoint():
        for step in (b"1", b"2"):
            eventually(lambda step=step: s3.newest() == {"shard-0": step, "shard-1": step}, "it saves", timeout=180)
            (name,) = site.live_jobs()
            assert not [
                one for pod in site.pods(name) for one in pod["spec"]["volumes"] if "persistentVolumeClaim" in one
            ]
            assert s3.secret not in json.dumps(site.get("jobs,pods"))
            evict(site, name)

    evicting = beside_the_job(site, evict_after_each_checkpoint)
    outcome = run()
    evicting.result()
    assert outcome.value() == [2, 2]
    assert outcome.xcom("job_summary")["backend"] == "ray"
    rest = f"1.0 {hashlib.sha256(weights).hexdigest()}"
    assert [line for line in outcome.printed("rank 1") if line.startswith("resumed")] == [
        f"resumed from {shards} {rest}" for shards in ([], [1, 1], [2, 2])
    ]
    assert len(outcome.logged("The code, 20.0 MB when packed, was uploaded to")) == 1
    assert len(outcome.logged("The code, 20.0 MB when packed, is already in")) == 1


@pytest.mark.extended
def test_staged_code_that_was_tampered_with_is_not_run(site, s3, tmp_path, run):
    write_files(tmp_path / "code", {"data.bin": os.urandom(2_000_000)})

    def tamper(context):
        (key,) = (key for key in s3.objects() if key.endswith(".tar.gz"))
        s3.client.put(key, os.urandom(s3.objects()[key]))

    site.task("first", command="true", code="code", on_success_callback=tamper) >> site.task(
        command="echo ran", code="code"
    )
    outcome = run()
    assert "does not match its SHA-256 hash. Delete that object" in outcome.failure(Exception)
    assert not outcome.logged(r"\] ran")


def test_without_a_staging_root_the_refusal_names_the_largest_files(kubernetes_site, tmp_path, run):
    write_files(tmp_path / "code", {"train.py": "", "assets/vocabulary.bin": os.urandom(3_000_000)})
    kubernetes_site.task(command="true", code="code")
    message = run().failure(InvalidJobError)
    assert "Its largest files are assets/vocabulary.bin (3.0 MB), train.py" in message
    assert "set [distjob] staging_root" in message


@pytest.mark.extended
def test_pods_share_a_cache_on_a_volume(site, index, run):
    index.publish("greeting", "1.0")
    envs = {**index.envs, "DISTJOB_CACHE_DIR": f"/mnt/shared/{site.namespace}"}
    arguments = {
        "job": {"datas": {"shared": "/mnt/shared"}},
        "requirements": ["greeting"],
        "envs": envs,
        "num_nodes": 2,
    }
    for task_id in ("first", "second"):
        site.task(task_id, command="python -c 'import greeting'", **arguments)
    outcome = run()
    assert (set(outcome.states.values()), len(outcome.logged("Installing packages"))) == ({"success"}, 1)


@pytest.mark.extended
def test_staged_code_that_no_submission_has_used_for_long_is_deleted(site, s3, tmp_path, run, monkeypatch):
    monkeypatch.setattr("airflow_provider_distjob.lifecycle.stores.STAGING_DAYS", 6 / (24 * 60 * 60))
    old = "staging/distjob-code/old.tar.gz"
    for key in (old, f"{old}.used"):
        s3.client.put(key, b"1")
    time.sleep(8)
    write_files(tmp_path / "code", {"data.bin": os.urandom(2_000_000)})
    site.task(command="test -s data.bin", code="code")
    run().value()
    archive, mark = sorted(s3.objects())
    assert (archive != old, mark) == (True, f"{archive}.used")
