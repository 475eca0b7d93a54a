"""Train with Lightning, stop in the middle of an epoch, and resume from the checkpoint."""

import tempfile

import lightning
import numpy as np
import torch

import shardloader as sl
from shardloader.lightning import DataModule


def write_shards(folder, rows):
    x = np.random.default_rng(rows).normal(size=(rows, 8)).astype(np.float32)
    with sl.ShardWriter(folder, shard_rows=320) as writer:
        writer.write_batch({"x": x, "y": x.sum(axis=1, keepdims=True)})


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)
        self.steps = 0

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.linear(batch["x"]), batch["y"])

    def training_step(self, batch):
        self.steps += 1
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True, batch_size=len(batch["y"]))

    def on_train_epoch_end(self):
        loss = self.trainer.callback_metrics["val"]
        self.print(f"epoch {self.current_epoch}: loss {loss:.4f} over {self.steps} steps")
        self.steps = 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


def train(folder, max_steps=-1, resume=None):
    torch.manual_seed(0)
    every_ten = lightning.pytorch.callbacks.ModelCheckpoint(
        f"{folder}/checkpoints", every_n_train_steps=10
    )
    trainer = lightning.Trainer(
        max_epochs=3,
        max_steps=max_steps,
        devices=1,
        callbacks=[every_ten],
        logger=False,
        enable_progress_bar=False,
    )
    train = sl.load(f"{folder}/train", 64, shuffle=True)
    val = sl.load(f"{folder}/val", 64)
    trainer.fit(Regression(), DataModule(train, val), ckpt_path=resume)
    return every_ten.best_model_path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_shards(f"{work}/train", 1280)
        write_shards(f"{work}/val", 200)
        checkpoint = train(work, max_steps=30)
        train(work, resume=checkpoint)
