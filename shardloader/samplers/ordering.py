"""Stable sorts, and the flat form of a list of batches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.samplers.arguments import Ints


def stable_order(keys: NDArray[Any]) -> Ints:
    """The indices that sort integers of 0 or more, equal ones in their old order."""
    largest = int(keys.max(initial=0))
    index_bits = len(keys).bit_length()
    if largest < 1 << 16:
        return np.argsort(keys.astype(np.uint16), kind="stable")  # a radix sort
    if largest.bit_length() + index_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.int64) << index_bits | np.arange(len(keys))
    packed.sort()
    return packed & ((1 << index_bits) - 1)


def dense_ranks(table: NDArray[Any]) -> Ints:
    """Number the distinct rows of [rows, fields] from 0, in order of field after field."""
    ranks = np.zeros(len(table), np.int64)
    for field in table.T:
        within = _ranks_of_values(field)
        ranks = _ranks_of_values(ranks * (within.max(initial=0) + 1) + within)
    return ranks


def _ranks_of_values(values: NDArray[Any]) -> Ints:
    small = values.dtype.kind == "i" and len(values) and values.min() >= 0
    if small and values.max() <= 4 * len(values):
        present = np.bincount(values) > 0
        ranks: Ints = (np.cumsum(present, dtype=np.int64) - 1)[values]
        return ranks
    return np.unique(values, return_inverse=True)[1]


def histogram(table: Ints, counts: Ints | None = None) -> tuple[Ints, Ints]:
    """The distinct rows of [rows, fields], sorted, and the number (or summed counts) of each."""
    values = table[:, 0] if table.shape[1] == 1 and counts is None and len(table) else None
    if values is not None and values.min() >= 0 and values.max() <= 16 * len(values):
        totals = np.bincount(values)  # a scan of one field's lengths spends its time here
        present = np.flatnonzero(totals)
        return present[:, None], totals[present]
    ranks = dense_ranks(table)
    totals = np.bincount(ranks, counts).astype(np.int64)
    distinct = np.empty((len(totals), table.shape[1]), np.int64)
    distinct[ranks] = table
    return distinct, totals


def reorder_batches(rows: Ints, bounds: Ints, order: Ints) -> tuple[Ints, Ints]:
    """The same batches in another order. Batch b is `rows[bounds[b]:bounds[b + 1]]`."""
    sizes = np.diff(bounds)[order]
    moved = np.concatenate([[0], np.cumsum(sizes)])
    return rows[np.repeat(bounds[order] - moved[:-1], sizes) + np.arange(moved[-1])], moved
