import contextlib
import functools
import itertools
import re
import runpy
import signal
import time
from pathlib import Path

import pytest
from airflow.sdk import DAG, task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.builders import ScaleOutETJobBuilder
from airflow_provider_distjob.exceptions import BackendError, JobFailedError, ScaleError
from airflow_provider_distjob.lifecycle.resize.resizer import Resizer
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import DistributedJobSensor
from airflow_provider_distjob.spec import JobState
from tests.support.dag_runs import run_through_airflow
from tests.support.resizing import Elastic, order, resize, the_only_job, together
from tests.support.sites import assert_nothing_left, beside_the_job, in_background, script
from tests.support.waiting import eventually

pytestmark = pytest.mark.ci_sites("local")

EXAMPLE = Path(__file__).parents[2] / "dags_examples/resize_training.py"


@pytest.fixture(params=["local", "kubernetes", "ray"])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.mark.slow
def test_training_goes_2_4_2_and_learns_what_a_fixed_size_does(site, database):
    example = runpy.run_path(str(EXAMPLE))
    dag = example["resize_training"]()
    dag.relative_fileloc = EXAMPLE.name
    dag.get_task("train").job, dag.get_task("train").checkpoint_root = site.described(), site.checkpoint_root
    if not site.checkpoint_root:
        # The example keeps its size for a few seconds, in which a busy machine may take no step.
        dag.get_task("keep_the_size").python_callable = lambda: eventually(
            lambda: any(b'"workers":4}' in log.read_bytes() for log in site.root.rglob("*.log")), "a step on 4", 120
        )
    outcome = run_through_airflow(dag, conn_id=site.conn_id, step_seconds=0.12 if not site.checkpoint_root else 0.15)
    assert (outcome.value("grow"), outcome.value("shrink")) == ({"before": 2, "after": 4}, {"before": 4, "after": 2})
    result = outcome.value("finish")
    assert len(result["workers_by_step"]) == 300
    assert [size for size, _ in itertools.groupby(result["workers_by_step"])] == [2, 4, 2]
    assert outcome.logged(r"Regrouped: from 4 to 2 workers")
    assert_nothing_left(site)

    fixed = at_a_fixed_size()
    assert result["accuracy"] == pytest.approx(fixed["accuracy"], abs=0.006)
    assert (result["accuracy"] > 0.95, result["loss"]) == (True, pytest.approx(fixed["loss"], rel=0.02))


@functools.cache
def at_a_fixed_size():
    with DAG("fixed_size") as dag:
        dag.fileloc, dag.relative_fileloc = str(EXAMPLE), EXAMPLE.name
        task.distributed_job(task_id="job")(runpy.run_path(str(EXAMPLE))["train"])(300, 0)
    return run_through_airflow(dag).value()


def test_racing_and_repeated_requests_each_count_once(site):
    job = Elastic(site, workers=1).submit()
    ref = job.ref
    first, twin, other = together(order(ref, "one", by=2), order(ref, "one", by=2), order(ref, "other", by=1))
    assert (first, first["after"] - first["before"], other["after"] - other["before"]) == (twin, 2, 1)
    assert resize(ref, "one", by=2) == first
    assert resize(ref, "down", by=-3) == {"before": 4, "after": 1}
    assert resize(ref, "up again", workers=2) == {"before": 1, "after": 2}
    assert job.finish() == 2
    assert_nothing_left(site)


def test_a_retried_task_adds_its_workers_once(site, run, deferrable, monkeypatch):
    ref, store = Elastic(site, workers=1).submit().ref, Resizer.store

    async def store_and_crash(self, size):
        await store(self, size)
        monkeypatch.setattr(Resizer, "store", store)
        raise BackendError("cut off")

    monkeypatch.setattr(Resizer, "store", store_and_crash)
    ElasticScaleOperator(task_id="job", job=ref, by="{{ 1 + 1 }}", retries=1, deferrable=deferrable)
    outcome = run()
    assert (outcome.value(), outcome.tries["job", -1]) == ({"before": 1, "after": 3}, 2)
    assert site.hook.status(ref).elastic.running == 3


@pytest.mark.extended
def test_what_cannot_be_is_refused_before_anything_changes(site, run, deferrable):
    ref, fixed = Elastic(site).submit().ref, site.hook.submit(site.described(command="sleep 600"))
    cases = {
        "5 is outside its range of 1 to 4": {"job": ref, "workers": 5},
        "0 is outside its range": {"job": ref.name, "conn_id": site.conn_id, "by": -2},
        "is not elastic, so it keeps its size": {"job": fixed, "by": 1},
        "give one of workers, by and request": {"job": ref, "by": 1, "workers": 3},
        "workers is 'many', but": {"job": ref, "workers": "many"},
        "conn_id is not Azure ML's": {"compute": "gpus", "conn_id": site.conn_id, "workers": 1},
        "runs on an ET job's launcher": {"job": ref, "request": ScaleOutETJobBuilder().count(1).script("/a.sh")},
    }
    for number, arguments in enumerate(cases.values()):
        ElasticScaleOperator(task_id=f"case{number}", retries=1, deferrable=deferrable, **arguments)
    outcome = run()
    assert set(outcome.tries.values()) == {1}
    assert [text for text in cases if not any(text in str(error) for error in outcome.errors)] == []
    assert all(isinstance(error, ScaleError) for error in outcome.errors)
    assert site.hook.status(ref).elastic.size.revision == 0


@pytest.mark.slow
def test_workers_that_cannot_start_are_taken_back_and_training_is_not_disturbed(site, monkeypatch):
    job = Elastic(site, workers=1, **site.little_room(monkeypatch)).submit()
    ref = job.ref
    with pytest.raises(
        ScaleError, match=r"did not go from 1 to 4 workers: its time ran out.*It goes on with 1"
    ) as error:
        resize(ref, workers=4, seconds=8)
    assert re.search("GPU|quota", str(error.value))
    assert job.finish() == 1
    assert job.starts() == [1]
    assert_nothing_left(site)


def test_a_job_that_ends_before_its_new_workers_come_leaves_nothing(site, monkeypatch):
    job = Elastic(site, workers=1, **site.little_room(monkeypatch)).submit()
    ref = job.ref
    growing = in_background(lambda: resize(ref, workers=4))
    eventually(lambda: site.hook.status(ref).elastic.size.pending, "the change begins")
    assert job.finish() == 1
    assert "its new workers never joined" in str(growing.exception(60))
    assert_nothing_left(site)


@pytest.mark.slow
def test_resizes_are_no_failure_to_the_watching_task_and_a_real_error_is(site, run, deferrable):
    @task.distributed_job(**site.arguments(num_nodes=2, max_workers=3, deferrable=deferrable))
    def job():
        def complain(*_):
            raise ConnectionError("a peer has left")

        signal.signal(signal.SIGTERM, complain)
        if runtime.world_size() == 3:
            (runtime.checkpoint_dir() / "grown").touch()
        elif (runtime.checkpoint_dir() / "grown").exists() and runtime.rank() == 1:
            time.sleep(6)
            raise ValueError("loss is NaN")
        time.sleep(600)

    def grow_and_shrink():
        ref = the_only_job(site)
        return resize(ref, "up", by=1), resize(ref, "down", by=-1)

    job()
    resized = in_background(grow_and_shrink)
    outcome = run()
    head, cause, *_ = outcome.failure(JobFailedError).splitlines()
    assert resized.result(30) == ({"before": 2, "after": 3}, {"before": 3, "after": 2})
    assert ("failed: rank 1 (worker-1" in head, cause) == (True, "  ValueError: loss is NaN")
    assert outcome.logged("was resized from 2 to 3 workers")
    assert (outcome.xcom("job_summary")["resizes"], outcome.xcom("job_summary")["preemptions"]) == (2, 0)
    assert_nothing_left(site)


def test_a_scale_task_fails_if_the_training_task_has_no_job(local_site, run, deferrable):
    grow = ElasticScaleOperator(task_id="grow", job_task_id="job", by=1, deferrable=deferrable, trigger_rule="all_done")
    local_site.task(job={"kind": "nonsense"}) >> grow
    assert "ended (failed) without a job" in run().failure(ScaleError, "grow")


@pytest.mark.extended
def test_a_change_that_is_taken_back_after_the_ranks_have_stopped_for_it_spares_the_job(site, run):
    @task.distributed_job(**site.arguments(num_nodes=1, max_workers=2, wait_for_completion=False))
    def job():
        if runtime.world_size() == 2:
            (runtime.checkpoint_dir() / "tried").touch()
            time.sleep(600)  # As if the ranks could not find each other.
        runtime.report(step=1)
        return time.sleep(5 if (runtime.checkpoint_dir() / "tried").exists() else 600) or runtime.world_size()

    ref = job()
    # Long enough for a node to start on a busy machine, but under the 30 s after which a silent rank counts as at work.
    grow = ElasticScaleOperator(task_id="grow", job=ref, by=1, scale_timeout=25)
    grow >> DistributedJobSensor(task_id="finish", job=ref, trigger_rule="all_done")
    outcome = run()
    assert "are starting. It goes on with 1" in outcome.failure(ScaleError, "grow")
    assert outcome.value("finish") == 1


@pytest.mark.slow
def test_a_resize_waits_for_the_process_group_whoever_forms_it(local_site, run):
    board, inside = local_site.shared_folder()

    @task.distributed_job(**local_site.arguments(num_nodes=1, max_workers=2, wait_for_completion=False))
    def job(board):
        import pathlib

        import torch

        time.sleep(4 if runtime.world_size() == 2 else 0)
        form_group = getattr(torch.distributed, "init_" + "process_group")  # As inside a trainer library.
        pathlib.Path(board, f"forming-{runtime.world_size()}").touch()
        form_group("gloo")
        time.sleep(600)

    job(inside)
    run()
    ref = the_only_job(local_site)
    eventually((board / "forming-1").exists, "the first round forms its group")
    assert resize(ref, by=1) == {"before": 1, "after": 2}
    assert (board / "forming-2").exists()


@pytest.mark.extended
def test_a_resize_waits_for_a_rank_that_is_still_importing(local_site, run):
    board, inside = local_site.shared_folder()

    @task.distributed_job(**local_site.arguments(num_nodes=1, max_workers=2, wait_for_completion=False))
    def job(board):
        import importlib
        import sys

        sys.path.append(board)
        for number in range(60):
            importlib.import_module(f"slow_{number}")
        Path(board, f"imported-{runtime.world_size()}").touch()
        time.sleep(600)

    for number in range(60):
        (board / f"slow_{number}.py").write_text("import time; time.sleep(0.1)")
    job(inside)
    run()
    assert resize(the_only_job(local_site), by=1) == {"before": 1, "after": 2}
    assert (board / "imported-2").exists()


def test_a_function_with_no_group_and_no_report_can_be_resized(local_site, run):
    @task.distributed_job(**local_site.arguments(num_nodes=1, max_workers=2, wait_for_completion=False))
    def job():
        time.sleep(600)

    job()
    run()
    assert resize(the_only_job(local_site), by=1, seconds=25) == {"before": 1, "after": 2}


COUNTS_ITS_STARTS = """
import greeting, signal, sys, time
from airflow_provider_distjob import runtime

folder = runtime.checkpoint_dir()
earlier = sorted(path.name for path in folder.glob("stopped-*"))

def save_and_exit(*_):
    (folder / f"stopped-{runtime.world_size()}-{runtime.rank()}").touch()
    sys.exit(0)

signal.signal(signal.SIGTERM, save_and_exit)
print("ready", greeting.VERSION, *earlier)
while len(earlier) < 3:
    time.sleep(0.1)
(folder / "done").touch()
"""


@pytest.mark.ci_sites("kubernetes")
def test_a_node_that_joins_later_gets_the_same_versions_and_all_shards(connected_site, index, s3, run):
    site = connected_site
    index.publish("greeting", "1.0")
    arguments = {"requirements": ["greeting"], "envs": index.envs, "checkpoint_root": s3.url}
    site.task(command=script(COUNTS_ITS_STARTS), num_nodes=1, max_workers=2, **arguments)

    def grow_and_shrink():
        ref = the_only_job(site)
        eventually(lambda: site.hook.status(ref).state is JobState.RUNNING, "the job runs")
        index.publish("greeting", "2.0")
        for workers in (2, 1):
            time.sleep(3)  # For the ranks to set their handlers.
            with contextlib.suppress(ScaleError) if workers == 1 else contextlib.nullcontext():
                resize(ref, f"to {workers}", workers=workers)  # The job may end before the second one is confirmed.

    resizing = beside_the_job(site, grow_and_shrink)
    outcome = run()
    resizing.result()
    outcome.value()
    assert len(outcome.logged(r"\] ready 1.0 stopped-1-0$")) == 2
    assert outcome.logged(r"\] ready 1.0 stopped-1-0 stopped-2-0 stopped-2-1$")
    assert sorted(s3.newest()) == ["done", "stopped-1-0", "stopped-2-0", "stopped-2-1"]
