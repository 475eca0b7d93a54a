"""Train a torch classifier on length-bucketed batches.

The task is made up: ids below 60 are one class's words, and ids from 40 on are the other's.
"""

import tempfile

import numpy as np
import torch

import shardloader as sl

VOCABULARY = 100


def write_shards(folder):
    rng = np.random.default_rng(0)
    with sl.ShardWriter(folder, ragged=["ids"], shard_rows=500) as writer:
        for label in rng.integers(2, size=2000):
            ids = rng.integers(1, 60, rng.integers(3, 40), dtype=np.uint16) + np.uint16(40 * label)
            writer.write({"ids": ids, "label": label})


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, 16, padding_idx=0)
        self.output = torch.nn.Linear(16, 2)

    def forward(self, ids, lengths):
        return self.output(self.embedding(ids).sum(dim=1) / lengths[:, None])


def train(folder):
    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with sl.load(
        folder, sl.Buckets(64), shuffle=True, output="torch", pin_memory=gpu, device=device
    ) as loader:
        for epoch in range(3):
            losses = []
            for batch in loader:
                logits = model(batch["ids"], batch["ids_length"])
                loss = torch.nn.functional.cross_entropy(logits, batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            print(f"epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shards:
        write_shards(shards)
        train(shards)
