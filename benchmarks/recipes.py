"""The ways of batching sentences that `padding` and `training` compare."""

from functools import partial
from pathlib import Path

import numpy as np

import shardloader as sl
from benchmarks.workloads import text_sentences

RANDOM, EQUAL = "random batches of 64", "ten equal-width buckets"
BUCKETS, BUDGET, PACKED = "Buckets(64)", "Budget(4096)", "Packed(512, 8)"


def trim(batch: dict) -> dict:
    """`widths` pads to the bucket's width, where GluonNLP pads to the batch's longest row."""
    return batch | {"ids": np.ascontiguousarray(batch["ids"][:, : batch["ids_length"].max()])}


def loader_makers(shards: Path) -> dict[str, partial]:
    lengths = [len(sentence) for sentence in text_sentences()]
    widths = sorted(set(sl.ConstWidthBucket()(max(lengths), min(lengths), 10)))
    load = partial(sl.load, shards, shuffle=True)
    return {
        RANDOM: partial(load, 64),
        EQUAL: partial(load, sl.Buckets(64, widths=widths), batch_transform=trim),
        BUCKETS: partial(load, sl.Buckets(64)),
        BUDGET: partial(load, sl.Budget(4096, too_long="truncate")),
        PACKED: partial(load, sl.Packed(512, 8, too_long="truncate")),
    }
