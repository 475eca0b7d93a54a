"""Puts a window's batches in an order in which each step has batches of like cost."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.gather import round_up
from shardloader.ordering import narrowed, stable_order
from shardloader.plan.recipes.base import Batches, Recipe
from shardloader.plan.steps.source_counts import SourceCounts

# 2**64 over the golden ratio. Its multiples, from any start, spread evenly over any run of them.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Costs(NamedTuple):
    """Of each batch: its padded size and width."""

    cells: Ints
    widths: Ints


class Amounts(NamedTuple):
    """What is to be kept level: a `column` of the counts, for the `sources` that have any."""

    counts: SourceCounts
    column: int
    sources: Ints

    @classmethod
    def of(cls, counts: SourceCounts, column: int) -> "Amounts | None":
        """None if there are not two such sources."""
        sources = np.flatnonzero(counts.totals(column))
        return cls(counts, column, sources) if len(sources) > 1 else None


def costs_of(recipe: Recipe, batches: Batches, lengths: Ints) -> Costs | None:
    """For a recipe that pads each row. None if there is no batch."""
    if not len(batches):
        return None
    if (widths := batches.widths) is None:
        widths = np.column_stack([_longest(batches, column) for column in lengths.T])
        if (limit := recipe._limit(lengths.shape[1])) is not None:
            widths = np.minimum(widths, limit)
        widths = round_up(widths, recipe.round_to)
    total = widths.sum(axis=1)
    return Costs(total * (recipe._full_size() or batches.sizes), total)


def _longest(batches: Batches, lengths: Ints) -> Ints:
    order = stable_order(batches.starts)
    starts = batches.starts[order]
    bounds = np.column_stack([starts, starts + batches.sizes[order]]).reshape(-1)
    longest = np.empty(len(batches), np.int64)
    longest[order] = np.maximum.reduceat(
        narrowed(lengths).take(batches.rows[: bounds[-1]], mode="clip"), bounds[:-1]
    )[::2]
    return longest


def balanced(
    cells: Ints, widths: Ints, offset: int, per_step: int, seed: int, amounts: Amounts | None = None
) -> Ints:
    """The order of batches that fill a lane from place `offset` on, `per_step` to a step.

    Sorted by cost, the batches go to the steps in the order of a quantile that each step has from
    its number and the seed. So other lanes and windows give that step batches of like cost.
    With `amounts`, whole steps then change places to keep the shares level.
    """
    if (cells == cells[0]).all() and (widths == widths[0]).all():
        return np.arange(len(cells))
    first = offset // per_step
    counts = np.bincount((offset % per_step + np.arange(len(cells))) // per_step)
    by_quantile = np.argsort(_quantiles(seed, first, len(counts)))
    step = np.empty(len(cells), np.int64)
    step[_by_cost(cells, widths)] = np.repeat(by_quantile, counts[by_quantile])
    order = stable_order(step)
    whole = by_quantile[counts[by_quantile] == per_step]
    if amounts is None or not len(whole):
        return order
    batches = amounts.counts.pick(order)
    steps = batches._replace(bounds=batches.bounds[offsets_of(counts)]).pick(whole)
    moved = np.arange(len(counts))
    moved[whole[leveled(amounts._replace(counts=steps), seed)]] = np.sort(whole)
    return stable_order(moved[step])


def _quantiles(seed: int, first: int, count: int) -> NDArray[np.uint64]:
    return np.arange(first, first + count).astype(np.uint64) * _GOLDEN + np.uint64(seed)


def _by_cost(cells: Ints, widths: Ints) -> Ints:
    """By width among batches within half of each other's size. Under a budget all full batches
    are that close, and their sizes alone would mix widths."""
    halvings = np.frexp(cells.max() // np.maximum(cells, 1))[1]
    return np.lexsort([narrowed(key) for key in (cells, widths, halvings.max() - halvings)])


def leveled(amounts: Amounts, seed: int) -> Ints:
    """An order of steps or batches in which no source runs far ahead of its share. Neighbours are
    kept apart.

    They are grouped by the source that they have most in surplus, and the groups are merged so
    that each one's surplus is used up at the same pace."""
    counts, column, sources = amounts
    totals = sum(table.sum(axis=0) for table in counts.tables(column, sources))
    shares, groups, most = totals / max(np.sum(totals), 1), [], []
    for table in counts.tables(column, sources):
        surplus = table - table.sum(axis=1)[:, None] * shares
        groups.append(surplus.argmax(axis=1))
        most.append(surplus.max(axis=1))
    group, sizes = np.concatenate(groups), np.ceil(np.concatenate(most)).astype(np.int64) + 1
    due = np.zeros(len(group))
    for number in np.unique(group):
        own = np.flatnonzero(group == number)
        own = own[np.argsort(np.argsort(_quantiles(seed, 0, len(own))))]
        due[own] = (np.cumsum(sizes[own]) - sizes[own] / 2) / sizes[own].sum()
    return np.argsort(due, kind="stable")
