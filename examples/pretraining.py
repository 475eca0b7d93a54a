"""Pretrain a small language model on a mix of token files whose weights change during the run."""

import os
import tempfile

import numpy as np
import torch
import transformers

import shardloader as sl

EOS, VOCABULARY, BATCHES_PER_STEP = 0, 64, 2


def write_tokens(path: str, stride: int) -> None:
    """Stands in for a tokenized corpus: documents that count in strides, each with an end token."""
    rng = np.random.default_rng(stride)
    counts = (rng.integers(63) + stride * np.arange(n) for n in rng.integers(5, 100, 500))
    np.save(path, np.concatenate([[*(1 + count % 63), EOS] for count in counts]).astype(np.uint16))


folder = tempfile.TemporaryDirectory()
web_file, code_file = (os.path.join(folder.name, name) for name in ("web.npy", "code.npy"))
write_tokens(web_file, 1)
write_tokens(code_file, 5)

# The data: three parts of web to one of code, and from step 30 on, three to nine.
web, code = sl.Documents(web_file, EOS), sl.Documents(code_file, EOS)
mix = sl.Mix({"web": (web, 3), "code": (code, {0: 1, 30: 9})}, unit="tokens")
recipe, steps, lm = sl.Concat(64, 4), sl.Steps(BATCHES_PER_STEP, total=60), sl.CausalLM()
loader = sl.load(mix, recipe, shuffle=True, steps=steps, batch_transform=lm, output="torch")

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

with folder, loader:
    for number, batch in enumerate(loader, 1):
        loss = model(**batch).loss
        (loss / BATCHES_PER_STEP).backward()
        step, inside = divmod(number, BATCHES_PER_STEP)
        if inside:
            continue
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, 30, 60):
            tokens = {name: source.tokens for name, source in loader.stats().sources.items()}
            print(f"step {step}: loss {loss.item():.3f} after the tokens {tokens}")
