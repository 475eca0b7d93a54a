"""Train with Lightning, stop in the middle of an epoch, and resume from the checkpoint.

Lightning needs no glue: it sets the loader's epoch and stores its position by itself.
"""

import tempfile

import lightning
import numpy as np
import torch

import shardloader as sl


def write_shards(folder):
    x = np.random.default_rng(0).normal(size=(1280, 8)).astype(np.float32)
    with sl.ShardWriter(folder, shard_rows=320) as writer:
        writer.write_batch({"x": x, "y": x.sum(axis=1, keepdims=True)})


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)
        self.losses = []

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.linear(batch["x"]), batch["y"])
        self.losses.append(loss.item())
        return loss

    def on_train_epoch_end(self):
        loss, steps = np.mean(self.losses), len(self.losses)
        print(f"epoch {self.current_epoch}: loss {loss:.4f} over {steps} steps")
        self.losses.clear()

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
        callbacks=[every_ten],
        logger=False,
        enable_progress_bar=False,
    )
    with sl.load(f"{folder}/shards", 64, shuffle=True, output="torch") as loader:
        trainer.fit(Regression(), loader, ckpt_path=resume)
    return every_ten.best_model_path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_shards(f"{work}/shards")
        checkpoint = train(work, max_steps=30)
        train(work, resume=checkpoint)
