import asyncio
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_distjob.backends.azureml.backend import AzureMLBackend
from airflow_provider_distjob.backends.local.backend import LocalBackend
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.lifecycle.accounting import Downtime, JobClock, TimeUsed, describe_time
from airflow_provider_distjob.lifecycle.gpus import gpu_request
from airflow_provider_distjob.spec.ref import GpuRequest
from airflow_provider_distjob.spec.size import ElasticState, ElasticStatus, Resize
from airflow_provider_distjob.spec.status import BackendStatus, ReplicaStatus

T = 1_700_000_000


def status(state, replicas=(), elastic=None, **times):
    return BackendStatus(
        state=state, replicas=replicas, elastic=elastic, **{f"{k}_at": T + v for k, v in times.items()}
    )


def seen(*statuses, **clock):
    clock = JobClock(**clock)
    for one in statuses:
        clock = clock.with_status(one)
    return clock


def phases(clock):
    return list(clock.total().seconds.values())


def downtime(first=20, began=20, paused=0, paused_at=None, missing_seconds=0, missing=0):
    times = {"first_began_at": T + first, "began_at": T + began, "paused_at": T + paused_at if paused_at else 0}
    return Downtime(paused_seconds=paused, missing_node_seconds=missing_seconds, missing_nodes=missing, **times)


WHOLE = {"submitted": 0, "placed": 10, "started": 30, "stopping": 130, "finished": 135}


def test_one_look_at_a_finished_job_gives_every_phase_and_its_gpu_time():
    clock = seen(status("cancelled", **WHOLE), gpus=GpuRequest(fixed=8))
    assert (phases(clock), clock.total().gpu_seconds) == ([10, 20, 100, 0, 5], 8 * 125)
    assert seen(status("cancelled", **WHOLE)).total().gpu_seconds is None


def test_a_phase_that_was_never_reached_takes_no_time():
    clock = seen(status("timed_out", submitted=0, finished=60), gpus=GpuRequest(fixed=8))
    assert (phases(clock), clock.total().gpu_seconds) == ([60, 0, 0, 0, 0], 0)
    assert phases(seen(status("failed", submitted=0, placed=5, finished=60))) == [5, 55, 0, 0, 0]


def test_times_that_a_backend_has_lost_with_its_pods_are_remembered():
    running = status("running", submitted=0, placed=10, started=30)
    assert phases(seen(running, status("preempted", submitted=0, finished=90))) == [10, 20, 60, 0, 0]


def test_a_job_of_a_fixed_size_is_stopping_from_its_first_failure():
    replicas = [ReplicaStatus(name=f"worker-{n}", exit_code=1, finished_at=T + at) for n, at in enumerate([110, 100])]
    times = {"submitted": 0, "placed": 10, "started": 30, "finished": 115}
    assert phases(seen(status("failed", replicas, **times))) == [10, 20, 70, 0, 15]
    elastic = ElasticStatus(size=ElasticState.of(2, 1, 4))
    assert phases(seen(status("failed", replicas, elastic, **times))) == [10, 20, 85, 0, 0]


def test_the_wait_between_two_submissions_is_queued():
    earlier = seen(status("preempted", **WHOLE), gpus=GpuRequest(fixed=2)).total()
    later = status("succeeded", submitted=200, placed=210, started=215, finished=300)
    clock = seen(later, earlier=earlier, gpus=GpuRequest(fixed=4))
    assert (phases(clock), clock.total().gpu_seconds) == ([85, 25, 185, 0, 5], 2 * 125 + 4 * 90)


def test_a_job_that_its_queue_suspends_keeps_the_time_of_its_first_run():
    clock = seen(
        status("queued", submitted=0),
        status("running", submitted=8, placed=10, started=30),
        status("queued", submitted=100),
        status("succeeded", submitted=150, placed=155, started=160, finished=200),
        gpus=GpuRequest(fixed=1),
    )
    assert (phases(clock), clock.total().gpu_seconds) == ([65, 25, 110, 0, 0], 90 + 45)


def test_pauses_count_once_in_whatever_order_the_nodes_logs_are_read():
    messages = [downtime(), downtime(paused_at=40), downtime(began=44, paused_at=40), downtime(began=44, paused=6)]
    for order in (messages, messages[::-1], messages + messages):
        clock = seen(status("succeeded", **WHOLE))
        for message in order:
            clock = clock.with_downtime(message)
        assert phases(clock) == [10, 20, 94, 6, 5]
    # All nodes were lost and their total with them. The job then ended while it was paused.
    assert phases(clock.with_downtime(downtime(first=80, began=80, paused=3, paused_at=120))) == [10, 20, 81, 19, 5]


def test_gpu_time_follows_resizes_and_leaves_out_lost_nodes():
    def resize(before, after, at, state="done"):
        return Resize(asker="", attempt="", before=before, after=after, deadline=0, state=state, ended_at=T + at)

    # The first was in an earlier generation.
    changes = (resize(1, 2, -50), resize(2, 4, 50), resize(4, 6, 60, "undone"), resize(4, 3, 100))
    elastic = ElasticStatus(size=ElasticState.of(3, 1, 8, changes=changes))
    clock = seen(status("succeeded", elastic=elastic, **WHOLE), gpus=GpuRequest(fixed=1, per_worker=8))
    worker_seconds = 2 * 40 + 4 * 50 + 3 * 35
    assert clock.total().gpu_seconds == 125 + 8 * worker_seconds
    clock = clock.with_downtime(downtime(began=120, missing_seconds=7, missing=1))
    assert clock.total().gpu_seconds == 125 + 8 * (worker_seconds - 17)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.none() | st.integers(0, 100), min_size=3, max_size=3), st.integers(0, 500))
def test_the_phases_add_up_to_the_jobs_life_whatever_the_clocks_say(times, paused):
    known = {name: at for name, at in zip(["placed", "started", "stopping"], times, strict=True) if at is not None}
    clock = seen(status("failed", submitted=0, finished=80, **known)).with_downtime(downtime(paused=paused))
    assert (sum(phases(clock)), min(phases(clock)) >= 0) == (80, True)


def test_a_live_job_counts_up_to_now():
    used = seen(status("running", submitted=0, placed=10, started=30)).total()
    assert (used.current_phase, sum(used.seconds.values())) == ("running", pytest.approx(time.time() - T, abs=5))


def test_the_line_in_the_log():
    seconds = {"queued": 720, "starting": 45, "running": 10_440, "paused": 8.04, "stopping": 0}
    summary = {"name": "bert", **TimeUsed(seconds=seconds, gpu_seconds=84_240).summary_fields}
    assert describe_time(summary) == (
        "bert took 3.1 h: queued 12 min, starting 45 s, running 2.9 h, paused 8 s, stopping 0 s; 23.4 GPU hours."
    )


def gpus_of(backend, spec):
    return asyncio.run(gpu_request(backend.__new__(backend), spec))


def pods(gpus, name="nvidia.com/gpu"):
    resources = {"requests": {name: gpus, "cpu": 4}, "limits": {name: str(gpus)}}
    return {
        "template": {"spec": {"initContainers": [{"resources": resources}], "containers": [{"resources": resources}]}}
    }


@pytest.mark.parametrize(
    ("written", "gpus"),
    [
        ({"pytorchReplicaSpecs": {"Master": pods(1), "Worker": {"replicas": 3, **pods(8)}}}, 25),
        ({"replicatedJobs": [{"replicas": 2, "template": {"spec": {"parallelism": 3, **pods(2, "amd.com/gpu")}}}]}, 12),
        ({"trainer": {"numNodes": 4, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 2}}}}, 8),
        ({"executor": {"instances": 5, "gpu": {"name": "nvidia.com/gpu", "quantity": 1}}}, 5),
        ({"parallelism": 2, **pods(1, "rdma/hca")}, 0),
    ],
)
def test_the_gpus_of_a_manifest(written, gpus):
    spec = resolve({"command": "true"})
    spec = spec.model_copy(update={"options": spec.options.model_copy(update={"manifest": {"spec": written}})})
    assert gpus_of(LocalBackend, spec) == GpuRequest(fixed=gpus)


def test_gpus_that_a_job_has_not_asked_for_are_unknown_and_not_zero(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    on_cpus = resolve({"command": "true", "worker_count": 3})
    assert (gpus_of(LocalBackend, on_cpus), gpus_of(AzureMLBackend, on_cpus)) == (GpuRequest(), None)
    assert gpus_of(LocalBackend, resolve({"kind": "ray", "command": "true"})) is None
    assert gpus_of(AzureMLBackend, resolve({"command": "true", "worker_count": 3, "gpu_count": 4})).fixed == 12
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert gpus_of(LocalBackend, on_cpus) is None


@pytest.mark.parametrize("hiding", [{"gpu_count": 0}, {"envs": {"CUDA_VISIBLE_DEVICES": ""}}])
def test_a_local_job_from_which_the_gpus_are_hidden_holds_none(monkeypatch, hiding):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert gpus_of(LocalBackend, resolve({"command": "true", "worker_count": 3, **hiding})) == GpuRequest()
