"""What a source still has to give to a lane: rows that came back, then the rest of its chain.

`cut_lane` makes batches of such rows, and `undelivered` finds those that a change gives back."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.layout import BEGINS, COUNT, FIRST
from shardloader.plan.recipes.base import Batches, Recipe, Shuffle
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.requests import Members
from shardloader.plan.steps.chain import Chain, Histogram, items_of
from shardloader.plan.windows import Layout


class Returned(NamedTuple):
    """Rows that were planned and not delivered. The first `skips` items of each have been
    delivered, and `lengths` is the table of what is left."""

    rows: Ints
    skips: Ints
    lengths: Ints


class Draw(NamedTuple):
    """A source's rows in a window. They are all the rows of `fragments`, or else the `members`."""

    fragments: Layout
    members: Ints | None = None
    skips: Ints | None = None


class Supply:
    """The rows that a source has yet to give a lane: first the undelivered ones in `head`, and then
    its chain from `position` on."""

    def __init__(self, chain: Chain, position: int = 0, head: Returned | None = None) -> None:
        self.chain, self._position = chain, position
        none = np.empty(0, np.int64)
        self._head = head or Returned(none, none, none[:, None])
        self._held = len(self._head.rows)

    @property
    def end_of_pass(self) -> int:
        """The first place at which a pass begins, which may be 0."""
        return self._held + -self._position % self.chain.rows

    def draw(self, start: int, stop: int) -> Draw:
        if start >= self._held:
            return Draw(self.chain.fragments(self._chained(start), self._chained(stop)))
        positions, skips = self._rows(start, stop)
        fragments = self.chain.fragments(int(positions[0]), int(positions[-1]) + 1)
        sizes = fragments.stop - fragments.start
        fragment = offsets_of(sizes).searchsorted(positions - positions[0], "right") - 1
        needed = np.bincount(fragment) > 0
        members = positions - positions[0] - offsets_of(sizes * ~needed)[fragment]
        columns = fragments.piece, fragments.start, fragments.stop, fragments.turn
        return Draw(Layout.one_window(*(column[needed] for column in columns)), members, skips)

    def histograms(self, start: int, stop: int) -> list[Histogram]:
        held = self._head.lengths[start:stop]
        rest = self.chain.histograms(self._chained(start), self._chained(stop))
        return [(held, np.ones(len(held), np.int64)), *rest] if len(held) else rest

    def fragment_start(self, place: int) -> int:
        """The nearest place up to this one at which no fragment is cut, and none must be read."""
        if place <= self._held:
            return place
        return self._held + max(self.chain.fragment_start(self._chained(place)) - self._position, 0)

    def place_after(self, items: int) -> int:
        """The first place that has this many items before it."""
        held, before = self._items
        if items <= held[-1]:
            return int(held.searchsorted(items))
        position = self.chain.position_after(before + items - int(held[-1]))
        return self._held + max(position - self._position, 0)

    def after(self, start: int, stop: int, left: Returned | None) -> "Supply":
        """The supply once a window has had the places `start` to `stop`. It gives back `left`,
        whose rows are counted from `start`."""
        heads = [Returned(*(column[stop:] for column in self._head))] * (stop < self._held)
        if left and len(left.rows):
            heads.insert(0, left._replace(rows=self._rows(start, stop)[0][left.rows]))
        head = Returned(*map(np.concatenate, zip(*heads, strict=True))) if heads else None
        return Supply(self.chain, self._chained(stop), head)

    def on(self, chain: Chain) -> "Supply":
        """The same rows, with their items counted by the recipe of that chain."""
        return Supply(chain, self._position, self._head)

    @cached_property
    def _items(self) -> tuple[Ints, int]:
        held = items_of(self.chain.recipe, self._head.lengths) if self._held else self._head.rows
        return offsets_of(held), self.chain.items_before(self._position)

    def _chained(self, place: int) -> int:
        return self._position + max(place - self._held, 0)

    def _rows(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The position of each, and the items of it that have been delivered."""
        fresh = np.arange(self._chained(start), self._chained(stop))
        rows, skips = self._head.rows[start:stop], self._head.skips[start:stop]
        return np.concatenate([rows, fresh]), np.concatenate([skips, np.zeros_like(fresh)])


@dataclass(frozen=True)
class _ByItems(Shuffle):
    """Spreads the sources evenly by their `items`, where `Shuffle` does so by their rows."""

    items: Ints = field(kw_only=True)

    def rows(self, count: int) -> Ints:
        starts = offsets_of(self.shares)
        rows = self.by_source() + np.repeat(starts[:-1], self.shares)
        sizes = np.split(self.items[rows], starts[1:-1])
        due = np.concatenate([(np.cumsum(own) - own / 2) / max(own.sum(), 1) for own in sizes])
        return rows[np.argsort(due, kind="stable")]


def cut_lane(recipe: Recipe, lengths: Ints, shuffle: Shuffle, members: Members | None) -> Batches:
    """The batches of a lane's window. Their rows count those of its fragments, members or not."""
    if members:
        lengths = lengths[members.rows] - members.skips[:, None]
    if isinstance(recipe, Concat) and len(shuffle.shares) > 1:
        shuffle = _ByItems(shuffle.seed, shuffle.shares, items=lengths[:, 0])
    batches = recipe._cut(lengths, shuffle)
    if not members:
        return batches
    if batches.cuts is not None:
        batches.cuts[:, FIRST] += members.skips[batches.rows]
        batches.cuts[:, BEGINS] &= members.skips[batches.rows] == 0
    return replace(batches, rows=members.rows[batches.rows])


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
