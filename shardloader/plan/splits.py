"""Which split each row goes to: seeded, and the same on every machine."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.ordering import derive_seed, permutation, random_bits

_DEALT_TOGETHER = 1 << 16


def bounds(shares: Sequence[float], rows: int) -> Ints:
    """The rows that all splits up to each but the last have together. Shares add up to 1."""
    return np.asarray(np.floor(np.array(list(accumulate(shares))[:-1]) * rows + 0.5), np.int64)


def dealt(shares: Sequence[float], rows: int, seed: int) -> Iterator[Ints]:
    """Each row's split in exact shares, some rows at a time, so that memory stays flat."""
    start = 0
    while start < rows:
        # The last lot takes the remainder, so that none is too small to divide.
        stop = rows if rows - start < 2 * _DEALT_TOGETHER else start + _DEALT_TOGETHER
        own = np.maximum.accumulate(bounds(shares, stop) - bounds(shares, start))
        order = permutation(derive_seed(seed, "split", start), stop - start)
        yield np.searchsorted(own, order, side="right").astype(np.int64)
        start = stop


def assign(
    shares: Sequence[float],
    rows: int,
    seed: int,
    groups: Ints | None = None,
    strata: Ints | None = None,
) -> Ints:
    """Each row's split. `groups` and `strata` number each row's value from 0, with no gaps.

    A group stays together, and counts towards the stratum of its first row. Each stratum is spread
    evenly along one order of all groups, which is then cut as near to the shares as groups allow.
    """
    if groups is None and strata is None:
        return np.concatenate([np.empty(0, np.int64), *dealt(shares, rows, seed)])
    groups = np.arange(rows) if groups is None else groups
    sizes = np.bincount(groups)
    order = permutation(derive_seed(seed, "groups"), len(sizes))
    if strata is not None:
        of_group = strata[np.unique(groups, return_index=True)[1]]
        order = order[np.argsort(of_group[order], kind="stable")]
        own, totals = of_group[order], np.bincount(of_group, sizes).astype(np.int64)
        before = offsets_of(sizes[order])[:-1] - offsets_of(totals)[own]
        # Without this offset, all strata of one row would land in the same split.
        offset = random_bits(derive_seed(seed, "strata"), len(totals)) / 2.0**64
        order = order[
            np.argsort((before + offset[own] * sizes[order]) / totals[own], kind="stable")
        ]
    middles = offsets_of(sizes[order])[:-1] + sizes[order] / 2
    cuts = middles.searchsorted(bounds(shares, rows))
    if len(sizes) >= len(shares):  # a split gets a group, however large the groups are
        steps = np.arange(1, len(shares))
        cuts = np.maximum.accumulate((cuts - steps).clip(0, len(sizes) - len(shares))) + steps
    splits = np.empty(len(sizes), np.int64)
    splits[order] = cuts.searchsorted(np.arange(len(sizes)), "right")
    return np.asarray(splits[groups])
