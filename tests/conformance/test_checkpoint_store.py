"""An object store as `checkpoint_root`, on every backend."""

import asyncio
import base64
import json
import os
import time
from types import SimpleNamespace

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from airflow_provider_distjob.lifecycle import client
from tests.support.package_index import write_files
from tests.support.services import SERVICES
from tests.support.sites import assert_nothing_left, beside_the_job, oldest_python, script
from tests.support.waiting import eventually


@pytest.mark.ci_sites("azure")
def test_a_retry_resumes_from_the_shards_of_all_ranks(connected_site, s3, tmp_path, run):
    @task.distributed_job(
        **connected_site.arguments(checkpoint_root=s3.url, num_nodes=2, processes_per_node=2), retries=1
    )
    def job():
        import os
        import time

        folder = runtime.checkpoint_dir()
        found = {path.name: path.read_text() for path in folder.glob("shard-*")}
        if found:
            (folder / f"final-{runtime.rank()}").write_text("done")
            return {"found": found, "has_keys": any("_STORE" in name for name in os.environ)}
        time.sleep(3)  # Ranks that share a machine must all have looked before the first one writes.
        for step in ("first", "second"):
            (folder / f"shard-{runtime.rank()}").write_text(step)
            runtime.commit_checkpoint()
        (folder / f"shard-{runtime.rank()}").write_text("never committed")
        time.sleep(3)
        raise RuntimeError("a simulated failure")

    job()
    outcome = run()
    shards = {f"shard-{rank}": "second" for rank in range(4)}
    assert outcome.value() == {"found": shards, "has_keys": False}
    assert s3.secret not in "\n".join([*outcome.log, outcome.stored])
    assert_nothing_left(connected_site)

    url = outcome.xcom("job_summary")["checkpoint_dir"]
    assert url.startswith(f"{s3.url}/")
    folder = connected_site.hook.download_checkpoint(url, tmp_path / "fetched")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {
        **shards,
        **{f"final-{rank}": "done" for rank in range(4)},
    }


@pytest.mark.ci_sites("kubernetes", "ray")
def test_what_a_script_saves_on_sigterm_is_uploaded(connected_site, s3, run):
    folder = "$DISTJOB_CHECKPOINT_DIR"
    command = f"trap 'echo last >{folder}/on-stop-$RANK; exit 0' TERM; echo 1 >{folder}/step-$RANK; sleep 600 & wait"
    envs = {"DISTJOB_CHECKPOINT_QUIET_SECONDS": 1}
    connected_site.task(command=command, checkpoint_root=s3.url, num_nodes=2, envs=envs)

    def cancel_once_saved():
        eventually(lambda: len(s3.newest() or ()) == 2, "the script's files are saved without any call", timeout=120)
        connected_site.hook.cancel(*connected_site.live_jobs())

    cancelling = beside_the_job(connected_site, cancel_once_saved)
    run()
    cancelling.result()
    assert s3.newest() == {"step-0": b"1\n", "step-1": b"1\n", "on-stop-0": b"last\n", "on-stop-1": b"last\n"}
    assert_nothing_left(connected_site)


@pytest.mark.ci_sites("local")
def test_a_last_upload_that_fails_is_no_success(connected_site, s3, run):
    shared, as_seen = connected_site.shared_folder()
    command = (
        f"touch {as_seen}/up; until [ -e {as_seen}/go ]; do sleep 0.1; done; echo 1 >$DISTJOB_CHECKPOINT_DIR/model"
    )
    job = {"datas": {"shared": "/mnt/shared"}} if as_seen.startswith("/mnt") else {}
    connected_site.task(job=job, command=command, checkpoint_root=s3.url, envs={"DISTJOB_STORE_TIMEOUT": 2})

    def take_the_store_away():
        eventually((shared / "up").exists, "the rank runs", timeout=120)
        s3.relay.is_away = True
        (shared / "go").touch()

    beside_the_job(connected_site, take_the_store_away)
    outcome = run()
    assert "The ranks have succeeded, but their last checkpoint cannot be uploaded" in outcome.failure(JobFailedError)
    assert s3.newest() is None


@pytest.mark.ci_sites("local")
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [("bucket", "Create the bucket modles"), ("key", "it answers 403"), ("connection", "which Airflow does not have")],
)
def test_a_wrong_bucket_or_key_is_refused_before_anything_starts(
    connected_site, s3, mistake, expected, monkeypatch, run
):
    url = {"bucket": s3.url.replace("models", "modles"), "connection": "s3://nobody@models"}.get(mistake, s3.url)
    if mistake == "key":
        monkeypatch.setenv(f"AIRFLOW_CONN_{s3.conn_id.upper()}", json.dumps({**s3.connection, "password": "mistyped"}))
    connected_site.task(command="sleep 600", checkpoint_root=url, retries=2)
    outcome = run()
    message = outcome.failure(Exception)
    assert isinstance(outcome.errors[-1].__cause__ or outcome.errors[-1], InvalidJobError)
    assert expected in message
    assert "mistyped" not in message
    assert outcome.tries["job", -1] == 1
    assert not connected_site.live_jobs()


@pytest.mark.ci_sites("local")
def test_blob_storage_keeps_checkpoints_too(connected_site, blob, run):
    command = """cd $DISTJOB_CHECKPOINT_DIR; [ -e big ] && exec sha256sum -c sum
        head -c 20000000 /dev/urandom >big; sha256sum big >sum; exit 3"""
    connected_site.task(command=command, checkpoint_root=blob.url, retries=1)
    outcome = run()
    outcome.value()
    assert outcome.printed("rank 0")[-1] == "big: OK"
    assert outcome.logged("Restored a checkpoint of 2 file")
    assert blob.secret not in "\n".join([*outcome.log, outcome.stored])


@pytest.mark.ci_sites("local")
@pytest.mark.parametrize(("function", "resumed_from"), [("train", "200"), ("save", "100")])
def test_a_script_that_never_commits_keeps_its_last_save_unless_it_raised_in_it(
    connected_site, s3, function, resumed_from, run
):
    source = f"""
        import os, pathlib, time
        model = pathlib.Path(os.environ["DISTJOB_CHECKPOINT_DIR"], "model")
        if model.exists():
            raise SystemExit(print("resumed from", model.read_text()))
        model.write_text("100")
        time.sleep(3)
        def {function}():
            model.write_text("200")
            raise ValueError("a simulated failure")
        {function}()
    """
    envs = {"DISTJOB_CHECKPOINT_QUIET_SECONDS": 0.5}
    connected_site.task(command=script(source), checkpoint_root=s3.url, envs=envs, retries=1)
    assert run().printed("rank 0")[-1] == f"resumed from {resumed_from}"


@pytest.mark.ci_sites("local")
def test_a_slow_last_upload_is_no_stall_and_gives_a_server_no_time_to_fail_the_job(connected_site, s3, run):
    source = """
        import json, os, pathlib, socket, time
        config, folder = json.loads(os.environ["TF_CONFIG"]), pathlib.Path(os.environ["DISTJOB_CHECKPOINT_DIR"])
        host, port = config["cluster"]["ps"][0].split(":")
        if config["task"]["type"] == "ps":
            (folder / "variables").write_text("1")
            socket.create_server(("", int(port))).accept()[0].recv(1)
            time.sleep(0.5)
            raise SystemExit("the client has gone")
        (folder / "model").write_bytes(os.urandom(6_000_000))
        while (client := socket.socket()).connect_ex((host, int(port))):
            time.sleep(0.1)
    """
    s3.relay.bytes_per_second = 500_000
    job = {"kind": "tensorflow", "ps_count": 1}
    connected_site.task(job=job, command=script(source), checkpoint_root=s3.url, stall_timeout=8)
    outcome = run()
    outcome.value()
    assert outcome.logged("The checkpoint is still being uploaded")
    assert sorted(s3.newest()) == ["model", "variables"]


@pytest.mark.extended
def test_training_goes_on_while_the_store_is_away_for_a_minute(local_site, s3, run):
    source = """
        import time
        from airflow_provider_distjob import runtime
        longest = 0
        for step in range(70):
            began = time.monotonic()
            (runtime.checkpoint_dir() / f"shard-{runtime.rank()}").write_text(str(step))
            runtime.commit_checkpoint()
            longest = max(longest, time.monotonic() - began)
            time.sleep(1)
        runtime.set_result(longest)
    """
    local_site.task(command=script(source), checkpoint_root=s3.url, num_nodes=2)

    def take_the_store_away():
        eventually(s3.checkpoints, "the first checkpoint is saved")
        s3.relay.is_away = True
        time.sleep(60)
        s3.relay.is_away = False

    beside_the_job(local_site, take_the_store_away)
    outcome = run()
    assert outcome.value() < 30, "no commit waits for the store"
    assert len(outcome.logged("cannot be used for now")) == len(outcome.logged("answers again")) == 1
    assert s3.newest() == {"shard-0": b"69", "shard-1": b"69"}


def test_without_a_connection_the_nodes_own_identity_is_used(local_site, s3, monkeypatch, run):
    for name, value in s3.config.items():
        monkeypatch.setenv(f"AWS_{name.upper().replace('ENDPOINT', 'ENDPOINT_URL')}", value)
    url = s3.url.replace(f"{s3.conn_id}@", "")
    local_site.task(command="echo 1 >$DISTJOB_CHECKPOINT_DIR/model", checkpoint_root=url)
    local_site.task("misspelt", command="true", checkpoint_root=url.replace("models", "modles"))
    outcome = run()
    assert "Create the bucket modles" in outcome.failure(InvalidJobError, "misspelt")
    assert s3.newest() == {"model": b"1\n"}


def test_a_dry_run_asks_no_store_and_shows_no_key(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", '{"conn_type": "kubernetes", "extra": {"namespace": "a"}}')
    monkeypatch.setenv("AIRFLOW__DISTJOB__STAGING_ROOT", s3.url)
    code = write_files(tmp_path, {"data": os.urandom(2_000_000)})
    spec = resolve({"command": "true", "image": "a"}, code=str(code), checkpoint_root=s3.url)
    *_, secret = asyncio.run(client.dry_run(spec, "cluster", SERVICES))
    shown = {name: base64.b64decode(value) for name, value in secret["data"].items()}
    assert (shown["env-DISTJOB_CHECKPOINT_STORE"], shown["env-DISTJOB_STAGING_STORE"]) == (b"***", b"***")
    assert s3.relay.bytes_sent == 0


@pytest.mark.extended
def test_python_3_9_without_obstore_gets_it_from_the_package_index(local_site, s3, monkeypatch, run):
    monkeypatch.setattr(
        "airflow_provider_distjob.runtime.agent.commands.sys", SimpleNamespace(executable=oldest_python())
    )
    command = "cd $DISTJOB_CHECKPOINT_DIR; [ -e model ] || { head -c 20000000 /dev/zero >model; exit 1; }; wc -c model"
    local_site.task(command=command, checkpoint_root=s3.url, retries=1)
    outcome = run()
    assert outcome.logged(r"\+ obstore==0\.8")
    assert outcome.printed("rank 0")[-1] == "20000000 model"
