"""Train with accelerate, stop in the middle of an epoch, and resume from the saved state."""

import tempfile

import numpy as np
import torch
from accelerate import Accelerator

import shardloader as sl
from shardloader.huggingface import prepare


def write_shards(folder):
    x = np.random.default_rng(0).normal(size=(1280, 8)).astype(np.float32)
    with sl.ShardWriter(folder, shard_rows=320) as writer:
        writer.write_batch({"x": x, "y": x.sum(axis=1, keepdims=True)})


def train(folder, stop_after=None, resume=False):
    torch.manual_seed(0)
    accelerator = Accelerator()
    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.02))

    loader = prepare(accelerator, sl.load(f"{folder}/shards", 64, shuffle=True))
    val = prepare(accelerator, sl.load(f"{folder}/shards", 100))
    if resume:
        accelerator.load_state(f"{folder}/state")

    steps = 0
    with loader, val:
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
            with torch.no_grad():
                errors = [accelerator.gather_for_metrics(model(b["x"]) - b["y"]) for b in val]
            accelerator.print(f"epoch {epoch}: loss {torch.cat(errors).square().mean():.6f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_shards(f"{work}/shards")
        print("Unbroken:")
        train(work)
        print("Stopped after 30 steps, and resumed:")
        train(work, stop_after=30)
        train(work, resume=True)
