"""The watch, against a backend that follows a script, for what real ones cannot be made to do on cue."""

import asyncio
import gc
import logging
import subprocess
import sys

import pendulum
import pytest

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.backends.log_chunks import LogChunk
from airflow_provider_distjob.backends.ray import state as ray_state
from airflow_provider_distjob.backends.retry import LoadAwareBackoff
from airflow_provider_distjob.lifecycle.logs import streams
from airflow_provider_distjob.lifecycle.progress import MAX_METRICS, MAX_POINTS, MAX_TIMELINE, Progress
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.lifecycle.watch import watcher
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.spec import JobRef, JobState, ReplicaStatus
from airflow_provider_distjob.spec.job import Limits
from airflow_provider_distjob.spec.status import BackendStatus
from tests.support.services import SERVICES

REF = JobRef(name="job", backend="scripted", nonce="00")
LONG_AGO = pendulum.now().subtract(hours=1)


def status(state, **times):
    replicas = [ReplicaStatus(name="worker-0", ranks=[0], has_output=True)]
    return BackendStatus(state=state, submitted_at=LONG_AGO, replicas=replicas, **times)


class Scripted:
    def __init__(self, *steps, fresh=None, logs_fail=False):
        self.steps, self.fresh, self.logs_fail = list(steps), fresh, logs_fail
        self.cancels, self.ended = [], asyncio.Event()

    async def watch(self, ref):
        while self.steps:
            step = self.steps.pop(0)
            if isinstance(step, Exception):
                raise step
            if isinstance(step, BackendStatus):
                if step.state.is_finished:
                    self.logs_fail = False
                    self.ended.set()
                yield step
            else:
                await asyncio.sleep(step)
        await asyncio.Event().wait()

    async def status(self, ref):
        if isinstance(self.fresh, Exception):
            raise self.fresh
        return self.fresh

    async def logs(self, ref, replica, cursor):
        if self.logs_fail:
            raise TransientBackendError("no logs")
        yield LogChunk([], cursor)
        await self.ended.wait()

    async def cancel(self, ref, stop):
        self.cancels.append(stop.limit)


def follow(backend, deadline=None, **limits):
    request = WatchRequest(job=REF, owns_job=True, limits=Limits(**limits), deadline=deadline)
    return asyncio.run(
        watcher.JobWatcher(backend, REF, request, ProgressStore(request, SERVICES), Redactor(), SERVICES).run()
    )


def test_a_limit_that_has_long_passed_does_not_touch_a_job_that_has_moved_on():
    running = status("running", placed_at=LONG_AGO, started_at=pendulum.now())
    backend = Scripted(status("starting", placed_at=LONG_AGO), 0.2, status("succeeded"), fresh=running)
    assert follow(backend, queue_timeout=1, startup_timeout=1, run_timeout=60).state is JobState.SUCCEEDED
    assert backend.cancels == []


def test_a_job_that_finished_before_anyone_looked_keeps_its_verdict():
    backend = Scripted(0.2, status("succeeded"), fresh=status("succeeded"))
    backend.ended.set()
    assert follow(backend, deadline=LONG_AGO).state is JobState.SUCCEEDED
    assert backend.cancels == []


def test_a_watch_that_has_ended_is_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        follow(Scripted(status("running"), 0.01, status("succeeded")))
        assert [one for one in gc.get_objects() if type(one) is watcher.JobWatcher] == []
    finally:
        gc.enable()


def test_a_backend_that_cannot_be_seen_is_waited_for():
    backend = Scripted(
        status("running"), TransientBackendError("500"), TransientBackendError("500"), status("succeeded")
    )
    assert follow(backend).state is JobState.SUCCEEDED
    assert backend.cancels == []


def test_the_deadline_ends_the_wait_for_a_backend_that_never_answers():
    verdict = follow(Scripted(fresh=TransientBackendError("down")), deadline=pendulum.now())
    assert (verdict.state, verdict.message) == (None, "job could not be seen.")


@pytest.mark.parametrize(("logs_fail", "cancels"), [(True, []), (False, ["stall_timeout"])])
def test_a_log_that_cannot_be_read_is_not_a_stall(monkeypatch, logs_fail, cancels):
    monkeypatch.setattr(watcher, "_STALL_RECHECK_SECONDS", 0.05)
    backend = Scripted(status("running"), 1, status("succeeded"), fresh=status("running"), logs_fail=logs_fail)
    follow(backend, stall_timeout=0.1)
    assert backend.cancels == cancels


def test_a_reader_that_waits_in_a_crowd_is_woken_when_its_job_ends(monkeypatch, caplog):
    monkeypatch.setattr(LoadAwareBackoff, "_waiting", 100_000)
    monkeypatch.setattr(streams, "DRAIN_TIMEOUT_SECONDS", 0.5)
    follow(Scripted(status("running"), 0.1, status("succeeded"), logs_fail=True))
    assert "Cannot read the log" in caplog.text
    assert "could not be read" not in caplog.text


@pytest.mark.parametrize(("exit_code", "seconds", "is_whole"), [(0, 0, True), (None, 5, True), (None, 0, False)])
def test_a_servers_backlog_is_shown_or_noted(monkeypatch, caplog, exit_code, seconds, is_whole):
    class Backlog(Scripted):
        async def logs(self, ref, replica, cursor):
            for number in range(15):
                yield LogChunk([b"line %d" % number], str(number))
                await asyncio.sleep(0.1)

    monkeypatch.setattr(streams, "_SERVER_DRAIN_SECONDS", seconds)
    caplog.set_level(logging.INFO)
    server = ReplicaStatus(name="ps-0", decides=False, has_output=True, exit_code=exit_code)
    follow(Backlog(BackendStatus(state="succeeded", replicas=[server])))
    assert ("[ps-0] line 14" in caplog.text, "of ps-0 is not shown" in caplog.text) == (is_whole, not is_whole)


def test_saved_progress_stays_bounded_and_spans_the_run():
    progress = Progress()
    for step in range(20_000):
        progress.add_report(0, step, {"loss": step / 2, f"name {step}": "x" * 1000})
        progress.add_event("queued", str(step))
    points = progress.metrics["loss"].points
    assert (len(progress.metrics), len(progress.timeline)) == (MAX_METRICS, MAX_TIMELINE)
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS
    assert points[0] == (0, 0)
    assert points[-1][0] > 19_000
    assert Progress.from_dict(progress.to_dict()).metrics["loss"].last == 19_999 / 2


def test_a_trainers_metrics_neither_crowd_out_nor_mix_with_the_users():
    progress = Progress()
    progress.add_report(0, 1, {"loss": 9, **{f"class {number}": 0 for number in range(100)}}, by_trainer=True)
    progress.add_report(1, 2, {"loss": 2, "accuracy": 0.9})
    progress.add_report(0, 3, {"loss": 9}, by_trainer=True)
    assert (progress.metrics["loss"].points, progress.metrics["accuracy"].last) == ([(2, 2)], 0.9)
    assert len(progress.metrics) == MAX_METRICS + 1


def test_progress_of_another_try_is_not_used():
    saved = Progress(try_id="first", submission="job", cursors={"worker-0": "9"})
    assert saved.for_submission("first", "job").cursors == {"worker-0": "9"}
    assert saved.for_submission("second", "job").cursors == saved.for_submission("first", "job-r1").cursors == {}


def test_parsing_a_dag_imports_no_sdk():
    program = (
        "import sys, airflow.sdk; airflow.sdk.BaseOperator; before = set(sys.modules)\n"
        "from airflow_provider_distjob import builders, decorators, hooks, operators, sensors, triggers\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = set(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split())
    assert "airflow_provider_distjob" in loaded
    assert not loaded & {"kubernetes", "kubernetes_asyncio", "aiohttp", "azure", "ray", "torch"}


def test_a_triggerer_whose_file_airflow_overwrites_rewinds_the_log_and_saves_that_at_once(caplog):
    saved = [Progress().to_dict()]

    class Xcoms(type(SERVICES)):
        async def loses_earlier_trigger_logs(self):
            return False

        async def pull_xcom(self, task, key):
            return saved[-1]

        async def push_xcom(self, task, key, value):
            if key == "job_progress":
                saved.append(value)

    async def taken_up_by(triggerer):
        task = TaskKey(dag_id="dag", task_id="job", run_id="run")
        store = ProgressStore(WatchRequest(try_id="1", task=task), Xcoms(SERVICES.log), triggerer)
        await store.load()
        progress = store.progress_for(REF)
        for _ in range(5):
            await asyncio.sleep(0)
        return progress

    progress = asyncio.run(taken_up_by(4))
    progress.cursors["worker-0"] = "100"
    saved.append(progress.to_dict())
    progress = asyncio.run(taken_up_by(5))
    assert (progress.cursors, caplog.text) == ({"worker-0": "100"}, "")
    saved.append(progress.to_dict())
    assert (asyncio.run(taken_up_by(4)).cursors, "shown from its start" in caplog.text) == ({}, True)
    assert Progress.from_dict(saved[-1]).cursors == {}


def test_a_ray_record_that_has_only_a_status_still_gives_its_verdict():
    record = {"status": "STOPPED", "start_time": None, "metadata": None}
    assert ray_state.status_of(record, {}, None).state is JobState.CANCELLED
