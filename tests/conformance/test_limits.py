import re
import threading
import time
from datetime import timedelta

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobTimeoutError
from airflow_provider_distjob.sensors import DistributedJobSensor
from tests.support.sites import assert_nothing_left, script

pytestmark = pytest.mark.ci_sites("local")

CHECKPOINTS_ON_SIGTERM = """
    import os, signal, sys, time
    def save(*_):
        time.sleep(1)
        print("checkpoint saved")
        sys.exit(0)
    signal.signal(signal.SIGTERM, save if os.environ["RANK"] == "0" else signal.SIG_IGN)
    time.sleep(600)
"""


@pytest.mark.slow
def test_run_timeout_sends_sigterm_then_waits_then_kills(site, run, deferrable):
    site.task(
        command=script(CHECKPOINTS_ON_SIGTERM), num_nodes=2, run_timeout=10, grace_period=4, deferrable=deferrable
    )
    outcome = run()
    assert "reached its run_timeout of 10 s and was stopped" in outcome.failure(JobTimeoutError)
    assert outcome.printed("rank 0") == ["checkpoint saved"]
    assert_nothing_left(site)


@pytest.mark.extended
def test_execution_timeout_leaves_time_to_checkpoint(site, run, deferrable):
    site.task(command=script(CHECKPOINTS_ON_SIGTERM), execution_timeout=timedelta(seconds=16), deferrable=deferrable)
    outcome = run()
    assert "reached its execution_timeout of 16 s" in outcome.failure(JobTimeoutError)
    assert outcome.printed("rank 0") == ["checkpoint saved"]
    assert_nothing_left(site)


@pytest.mark.slow
def test_execution_timeout_stops_a_deferred_job_whose_pods_are_kept(site, run):
    job = {"clean_pod_policy": "None"}
    site.task(job=job, command="sleep 600", execution_timeout=timedelta(seconds=15), deferrable=True)
    assert "reached its execution_timeout of 15 s" in run().failure(JobTimeoutError)
    assert_nothing_left(site)


@pytest.mark.slow
def test_a_skipped_collective_is_a_stall_and_each_ranks_stack_is_shown(site, run):
    @task.distributed_job(**site.arguments(num_nodes=2, stall_timeout=12, log_ranks=[], deferrable=True))
    def job():
        ready = threading.Event()

        def show_progress_while_importing():
            while not ready.wait(1):
                runtime.report(step=0)

        threading.Thread(target=show_progress_while_importing).start()
        import torch

        torch.distributed.init_process_group("gloo")
        ready.set()
        if runtime.rank() == 0:
            torch.distributed.all_reduce(torch.ones(1))
        time.sleep(600)

    job()
    message = run().failure(JobTimeoutError)
    assert "reached its stall_timeout of 12 s" in message
    assert re.search(r"Last progress: rank \d \d+ s ago, rank \d \d+ s ago", message)
    _, first, second = message.split("Stack of rank ")
    assert first.startswith("0:")
    assert "all_reduce" in first
    assert "time.sleep(600)" in second
    assert_nothing_left(site)


@pytest.mark.extended
def test_one_rank_that_reports_is_enough_progress(site, run):
    source = """
        import time
        from airflow_provider_distjob import runtime
        for step in range(30):
            time.sleep(0.5)
            if runtime.rank() == 1:
                runtime.report(step)
    """
    site.task(command=script(source), num_nodes=2, stall_timeout=8, log_ranks=[0])
    assert run().value() is None


def test_the_backend_enforces_a_deadline_with_nobody_waiting(site, run):
    job = site.task(command="sleep 600", job={"active_deadline_seconds": 4}, wait_for_completion=False)
    job >> DistributedJobSensor(task_id="sense", job=job.output)
    assert "reached its active_deadline_seconds" in run().failure(JobTimeoutError, "sense")
    assert_nothing_left(site)
