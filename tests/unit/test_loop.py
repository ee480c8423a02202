"""ElasticLoop in one process. tests/conformance/test_healing.py has it on several nodes."""

import datetime
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from airflow_provider_distjob import runtime
from airflow_provider_distjob.runtime.loop.data import Batches
from airflow_provider_distjob.runtime.loop.state import Position
from tests.support import loop_training

DATA = torch.utils.data.TensorDataset(torch.arange(10.0).unsqueeze(1))


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTJOB_CHECKPOINT_DIR", str(tmp_path))
    return tmp_path


def simple(model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Linear(1, 1)
    return model, runtime.ElasticLoop(model, torch.optim.Adam(model.parameters()), **{"global_batch": 4, **options})


def train(model, loop, *limits, **options):
    seen = []
    for (batch,) in loop.batches(DATA, *limits, **options):
        loop.step(model(batch).square().mean())
        seen.append([int(one) for one in batch])
    return seen


def test_it_learns_what_plain_pytorch_does():
    dataset, model, optimizer, scheduler, average = loop_training.parts()
    options = {"micro_batch": 5, "scheduler": scheduler, "max_grad_norm": loop_training.MAX_NORM}
    loop = runtime.ElasticLoop(model, optimizer, global_batch=loop_training.GLOBAL_BATCH, **options)
    for batch in loop.batches(dataset, epochs=3):
        loop_training.adjust(model, optimizer, loop.steps_done)
        optimizer.zero_grad()  # A habit, which must not undo the earlier micro-batches.
        if loop.step(model(batch)):
            average.update_parameters(model)
        optimizer.step()
    assert (loop.steps_done, loop.epochs_done) == (15, 3)
    assert loop_training.weights(model, average) == pytest.approx(loop_training.plainly(15), abs=1e-12, rel=0)


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_shares_of_a_step_add_up_to_the_same_batch_at_every_size(world_size, drop_last):
    def steps(rank, size, start):
        return list(Batches(DATA, 4, 2, 7, True, drop_last, {}).load(start, rank, size)[0])

    whole = steps(0, 1, Position(epochs=2))
    of_ranks = [steps(rank, world_size, whole[0].after) for rank in range(world_size)]
    for step, *shares in zip(whole[1:], *of_ranks, strict=True):
        assert [one for share in shares for part in share.parts for one in part] == sum(step.parts, [])  # noqa: RUF017
    first, second = (
        [one for step in whole if step.after.step in span for part in step.parts for one in part]
        for span in ((range(1, 3), range(3, 5)) if drop_last else (range(1, 4), range(4, 7)))
    )
    assert len({*first}) == len({*second}) == len(first) == (8 if drop_last else 10)
    assert first != second


def test_each_call_goes_on_where_the_last_one_ended():
    at_once = train(*simple(), 2)
    model, loop = simple()
    assert train(model, loop, None, 2) + train(model, loop) + train(model, loop, 5, 3) == at_once
    assert train(*simple(), shuffle=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert train(*simple(seed=1), 2) != at_once


def test_a_new_process_resumes_after_a_stop_and_skips_the_calls_that_are_done(folder):
    def run(stop_at=None):
        model, loop = simple()
        evaluated = []
        for epoch in range(3):
            for (batch,) in loop.batches(DATA, epochs=1):
                if loop.steps_done == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                loop.step(model(batch).square().mean())
            if not loop.is_catching_up:
                evaluated.append(epoch)
            with torch.no_grad():
                model.bias += 1
        return loop_training.weights(model), evaluated

    expected, _ = run()
    (folder / "elastic-loop.pt").unlink()
    with pytest.raises(SystemExit, match="143"):
        run(stop_at=4)
    assert simple()[1].steps_done == 5
    assert run() == (expected, [1, 2])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_it_resumes_after_a_group_of_parameters_was_added(folder):
    def run():
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        loop = runtime.ElasticLoop(model, optimizer := torch.optim.Adam([model.weight]), global_batch=4)
        train(model, loop)
        optimizer.add_param_group({"params": [model.bias]})
        return len(train(model, loop)), loop_training.weights(model)

    (_, trained), resumed = run(), run()
    assert resumed == (0, trained)


def test_a_checkpoint_of_format_1_is_resumed_from(folder):
    shutil.copy(Path(__file__).parents[1] / "compatibility/v1/elastic-loop.pt", folder)
    model, loop = simple()
    assert (len(train(model, loop, 2)), loop.steps_done) == (2, 6)
    (folder / "elastic-loop.pt").unlink()
    train(*(undisturbed := simple()), 2)
    assert loop_training.weights(model) == pytest.approx(loop_training.weights(undisturbed[0]), abs=1e-6)


def test_it_saves_at_intervals(folder):
    model, loop = simple(checkpoint_interval=datetime.timedelta(microseconds=1))
    for (batch,) in loop.batches(DATA):
        if loop.steps_done:
            assert torch.load(folder / "elastic-loop.pt")["position"]["step"] == loop.steps_done
        loop.step(model(batch).mean())
    assert [path.name for path in folder.iterdir()] == ["elastic-loop.pt"]


def test_a_rank_without_a_lease_leaves_the_checkpoint_alone(folder):
    model, loop = simple()
    train(model, loop)
    before, answers = (folder / "elastic-loop.pt").read_bytes(), iter([True, False])
    loop._trainer._rounds.may_write = lambda: next(answers)
    train(model, loop)
    assert ([path.name for path in folder.iterdir()], (folder / "elastic-loop.pt").read_bytes()) == (
        ["elastic-loop.pt"],
        before,
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: path.write_bytes(b"cut"), "To start anew, delete that file"),
        (lambda path: torch.save({**torch.load(path), "version": 2}, path), "version 2.*Upgrade"),
        (lambda path: torch.save({**torch.load(path), "model": {}}, path), "Missing key"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(folder, change, cause):
    train(*simple())
    change(folder / "elastic-loop.pt")
    with pytest.raises(RuntimeError, match=f"(?s)cannot resume from .*elastic-loop.pt.*{cause}"):
        simple()


def test_autocast_a_scaler_loader_workers_and_a_collate_function():
    def weights(use_loop):
        torch.manual_seed(0)
        model, scaler = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 1)), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer, options = (
            torch.optim.SGD(model.parameters(), 0.01),
            {"collate_fn": lambda some: torch.stack([one for (one,) in some])},
        )
        if use_loop:
            loop = runtime.ElasticLoop(model, optimizer, global_batch=4, scaler=scaler)
            with torch.autocast("cpu"):
                for batch in loop.batches(DATA, shuffle=False, num_workers=1, **options):
                    loop.step(model(batch).float().square().mean())
        for batch in () if use_loop else torch.utils.data.DataLoader(DATA, 4, **options):
            with torch.autocast("cpu"):
                loss = model(batch).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loop_training.weights(model)

    assert weights(use_loop=True) == weights(use_loop=False)


def test_a_layer_that_is_frozen_later_stops_changing():
    model, loop = simple()
    for (batch,) in loop.batches(DATA, epochs=2):
        if loop.steps_done == 2:
            frozen = model.bias.requires_grad_(False).item()
        loop.step(model(batch).square().mean())
    assert model.bias.item() == frozen


def test_stop_ends_one_call():
    model, loop = simple()
    for (batch,) in loop.batches(DATA, steps=100):
        loop.stop()
        loop.step(loss := model(batch).mean())
    assert (loop.steps_done, loop.loss) == (1, pytest.approx(loss.item()))
    assert len(train(model, loop, None, 3)) == 3


def sharded():
    from torch.distributed.fsdp import fully_shard

    simple()
    return simple(fully_shard(nn.Linear(1, 1), mesh=torch.distributed.init_device_mesh("cpu", (1,))))


def wrapped():
    return simple(nn.parallel.DistributedDataParallel(simple()[0]))


def without_step():
    return list(simple()[1].batches(DATA))


def stepping_the_scheduler():
    dataset, model, optimizer, scheduler, _ = loop_training.parts()
    loop = runtime.ElasticLoop(model, optimizer, global_batch=4, scheduler=scheduler)
    for batch in loop.batches(dataset):
        loop.step(model(batch))
        scheduler.step()


def stepping_with(loss_of):
    model, loop = simple()
    for (batch,) in loop.batches(DATA):
        loop.step(loss_of(model, batch.requires_grad_()))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (sharded, "cannot train with FSDPModule, since every rank must hold the whole model"),
        (wrapped, "cannot train with DistributedDataParallel.*Give the plain model"),
        (lambda: simple(nn.SyncBatchNorm(1)), "cannot train with SyncBatchNorm"),
        (lambda: simple(nn.Embedding(2, 2, sparse=True)), "Set sparse=False"),
        (lambda: simple(nn.LazyLinear(1)), "lazy parameters"),
        (lambda: simple(global_batch=0), "global_batch is 0. Give a whole number from 1 up"),
        (lambda: simple(micro_batch=1.5), "micro_batch is 1.5"),
        (lambda: simple(checkpoint_interval="often"), "checkpoint_interval is 'often'"),
        (lambda: simple(state={"best": 3}), r"state\['best'\] is a int. Give it state_dict"),
        (
            lambda: runtime.ElasticLoop(nn.Linear(1, 1), torch.optim.SGD(nn.Linear(1, 1).parameters()), global_batch=1),
            "parameters that are not the model's",
        ),
        (lambda: simple()[1].batches(torch.utils.data.DataLoader(DATA)), "dataset is a DataLoader"),
        (lambda: simple()[1].batches(iter([])), "cannot split an IterableDataset"),
        (lambda: simple()[1].batches([]), "dataset has 0 samples"),
        (lambda: simple()[1].batches(DATA, batch_size=2), "takes no batch_size"),
        (lambda: simple()[1].batches(DATA, epochs=-1), "epochs is -1"),
        (lambda: simple()[1].step(torch.ones(1)), "called with no batch"),
        (stepping_the_scheduler, "Remove scheduler.step"),
        (lambda: simple()[1].batches(DATA, epoch=3), "takes no epoch. It takes epochs"),
        (lambda: stepping_with(lambda model, batch: model(batch).mean().detach()), "loss has no gradient"),
        (without_step, "was not called for the last batch"),
        (lambda: stepping_with(lambda model, batch: model(batch)), r"loss is a tensor of shape \(4, 1\)"),
        (
            lambda: stepping_with(lambda model, batch: model(checkpoint(model, batch, use_reentrant=True)).mean()),
            "use_reentrant=False",
        ),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mistake()
