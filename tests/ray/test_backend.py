import asyncio
import json
import os
import time

import psutil
import pytest

from airflow_provider_distjob import runtime, sizing
from airflow_provider_distjob.backends.ray.backend import RayBackend
from airflow_provider_distjob.backends.ray.client import RayClient
from airflow_provider_distjob.exceptions import (
    BackendError,
    InvalidJobError,
    JobCancelledError,
    JobFailedError,
    JobTimeoutError,
)
from airflow_provider_distjob.lifecycle.connections import open_backend
from tests.support.ports import free_port
from tests.support.ray_cluster import RayCluster, RaySite
from tests.support.resizing import Elastic, resize, workers_that_fit
from tests.support.services import SERVICES
from tests.support.sites import assert_nothing_left, beside_the_job, in_background, script, use, when_running
from tests.support.waiting import eventually


@pytest.mark.extended
def test_nodes_get_the_gpus_that_ray_assigned_and_a_failed_job_is_red_on_ray_too(site, run, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "planted-secret")
    command = 'echo "gpus=$CUDA_VISIBLE_DEVICES"; sleep 3; [ $DISTJOB_ROLE = ps ]'
    job = {"kind": "tensorflow", "ps_count": 1}
    site.task(job=job, command=command, num_nodes=2, gpu_count=2, secret_envs={"TOKEN": "variable:token"})
    outcome = run()
    outcome.failure(JobFailedError)
    assert [outcome.printed(label) for label in ("rank 0", "rank 1", "ps-0")] == [["gpus=0,1"], ["gpus=0,1"], ["gpus="]]
    name = outcome.xcom("job_ref")["name"]
    assert outcome.logged(f"Ray dashboard: .*/#/jobs/{name}")
    assert outcome.logged("whoever can run a job on this cluster can read secret_envs")
    eventually(lambda: site.record(name)["status"] == "FAILED", "Ray shows it as failed")
    assert "planted-secret" not in json.dumps(site.record(name))


@pytest.mark.extended
def test_a_gang_that_does_not_fit_says_why_and_starts_no_part(site, run):
    site.task(command="echo started", num_nodes=3, gpu_count=2, queue_timeout=20)
    outcome = run()
    assert "3 x worker of 1 CPUs, 2 GPUs (room for 2)" in outcome.failure(JobTimeoutError)
    assert not outcome.printed("rank 0")


def double(number):
    return 2 * number, os.environ["COST"], runtime.checkpoint_dir().name


@pytest.mark.extended
def test_a_ray_driver_runs_once_and_its_workers_have_its_code_and_variables(site, run):
    def drive():
        import ray

        ray.init()
        fits = sizing.calculate_optimal_actors_for_stage(sizing.Stage("a", cpus=1, gpus=0.6), 100, 0, 0, True)
        try:
            sizing.calculate_optimal_actors_for_stage_with_wait(sizing.Stage("b", gpus=3), 1, (0, 0), timeout=1)
        except TimeoutError:
            return ray.get(ray.remote(double).remote(21)), fits, runtime.checkpoint_dir().name

    site.task(framework="ray", python_callable=drive, envs={"COST": "$HOME ${X}"})
    remote, fits, folder = run().value()
    assert (remote, fits) == ([42, "$HOME ${X}", folder], 4)
    assert_nothing_left(site)


def test_a_job_cancelled_while_pending_never_runs_its_work(site, tmp_path, monkeypatch):
    # As if Ray had lost the stop, which it does while a job has no supervisor yet.
    original = RayClient.json

    async def without_stops(self, method, path, *args, **kwargs):
        return None if path.endswith("/stop") else await original(self, method, path, *args, **kwargs)

    monkeypatch.setattr(RayClient, "json", without_stops)
    ref = site.hook.submit(site.described(command=["touch", str(tmp_path / "ran")]))
    assert site.hook.cancel(ref, "not wanted").reason == "not wanted"
    eventually(lambda: site.record(ref.name)["status"] == "FAILED", "its driver gives up")
    assert (site.hook.status(ref).state, (tmp_path / "ran").exists()) == ("cancelled", False)


@pytest.mark.extended
def test_no_process_outlives_a_driver_that_is_killed(site, run):
    when_running(site, site.kill_driver)
    site.task(command="(setsid sleep 600 &); sleep 600", num_nodes=2)
    assert "its driver died" in run().failure(JobFailedError)
    assert_nothing_left(site)


@pytest.mark.extended
def test_the_death_of_a_nodes_actor_fails_the_job_with_rays_reason(site, run):
    def kill_the_actor(_):
        actors = site.cluster.listed("actors")
        (pid,) = (one["pid"] for one in actors if (one["class_name"], one["state"]) == ("DistJobNode", "ALIVE"))
        psutil.Process(pid).kill()

    killed = when_running(site, kill_the_actor)
    site.task(command="sleep 600")
    message = run().failure(JobFailedError)
    killed.result()
    assert "the Ray actor of worker-0 died: " in message
    assert "Worker exit type: SYSTEM_ERROR" in message
    assert_nothing_left(site)


def test_a_lost_node_is_a_preemption(site, run):
    # Both nodes start before the job does, while the machine is least busy.
    spot_nodes = {site.add_node(num_cpus=1, labels={"pool": "spot"}) for _ in range(2)}
    board, inside = site.shared_folder()

    def lose_the_jobs_node():
        def used_nodes():
            return {actor["node_id"] for actor in site.cluster.listed("actors") if actor["state"] == "ALIVE"}

        eventually((board / "tried").exists, "the first job runs", timeout=360)
        (node_id,) = eventually(lambda: used_nodes() & spot_nodes, "Ray lists its actor")
        site.lose_node(node_id)

    lost = beside_the_job(site, lose_the_jobs_node)
    # The second job ends at once only if it gets the checkpoint folder of the first.
    command = f'cd "$DISTJOB_CHECKPOINT_DIR"; [ -e tried ] || {{ touch tried {inside}/tried; sleep 600; }}'
    site.task(job={"node_selectors": {"pool": "spot"}}, command=command, deferrable=True)
    outcome = run()
    lost.result()
    outcome.value()
    assert (outcome.tries["job", -1], outcome.xcom("job_summary")["preemptions"]) == (1, 1)
    assert_nothing_left(site)


@pytest.mark.extended
def test_following_a_log_does_not_download_it_again(site, monkeypatch):
    fetched, original = [], RayClient.file

    async def counting(self, node_id, name):
        content = await original(self, node_id, name)
        fetched.append(len(content))
        return content

    monkeypatch.setattr(RayClient, "file", counting)
    source = "import time\nprint(('x' * 99 + '\\n') * 50_000, end='')\nfor n in range(10): time.sleep(0.6); print(n)"
    ref = site.hook.submit(site.described(command=script(source)))

    async def read():
        async with open_backend(site.conn_id, SERVICES) as backend:
            return [line async for chunk in backend.logs(ref, "worker-0", None) for line in chunk.lines]

    lines = asyncio.run(read())
    assert sum(b"xxx" in line for line in lines) == 50_000
    assert sum(fetched) < 1.5 * sum(map(len, lines))


def test_what_ray_cannot_run_is_refused_and_a_wrong_token_is_named(site, run, monkeypatch):
    with pytest.raises(InvalidJobError, match="cannot run here"):
        site.hook.submit({"kind": "mpi", "command": "true"})
    monkeypatch.setenv(f"AIRFLOW_CONN_{site.conn_id.upper()}", json.dumps({**site.connection, "password": "wrong"}))
    with pytest.raises(BackendError, match="does not accept the token"):
        site.hook.submit(site.described(command="true"))


@pytest.mark.ray
@pytest.mark.extended
def test_a_job_lost_with_the_head_ends(run, tmp_path, monkeypatch):
    clusters = [RayCluster()]
    using = use(RaySite(clusters[0], tmp_path), monkeypatch)
    site = next(using)

    def replace_head(_):
        clusters[0].close()
        time.sleep(1)
        clusters[0] = RayCluster(clusters[0].port, clusters[0].token)

    replaced = when_running(site, replace_head)
    site.task(command="sleep 600")
    try:
        assert "Ray's head was replaced" in run().failure(JobCancelledError)
    finally:
        replaced.result()
        next(using, None)
        clusters[0].close()


def test_a_running_job_finds_a_request_to_stop_although_rays_own_stop_is_lost(site, monkeypatch):
    original = RayClient.json

    async def without_stops(self, method, path, *args, **kwargs):
        return None if path.endswith("/stop") else await original(self, method, path, *args, **kwargs)

    ref = site.hook.submit(site.described(command="sleep 600"))
    eventually(lambda: site.hook.status(ref).state == "running", "it runs")
    monkeypatch.setattr(RayClient, "json", without_stops)
    assert in_background(lambda: site.hook.cancel(ref, "not wanted")).result(60).reason == "not wanted"
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_resize_leaves_no_ray_jobs_behind_even_if_they_end_late(site, monkeypatch):
    create = RayBackend._create

    async def create_slow(self, request):
        # A busy cluster can take longer to run a job that does nothing than the resized job has left.
        await create(self, {**request, "entrypoint": f"until [ -e {job.board}/finish ]; do sleep 1; done; sleep 15"})

    def holders():
        names = [job["submission_id"] or "" for job in site.cluster.call("GET", "/api/jobs/")]
        return [name for name in names if name.startswith(f"{job.ref.name}-size-")]

    job = Elastic(site, workers=1).submit()
    monkeypatch.setattr(RayBackend, "_create", create_slow)
    resize(job.ref, by=1)
    assert holders()
    assert job.finish() == 2
    driver = f"/api/jobs/{job.ref.submission}"
    eventually(lambda: site.cluster.call("GET", driver)["status"] == "SUCCEEDED", "the supervisor exits")
    # Ray takes a few seconds to write back a record that was deleted too early.
    time.sleep(5)
    assert not holders()


def test_free_capacity_is_read_afresh_each_time(site, monkeypatch):
    worker = site.little_room(monkeypatch)
    assert workers_that_fit(site, worker) == 2
    site.hook.submit(site.described(command="sleep 600", **worker))
    site.wait_for_gpus_in_use(2)
    assert workers_that_fit(site, worker) == 1


@pytest.mark.extended
def test_the_driver_reaches_its_own_dashboard_past_the_clusters_proxy(site):
    proxy = f"http://127.0.0.1:{free_port()}"
    variables = {"http_proxy": proxy, "HTTP_PROXY": proxy, "no_proxy": "own.invalid", "NO_PROXY": "own.invalid"}
    source = "import os; from airflow_provider_distjob import runtime; runtime.set_result(os.environ['no_proxy'])"
    ref = site.hook.submit(site.described(command=["python", "-c", source], runtime_env={"env_vars": variables}))
    assert site.hook.wait(ref) == "own.invalid"
