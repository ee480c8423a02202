"""Trains one model until it is stopped: in the loop, with DistributedDataParallel under torchrun, or with torchft.

Usage: ``python elastic_training.py WAY FOLDER``. After each step, a rank adds a line to its own file in the folder.
"""

import itertools
import json
import os
import statistics
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

GLOBAL_BATCH = 96
STEPS_PER_CHECKPOINT = 20
FOLDER = Path(sys.argv[2])
DATA = torch.utils.data.TensorDataset(torch.randn(100 * GLOBAL_BATCH, 1024), torch.randint(10, (100 * GLOBAL_BATCH,)))


def parts():
    """10.5 million parameters."""
    sizes = [1024, 2048, 2048, 2048]
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(2048, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)


def shares(size):
    while True:
        yield from torch.utils.data.DataLoader(DATA, size, shuffle=True)


def note(step, ranks, samples=GLOBAL_BATCH):
    with open(FOLDER / f"steps-{os.getpid()}", "a") as steps:
        print(time.time(), step, ranks, samples, file=steps)


def plain_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def loop():
    from airflow_provider_distjob import runtime

    model, optimizer = parts()
    elastic = runtime.ElasticLoop(model, optimizer, global_batch=GLOBAL_BATCH)
    for inputs, labels in elastic.batches(DATA, steps=10**9):
        if elastic.step(cross_entropy(model(inputs), labels)):
            note(elastic.steps_done, runtime.world_size())


def torchrun():
    dist.init_process_group("gloo")
    (network, optimizer), checkpoint, done = parts(), FOLDER / "checkpoint.pt", 0
    if checkpoint.exists():
        weights, momentum, done = torch.load(checkpoint)
        network.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    for step, batch in enumerate(shares(GLOBAL_BATCH // dist.get_world_size()), done + 1):
        plain_step(model, optimizer, *batch)
        note(step, dist.get_world_size())
        if step % STEPS_PER_CHECKPOINT == 0 and dist.get_rank() == 0:
            torch.save((network.state_dict(), optimizer.state_dict(), step), checkpoint.with_suffix(".draft"))
            checkpoint.with_suffix(".draft").replace(checkpoint)


def torchft():
    """A replica keeps its share when another is lost, so the job's batch shrinks."""
    import torchft

    (network, optimizer), share = parts(), GLOBAL_BATCH // 3
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    patience = timedelta(seconds=2)  # By default, it waits a minute for a lost replica.
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=patience),
        lambda saved: (network.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])),
        lambda: (network.state_dict(), optimizer.state_dict()),
        min_replica_size=1,
        timeout=patience,
        connect_timeout=patience,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=str(os.getpid()),
    )
    committing = torchft.Optimizer(manager, optimizer)
    for inputs, labels in shares(share):
        before = manager.batches_committed()
        committing.zero_grad()
        cross_entropy(network(inputs), labels).backward()
        # Its DistributedDataParallel fails an assertion on the survivors if a replica is lost between two buckets.
        for work in [manager.allreduce(parameter.grad) for parameter in network.parameters()]:
            work.wait()
        committing.step()
        if manager.batches_committed() > before:
            note(manager.current_step(), manager.num_participants(), share * manager.num_participants())


def both_undisturbed():
    """The loop and DistributedDataParallel take turns in the same processes, so that both meet the same noise."""
    from airflow_provider_distjob import runtime

    (model, optimizer), (network, other_optimizer) = parts(), parts()
    elastic = runtime.ElasticLoop(model, optimizer, global_batch=GLOBAL_BATCH)
    wrapped = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    batches, seconds = shares(GLOBAL_BATCH // runtime.world_size()), {"ours": [], "peer": []}
    for _ in range(15):
        times = {"ours": [], "peer": []}
        for inputs, labels in elastic.batches(DATA, steps=22):
            elastic.step(cross_entropy(model(inputs), labels))
            times["ours"].append(time.perf_counter())
        for batch in itertools.islice(batches, 22):
            plain_step(wrapped, other_optimizer, *batch)
            times["peer"].append(time.perf_counter())
        for side, ends in times.items():
            seconds[side].append((ends[-1] - ends[1]) / 20)
    if runtime.is_master():
        (FOLDER / "seconds").write_text(json.dumps({side: statistics.median(ones) for side, ones in seconds.items()}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
