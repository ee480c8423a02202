"""What the options come to in real pods."""

import json
import os
import runpy
import shutil
import time
from pathlib import Path

import pytest
from airflow.sdk import task

from airflow_provider_distjob.exceptions import JobCancelledError, JobFailedError, JobTimeoutError
from tests.support.cluster import item
from tests.support.dag_runs import run_through_airflow
from tests.support.sites import assert_nothing_left, cannot_run, when_running
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "dags_examples/train_digits.py"


@pytest.mark.extended
def test_the_demo_trains_across_pods_with_only_a_connection_and_an_image(site, database):
    dag = runpy.run_path(str(EXAMPLE))["train_digits"]()
    dag.relative_fileloc = EXAMPLE.name
    dag.get_task("train").conn_id, dag.get_task("train").image = site.conn_id, site.cluster.image
    outcome = run_through_airflow(dag)
    assert outcome.value("train")["accuracy"] > 0.9
    assert outcome.logged(r"\[rank 1\] epoch 10")
    assert len(outcome.logged("checkpoint_dir.. is scratch space")) == 1


@pytest.mark.extended
def test_a_function_meets_the_restricted_level_and_a_root_command_is_told_that_it_does_not(site, run):
    site.kubectl("label", "namespace", site.namespace, "pod-security.kubernetes.io/enforce=restricted")

    @task.distributed_job(**site.arguments())
    def job():
        import getpass

        Path("in-the-working-directory").touch()
        (Path.home() / "at-home").touch()
        return os.getuid(), getpass.getuser()

    job() >> site.task("command", command="true")
    outcome = run()
    assert outcome.value() == [65532, "distjob"]
    assert "violates PodSecurity" in outcome.failure(JobFailedError, "command")


def test_options_reach_the_pod_and_one_delete_removes_everything(site, dag, run, tmp_path):
    (tmp_path / "settings.ini").write_text("from the dag\n")
    site.kubectl("create", "secret", "generic", "own", "--from-literal=key=value-in-the-cluster")
    site.apply(item("v1", "ServiceAccount", "trainer"))
    job = {
        "config_files": {"settings.ini": "/etc/settings.ini"},
        "data_dirs": {site.cluster.shared_folder: "/host"},
        "secret_envs": {"OWN": "kubernetes:own/key"},
        "shm_size": "300Mi",
        "working_dir": "/tmp",
        "service_account": "trainer",
        "node_selectors": {"kubernetes.io/os": "linux"},
        "tolerations": ["gpu=yes:NoSchedule"],
        "image_pull_secrets": ["registry"],
        "labels": {"team": "vision"},
        "pod_template": {"spec": {"containers": [{"env": [{"name": "EXPANDED", "value": "$(DISTJOB_ROLE)"}]}]}},
    }
    command = """cat /etc/settings.ini; ls -d /etc/passwd /host; df --output=size -BM /dev/shm | tail -1 | tr -d ' '
        echo "$PWD ${#OWN} $OWN $EXPANDED $OMP_NUM_THREADS $NVIDIA_VISIBLE_DEVICES" """
    site.task("Task_7" + "x" * 200, command=command, job=job, cpu="100m", memory="500Mi")
    outcome = run()
    assert outcome.printed("rank 0") == ["from the dag", "/etc/passwd", "/host", "300M", "/tmp 20 *** worker 1 void"]

    objects = site.get("jobs,pods,services,secrets", "-l", f"distjob/dag-id={dag.dag_id},team=vision")
    assert [one["kind"] for one in objects] == ["Job", "Pod", "Service", "Secret"]
    assert objects[0]["metadata"]["annotations"]["distjob/task-id"] == "Task_7" + "x" * 200
    assert 3600 <= objects[0]["spec"]["ttlSecondsAfterFinished"] < 3700
    pod = objects[1]["spec"]
    assert (pod["serviceAccountName"], pod["imagePullSecrets"]) == ("trainer", [{"name": "registry"}])
    assert {"key": "gpu", "operator": "Equal", "value": "yes", "effect": "NoSchedule"} in pod["tolerations"]
    assert pod["containers"][0]["resources"]["limits"] == {"cpu": "100m", "memory": "500Mi"}
    site.kubectl("delete", "job", objects[0]["metadata"]["name"])
    eventually(lambda: not site.everything(), "everything goes")


@pytest.mark.extended
def test_an_init_containers_lines_are_shown_and_its_failure_is_named(site, run, deferrable):
    def with_init(command):
        fetch = {"name": "fetch", "image": site.cluster.image, "command": ["sh", "-c", command]}
        return {"job": {"pod_template": {"spec": {"initContainers": [fetch]}}}, "deferrable": deferrable}

    site.task("good", command="echo trained", **with_init("echo fetched")) >> site.task(
        command="true", **with_init("echo no such repository; exit 3")
    )
    outcome = run()
    assert outcome.printed("rank 0") == ["(fetch) fetched", "trained", "(fetch) no such repository"]
    message = outcome.failure(JobFailedError)
    assert "failed first, in its init container fetch, exit code 3" in message
    assert message.endswith("no such repository")


@pytest.mark.extended
def test_a_sidecar_that_never_ends_costs_neither_the_verdict_nor_the_result(site, run, monkeypatch):
    monkeypatch.setattr("airflow_provider_distjob.backends.kubernetes.status.outcomes.SIDECAR_SECONDS", 1)
    sidecar = {"name": "proxy", "image": site.cluster.image, "command": ["sleep", "600"]}

    @task.distributed_job(**site.arguments({"pod_template": {"spec": {"containers": [sidecar]}}}, log_ranks=[]))
    def job():
        return 42

    job()
    assert run().value() == 42
    assert_nothing_left(site)


@pytest.mark.extended
def test_clean_pod_policies(site, run):
    site.task("all", command="true", job={"clean_pod_policy": "All"})
    site.task("none", command="true", job={"clean_pod_policy": "None"})
    run().value("all")
    eventually(lambda: len(site.everything()) == 4, "one job is left")
    (job,) = site.get("jobs")
    assert job["metadata"]["name"].startswith("none-")
    assert job["spec"]["ttlSecondsAfterFinished"] == 7 * 24 * 3600


@pytest.mark.extended
def test_pods_that_a_delete_has_orphaned_are_stopped(site, run):
    site.task(command="sleep 600")
    when_running(site, lambda _: site.kubectl("delete", "jobs", "--all", "--cascade=orphan"))
    assert "deleted outside Airflow" in run().failure(JobCancelledError)
    assert_nothing_left(site)


def test_the_first_failure_is_found_in_a_deleted_pod_with_no_log_being_read(site, run):
    @task.distributed_job(**site.arguments(num_nodes=2, log_ranks=[]))
    def job():
        import threading

        raised = Path(os.environ["DISTJOB_CHECKPOINT_DIR"], "raised")
        if os.environ["RANK"] == "1":
            raised.touch()
            threading.Thread(target=time.sleep, args=[600]).start()
            raise KeyError("first, and slow to exit")
        while not raised.exists():
            time.sleep(0.1)
        time.sleep(1)
        raise OSError("second")

    job()
    assert "KeyError: 'first, and slow to exit'" in run().failure(JobFailedError)
    eventually(lambda: [pod["spec"]["hostname"][-1] for pod in site.get("pods")] == ["0"], "rank 1's pod is deleted")


@pytest.fixture
def no_python(site):
    """A PATH like that of an image with a shell and little else."""
    folder = Path(site.cluster.shared_folder, site.namespace + "-bin")
    if not site.cluster.is_kubelab:
        cannot_run("needs a folder on the cluster's node")
    folder.mkdir()
    for program in ("sh", "sleep", "mkdir", "getent"):
        (folder / program).symlink_to(shutil.which(program, path="/usr/bin"))
    return {"PATH": f"/mnt/shared/{folder.name}"}


@pytest.mark.extended
def test_a_command_needs_no_python(site, run, no_python, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "planted-value")
    command = 'command -v python3; getent hosts $MASTER_ADDR >/dev/null && echo "$RANK/$WORLD_SIZE $TOKEN"; sleep 6; '
    command += '[ $RANK = 2 ] && echo "last words" >&2 && exit 9; sleep 600'
    site.task(command=command, num_nodes=3, envs=no_python, secret_envs={"TOKEN": "variable:token"})
    outcome = run()
    assert [outcome.printed(f"rank {rank}")[0] for rank in range(3)] == ["0/3 ***", "1/3 ***", "2/3 ***"]
    message = outcome.failure(JobFailedError)
    assert "rank 2 (worker-2" in message
    assert "exit code 9" in message
    assert message.endswith("2 other ranks stopped after it.\n  2/3 ***\n  last words")
    assert "planted-value" not in json.dumps(site.get("jobs,pods"))


@pytest.mark.extended
def test_without_python_a_stopped_command_gets_its_grace_period(site, run, no_python):
    inner = 'trap "sleep 1; echo saved; exit 0" TERM; while :; do sleep 1 & wait; done'
    site.task(command='sh -c "$INNER"; echo not reached', envs={**no_python, "INNER": inner}, run_timeout=8)
    outcome = run()
    outcome.failure(JobTimeoutError)
    assert outcome.printed("rank 0")[-1] == "saved"


@pytest.mark.extended
def test_without_python_a_function_says_what_is_missing(site, run, no_python):
    site.task(python_callable=nothing, envs=no_python)
    assert "no Python 3.9 or later named python3, which a function needs" in run().failure(JobFailedError)


def nothing(): ...
