"""What a release stored must open, whole. Never edit a sample: add a folder for a new version."""

import importlib
import json
import shutil
import socket
from pathlib import Path

import pytest

from airflow_provider_distjob.backends.azureml import state
from airflow_provider_distjob.backends.kubernetes import kinds
from airflow_provider_distjob.backends.kubernetes.views import Stop
from airflow_provider_distjob.backends.ray import state as ray_state
from airflow_provider_distjob.lifecycle.clusters import FirstSize
from airflow_provider_distjob.spec.size import Size
from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.task_job import Record
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.spec import JobRef
from tests.support.rendering import render_job

READERS = {"reference": JobRef, "task state": Record, "verdict": Verdict, "progress": Progress, "size": Size, "cluster task state": FirstSize, "kubernetes stop request": Stop,}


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
    assert (status.state, [(one.ranks, one.exit_code) for one in status.replicas]) == ("succeeded", [((0,), 0), ((1,), 0)])
    assert status.finished_at.timestamp() == pytest.approx(saved["finished_at"], abs=0.001)
    stopped = ray_state.status_of({**record, "status": "STOPPED"}, {}, samples["ray stop request"])
    assert (stopped.state, stopped.limit) == ("timed_out", "run_timeout")
    with pytest.raises(InvalidJobError, match="Upgrade airflow-provider-distjob"):
        ray_state.status_of(record, {**saved, "version": 1000}, None)


def test_local_job_folders_and_the_messages_in_their_logs_give_their_verdicts(folder, local_site):
    def restored(name):
        ref = JobRef.from_dict(json.loads((folder / name / "ref.json").read_text())["ref"])
        shutil.copytree(folder / name, local_site.root / "jobs" / ref.name)
        return ref.model_copy(update={"location": {"host": socket.gethostname(), "root": str(local_site.root)}})

    ref = restored("succeeded")
    assert (local_site.hook.wait(ref), local_site.hook.status(ref).nodes) == ({"text": "é" * 3000}, 2)
    with pytest.raises(JobFailedError, match=r"rank 1 \(worker-1\) failed first.*\n  ValueError: loss is NaN"):
        local_site.hook.wait(restored("failed"))
