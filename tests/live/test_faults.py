"""What people and crashes do to a task under a whole Airflow, and which jobs are left."""

import re
import signal
import time

import pytest

from tests.support.resizing import Elastic
from tests.support.sites import assert_nothing_left, script
from tests.support.waiting import eventually

COUNTING = """
    import itertools, os, time
    from airflow_provider_distjob import runtime
    print("checkpoints in", runtime.checkpoint_dir())
    for number in itertools.islice(itertools.count(), int(os.environ["LINES"])):
        print("line", number)
        time.sleep(0.1)
    runtime.set_result(os.environ["DISTJOB_JOB_ID"])
"""
FOR_EVER = 10**6


def start(airflow, site, deferrable, dag_id="retried", lines=FOR_EVER):
    job = site.described(command=script(COUNTING), worker_count=2, envs={"LINES": lines})
    task = airflow.trigger(dag_id, site, job=job, deferrable=deferrable)
    return task, followed_job(task, deferrable)


def followed_job(task, deferrable, try_number=1):
    task.reaches("deferred" if deferrable else "running", try_number)
    eventually(lambda: all(numbers(task, rank, try_number) for rank in (0, 1)), "the log shows both ranks, live")
    return task.xcom("job_ref")["name"]


def numbers(task, rank, try_number=1):
    return [
        int(found[1]) for line in task.log(try_number) if (found := re.fullmatch(rf"\[rank {rank}\] line (\d+)", line))
    ]


@pytest.mark.extended
def test_a_clear_replaces_the_job_and_keeps_its_checkpoints(airflow, site, deferrable):
    task, first = start(airflow, site, deferrable)
    task.clear()

    def only_another_job_runs():
        live = site.live_jobs()
        assert len(live) <= 1
        return live - {first}

    (second,) = eventually(only_another_job_runs, "a new job starts")
    assert followed_job(task, deferrable, try_number=2) == second
    folders = [{line for line in task.log(number) if "] checkpoints in" in line} for number in (1, 2)]
    assert folders[1] <= folders[0]
    assert folders[1]
    time.sleep(3)  # The old trigger's on_kill comes late.
    assert site.live_jobs() == {second}
    task.mark("success")
    assert_nothing_left(site)


@pytest.mark.extended
def test_marking_the_task_failed_stops_the_job(airflow, site, deferrable):
    task, name = start(airflow, site, deferrable)
    task.mark("failed")
    assert_nothing_left(site)
    assert eventually(lambda: site.hook.status(name).state.is_finished, "the job ends")
    assert site.hook.status(name).reason == "its task was marked failed"


@pytest.mark.extended
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_triggerer_restart_keeps_the_job_and_loses_no_line(airflow, site, how):
    task, name = start(airflow, site, deferrable=True, lines=200)
    airflow.stop("triggerer", how)
    assert site.live_jobs() == {name}
    seen_before = len(numbers(task, 0))
    airflow.start("triggerer")

    task.reaches("success")
    assert task.xcom("return_value") == name
    assert 0 < seen_before < 200
    for rank in (0, 1):
        shown = numbers(task, rank)
        assert (shown if how == signal.SIGTERM else sorted(set(shown))) == list(range(200))


@pytest.mark.extended
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["evicted", "killed"])
def test_the_retry_after_a_lost_worker_picks_up_the_same_job(airflow, site, how):
    task, name = start(airflow, site, deferrable=False, lines=150)
    task.signal_worker(how)
    task.reaches("success", try_number=2)
    assert task.xcom("return_value") == name
    assert any(f"Reattaching to {name}" in line for line in task.log(2))
    assert numbers(task, 0, try_number=2) == list(range(150))
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_burst_at_the_very_end_reaches_a_deferred_tasks_log(airflow, local_site):
    job = local_site.described(command="seq -f 'line %g' 0 2999", worker_count=2)
    task = airflow.trigger("last_try", local_site, job=job, deferrable=True)
    task.reaches("success")
    assert numbers(task, 0) == numbers(task, 1) == list(range(3000))
    assert any("trigger completed" in line for line in task.log())


@pytest.mark.extended
def test_a_worker_shows_the_rest_of_a_log_that_a_triggerer_cannot_keep_up_with(airflow, local_site):
    source = """
        from airflow_provider_distjob import runtime
        for number in range(8000):
            print("line", number)
            print("x" * 8000)
        runtime.set_result(7)
    """
    task = airflow.trigger("last_try", local_site, job=local_site.described(command=script(source)), deferrable=True)
    task.reaches("success")
    assert any("This worker shows the rest of its log" in line for line in task.log())
    assert (sorted(numbers(task, 0)), task.xcom("return_value")) == (list(range(8000)), 7)


@pytest.mark.extended
def test_a_worker_stopped_in_the_last_try_stops_the_job(airflow, site):
    task, _ = start(airflow, site, deferrable=False, dag_id="last_try")
    task.signal_worker(signal.SIGTERM)
    task.reaches("failed")
    assert_nothing_left(site)


@pytest.mark.extended
def test_execution_timeout_holds_while_deferred(airflow, local_site):
    """The scheduler enforces a timeout of its own on a deferred task. tests/conformance covers the other backends."""
    job = local_site.described(command="sleep 600", clean_pod_policy="None")
    task = airflow.trigger("limited", local_site, job=job, deferrable=True)
    task.reaches("failed")
    assert any("reached its execution_timeout of 15 s" in line for line in task.log())
    assert_nothing_left(local_site)


@pytest.mark.extended
def test_sensors_beside_a_task_follow_it_through_a_retry(airflow, site):
    source = """
        import time
        from airflow_provider_distjob import runtime
        tried = runtime.checkpoint_dir() / "tried"
        if not tried.exists():
            tried.touch()
            time.sleep(25)
            raise SystemExit(3)
        runtime.set_result("second try")
    """
    task = airflow.trigger("sensed", site, job=site.described(command=script(source)), deferrable=True)
    task.beside("running").reaches("success")
    assert task.beside("succeeded").details()["state"] not in ("success", "failed")
    task.beside("succeeded").reaches("success")
    assert task.beside("succeeded").xcom("return_value") == "second try"


@pytest.mark.extended
def test_a_triggerer_that_wakes_from_a_stall_leaves_the_job_alone(airflow, local_site):
    task, name = start(airflow, local_site, deferrable=True)
    stalled = airflow.services["triggerer"]
    stalled.send_signal(signal.SIGSTOP)
    airflow.start("triggerer 2")
    try:
        eventually(lambda: sum(" starting" in line and "trigger " in line for line in task.log()) == 2, "a handover")
        stalled.send_signal(signal.SIGCONT)
        eventually(lambda: sum("trigger completed" in line for line in task.log()), "the first one lets go")
        assert any("invoking on_kill" in line for line in task.log())
        assert local_site.hook.status(name).state == "running"
        airflow.stop("triggerer 2", signal.SIGTERM)
        eventually(lambda: any("starts its log file anew" in line for line in task.log()), "the first one has it again")
        eventually(lambda: sorted(shown := set(numbers(task, 0))) == list(range(len(shown))), "no line is lost")
        task.mark("failed")
        assert_nothing_left(local_site)
    finally:
        stalled.send_signal(signal.SIGCONT)
        if "triggerer 2" in airflow.services:
            airflow.stop("triggerer 2")


@pytest.mark.ci_sites("local")
@pytest.mark.parametrize("site", ["local", "kubernetes", "ray"], indirect=True)
def test_a_scale_task_runs_beside_the_training_task(airflow, site):
    job = Elastic(site)
    task = airflow.trigger("resized", site, job=site.described(worker_count=2, **job.options), deferrable=True)
    task.beside("grow").reaches("success")
    assert task.beside("grow").xcom("return_value") == {"before": 2, "after": 3}
    (job.board / "finish").touch()
    task.reaches("success")
    assert (task.xcom("return_value"), task.xcom("job_summary")["resizes"]) == (3, 1)
    assert len(task.xcom("job_progress")["triggerers"]) == 1
