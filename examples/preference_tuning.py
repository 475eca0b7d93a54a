"""Teach a small chat model to prefer some answers, by direct preference optimisation (DPO).

    python examples/preference_tuning.py [MODEL [PAIRS]]

MODEL is a folder or a name on the Hugging Face Hub. PAIRS is a file of JSON lines, each with the
messages of a `prompt`, and of a `chosen` and a `rejected` answer. Without it, the pairs are made
up: a short answer is preferred to a long one.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import shardloader as sl

BETA = 0.1  # the higher, the nearer the model stays to the one that it started as


def write_pairs(path):
    with open(path, "w") as file:
        for a, b in (divmod(number, 8) for number in range(64)):
            record = {
                "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
                "chosen": [{"role": "assistant", "content": f"{a + b}."}],
                "rejected": [{"role": "assistant", "content": f"{a} + {b} is equal to {a + b}."}],
            }
            print(json.dumps(record), file=file)
    return path


def make_loader(pairs, name, out):
    fields = {"prompt": "prompt", "completion": "chosen,rejected"}
    corpus = sl.prepare(pairs, out, **fields, tokenizer=name, max_length=1024)
    return sl.load(corpus, 8, shuffle=True, output="torch")


def log_probabilities(model, batch, answer):
    """Of each row's answer. Padding comes last and has a mask of 0, so it changes nothing."""
    ids, mask = batch[f"{answer}_ids"].long(), batch[f"{answer}_loss_mask"]
    logits = model(ids).logits[:, :-1].transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:], reduction="none")
    return -(losses * mask[:, 1:]).sum(dim=1)


def margins(model, batch):
    return log_probabilities(model, batch, "chosen") - log_probabilities(model, batch, "rejected")


def train(model, loader):
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step, batch in enumerate(loader):
        before = margins(reference, batch)
        loss = -torch.nn.functional.logsigmoid(BETA * (margins(model, batch) - before)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.6f}, margin before training {before.mean():.4f}")


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as work:
        pairs = sys.argv[2] if len(sys.argv) > 2 else write_pairs(Path(work, "pairs.jsonl"))
        with make_loader(pairs, name, Path(work, "shards")) as loader:
            train(transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), loader)
