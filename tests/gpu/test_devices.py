"""Which GPUs a job gets, what becomes of values that are on one, and CUDA's own errors."""

import os
import subprocess

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from tests.support.sites import script
from tests.support.waiting import eventually


@pytest.fixture
def gpus():
    return subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).count("GPU ")


def count_gpus():
    import torch

    return torch.cuda.device_count()


def test_a_job_sees_the_gpus_that_it_asks_for_and_is_charged_for_them(site, run, gpus):
    for name, count in {"none": 0, "one": 1, "unset": None, "too_many": gpus + 1}.items():
        site.task(name, python_callable=count_gpus, gpu_count=count)
    outcome = run()
    assert [outcome.value(name) for name in ("none", "one", "unset")] == [0, 1, gpus]
    assert f"this machine shows {gpus}" in outcome.failure(InvalidJobError, "too_many")
    none, one, unset = (outcome.xcom("job_summary", name)["gpu_hours"] for name in ("none", "one", "unset"))
    assert (none, one > 0, unset) == (0, True, None)


def test_values_on_a_gpu_can_be_reported_and_returned(site, run):
    @task.distributed_job(**site.arguments(gpu_count=1))
    def job():
        import torch

        weights = torch.full((2,), 1.5, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        runtime.report(step=torch.tensor(7, device="cuda"), loss=weights.sum())
        return {"weights": weights, "loss": weights.sum()}

    job()
    outcome = run()
    summary = outcome.xcom("job_summary")
    assert outcome.value() == {"weights": [1.5, 1.5], "loss": 3}
    assert (summary["step"], summary["metrics"]) == (7, {"loss": 3})


@pytest.mark.parametrize("is_python_seen", [True, False], ids=["reported", "read from the log"])
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("torch.empty(2**40, device='cuda')", "OutOfMemoryError: CUDA out of memory"),
        ("torch.ones(2, device='cuda')[torch.tensor([5], device='cuda')].item()", "device-side assert triggered"),
    ],
    ids=["out of memory", "assertion"],
)
def test_an_error_of_cuda_is_named_as_the_cause(site, run, statement, cause, is_python_seen):
    flags = [] if is_python_seen else ["-E"]
    site.task(command=["python", *flags, "-c", f"import torch\n{statement}"], gpu_count=1)
    assert cause in run().failure(JobFailedError).splitlines()[1]


def test_a_cancel_frees_the_gpu_of_a_rank_that_ignores_sigterm_in_a_long_kernel(site, pids_on_gpus):
    source = """
        import os, pathlib, signal, torch

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        torch.cuda._sleep(10**12)
        pathlib.Path(os.environ["BOARD"], str(os.getpid())).touch()
        torch.cuda.synchronize()
    """
    board, inside = site.shared_folder()
    job = site.described(command=script(source), gpu_count=1, envs={"BOARD": inside})
    ref = site.hook.submit(job)
    (pid,) = map(int, eventually(lambda: os.listdir(board), "the kernel runs"))
    assert pid in pids_on_gpus()
    site.hook.cancel(ref)
    assert pid not in pids_on_gpus()
