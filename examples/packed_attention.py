"""From a packed batch to an attention mask, and to the `cu_seqlens` of variable-length kernels."""

import tempfile

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import shardloader as sl


def attention_mask(segment: torch.Tensor) -> torch.Tensor:
    """(rows, 1, length, length): a token sees the earlier ones of its own sequence."""
    same = segment[:, :, None] == segment[:, None, :]
    return torch.tril(same)[:, None]


def cu_seqlens(segment: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    """Where each sequence starts among the real tokens, `ids[segment > 0]`; then their number."""
    starts = position[segment > 0] == 0
    return torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])]).int()


with tempfile.TemporaryDirectory() as shards:
    rng = np.random.default_rng(0)
    with sl.ShardWriter(shards, ragged=["ids"]) as writer:
        for length in rng.integers(1, 30, 500):
            writer.write({"ids": rng.integers(1, 100, length)})
    with sl.load(shards, sl.Packed(64, 4), shuffle=True, output="torch") as loader:
        batch = next(iter(loader))

segment, position = batch["ids_segment"], batch["ids_position"]
x = (torch.randn(100, 8)[batch["ids"]] + torch.randn(64, 8)[position])[:, None]
packed = attend(x, x, x, attn_mask=attention_mask(segment))[:, 0][segment > 0]

bounds = cu_seqlens(segment, position)
sequences = x[:, 0][segment > 0].split(bounds.diff().tolist())
alone = torch.cat([attend(s[None], s[None], s[None], is_causal=True)[0] for s in sequences])
print(f"{len(sequences)} sequences in 4 lines; cu_seqlens {bounds.tolist()}")
print("packed attention equals each sequence alone:", torch.allclose(packed, alone, atol=1e-5))
