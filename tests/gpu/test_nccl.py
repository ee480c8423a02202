"""Verdicts for jobs on NCCL. Its calls return at once, and a rank waits wherever it next needs a value."""

import re
import textwrap

import pytest

from airflow_provider_distjob.exceptions import JobFailedError, JobTimeoutError
from tests.support.sites import assert_nothing_left

pytestmark = pytest.mark.usefixtures("sharing_a_gpu")

DATA_PARALLEL = """
import datetime, os, time, torch
from airflow_provider_distjob import runtime

def load_batch(step):
    {loading}
    return torch.full((4, 8), runtime.rank() + 1.0).cuda()

torch.distributed.init_process_group("nccl", timeout=datetime.timedelta(seconds={timeout}))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).cuda())
for step in range({steps}):
    model.zero_grad()
    loss = model(load_batch(step)).mean()
    loss.backward()
    if {reports}:
        runtime.report(step=step, loss=loss)
{afterwards}
runtime.set_result(model.module.weight.grad[0, 0])
"""
RANK_1_AT_STEP_5 = "(runtime.rank(), step) == (1, 5)"


@pytest.fixture
def train(site, run, tmp_path):
    def train(loading="pass", steps=10, reports=True, afterwards="", timeout=600, launcher="python", **arguments):
        source = DATA_PARALLEL.format(
            loading=loading, steps=steps, reports=reports, afterwards=afterwards, timeout=timeout
        )
        (tmp_path / "fit.py").write_text(source)
        site.task(command=f"{launcher} {tmp_path}/fit.py", **{"num_nodes": 3, "processes_per_node": 1, **arguments})
        outcome = run()
        assert_nothing_left(site)
        return outcome

    return train


@pytest.mark.parametrize("launcher", ["python", "python -m torch.distributed.run"])
def test_a_job_that_never_closes_its_group_averages_its_gradients_and_succeeds(train, launcher):
    outcome = train(launcher=launcher)
    assert (outcome.value(), outcome.xcom("job_summary")["warnings"]) == (pytest.approx(2), [])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ValueError('loss is NaN')", "ValueError: loss is NaN"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("torch.ones(2).cuda()[torch.tensor([5]).cuda()].item()", "device-side assert triggered"),
    ],
    ids=["exception", "killed", "assertion on the GPU"],
)
def test_the_rank_that_failed_is_blamed_and_not_its_peers(train, fault, cause):
    first_lines = train(f"if {RANK_1_AT_STEP_5}: {fault}").failure(JobFailedError).splitlines()[:2]
    assert re.search(rf"rank 1 \(worker-1\) failed first.*{cause}", " ".join(first_lines))


def test_a_collective_that_times_out_is_named_as_the_cause(train):
    message = train(f"if {RANK_1_AT_STEP_5}: time.sleep(600)", timeout=20).failure(JobFailedError)
    assert re.search(r"(?i)collective.*timeout", " ".join(message.splitlines()[:2]))


@pytest.mark.parametrize("reports", [True, "runtime.is_master()"], ids=["all report", "rank 0 reports"])
def test_the_rank_that_did_not_arrive_is_named_with_its_stack(train, reports):
    outcome = train(f"if {RANK_1_AT_STEP_5}: time.sleep(600)", reports=reports, rank_stall_timeout=12)
    first_line, stack, *_ = outcome.failure(JobTimeoutError).split("Stack of ")
    assert "rank 1 (worker-1) did not arrive at the collective in which ranks 0, 2 wait" in first_line
    assert re.match(r"rank 1:.*time.sleep\(600\)", stack, re.DOTALL)


def test_an_evaluation_that_is_longer_than_the_limit_is_no_stall(train):
    evaluation = """
for _ in range(100):
    time.sleep(0.15)
    torch.distributed.all_reduce(total := torch.ones(1).cuda())
    assert total.item() == 3
"""
    assert train(afterwards=evaluation, rank_stall_timeout=6).value() == pytest.approx(2)


def test_the_rank_that_loads_its_data_slowly_is_named(train):
    outcome = train("time.sleep(0.3 if runtime.rank() == 1 else 0.02)", steps=70)
    assert [one["rank"] for one in outcome.xcom("job_summary")["slow_ranks"]] == [1]


@pytest.mark.parametrize(
    "call", ["operation(value, peer).wait()", "dist.batch_isend_irecv([dist.P2POp(operation, value, peer)])[0].wait()"]
)
def test_the_stage_of_a_pipeline_that_hangs_is_named(site, run, tmp_path, call):
    """The middle stage makes twice as many calls as the others, which must not count as being ahead of them."""
    source = f"""
        import time, torch, torch.distributed as dist
        from airflow_provider_distjob import runtime

        def exchange(operation, peer):
            if 0 <= peer < 3:
                {call}

        dist.init_process_group("nccl")
        stage, value = runtime.rank(), torch.ones(1).cuda()
        dist.all_reduce(value)
        for step in range(9):
            if (stage, step) == (1, 6):
                time.sleep(600)
            for direction in (1, -1):
                exchange(dist.irecv, stage - direction)
                exchange(dist.isend, stage + direction)
            torch.cuda.synchronize()
            runtime.report(step=step)
    """
    (tmp_path / "fit.py").write_text(textwrap.dedent(source))
    site.task(command=f"python {tmp_path}/fit.py", num_nodes=3, processes_per_node=1, rank_stall_timeout=12)
    first_line, stack, *_ = run().failure(JobTimeoutError).split("Stack of ")
    assert "was stopped: rank 1 (worker-1) " in first_line
    assert re.match(r"rank 1:.*time.sleep\(600\)", stack, re.DOTALL)
