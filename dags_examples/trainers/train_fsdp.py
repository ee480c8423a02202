"""Fits a small network with FSDP2 and distributed checkpoints. Usage: torchrun train_fsdp.py OUTPUT_DIR"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

STEPS = 12
SAVE_EVERY = 4


def main(output):
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    for module in (model[0], model[2], model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def state():
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    # The metadata is written last, so a folder that has it is whole.
    done = max((int(path.parent.name) for path in output.glob("*/.metadata")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=output / str(done))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in range(done + 1, STEPS + 1):
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(8, 8, generator=generator).to(device)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :4] + inputs[:, 4:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            dcp.save(state(), checkpoint_id=output / str(step))
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
