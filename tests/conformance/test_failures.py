"""Verdicts and blame."""

import os
import re
import signal
import threading
import time

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobCancelledError, JobFailedError
from tests.support.sites import SITES, assert_nothing_left, script, when_running

pytestmark = pytest.mark.ci_sites("local")


@pytest.mark.slow
def test_the_rank_that_raised_is_blamed_and_not_those_it_took_down(site, run):
    @task.distributed_job(**site.arguments(num_nodes=2, processes_per_node=2, deferrable=True))
    def job():
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        if runtime.rank() == 2:
            raise ValueError("loss is NaN at step 120")
        torch.distributed.all_reduce(torch.ones(1))

    job()
    outcome = run()
    message = outcome.failure(JobFailedError)
    head, cause, *rest = message.splitlines()
    assert re.fullmatch(
        r"job-\w{10} failed: rank 2 \(worker-1.*\) failed first, (exit code 1, )?[\d.]+ s in; "
        r"3 other ranks stopped after it\.",
        head,
    )
    assert cause == "  ValueError: loss is NaN at step 120"
    with open(__file__) as file:
        line = next(number for number, text in enumerate(file, 1) if "raise ValueError" in text)
    assert f'File "{__file__}", line {line}, in job' in "\n".join(rest)
    assert outcome.xcom("job_summary")["first_failure"]["rank"] == 2
    assert_nothing_left(site)


@pytest.mark.slow
@pytest.mark.parametrize("slow_in", [pytest.param("a thread", marks=pytest.mark.extended), "a finally block"])
def test_blame_goes_to_the_first_exception_and_not_the_first_exit(site, run, slow_in):
    @task.distributed_job(**site.arguments(num_nodes=2))
    def job(slow_in):
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        if runtime.rank() == 0:
            if slow_in == "a thread":
                time.sleep(1)
                raise OSError("the second problem")
            torch.distributed.all_reduce(torch.ones(1))
        try:
            raise KeyError("the first problem")
        finally:
            if slow_in == "a thread":
                threading.Thread(target=time.sleep, args=[600]).start()
            else:
                time.sleep(0.5)
                torch.distributed.destroy_process_group()
                time.sleep(600)

    job(slow_in)
    message = run().failure(JobFailedError)
    assert "rank 1 (worker-1" in message
    assert message.splitlines()[1] == "  KeyError: 'the first problem'"


@pytest.mark.extended
def test_a_rank_that_is_killed_is_blamed_before_the_peers_that_notice(site, run):
    @task.distributed_job(**site.arguments(num_nodes=2))
    def job():
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        if runtime.rank() == 1:
            os.kill(os.getpid(), signal.SIGBUS)
        torch.distributed.all_reduce(torch.ones(1))

    job()
    message = run().failure(JobFailedError)
    assert re.search(r"rank 1 \(worker-1.*\) failed first, killed by SIGBUS", message)
    assert "shm_size" in message


@pytest.mark.extended
def test_under_torchrun_the_rank_that_raised_is_named(site, run, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "assert dist.get_rank() != 1, 'bad batch'\n"
        "dist.all_reduce(torch.ones(1))\n"
    )
    site.task(command="torchrun train.py", code="src", num_nodes=2)
    message = run().failure(JobFailedError)
    assert "rank 1 (worker-1" in message
    assert message.splitlines()[1] == "  AssertionError: bad batch"
    assert_nothing_left(site)


@pytest.mark.ci_sites(*SITES)
def test_a_failed_worker_ends_a_sleeping_master(site, run, deferrable):
    site.task(command='[ "$RANK" = 0 ] && sleep 3600; sleep 1; exit 1', num_nodes=2, deferrable=deferrable)
    assert "1 other rank stopped after it" in run().failure(JobFailedError)
    assert_nothing_left(site)


def test_a_job_fails_if_a_worker_fails_after_the_master_has_succeeded(site, run):
    site.task(command='[ "$RANK" = 0 ] && exit 0; sleep 6; exit 5', num_nodes=2)
    assert re.search(r"rank 1 .* exit code 5, [\d.]+ s in\.(\n|$)", run().failure(JobFailedError))


def test_a_missing_program_is_named(site, run):
    site.task(command=["no-such-trainer", "--epochs", "3"])
    message = run().failure(JobFailedError)
    assert "exit code 127" in message
    assert "no-such-trainer" in message


def test_a_result_that_is_not_json_is_named(site, run):
    @task.distributed_job(**site.arguments())
    def job():
        return {"parts": [1, threading.Lock()]}

    job()
    assert "result['parts'][1] is of type lock, which is not JSON" in run().failure(JobFailedError)


@pytest.mark.ci_sites("local", "azure")
def test_a_job_stopped_from_outside_is_red_even_if_its_ranks_exit_0(site, run, deferrable):
    source = "import signal, sys, time; signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); time.sleep(600)"
    site.task(command=script(source), num_nodes=2, deferrable=deferrable)
    when_running(site, site.stop_from_outside)
    assert "was cancelled outside Airflow" in run().failure(JobCancelledError)
    assert_nothing_left(site)


def test_a_job_deleted_from_outside_is_red(site, run):
    site.task(command="sleep 600", deferrable=True)
    when_running(site, site.delete_from_outside)
    # Ray deletes only a job that has been stopped, which the task may see first.
    assert re.search("(deleted|cancelled) outside Airflow", run().failure(JobCancelledError))
    assert_nothing_left(site)
