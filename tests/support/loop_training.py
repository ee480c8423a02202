"""Training with most of what real loops have. An epoch's last batch is so short that a third rank has no share."""

import gc
import json
import os
import signal
import time
from pathlib import Path

import torch

from airflow_provider_distjob import runtime

SAMPLES, GLOBAL_BATCH, STEPS_PER_EPOCH, MAX_NORM = 50, 12, 5, 0.5


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        self.rare = torch.nn.Linear(4, 1)
        """Only one sample goes through it, so it mostly has no gradient."""

    def forward(self, batch):
        indexes, inputs, targets = (one.to(self.rare.weight.device) for one in batch)
        errors = (self.body(inputs) - targets).square().sum()
        if 7 in indexes:
            errors = errors + self.rare(inputs[indexes == 7]).square().sum()
        return errors / len(indexes)


def parts(seed=0, device="cpu"):
    inputs = torch.randn(SAMPLES, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    dataset = torch.utils.data.TensorDataset(torch.arange(SAMPLES), inputs, inputs.sum(dim=1, keepdim=True).sin())
    torch.manual_seed(seed)
    model = Network().to(device, torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.01)
    # On a GPU, the default function weighs the models in float32.
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=torch.optim.swa_utils.get_swa_avg_fn())
    return dataset, model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995), average


def weights(*modules):
    return [value for module in modules for one in module.parameters() for value in one.flatten().tolist()]


def adjust(model, optimizer, steps_done):
    """What only a rank with a share of the step gets to do."""
    optimizer.param_groups[0]["momentum"] = 0.5 + steps_done % 3 / 10
    if steps_done % 7 in (1, 4):
        model.body[0].requires_grad_(steps_done % 7 == 4)


def plainly(steps):
    """The weights after that many steps in one process. Only the order of the samples comes from the loop."""
    from airflow_provider_distjob.runtime.loop.data import Batches
    from airflow_provider_distjob.runtime.loop.state import Position

    dataset, model, optimizer, scheduler, average = parts()
    _, batches = Batches(dataset, GLOBAL_BATCH, None, 0, True, False, {}).load(Position(steps=steps), 0, 1)
    for number, batch in enumerate(batches):
        adjust(model, optimizer, number)
        optimizer.zero_grad()
        model(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    return weights(model, average)


def obey(order):
    action = order.read_text()
    order.unlink()
    if action == "raise":
        raise ValueError("loss is NaN")
    if action == "hang":
        time.sleep(600)
    whom, name = action.split()
    agent = [os.getppid()] if whom != "rank" else []
    for pid in agent + ([os.getpid()] if whom != "agent" else []):
        os.kill(pid, signal.Signals[name])


def main():
    board, process = Path(os.environ["BOARD"]), os.urandom(4).hex()
    # NCCL refuses two ranks on one GPU, unless it takes them for two machines.
    os.environ["NCCL_HOSTID"] = process
    load = torch.load
    torch.load = lambda *given, **named: (board / "read-a-checkpoint").touch() or load(*given, **named)
    # Only rank 0's first weights may count.
    dataset, model, optimizer, scheduler, average = parts(runtime.rank(), os.environ.get("DEVICE", "cpu"))
    loop = runtime.ElasticLoop(
        model,
        optimizer,
        global_batch=GLOBAL_BATCH,
        micro_batch=4,
        scheduler=scheduler,
        state={"average": average},
        max_grad_norm=MAX_NORM,
        checkpoint_interval=float(os.environ.get("INTERVAL", "600")),
    )
    with (board / f"ledger-{process}").open("a", buffering=1) as ledger:
        loading = {"num_workers": 1, "worker_init_fn": lambda _: gc.collect()} if "LOADERS" in os.environ else {}
        for batch in loop.batches(dataset, steps=10**6, **loading):
            if (order := board / f"order-{process}").exists():
                obey(order)
            step = loop.steps_done + 1
            adjust(model, optimizer, loop.steps_done)
            if updated := loop.step(model(batch)):
                average.update_parameters(model)
            place = {"rank": runtime.rank(), "world_size": runtime.world_size(), "node": os.environ["DISTJOB_INDEX"]}
            who = {"process": process, "pid": os.getpid(), **place}
            print(json.dumps({**who, "step": step, "updated": updated, "time": time.time()}), file=ledger)
            time.sleep(0.03 * updated)
            if (hold := board / f"hold-{process}").exists() and loop.steps_done % STEPS_PER_EPOCH == 0 and updated:
                time.sleep(1)  # The rank with no share finishes this step, and waits for the next.
                hold.rename(board / "holding")
                time.sleep(3600)
            if (board / "finish").exists():
                loop.stop()
    if runtime.is_master() and (board / "die-at-the-end").exists():
        (board / "die-at-the-end").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    print(f"finished as rank {runtime.rank()} on node {os.environ['DISTJOB_INDEX']}")
    runtime.set_result({"steps": loop.steps_done, "weights": weights(model, average)})


if __name__ == "__main__":
    main()
