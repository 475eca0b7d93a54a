"""Joins, extends and truncates ragged rows of tokens."""

from typing import Any

import numpy as np

from shardloader.columns.column import RaggedColumn, offsets_of
from shardloader.prep.encode.tokenizers import Tokenizer


def join_prompts(
    tokenizer: Tokenizer, prompts: RaggedColumn, completions: RaggedColumn
) -> tuple[RaggedColumn, RaggedColumn]:
    """The ids and the mask. The tokenizer's special tokens go round the whole, not between."""
    first = _without(prompts, 0, len(tokenizer.closing))
    second = _without(completions, tokenizer.opening, 0)
    lengths = np.stack([first.lengths(), second.lengths()], axis=1)
    mask = np.repeat(np.tile(np.array([0, 1], np.uint8), len(lengths)), lengths.ravel())
    ids = np.empty(len(mask), np.int32)
    ids[mask == 0], ids[mask == 1] = first.values, second.values
    offsets = offsets_of(lengths.sum(axis=1))
    return RaggedColumn(ids, offsets), RaggedColumn(mask, offsets)


def append(column: RaggedColumn, value: int, rows: Any = slice(None)) -> RaggedColumn:
    """Append `value` to each row, or to the rows that a mask picks."""
    added = np.zeros(len(column), np.int64)
    added[rows] = 1
    values = np.insert(column.values, column.offsets[1:][rows], value)
    return RaggedColumn(values, column.offsets + offsets_of(added))


def truncate(column: RaggedColumn, limit: int, closing: int) -> RaggedColumn:
    """Keep the start of each long row, and its last `closing` items."""
    lengths = np.minimum(column.lengths(), limit)
    offsets = offsets_of(lengths)
    picks = np.arange(offsets[-1]) + np.repeat(column.offsets[:-1] - offsets[:-1], lengths)
    cut = np.flatnonzero(lengths < column.lengths()) + 1
    for back in range(1, min(closing, limit) + 1):
        picks[offsets[cut] - back] = column.offsets[cut] - back
    return RaggedColumn(column.values[picks], offsets)


def _without(column: RaggedColumn, first: int, last: int) -> RaggedColumn:
    """Each row without its `first` first items and its `last` last ones."""
    if not first + last:
        return column
    starts, stops = column.offsets[:-1, None], column.offsets[1:, None]
    dropped = np.hstack([starts + np.arange(first), stops - 1 - np.arange(last)])
    lengths = column.lengths() - first - last
    return RaggedColumn(np.delete(column.values, dropped), offsets_of(lengths))
