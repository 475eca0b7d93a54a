"""Pretrain a small language model with a batch size that warms up, and then on longer sequences."""

import os
import tempfile
from itertools import islice

import numpy as np
import torch
import transformers

import shardloader as sl

EOS, VOCABULARY, WORLD_SIZE = 0, 64, 1
SIZES = {0: 1, 10: 2, 25: 4}  # the batches in a step, from each of these steps on

# Stands in for a tokenized corpus: documents that count upwards, each with an end token.
folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
counts = (rng.integers(63) + np.arange(n) for n in rng.integers(5, 200, 500))
tokens = np.concatenate([[*(1 + count % 63), EOS] for count in counts]).astype(np.uint16)
np.save(path := os.path.join(folder.name, "tokens.npy"), tokens)

torch.manual_seed(0)
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **shape)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def train(length: int, total: int, state: dict | None = None) -> dict:
    """Train until step `total` on lines of this length, and return the loader's state."""
    # The data. A state that was saved with shorter lines goes on at its next token.
    text, steps, lm = sl.Documents(path, EOS), sl.Steps(SIZES, total=total), sl.CausalLM()
    recipe = sl.Concat(length, 2)
    loader = sl.load(text, recipe, shuffle=True, steps=steps, batch_transform=lm, output="torch")
    if state:
        loader.load_state_dict(state, allow_changes=True)

    with loader:
        batches = iter(loader)
        for step in range(state["step"] if state else 0, total):
            count = SIZES[max(start for start in SIZES if start <= step)] // WORLD_SIZE
            for batch in islice(batches, count):
                loss = model(**batch).loss
                (loss / count).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in SIZES or step == total - 1:
                size = tuple(batch["input_ids"].shape)
                print(f"step {step}: loss {loss.item():.3f} on {count} x {size} tokens")
        return loader.state_dict()


with folder:
    checkpoint = train(length=32, total=30)
    train(length=128, total=40, state=checkpoint)
