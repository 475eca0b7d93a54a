"""Puts a window's batches in an order in which each step has batches of like cost."""

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of
from shardloader.ordering import stable_order

# 2**64 over the golden ratio. Its multiples, from any start, spread evenly over any run of them.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def balanced(
    cells: Ints, widths: Ints, offset: int, per_step: int, seed: int, amounts: Ints | None = None
) -> Ints:
    """The order of batches that fill a lane from place `offset` on, `per_step` to a step.

    Sorted by cost, the batches go to the steps in the order of a quantile that each step has from
    its number and the seed. So other lanes and windows give that step batches of like cost.
    With `amounts` [batches, sources], whole steps then change places to keep the shares level.
    """
    if (cells == cells[0]).all() and (widths == widths[0]).all():
        return np.arange(len(cells))
    first = offset // per_step
    counts = np.bincount((offset % per_step + np.arange(len(cells))) // per_step)
    by_quantile = np.argsort(_quantiles(seed, first, len(counts)))
    step = np.empty(len(cells), np.int64)
    step[_by_cost(cells, widths)] = np.repeat(by_quantile, counts[by_quantile])
    order = stable_order(step)
    if amounts is None or amounts.shape[1] < 2:
        return order
    whole = by_quantile[counts[by_quantile] == per_step]
    totals = np.add.reduceat(amounts[order], offsets_of(counts)[:-1])
    moved = np.arange(len(counts))
    moved[whole[leveled(totals[whole], seed)]] = np.sort(whole)
    return stable_order(moved[step])


def _quantiles(seed: int, first: int, count: int) -> NDArray[np.uint64]:
    return np.arange(first, first + count).astype(np.uint64) * _GOLDEN + np.uint64(seed)


def _by_cost(cells: Ints, widths: Ints) -> Ints:
    """By width among batches within half of each other's size. Under a budget all full batches
    are that close, and their sizes alone would mix widths."""
    halvings = np.frexp(cells.max() // np.maximum(cells, 1))[1]
    return np.lexsort([_narrow(key) for key in (cells, widths, halvings.max() - halvings)])


def _narrow(keys: Ints) -> Ints:
    """Keys of 16 bits are sorted several times faster."""
    return keys.astype(np.min_scalar_type(keys.max()))


def leveled(totals: Ints, seed: int) -> Ints:
    """An order of steps or batches in which no source runs far ahead of its share. `totals` is
    [steps, sources], and its neighbours are kept apart.

    They are grouped by the source that they have most in surplus, and the groups are merged so
    that each one's surplus is used up at the same pace."""
    shares = totals.sum(axis=0) / max(totals.sum(), 1)
    surplus = totals - totals.sum(axis=1)[:, None] * shares
    group, amounts = surplus.argmax(axis=1), np.ceil(surplus.max(axis=1)).astype(np.int64) + 1
    due = np.zeros(len(totals))
    for number in np.unique(group):
        own = np.flatnonzero(group == number)
        own = own[np.argsort(np.argsort(_quantiles(seed, 0, len(own))))]
        due[own] = (np.cumsum(amounts[own]) - amounts[own] / 2) / amounts[own].sum()
    return np.argsort(due, kind="stable")
