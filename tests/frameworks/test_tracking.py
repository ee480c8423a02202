"""The real MLflow, against a server of its own on loopback, and the real W&B client, offline."""

import contextlib
import os
import subprocess

import httpx
import psutil
import pytest

from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import DistributedJobSensor
from tests.support.crashing import crash_once
from tests.support.ports import free_port
from tests.support.sites import script
from tests.support.waiting import eventually

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
# Whatever else they would ask of their makers goes to a closed port.
QUIET.update(HTTPS_PROXY="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9")
# The first try fails before it has saved anything, the second after that, and the third resumes.
THREE_TRIES = """
    import os, pathlib, sys
    import mlflow, wandb
    from airflow_provider_distjob import runtime

    with open(os.environ["TRIES"], "a") as tries:
        tries.write("x")
    attempt, checkpoint = os.path.getsize(os.environ["TRIES"]), runtime.checkpoint_dir() / "model"
    with mlflow.start_run(run_name="fit") as run, wandb.init(project="p") as other:
        print("runs", run.info.run_id, other.id)
        mlflow.log_params({"resumes": checkpoint.exists(), f"new in {attempt}": 1})
        mlflow.log_param("attempt", attempt)
        mlflow.log_metric("loss", 1 / attempt, step=attempt)
        with mlflow.start_run(nested=True) as child:
            assert child.info.run_id != run.info.run_id
        assert os.listdir(runtime.checkpoint_dir()) == ["model"] * (attempt == 3)
        if attempt == 2:
            checkpoint.touch()
        sys.exit(attempt < 3)
"""


@pytest.fixture
def mlflow_server(python_of, tmp_path):
    port = free_port()
    command = [python_of("trackers"), "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{tmp_path}/mlflow.db"]
    env = {**os.environ, **QUIET, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = psutil.Popen(command, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL)

    def answers():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        try:
            eventually(answers, "MLflow's server answers", timeout=120)
            yield client
        finally:
            for process in [*server.children(recursive=True), server] if server.poll() is None else []:
                process.kill()


def runs_in(outcome):
    return [line.split()[1:] for line in outcome.printed("rank 0") if line.startswith("runs ")]


def test_the_task_links_to_its_runs_and_a_retry_continues_them_if_it_resumes(
    local_site, run, python_of, mlflow_server, tmp_path
):
    address = str(mlflow_server.base_url).rstrip("/")
    envs = {**QUIET, "TRIES": str(tmp_path / "tries"), "MLFLOW_TRACKING_URI": address.replace("//", "//me:hunter22@")}
    local_site.task(command=script(THREE_TRIES), python=python_of("trackers"), envs=envs, retries=2, deferrable=True)
    outcome = run()
    outcome.value()
    first, second, third = runs_in(outcome)
    assert (second, {*first} & {*second}) == (third, set())
    link = f"{address}/#/experiments/0/runs/{third[0]}"
    assert (outcome.xcom("_link_mlflow"), outcome.xcom("job_summary")["links"]) == (link, {"MLflow": link})
    assert {one["tool"]: (one["id"], one["url"]) for one in outcome.xcom("job_summary")["runs"]} == {
        "MLflow": (third[0], link),
        "W&B": (third[1], None),
    }
    query = {"run_id": third[0], "metric_key": "loss"}
    history = mlflow_server.get("/api/2.0/mlflow/metrics/get-history", params=query).json()["metrics"]
    stored = mlflow_server.get("/api/2.0/mlflow/runs/get", params={"run_id": third[0]}).json()["run"]
    assert [one["step"] for one in history] == [2, 3]
    params = {one["key"]: one["value"] for one in stored["data"]["params"]}
    assert params == {"resumes": "False", "attempt": "2", "new in 2": "1", "new in 3": "1"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("first_try", "second_try", "continued"),
    [
        pytest.param("start()", "start()", [0], id="left open"),
        pytest.param("start(); end()", "start()", [None], id="finished before the failure"),
        pytest.param("start('fold 0')", "start('fold 1')", [None], id="another name"),
        pytest.param("start(); end(); start()", "start()", [None], id="one of several, with no names"),
        pytest.param("start('a'); end(); start('b')", "start('a'); end(); start('b')", [None, 1], id="a sweep"),
        pytest.param("start()", "os.environ['DISTJOB_NEW_RUNS'] = '1'; start()", [None], id="turned off"),
    ],
)
def test_a_retry_never_writes_into_another_run(local_site, run, python_of, tmp_path, first_try, second_try, continued):
    source = f"""
        import os, mlflow, wandb
        from airflow_provider_distjob import runtime

        def start(name=None):
            print("runs", mlflow.start_run(run_name=name).info.run_id, wandb.init(name=name).id)

        def end():
            mlflow.end_run()
            wandb.finish()

        if (checkpoint := runtime.checkpoint_dir() / "model").exists():
            {second_try}
        else:
            checkpoint.touch()
            {first_try}
            raise ValueError("loss is NaN")
    """
    envs = {**QUIET, "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    local_site.task(command=script(source), python=python_of("trackers"), envs=envs, retries=1)
    outcome = run()
    assert outcome.value() is None
    of_mlflow, of_wandb = zip(*runs_in(outcome), strict=True)
    for ids in (of_mlflow, of_wandb):
        before, after = ids[: first_try.count("start")], ids[first_try.count("start") :]
        assert [before.index(one) if one in before else None for one in after] == continued


@pytest.mark.extended
def test_after_a_job_whose_end_no_try_saw_an_older_run_is_not_continued(
    local_site, run, python_of, monkeypatch, tmp_path
):
    crash_once(monkeypatch, TaskRunner, "_conclude", call=2, after=False)
    envs = {**QUIET, "TRIES": str(tmp_path / "tries"), "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    local_site.task(command=script(THREE_TRIES), python=python_of("trackers"), envs=envs, retries=2)
    outcome = run()
    assert outcome.value() is None
    first, _, third = runs_in(outcome)
    assert {*first} & {*third} == set()


@pytest.mark.extended
def test_ranks_that_restart_for_a_resize_continue_their_run(local_site, run, python_of):
    source = """
        import time, wandb
        from airflow_provider_distjob import runtime
        if runtime.is_master():
            print("runs", wandb.init().id)
            (runtime.checkpoint_dir() / "model").touch()
        time.sleep(600 if runtime.world_size() == 1 else 5)
    """
    options = {"python": python_of("trackers"), "envs": QUIET, "max_workers": 2, "wait_for_completion": False}
    job = local_site.task(command=script(source), **options)

    def await_checkpoint(_):
        eventually(lambda: list(local_site.root.rglob("model")), "the first checkpoint")

    grow = ElasticScaleOperator(task_id="grow", job=job.output, by=1, pre_execute=await_checkpoint)
    grow >> DistributedJobSensor(task_id="wait", job=job.output)
    outcome = run()
    before, after = runs_in(outcome)
    assert before == after == [one["id"] for one in outcome.xcom("job_summary", "wait")["runs"]]
