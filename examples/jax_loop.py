"""Train a JAX model on batches of a few fixed shapes, so that the step compiles once a shape.

The task is made up: a row's target is the mean of a hidden weight for each of its ids.
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import shardloader as sl

VOCABULARY = 20
compiled_for = []


def write_shards(folder):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=VOCABULARY)
    with sl.ShardWriter(folder, ragged=["ids"], shard_rows=500) as writer:
        for length in rng.integers(1, 33, size=2000):
            ids = rng.integers(VOCABULARY, size=length, dtype=np.int32)
            writer.write({"ids": ids, "target": hidden[ids].mean()})


def loss_of(weights, batch):
    lengths = batch["mask"].sum(axis=1)
    predicted = (weights[batch["ids"]] * batch["mask"]).sum(axis=1) / jnp.maximum(lengths, 1)
    real = batch["_valid"]  # last="pad" fills short batches with empty rows
    return jnp.mean((predicted - batch["target"]) ** 2, where=real)


@jax.jit
def step(weights, batch):
    compiled_for.append(batch["ids"].shape)  # Python runs here only while JAX traces
    loss, gradient = jax.value_and_grad(loss_of)(weights, batch)
    return weights - gradient, loss


def train(folder):
    weights = jnp.zeros(VOCABULARY)
    # JAX has no float64 by default, and the loader never rounds unasked.
    fields = {"ids": sl.Field(mask="mask"), "target": sl.Field(dtype="float32")}
    batches = sl.Buckets(64, widths=[8, 16, 32], last="pad")
    with sl.load(folder, batches, fields=fields, shuffle=True, output="jax") as loader:
        for epoch in range(3):
            losses = []
            for batch in loader:
                weights, loss = step(weights, batch)
                losses.append(loss)
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
    print(f"compiled for {sorted(compiled_for)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shards:
        write_shards(shards)
        train(shards)
