"""Train with accelerate, stop in the middle of an epoch, and resume from the saved state."""

import tempfile

import numpy as np
import torch
from accelerate import Accelerator

import shardloader as sl


def write_shards(folder):
    x = np.random.default_rng(0).normal(size=(1280, 8)).astype(np.float32)
    with sl.ShardWriter(folder, shard_rows=320) as writer:
        writer.write_batch({"x": x, "y": x.sum(axis=1, keepdims=True)})


def train(folder, stop_after=None, resume=False):
    torch.manual_seed(0)
    accelerator = Accelerator()
    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.02))

    # prepare() would leave the loader as it is. It splits by rank and moves batches by itself.
    loader = sl.load(
        f"{folder}/shards", 64, shuffle=True, output="torch", device=accelerator.device
    )
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(f"{folder}/state")

    steps = 0
    with loader:
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
                optimizer.zero_grad()
                accelerator.backward(loss)
                optimizer.step()
                steps += 1
                if steps == stop_after:
                    accelerator.save_state(f"{folder}/state")
                    return
            accelerator.print(f"epoch {epoch}: loss {loss.item():.6f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_shards(f"{work}/shards")
        print("Unbroken:")
        train(work)
        print("Stopped after 30 steps, and resumed:")
        train(work, stop_after=30)
        train(work, resume=True)
