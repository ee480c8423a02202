"""A Ray cluster for one job."""

import json
import os
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobFailedError, JobTimeoutError
from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner
from airflow_provider_distjob.operators import ElasticScaleOperator, RayActorPoolOperator
from airflow_provider_distjob.sensors import DistributedJobSensor
from tests.support.cluster import evict
from tests.support.crashing import crash_once
from tests.support.job_controllers import KubeRayWithRay
from tests.support.ray_on_kubernetes import SMALL_NODES, kill_pod, pod_of
from tests.support.resizing import resize, the_only_job
from tests.support.sites import assert_nothing_left, beside_the_job
from tests.support.waiting import eventually


def pool(site, **arguments):
    job = {**site.job, **SMALL_NODES, **arguments.pop("job", {})}
    return RayActorPoolOperator(task_id="job", conn_id=site.conn_id, job=job, **{"run_timeout": 300, **arguments})


def tries_to_get_in():
    import subprocess
    import sys
    import urllib.error
    import urllib.request

    import ray

    ray.init()

    @ray.remote(num_cpus=1)
    class Probe:
        def look(self):
            import helper

            return [ray.util.get_node_ip_address(), helper.NAME, os.environ["TOKEN"] == "planted-secret"]

    probes = [Probe.remote(), Probe.remote()]
    seen = ray.get([probe.look.remote() for probe in probes])

    @ray.remote(num_cpus=0)
    def as_a_stranger(head):
        env = {"PATH": os.environ["PATH"], "HOME": "/tmp"}
        check = [sys.executable, "-m", "ray.scripts.scripts", "health-check", "--address", head]
        return [subprocess.run(check, env=one, capture_output=True).returncode for one in (os.environ, env)]

    ports = [(one.laddr.ip, one.laddr.port) for one in psutil.net_connections("tcp") if one.status == "LISTEN"]
    head, accepted = ray.get_runtime_context().gcs_address, []
    for host, port in ports:
        request = urllib.request.Request(f"http://{head.partition(':')[0]}:{port}/api/job_agent/jobs/", b"{}")
        try:
            accepted.append([port, urllib.request.urlopen(request, timeout=3).status, host])
        except urllib.error.HTTPError as error:
            accepted.append([port, error.code, host])
        except Exception:
            continue
    total = ray.cluster_resources()["CPU"]
    return {"seen": seen, "cpus": total, "head": ray.get(as_a_stranger.remote(head)), "http": accepted, "ports": ports}


def test_a_driver_gets_its_nodes_code_and_secrets_and_strangers_get_nothing(site, run, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "planted-secret")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/helper.py").write_text("NAME = 'mine'")
    shipped = {"code": "code", "secret_envs": {"TOKEN": "variable:token"}}
    site.task(
        job=SMALL_NODES, framework="ray", num_nodes=2, python_callable=tries_to_get_in, deferrable=True, **shipped
    )
    outcome = run()
    found = outcome.value()
    assert len({address for address, *_ in found["seen"]}) == found["cpus"] == 2
    assert [rest for _, *rest in found["seen"]] == [["mine", True]] * 2
    assert found["head"][0] == 0 != found["head"][1]
    assert [host for host, port in found["ports"] if port == 8265] == ["127.0.0.1"]
    assert 401 in [status for _, status, _ in found["http"]]
    assert outcome.logged(r"Ray .* has 2 of 2 worker node\(s\), with 2 CPUs and 0 GPUs")
    assert_nothing_left(site)


def logs_its_work(row, board):
    with Path(board, "calls").open("a") as calls:
        calls.write(f"{row['id']} {os.environ['DISTJOB_JOB_ID']} {os.environ['DISTJOB_IP']}\n")
    time.sleep(0.001 if Path(board, "hurry").exists() else 0.1)
    return {"id": row["id"], "twice": 2 * row["id"]}


class Board:
    COUNT = 3000

    def __init__(self, site):
        self.site, (self.folder, self.path) = site, site.shared_folder()
        pq.write_table(pa.table({"id": range(self.COUNT)}), self.folder / "in.parquet", row_group_size=100)
        paths = {"items": f"{self.path}/in.parquet", "output_path": f"{self.path}/out.parquet"}
        self.arguments = {"actor": logs_its_work, "actor_kwargs": {"board": self.path}, "max_item_retries": 0, **paths}

    def calls(self):
        text = (self.folder / "calls").read_text() if (self.folder / "calls").exists() else ""
        return [line.split() for line in text.splitlines(keepends=True) if line.endswith("\n")]

    def wait_for_nodes(self, count):
        def are_at_work():
            return len({address for *_, address in self.calls()}) >= count

        eventually(are_at_work, f"{count} nodes have worked", timeout=200)
        time.sleep(2)

    def hurry(self):
        (self.folder / "hurry").touch()

    def check(self, most_repeated):
        rows = pq.read_table(self.folder / "out.parquet").to_pylist()
        assert rows == [{"id": number, "twice": 2 * number} for number in range(self.COUNT)]
        assert len(self.calls()) - self.COUNT <= most_repeated
        assert not list(self.folder.glob(".*"))


@pytest.mark.extended
def test_a_lost_worker_is_replaced_and_a_lost_head_is_a_preemption(site, run):
    board = Board(site)

    def disturb():
        board.wait_for_nodes(2)
        name = the_only_job(site).submission
        kill_pod(site, name, "worker-1")
        board.wait_for_nodes(3)
        site.kubectl("delete", "pod", pod_of(site, name, "driver-0"), "--wait=false")
        eventually(lambda: len({job for _, job, _ in board.calls()}) == 2, "the next generation works", timeout=200)
        board.hurry()

    disturbed = beside_the_job(site, disturb)
    pool(site, num_nodes=2, deferrable=True, **board.arguments)
    outcome = run()
    disturbed.result()
    assert outcome.value()["count"] == board.COUNT
    assert outcome.tries["job", -1] == 1
    board.check(most_repeated=60)
    assert outcome.logged(r"2 actor\(s\) of 1 CPUs, 0 GPUs each, limited by the free CPUs. Free on 2 node")
    assert outcome.logged("its node was lost")
    assert outcome.logged(r"its Ray head was lost: driver-0 was deleted.* Submitting it again \(1 of 3\)")
    assert outcome.logged("results are there from an earlier try")
    assert_nothing_left(site)


@pytest.mark.extended
def test_nodes_are_added_and_removed_and_no_item_is_repeated(site, run):
    board = Board(site)

    def grow_and_shrink():
        board.wait_for_nodes(1)
        ref = the_only_job(site)
        changes = [resize(ref, "up", by=2)]
        board.wait_for_nodes(3)
        changes.append(resize(ref, "down", workers=1))
        pods = len([pod for pod in site.pods(ref.submission) if pod["status"]["phase"] == "Running"])
        evict(site, ref.submission)
        board.wait_for_nodes(4)
        board.hurry()
        return changes, pods

    resized = beside_the_job(site, grow_and_shrink)
    pool(site, **board.arguments)
    outcome = run()
    assert resized.result() == ([{"before": 1, "after": 3}, {"before": 3, "after": 1}], 2)
    board.check(most_repeated=0)
    assert len(outcome.logged("leaves, since its node is being removed")) == 3
    assert_nothing_left(site)


def fails():
    raise ValueError("the driver's own fault")


@pytest.mark.extended
@pytest.mark.parametrize("trouble", ["driver", "no ray"])
def test_a_failure_is_no_preemption_and_frees_the_workers(site, run, trouble):
    arguments = {"python": "/usr/bin/python3"} if trouble == "no ray" else {}
    site.task(job=SMALL_NODES, framework="ray", python_callable=fails, **arguments)
    outcome = run()
    expected = "has no Ray. Use an image" if trouble == "no ray" else "ValueError: the driver's own fault"
    assert expected in outcome.failure(JobFailedError)
    assert not outcome.logged("Submitting it again")
    assert_nothing_left(site)


def greeting_version(item, board):
    import greeting

    Path(board, os.environ["DISTJOB_IP"]).write_text(greeting.VERSION)
    while len(os.listdir(board)) < 2:
        time.sleep(0.1)
    return greeting.VERSION


@pytest.mark.extended
def test_a_node_that_comes_later_installs_the_heads_versions(site, run, index):
    index.publish("greeting", "1.0")
    folder, path = site.shared_folder()
    volumes = site.job["datas"]

    def publish_and_grow():
        eventually(lambda: list(folder.iterdir()), "an actor works", timeout=200)
        index.publish("greeting", "2.0")
        return resize(the_only_job(site), "up", by=1)

    with site.reaching_loopback():
        grown = beside_the_job(site, publish_and_grow)
        installing = {"requirements": ["greeting"], "envs": index.envs, "job": {"datas": volumes}}
        pool(site, actor=greeting_version, actor_kwargs={"board": path}, items=[1, 2], **installing)
        assert run().value() == ["1.0", "1.0"]
    assert grown.exception() is None or "has ended" in str(grown.exception())
    assert [file.read_text() for file in folder.iterdir()] == ["1.0", "1.0"]


def counts_nodes():
    import ray

    ray.init()
    (runtime.checkpoint_dir() / "nodes").write_text(str(len(ray.nodes())))
    return len(ray.nodes())


@pytest.mark.extended
@pytest.mark.parametrize("is_killed", [False, True])
def test_workers_end_by_themselves_when_no_task_is_watching(site, is_killed):
    killed = {"envs": {"DISTJOB_SERVER_LINGER": "5"}, "command": "echo began; sleep 600"}
    ref = site.hook.submit(site.described(kind="ray", **SMALL_NODES, **killed if is_killed else {"command": "true"}))
    eventually(site.live_jobs, "it starts")
    if is_killed:
        eventually(lambda: site.hook.status(ref).state == "running", "the driver runs", timeout=100)
        kill_pod(site, ref.submission, "driver-0")
    eventually(lambda: not site.live_jobs(), "its pods end", timeout=150)
    eventually(lambda: site.hook.status(ref).state == ("preempted" if is_killed else "succeeded"), "it has its verdict")


@pytest.mark.extended
def test_the_drivers_checkpoint_goes_to_an_object_store(site, run, s3):
    with site.reaching_loopback():
        site.task(job=SMALL_NODES, framework="ray", python_callable=counts_nodes, checkpoint_root=s3.url)
        assert run().value() == 2
    assert s3.newest() == {"nodes": b"2"}


@pytest.mark.extended
def test_a_job_that_waits_for_a_worker_says_why(site, run):
    job = {"roles": {"worker": {"cpu": "64"}}}
    site.task(job=job, framework="ray", command=["true"], queue_timeout=25)
    outcome = run()
    assert "Insufficient cpu" in json.dumps(outcome.log)
    assert "queue_timeout" in str(outcome.errors[-1])
    assert_nothing_left(site)


def where_it_runs(row):
    return {**row, "has_disk": os.path.exists("/mnt/own/in.parquet")}


@pytest.mark.extended
def test_actors_reach_files_that_only_the_driver_has(site, run):
    folder, _ = site.shared_folder()
    pq.write_table(pa.table({"id": range(5000)}), folder / "in.parquet", row_group_size=1000)
    volume = {"name": "own", "hostPath": {"path": str(folder)}}
    template = {
        "spec": {"volumes": [volume], "containers": [{"volumeMounts": [{"name": "own", "mountPath": "/mnt/own"}]}]}
    }
    roles = {**SMALL_NODES["roles"], "driver": {"cpu_limit": "1", "pod_template": template}}
    pool(site, actor=where_it_runs, items="/mnt/own/in.parquet", output_path="/mnt/own/out/", job={"roles": roles})
    assert run().value() == {"output_path": "/mnt/own/out", "count": 5000}
    written = pq.read_table(folder / "out")
    assert written["id"].to_pylist() == list(range(5000))
    assert not any(written["has_disk"].to_pylist())


@pytest.mark.extended
def test_a_pool_runs_as_a_ray_job(site, run, stand_in):
    stand_in(KubeRayWithRay)
    board = Board(site)
    board.hurry()
    pool(site, num_nodes=2, job={"kubernetes_kind": "RayJob"}, **board.arguments)
    outcome = run()
    assert outcome.value()["count"] == board.COUNT
    board.check(most_repeated=0)
    assert outcome.logged(r"has 2 of 2 worker node\(s\)")
    assert not outcome.logged("Ray could not be told")
    assert_nothing_left(site)
    assert not site.get("rayjobs")


def seen_by_kuberay():
    from ray.job_submission import JobSubmissionClient

    del os.environ["RAY_ADDRESS"]  # The client would prefer it.
    address, name = os.environ["RAY_DASHBOARD_ADDRESS"], os.environ["RAY_JOB_SUBMISSION_ID"]
    raise ValueError(f"it has ended: {JobSubmissionClient(f'http://{address}').get_job_status(name).is_terminal()}")


@pytest.mark.extended
def test_kuberay_finds_a_ray_job_from_the_start_and_a_drivers_error_fails_the_task(site, run, stand_in):
    stand_in(KubeRayWithRay)
    site.task(job={**SMALL_NODES, "kubernetes_kind": "RayJob"}, framework="ray", python_callable=seen_by_kuberay)
    outcome = run()
    assert "ValueError: it has ended: False" in outcome.failure(JobFailedError)
    assert not outcome.logged("Ray could not be told")
    assert_nothing_left(site)


def test_a_ray_job_fits_kuberays_schema(site, install_crd):
    install_crd("rayjobs.ray.io")
    options = {"kubernetes_kind": "RayJob", "queue": "team", "gpu_count": 1, "active_deadline_seconds": 60}
    ref = site.hook.submit(site.described(kind="ray", command=["true"], num_nodes=3, **options))
    (job,) = site.get("rayjobs")
    cluster = job["spec"]["rayClusterSpec"]
    assert cluster["workerGroupSpecs"][0]["replicas"] == 3
    assert (
        "auth_token"
        in json.loads(site.kubectl("get", "secret", cluster["authOptions"]["secretName"], "-o", "json"))["data"]
    )
    assert site.hook.status(ref).reason == "it is suspended in the queue team"
    site.hook.cancel(ref)
    assert not site.get("rayjobs")


def waits_for_a_second_worker():
    import ray

    ray.init()
    while ray.cluster_resources()["CPU"] < 2:
        time.sleep(0.5)
    time.sleep(5)
    return ray.get(ray.remote(lambda: os.environ["FROM_RUNTIME_ENV"]).remote())


@pytest.mark.extended
def test_a_retry_reattaches_and_a_scale_task_adds_a_node(site, run, monkeypatch):
    crash_once(monkeypatch, TaskRunner, "_submit", after=True)
    job = {**SMALL_NODES, "runtime_env": {"env_vars": {"FROM_RUNTIME_ENV": "yes"}}}
    arguments = {"python_callable": waits_for_a_second_worker, "wait_for_completion": False, "retries": 1}
    started = site.task(job=job, framework="ray", **arguments)
    grow = ElasticScaleOperator(task_id="grow", job=started.output, by=1)
    grow >> DistributedJobSensor(task_id="wait", job=started.output)
    outcome = run()
    assert (outcome.tries["job", -1], outcome.value("grow")) == (2, {"before": 1, "after": 2})
    assert outcome.value("wait") == "yes"
    assert len({one["metadata"]["labels"]["distjob/job"] for one in site.everything()}) == 1
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_pool_that_is_stopped_leaves_no_pod_and_no_output(site, run):
    board = Board(site)
    pool(site, run_timeout=20, **board.arguments)
    run().failure(JobTimeoutError)
    assert_nothing_left(site)
    assert board.calls()
    assert not (board.folder / "out.parquet").exists()


def trains_with_ray_train(storage_path):
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop():
        import torch

        torch.distributed.all_reduce(total := torch.ones(1))
        Path(storage_path, f"sum-{train.get_context().get_world_rank()}").write_text(str(int(total)))

    settings = {
        "scaling_config": train.ScalingConfig(num_workers=2),
        "run_config": train.RunConfig(storage_path=storage_path),
    }
    TorchTrainer(loop, **settings).fit()


@pytest.mark.extended
def test_ray_train_runs_unchanged(site, run):
    folder, path = site.shared_folder()
    site.task(job=SMALL_NODES, framework="ray", num_nodes=2, python_callable=trains_with_ray_train, op_args=[path])
    outcome = run()
    outcome.value()
    assert [file.read_text() for file in folder.glob("sum-*")] == ["2", "2"]
    assert not outcome.logged("State API may be temporarily unavailable")
