"""Train a click model on a DataFrame, with a split by user, balanced classes and an EmbeddingBag.

The data is made up: about one row in ten is a click, which a high price prevents and tag 7 invites.
"""

import numpy as np
import pandas as pd
import torch

import shardloader as sl

TAGS, COUNTRIES = 50, ["de", "fr", "it"]


def make_frame(rows=20_000):
    rng = np.random.default_rng(0)
    tags = [rng.integers(TAGS, size=rng.integers(1, 6)) for _ in range(rows)]
    price = rng.normal(size=rows)
    return pd.DataFrame(
        {
            "user": rng.integers(2_000, size=rows),
            "price": price,
            "age": rng.normal(size=rows),
            "country": rng.choice(COUNTRIES, rows),
            "tags": tags,
            "click": 2 * np.array([7 in own for own in tags]) - price > 1.5,
        }
    )


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers = torch.nn.Linear(2, 1)
        self.country = torch.nn.Embedding(len(COUNTRIES), 1)
        self.tags = torch.nn.EmbeddingBag(TAGS, 1, mode="sum", include_last_offset=True)

    def forward(self, batch):
        tags = self.tags(batch["tags"], batch["tags_offsets"])
        return (self.numbers(batch["x"]) + self.country(batch["country"]) + tags)[:, 0]


frame = make_frame()
weights = 1 / np.bincount(frame["click"])
fields = {
    "x": sl.Field(["price", "age"], dtype="float32"),
    "country": sl.Field(classes=COUNTRIES),
    "tags": sl.Field(flat=True),
    "click": sl.Field(dtype="float32"),
    "user": "user",
}
parts = sl.split(frame, {"train": 0.9, "val": 0.1}, group="user")
balanced = sl.Weighted(parts["train"], lambda c: weights[c["click"].astype(int)])
train = sl.load(balanced, 256, fields=fields, shuffle=True, output="torch")
val = sl.load(parts["val"], len(frame), fields=fields, output="torch")

torch.manual_seed(0)
model, users = Model(), set()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for epoch in range(3):
    clicks = []
    for batch in train:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch["click"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        clicks += batch["click"].tolist()
        users.update(batch["user"].tolist())
    (held_out,) = val
    accuracy = ((model(held_out) > 0) == held_out["click"]).float().mean()
    print(f"epoch {epoch}: {np.mean(clicks):.0%} clicks in training, accuracy {accuracy:.3f}")
print("users in both parts:", len(users & set(held_out["user"].tolist())))
