"""The stand-in takes an image's last name for the framework's environment."""

import pytest

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobFailedError
from tests.frameworks.test_mpi import RAISES, average_with_horovod, sum_and_describe
from tests.support.sites import assert_nothing_left, script

pytestmark = pytest.mark.usefixtures("python_of")


@pytest.fixture
def site(azure_site):
    return azure_site


def test_open_mpi(site, run, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "s3cret 'x")
    sizes = {"num_nodes": 2, "processes_per_node": 2, "secret_envs": {"TOKEN": "variable:token"}}
    site.task(framework="mpi", image="example.com/openmpi", python_callable=sum_and_describe, op_args=[5], **sizes)
    seen = [[rank, 4, rank == 0, True] for rank in range(4)]
    assert run().value() == {"total": 10, "seen": seen, "filler": "xxxxx"}
    assert site.only_run.body["distribution"] == {"distributionType": "Mpi", "processCountPerInstance": 2}
    assert_nothing_left(site)


@pytest.mark.extended
def test_an_mpi_rank_that_raises_is_named(site, run):
    site.task(framework="mpi", image="example.com/openmpi", command=script(RAISES), num_nodes=2)
    head, cause, *_ = run().failure(JobFailedError).splitlines()
    assert "rank 1 (worker-1)" in head
    assert cause == "  ValueError: bad shard"


@pytest.mark.extended
def test_horovod_on_mpich(site, run):
    site.task(framework="horovod", image="example.com/horovod", python_callable=average_with_horovod, num_nodes=2)
    assert run().value() == [11.0, 2]


def add_with_deepspeed():
    import deepspeed
    import torch

    deepspeed.init_distributed("gloo")
    total = torch.tensor(10 ** runtime.rank())
    deepspeed.comm.all_reduce(total)
    return total


@pytest.mark.extended
@pytest.mark.parametrize(("settings", "kind"), [({}, "Mpi"), ({"distribution": "pytorch"}, "PyTorch")])
def test_deepspeed(site, run, python_of, settings, kind):
    job = {"kind": "deepspeed", "image": "example.com/openmpi", "azureml": settings, "envs": {"DS_ACCELERATOR": "cpu"}}
    site.task(job=job, python_callable=add_with_deepspeed, num_nodes=2, python=python_of("deepspeed"))
    assert run().value() == 11
    assert site.only_run.body["distribution"]["distributionType"] == kind


def add_with_tensorflow():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    return strategy.reduce("SUM", strategy.run(lambda: tf.constant(10.0 ** runtime.rank())), axis=None).numpy()


@pytest.mark.extended
def test_tensorflow(site, run):
    site.task(framework="tensorflow", image="example.com/tensorflow", python_callable=add_with_tensorflow, num_nodes=2)
    assert run().value() == 11
