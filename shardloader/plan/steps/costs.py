"""A window's batches, from its lengths: what they cost, and what a change leaves of them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.gather import round_up
from shardloader.columns.layout import BEGINS, COUNT, FIRST
from shardloader.ordering import stable_order
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.batches import Batches, Order
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.requests import Members
from shardloader.plan.steps.chain import items_of
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.plan.steps.supply import Returned


class Costs(NamedTuple):
    """Of each batch: its padded size and width."""

    cells: Ints
    widths: Ints


@dataclass(frozen=True)
class _ByItems(Order):
    """Spreads the sources evenly by their `items`, where `Order` does so by their rows."""

    items: Ints = field(kw_only=True)

    def rows(self, count: int) -> Ints:
        starts = offsets_of(self.shares)
        rows = [starts[s] + self.of(f"source {s}", share) for s, share in enumerate(self.shares)]
        sizes = [self.items[own] for own in rows]
        due = np.concatenate([(np.cumsum(own) - own / 2) / max(own.sum(), 1) for own in sizes])
        return np.concatenate(rows)[np.argsort(due, kind="stable")]


def cut_lane(recipe: Recipe, lengths: Ints, order: Order, members: Members | None) -> Batches:
    """The batches of a lane's window. Their rows count those of its spans, members or not."""
    if members:
        lengths = lengths[members.rows] - members.skips[:, None]
    if isinstance(recipe, Concat) and len(order.shares) > 1:
        order = _ByItems(order.seed, order.shares, items=lengths[:, 0])
    batches = recipe._cut(lengths, order)
    if not members:
        return batches
    if batches.cuts is not None:
        batches.cuts[:, FIRST] += members.skips[batches.rows]
        batches.cuts[:, BEGINS] &= members.skips[batches.rows] == 0
    return replace(batches, rows=members.rows[batches.rows])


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
    if lengths.max() < 1 << 16:  # so that they fit in the processor's cache
        lengths = lengths.astype(np.uint16)
    order = stable_order(batches.starts)
    starts = batches.starts[order]
    bounds = np.column_stack([starts, starts + batches.sizes[order]]).reshape(-1)
    longest = np.empty(len(batches), np.int64)
    longest[order] = np.maximum.reduceat(
        lengths.take(batches.rows[: bounds[-1]], mode="clip"), bounds[:-1]
    )[::2]
    return longest


def rows_by_source(recipe: Recipe, batches: Batches, lengths: Ints, sources: Ints) -> SourceCounts:
    """The rows that begin in each batch, and its items. `sources` has the source of each row."""
    batches = batches.run(0, len(batches))
    if batches.cuts is not None:
        begins, items = batches.cuts[:, BEGINS], _new_items(batches.rows, batches.cuts)
    else:
        each = items_of(recipe, lengths) if lengths.shape[1] else np.zeros(len(lengths), np.int64)
        begins, items = None, each.take(batches.rows)
    return SourceCounts.of(batches.sizes, sources.take(batches.rows), begins, items)


def _new_items(rows: Ints, cuts: Ints) -> Ints:
    """The items of each part of a row, without those that the part before it has too."""
    ends, items = cuts[:, FIRST] + cuts[:, COUNT], cuts[:, COUNT].copy()
    again = np.flatnonzero(rows[1:] == rows[:-1]) + 1
    items[again] = ends[again] - ends[again - 1]
    return items


def undelivered(
    batches: Batches, delivered: Ints, lengths: Ints, members: Members | None
) -> Returned:
    """What is left of a window after these batches. Its rows are counted among the members."""
    rows, skips = members or (np.arange(len(lengths)), np.zeros(len(lengths), np.int64))
    given = batches.pick(delivered).run(0, len(delivered))
    left, skipped = np.ones(len(lengths), bool), np.zeros(len(lengths), np.int64)
    left[given.rows], skipped[rows] = False, skips
    if given.cuts is not None:
        last = given.rows[-1]
        if given.cuts[-1, FIRST] + given.cuts[-1, COUNT] < lengths[last, 0]:
            # Its rest begins where the next line would have had it, overlap included.
            rest = batches.run(len(delivered), len(delivered) + 1)
            assert rest.cuts is not None
            left[last], skipped[last] = True, rest.cuts[(rest.rows == last).argmax(), FIRST]
    places = np.flatnonzero(left[rows])
    skips = skipped[rows[places]]
    return Returned(places, skips, lengths[rows[places]] - skips[:, None])
