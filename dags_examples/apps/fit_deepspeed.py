"""Fits y = 3x + 1 with DeepSpeed. Each rank has one point, so none could find the line alone."""

import deepspeed
import torch

from airflow_provider_distjob import runtime

line = torch.nn.Linear(1, 1)
engine, *_ = deepspeed.initialize(
    model=line,
    optimizer=torch.optim.SGD(line.parameters(), lr=0.5),
    config={"train_micro_batch_size_per_gpu": 1},
)
x = torch.tensor([[float(runtime.rank())]], device=engine.device)
for _ in range(60):
    engine.backward(torch.nn.functional.mse_loss(engine(x), 3 * x + 1))
    engine.step()
runtime.set_result([line.weight.item(), line.bias.item()])
