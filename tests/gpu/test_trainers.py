"""The frameworks come from the tests' own environment here, since those in .frameworks/ are builds for CPUs."""

import shutil
from pathlib import Path

import pytest

from tests.support.sites import script

pytestmark = pytest.mark.usefixtures("sharing_a_gpu")

EXAMPLES = Path(__file__).parents[2] / "dags_examples/trainers"
TWO_NODES = {"num_nodes": 2, "processes_per_node": 1, "envs": {"NCCL_DEBUG": "INFO"}}


def assert_trained_together(outcome):
    outcome.value()
    assert outcome.logged(r"rank 1 nranks 2 .*Init COMPLETE")
    assert outcome.xcom("job_summary")["warnings"] == []


@pytest.mark.parametrize(
    "command",
    [
        "python -m accelerate.commands.launch train_accelerate.py",
        "python train_lightning.py --num_nodes 2 --devices 1",
        "python -m torch.distributed.run train_fsdp.py",
    ],
    ids=["accelerate", "lightning", "fsdp"],
)
def test_an_example_trains_on_nccl(site, run, tmp_path, command):
    code = shutil.copytree(EXAMPLES, tmp_path / "src")
    site.task(command=f'{command} "$DISTJOB_CHECKPOINT_DIR"', code=str(code), **TWO_NODES)
    assert_trained_together(outcome := run())
    if "lightning" in command:
        summary = outcome.xcom("job_summary")
        assert (summary["step"], list(summary["metrics"])) == (24, ["loss"])


def test_a_trainers_curves_reach_the_task(site, run):
    source = """
        import torch, transformers

        class Line(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        rows = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 16
        arguments = transformers.TrainingArguments("out", max_steps=6, logging_steps=2, bf16=True, save_strategy="no")
        transformers.Trainer(Line(2, 1), arguments, train_dataset=rows).train()
    """
    site.task(command=script(source), **TWO_NODES)
    assert_trained_together(outcome := run())
    assert [step for step, _ in outcome.xcom("job_progress")["metrics"]["loss"]["points"]] == [2, 4, 6]


def add_up():
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize()
    total = multihost_utils.process_allgather(jax.numpy.array(10 ** jax.process_index())).sum()
    return [total, jax.default_backend()]


def test_jax_finds_its_peer_and_its_gpu(site, run):
    site.task(framework="jax", python_callable=add_up, num_nodes=2, envs={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    assert run().value() == [11, "gpu"]
