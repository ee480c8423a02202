"""Trains until it is stopped. Rank 0 notes the job's size and the time at each step, in the file that is named."""

import sys
import time

import torch

from airflow_provider_distjob import runtime

torch.distributed.init_process_group("gloo")
network, checkpoint = torch.nn.Linear(64, 10), runtime.checkpoint_dir() / "model.pt"
if checkpoint.exists():
    network.load_state_dict(torch.load(checkpoint))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    optimizer.zero_grad()
    model(torch.randn(32, 64)).square().mean().backward()
    optimizer.step()
    if runtime.is_master():
        torch.save(network.state_dict(), checkpoint.with_suffix(".draft"))
        checkpoint.with_suffix(".draft").replace(checkpoint)
        with open(sys.argv[1], "a") as steps:
            steps.write(f"{runtime.world_size()} {time.time()}\n")
    time.sleep(0.02)
