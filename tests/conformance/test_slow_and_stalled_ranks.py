import re
import time

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import InvalidJobError, JobTimeoutError
from airflow_provider_distjob.operators import RayActorPoolOperator
from tests.support.loop_job import LoopJob
from tests.support.sites import assert_nothing_left, beside_the_job, script

pytestmark = pytest.mark.ci_sites("local")

DATA_PARALLEL = """
    import os, time, torch
    from airflow_provider_distjob import runtime

    def load_batch(step):
        time.sleep({seconds})
        return torch.ones(4, 8)

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    for step in range({steps}):
        model(load_batch(step)).sum().backward()
        if {reports}:
            runtime.report(step=step)
"""


def run_command(command):
    import subprocess

    subprocess.run(command, check=True)


@pytest.mark.slow
def test_a_rank_that_stops_while_others_go_on_fails_the_job_with_its_stack(site, run):
    @task.distributed_job(**site.arguments(num_nodes=3, rank_stall_timeout=4, log_ranks=[], deferrable=True))
    def job():
        def read_from_a_dead_mount():
            time.sleep(600)

        for step in range(6000):
            if runtime.rank() == 0 or (runtime.rank(), step) == (2, 5):
                read_from_a_dead_mount()
            runtime.report(step=step)
            time.sleep(0.1)

    job()
    outcome = run()
    first_line, _, stacks = outcome.failure(JobTimeoutError).partition("\n")
    assert re.search(r"reached its rank_stall_timeout of 4 s and was stopped: rank 2 \(worker-2", first_line)
    assert ("It reached step 4" in first_line, "rank 0" in first_line) == (True, False)
    assert re.match(r"  Stack of ranks 0, 2:\n.*test_slow_and_stalled_ranks.py.*read_from_a_dead", stacks, re.DOTALL)
    summary = outcome.xcom("job_summary")
    assert (summary["limit"], summary["first_failure"]["rank"]) == ("rank_stall_timeout", 2)
    assert_nothing_left(site)


@pytest.mark.slow
def test_in_a_hung_backward_pass_the_rank_that_did_not_arrive_is_named_though_only_rank_0_reports(site, run):
    hangs = "600 if (runtime.rank(), step) == (1, 3) else 0"
    source = DATA_PARALLEL.format(seconds=hangs, steps=9, reports="runtime.is_master()")
    site.task(command=script(source), num_nodes=2, rank_stall_timeout=5)
    message = run().failure(JobTimeoutError)
    assert re.search(r"stopped: rank 1 \(worker-1.*\) did not arrive at the collective in which rank 0 waits", message)
    _, first, second = message.split("Stack of rank ")
    assert (first[:2], "load_batch" in first, "backward" in second) == ("1:", True, True)
    assert_nothing_left(site)


@pytest.mark.extended
def test_the_stage_of_a_pipeline_that_hangs_is_named_and_a_long_save_is_no_stall(local_site, run):
    source = """
        import time, torch
        from airflow_provider_distjob import runtime

        def hang():
            time.sleep(600)

        torch.distributed.init_process_group("gloo")
        stage, value = runtime.rank(), torch.ones(1)
        for step in range(9):
            if stage > 0:
                torch.distributed.recv(value, stage - 1)
            if (stage, step) == (1, 6):
                hang()
            if stage < 2:
                torch.distributed.send(value, stage + 1)
            runtime.report(step=step)
            time.sleep(8 if step == 3 else 0)
    """
    local_site.task(command=script(source), processes_per_node=3, rank_stall_timeout=4)
    message = run().failure(JobTimeoutError)
    assert "rank 1 (worker-0) did not arrive at the collective in which ranks 0, 2 wait. It reached step 5" in message


@pytest.mark.extended
def test_a_script_that_a_function_has_started_is_watched_in_its_place(local_site, run):
    hangs = "600 if (runtime.rank(), step) == (1, 3) else 0"
    command = script(DATA_PARALLEL.format(seconds=hangs, steps=9, reports=True))
    local_site.task(python_callable=run_command, op_args=[command], num_nodes=2, rank_stall_timeout=5)
    first_line, stack, _ = run().failure(JobTimeoutError).split("Stack of rank ")
    assert ("rank 1 (worker-1) did not arrive" in first_line, "load_batch" in stack) == (True, True)


@pytest.mark.extended
def test_a_frozen_rank_under_torchrun_is_named(local_site, run, tmp_path):
    freezes = "os.kill(os.getpid(), 19) if (runtime.rank(), step) == (1, 3) else 0"
    (tmp_path / "fit.py").write_text(script(DATA_PARALLEL.format(seconds=freezes, steps=9, reports=True))[2])
    local_site.task(command=f"torchrun {tmp_path}/fit.py", processes_per_node=2, rank_stall_timeout=6)
    message = run().failure(JobTimeoutError)
    assert re.search(r"stopped: rank 1 \(worker-0\) did not arrive .* so it is frozen", message)
    assert_nothing_left(local_site)


@pytest.mark.slow
def test_ranks_that_all_evaluate_or_that_have_finished_have_not_stalled(local_site, run, tmp_path):
    source = """
        import multiprocessing, os, time
        from airflow_provider_distjob import runtime

        def train():
            runtime.report(step=1)

        began = time.monotonic()
        if runtime.rank() == 0:
            (child := multiprocessing.get_context("fork").Process(target=train)).start()
            child.join()
        else:
            train()
        if runtime.rank() == 1:
            os._exit(0)
        if runtime.rank() == 2:
            runtime.finish_steps()
        while runtime.rank() == 3 and time.monotonic() < began + 8:
            pass
        time.sleep(8 if runtime.rank() != 3 else 0)
    """
    # A folder with the name of a library for collectives is not that library.
    (path := tmp_path / "horovod/evaluate.py").parent.mkdir()
    path.write_text(script(source)[2])
    local_site.task(command=["python", str(path)], processes_per_node=4, rank_stall_timeout=3)
    assert run().value() is None


@pytest.mark.slow
def test_an_evaluation_of_many_short_collectives_is_no_hang_and_training_goes_on_after_it(local_site, run, tmp_path):
    source = """
        import time
        from airflow_provider_distjob import runtime

        allreduce = time.sleep  # Like a call into MPI, it has no frame of its own and is not counted.
        runtime.report(step=0)
        for _ in range(16 + 2 * runtime.rank()):
            allreduce(0.4)
            busy_until = time.monotonic() + 0.1
            while time.monotonic() < busy_until:
                pass
        for step in range(1, 20):
            runtime.report(step=step)
            time.sleep(0.1)
    """
    (path := tmp_path / "fit.py").write_text(script(source)[2])
    local_site.task(command=["python", str(path)], processes_per_node=2, rank_stall_timeout=3)
    assert run().value() is None


@pytest.mark.extended
def test_a_loop_that_waits_for_a_node_has_not_stalled_and_one_whose_rank_hangs_has(local_site, run):
    job = LoopJob(local_site, workers=2, min_workers=2, envs={"DISTJOB_NODE_TIMEOUT": "60"})
    # A replacement takes longer than the limit to start.
    job.options["command"] = ["sh", "-c", 'sleep 10; exec "$@"', "sh", *job.options["command"]]
    local_site.task(job=job.options, num_nodes=2, rank_stall_timeout=5)

    def lose_a_node_and_then_hang():
        job.order(lost := job.trains_on(2)[1], "rank SIGKILL")
        job.order(job.trains_on(2, without=[lost["process"]])[1], "hang")

    acting = beside_the_job(local_site, lose_a_node_and_then_hang)
    outcome = run()
    acting.result()
    assert "rank 1 (worker-1) did not arrive at the collective in which rank 0" in outcome.failure(JobTimeoutError)
    assert outcome.xcom("job_summary")["time"]["paused"] > 10


def test_a_pool_has_no_ranks_to_stall(run):
    RayActorPoolOperator(task_id="job", actor=abs, items=[1], rank_stall_timeout=5)
    assert "Set item_timeout" in run().failure(InvalidJobError)


@pytest.mark.slow
def test_the_slow_rank_of_a_job_that_steps_in_unison_is_named_and_fails_nothing(site, run):
    source = DATA_PARALLEL.format(seconds="0.2 if runtime.rank() == 1 else 0.02", steps=45, reports=True)
    site.task(command=script(source), num_nodes=2, deferrable=True)
    outcome = run()
    assert outcome.value() is None
    (slow,) = outcome.xcom("job_summary")["slow_ranks"]
    assert (slow["rank"], slow["node"], slow["seconds_per_step"] > slow["peer_seconds_per_step"]) == (
        1,
        "worker-1",
        True,
    )
    assert len(outcome.logged(r"^Rank 1 \(worker-1.*\) is slower than its peers")) == 1
