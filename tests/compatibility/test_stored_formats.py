"""What a release stored must open, whole. Never edit a sample: add a folder for a new version."""

import asyncio
import importlib
import json
import shutil
import socket
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob.backends.azureml import state
from airflow_provider_distjob.backends.kubernetes import kinds
from airflow_provider_distjob.backends.ray import state as ray_state
from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from airflow_provider_distjob.lifecycle.accounting import describe_time
from airflow_provider_distjob.lifecycle.follow import follow
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.results import fetch_checkpoint_dir, fetch_result
from airflow_provider_distjob.lifecycle.scale_record import ScaleRecord
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchRequest
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.sensors import ClusterCapacitySensor
from airflow_provider_distjob.spec import JobRef, ReplicaStatus
from airflow_provider_distjob.spec.size import Size
from airflow_provider_distjob.spec.status import Stop
from tests.support.pool_data import Try
from tests.support.rendering import render_job
from tests.support.services import SERVICES

TASK = TaskKey(dag_id="d", task_id="t", run_id="r")
READERS = {
    "reference": JobRef,
    "task state": TaskRecord,
    "verdict": Verdict,
    "progress": Progress,
    "size": Size,
    "cluster task state": ScaleRecord,
    "stop request": Stop,
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def folder(request):
    return request.param


@pytest.fixture
def samples(folder):
    return json.loads((folder / "samples.json").read_text())


def holds(read, stored):
    """It may have gained keys, and a newer version."""
    if isinstance(stored, dict):
        return all(key == "version" or (key in read and holds(read[key], value)) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("name", READERS)
def test_values_open_whole_and_a_later_version_is_refused(samples, name):
    assert holds(READERS[name].from_dict(samples[name]).to_dict(), samples[name])
    with pytest.raises(InvalidJobError, match="Upgrade airflow-provider-distjob"):
        READERS[name].from_dict({**samples[name], "version": 1000})


def test_a_later_version_is_refused_inside_another_value_too(samples):
    with pytest.raises(InvalidJobError, match="This job reference has format version 1000"):
        TaskRecord.from_dict({**samples["task state"], "ref": {**samples["reference"], "version": 1000}})


def test_a_sensor_reads_the_summary_of_a_task_that_has_ended(samples, monkeypatch):
    async def pull(task, key):
        return samples[{"job_ref": "reference", "job_summary": "summary"}[key]]

    async def state_of(task, if_absent):
        return "success"

    monkeypatch.setattr(sdk, "pull_xcom", pull)
    monkeypatch.setattr(sdk, "task_state", state_of)
    request = WatchRequest(job_task=TASK)
    verdict = asyncio.run(follow(request, SERVICES))
    assert (verdict.state, verdict.summary) == (samples["summary"]["state"], samples["summary"])


def test_a_saved_result_stands_in_for_a_log_that_is_gone(samples, local_site, monkeypatch):
    async def pull(task, key):
        return samples["saved result"]

    monkeypatch.setattr(sdk, "pull_xcom", pull)
    place = {"host": socket.gethostname(), "root": str(local_site.root)}
    ref = JobRef(name="gone", backend="local", nonce="00", location=place)
    verdict = Verdict(job=ref, state="succeeded", result_at=samples["saved result"]["at"])
    assert asyncio.run(fetch_result(verdict, SERVICES, TASK)) == {"loss": 0.25}


@pytest.mark.parametrize(
    ("name", "operator", "value"),
    [("scale event", ElasticScaleOperator, {"before": 2, "after": 2}), ("capacity event", ClusterCapacitySensor, 3)],
)
def test_events_resume_their_tasks(samples, name, operator, value):
    task, context = operator(task_id="t"), {"params": {}}
    assert task.execute_complete(context, samples[name]) == value
    with pytest.raises(InvalidJobError, match="Upgrade airflow-provider-distjob"):
        task.execute_complete(context, {**samples[name], "version": 1000})


def test_triggers_are_rebuilt(samples):
    for path, arguments in samples["triggers"]:
        module, _, name = path.rpartition(".")
        assert holds(getattr(importlib.import_module(module), name)(**arguments).serialize(), [path, arguments])


def test_jobs_on_clusters_are_recognised(samples):
    job = render_job({"image": "a", "command": "true"})[0]
    job["metadata"].update(
        annotations=samples["kubernetes annotations"], uid="1", creationTimestamp="2030-01-01T00:00:00Z"
    )
    record = kinds.PLAIN.view(job).record
    assert (record.ref.name[:5], record.roles[0].replicas) == ("bert-", 2)
    job = {"properties": {"properties": samples["azure properties"]}}
    assert (holds(state.saved_ref(job).to_dict(), samples["reference"]), state.shape_of(job).nodes) == (True, 2)


def test_a_ray_drivers_status_and_a_request_to_stop_give_their_verdicts(samples):
    saved, record = samples["ray status"], {"status": "SUCCEEDED", "start_time": 1000}
    status = ray_state.status_of(record, saved, None)
    assert (status.state, [(one.ranks, one.exit_code) for one in status.replicas]) == (
        "succeeded",
        [((0,), 0), ((1,), 0)],
    )
    assert status.finished_at.timestamp() == pytest.approx(saved["finished_at"], abs=0.001)
    stopped = ray_state.status_of({**record, "status": "STOPPED"}, {}, Stop.from_dict(samples["stop request"]))
    assert (stopped.state, stopped.limit) == ("timed_out", "run_timeout")
    assert ray_state.status_of(record, {}, None).state == "succeeded", "also once Ray has let go of its files"
    with pytest.raises(InvalidJobError, match="Upgrade airflow-provider-distjob"):
        ray_state.status_of(record, {**saved, "version": 1000}, None)


def restored(job_folder, site):
    ref = JobRef.from_dict(json.loads((job_folder / "ref.json").read_text())["ref"])
    shutil.copytree(job_folder, site.root / "jobs" / ref.name)
    location = {"host": socket.gethostname(), "root": str(site.root)}
    return ref.model_copy(update={"conn_id": None, "location": location})


def test_local_job_folders_and_the_messages_in_their_logs_give_their_verdicts(folder, local_site):
    ref = restored(folder / "succeeded", local_site)
    assert (local_site.hook.wait(ref), local_site.hook.status(ref).nodes) == ({"text": "é" * 3000}, 2)
    with pytest.raises(JobFailedError, match=r"rank 1 \(worker-1\) failed first.*\n  ValueError: loss is NaN"):
        local_site.hook.wait(restored(folder / "failed", local_site))


def test_a_pools_unfinished_results_are_resumed(folder, tmp_path, monkeypatch):
    shutil.copytree(folder / "pool", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("DISTJOB_CHECKPOINT_KEY", "d/t/r")
    Try([1, 2, 3, 4], tmp_path / "out.parquet", on_error="collect").finish(lambda n: {"n": n, "by": "this try"})
    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert written["by"] == ["an earlier try", "an earlier try", None, "this try"]
    assert written["error"] == [None, None, "ValueError: no", None]


@pytest.mark.parametrize(
    "name", ["searching task state", "withdrawing task state", "job trigger", "verdict", "reference", "progress"]
)
def test_what_a_job_with_several_places_has_stored_opens_whole(folder, name):
    stored = json.loads((folder / "failover.json").read_text())[name]
    reader = {**READERS, "job trigger": WatchRequest}.get(name, TaskRecord)
    assert holds(reader.from_dict(stored).to_dict(), stored)


@pytest.mark.parametrize("name", ["task state", "job trigger", "verdict", "reference", "progress", "size"])
def test_what_is_stored_of_a_jobs_time_and_runs_opens_whole(folder, name):
    stored = json.loads((folder / "time.json").read_text())[name]
    assert holds({**READERS, "job trigger": WatchRequest}[name].from_dict(stored).to_dict(), stored)


def test_a_retry_continues_the_runs_of_a_failed_try(folder):
    stored = json.loads((folder / "time.json").read_text())["task state of a failed try"]
    record = TaskRecord.from_dict(stored)
    assert (holds(record.to_dict(), stored), record.runs_to_continue) == (True, ("7189a388::dhypyqi8",))


def test_the_messages_of_a_resized_job_give_its_time_its_runs_and_its_slow_rank(folder, local_site):
    verdict = asyncio.run(
        follow(WatchRequest(job=restored(folder / "resized", local_site)), SERVICES, shows_output=True)
    )
    stored = json.loads((folder / "time.json").read_text())["summary"]
    assert (verdict.summary["runs"], verdict.summary["step"]) == (stored["runs"], stored["step"])
    assert verdict.summary["time"] == pytest.approx(stored["time"], abs=0.01)
    assert verdict.summary["gpu_hours"] == pytest.approx(stored["gpu_hours"], abs=1e-5)
    assert [one["rank"] for one in verdict.summary["slow_ranks"]] == [1]


def test_a_summary_and_a_progress_from_before_time_was_kept_have_none(samples):
    assert describe_time(samples["summary"]) == ""
    assert Progress.from_dict(samples["progress"]).time_used.gpu_seconds is None


def test_the_messages_of_pools_trainers_and_waiting_ranks_are_understood(folder):
    progress = Progress()
    output = LogProcessor("00", progress, Redactor(), SERVICES.log, None)
    output.process(ReplicaStatus(name="worker-0"), (folder / "messages.log").read_bytes().splitlines(), None)
    assert (progress.clock.actor_gpu_seconds, progress.step, progress.metrics["loss"].by_trainer) == (12.5, 6, True)
    assert [(run.token, run.is_finished) for run in progress.runs] == [("7189a388::5c1e0a", True)]
    position = output.ranks[0].position
    assert (position.is_in_collective, position.collectives, position.cpu_seconds) == (True, {"0": 14}, 2.25)
    assert (output.ranks[1].position.has_peers, output.ranks[1].position.collectives_left) == (True, 9)
    assert output.ranks[2].position.pid == 4711


def test_a_sensor_finds_the_checkpoint_of_its_own_job_only(folder, monkeypatch):
    stored = json.loads((folder / "time.json").read_text())

    async def pull(task, key):
        return stored["checkpoint's place"]

    monkeypatch.setattr(sdk, "pull_xcom", pull)
    ref = JobRef.from_dict({**stored["reference"], "detached": True})
    assert asyncio.run(fetch_checkpoint_dir(ref, SERVICES)) == stored["summary"]["checkpoint_dir"]
    assert asyncio.run(fetch_checkpoint_dir(ref.model_copy(update={"name": "another"}), SERVICES)) is None
