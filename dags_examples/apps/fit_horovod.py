"""Fits y = 3x + 1 with Horovod. Each rank has one point, so none could find the line alone."""

import horovod.torch as hvd
import torch

from airflow_provider_distjob import runtime

hvd.init()
torch.manual_seed(0)
line = torch.nn.Linear(1, 1)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(line.parameters(), lr=0.5), line.named_parameters())
x = torch.tensor([[float(hvd.rank())]])
for _ in range(60):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(line(x), 3 * x + 1).backward()
    optimizer.step()
runtime.set_result([line.weight.item(), line.bias.item()])
