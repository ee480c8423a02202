"""Fits a small network with Lightning. Usage: python train_lightning.py OUTPUT_DIR --num_nodes N --devices N"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.network(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(output, num_nodes, devices):
    lightning.seed_everything(0)
    inputs = torch.randn(128, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(dim=1, keepdim=True)), batch_size=8)
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=num_nodes,
        devices=devices,
        max_epochs=3,
        default_root_dir=output,
        callbacks=[ModelCheckpoint(dirpath=output, save_last=True)],
    )
    trainer.fit(Regression(), loader, ckpt_path="last")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("output")
    parser.add_argument("--num_nodes", type=int, default=1)
    parser.add_argument("--devices", default="auto")
    main(**vars(parser.parse_args()))
