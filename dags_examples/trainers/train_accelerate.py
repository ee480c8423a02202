"""Fits a small network with Accelerate. Usage: accelerate launch train_accelerate.py OUTPUT_DIR"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3


def main(output):
    accelerator = Accelerator()
    set_seed(0)
    inputs = torch.randn(128, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(dim=1, keepdim=True)), batch_size=8)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), loader)

    done = max((int(path.name.removeprefix("epoch-")) for path in output.glob("epoch-*")), default=0)
    if done:
        accelerator.load_state(output / f"epoch-{done}")
    for epoch in range(done + 1, EPOCHS + 1):
        for batch, targets in loader:
            loss = nn.functional.mse_loss(model(batch), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
        # The folder gets its name once every process has written its part, so a retry never loads half of one.
        accelerator.save_state(output / "draft")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            (output / "draft").rename(output / f"epoch-{epoch}")
    accelerator.end_training()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
