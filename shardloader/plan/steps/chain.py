"""A lane's part of one source, as an endless chain of passes.

A position counts the chain's rows from the start of its first pass. A row's items are those of the
first field that the recipe goes by, after truncation.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import ConfigError
from shardloader.ordering import derive_seed
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.windows import Layout, Pieces

#: A table of lengths, and a count for each of its lines.
Histogram = tuple[Ints, Ints]
# The lengths of about this many rows are looked at together.
_ROWS_AT_ONCE = 1 << 20


class SourceLengths(Protocol):
    """What the plan needs to know of a source. None of it depends on the rest of the mix."""

    name: str
    pieces: Pieces
    #: How many of its rows a window may have.
    window: int
    #: Whether a piece has other rows in each pass, which makes it `tabulated` too.
    resampled: bool
    #: Whether each lane takes pieces from all over it, and not from one stretch.
    interleaved: bool
    #: Whether the lengths of all its rows are in memory, in place of a histogram for each piece.
    tabulated: bool

    @property
    def histograms(self) -> Sequence[Histogram]:
        """Of each piece, if lengths count and it is not `tabulated`."""

    @property
    def possible(self) -> Histogram:
        """Of all rows that a pass may have."""

    def lengths(self, fragments: Layout) -> Ints:
        """The table of those rows. Unless it is `tabulated`, this reads their shards."""

    def counted(self, fragments: Layout) -> Histogram:
        """Of those rows, if it is `tabulated`."""


def items_of(recipe: Recipe, lengths: Ints) -> Ints:
    """The items that each row delivers."""
    fitting, kept = recipe._fitting(lengths)
    if kept is None:
        return fitting[:, 0]
    items = np.zeros(len(lengths), np.int64)
    items[kept] = fitting[:, 0]
    return items


def joined(histograms: Sequence[Histogram]) -> Histogram:
    lengths, counts = zip(*histograms, strict=True)
    return np.concatenate(lengths), np.concatenate(counts)


class LaneDivision:
    """A source cut into lanes: equal in items where they decide the batches, or else in rows.

    Lanes are stretches of `pieces`. A piece's place in that list is what the rest goes by."""

    def __init__(
        self, source: SourceLengths, recipe: Recipe, lanes: int, by_items: bool, seed: int = 0
    ) -> None:
        self.source, self.recipe, self._lanes = source, recipe, lanes
        self.pieces = np.arange(len(source.pieces))
        if source.interleaved and lanes > 1:
            self.pieces = source.pieces.shuffle(self.pieces, derive_seed(seed, source.name))
        #: The rows before each place.
        self.firsts = offsets_of(source.pieces.rows[self.pieces])
        self.rows = int(self.firsts[-1])
        if self.rows < lanes:
            raise ConfigError(
                f"source {source.name!r} has {self.rows:,} rows, fewer than the {lanes:,} lanes "
                "that each need one; use fewer lanes, or join it with another source"
            )
        self._by_items = by_items and lanes > 1 and self.items.any()

    @cached_property
    def items(self) -> Ints:
        """At each place."""
        source = self.source
        if not source.tabulated:
            lengths, counts = joined(source.histograms)
            bounds = offsets_of([len(counts) for _, counts in source.histograms])
            return np.diff(offsets_of(items_of(self.recipe, lengths) * counts)[bounds])[self.pieces]
        found = []
        parts = min(-(-self.rows // _ROWS_AT_ONCE), len(self.pieces))
        for numbers in np.array_split(self.pieces, parts):
            fragments = source.pieces.whole(numbers)
            firsts = offsets_of(fragments.stop - fragments.start)[:-1]
            found.append(np.add.reduceat(items_of(self.recipe, source.lengths(fragments)), firsts))
        return np.concatenate(found)

    def lengths(self, place: int, turn: int) -> Ints:
        """The table of a piece's rows in a pass."""
        return self.source.lengths(self.source.pieces.whole(self.pieces[[place]], turn))

    def items_before(self, piece: int, lengths: Ints) -> Ints:
        """Before each of a piece's rows and after the last, scaled to the piece's `items`."""
        before = offsets_of(items_of(self.recipe, lengths))
        if before[-1] != self.items[piece]:
            before = (before * (self.items[piece] / max(before[-1], 1))).astype(np.int64)
            before[-1] = self.items[piece]
        return before

    def rows_of(self, lane: int) -> range:
        if not self._by_items:
            return range(*(self.rows * n // self._lanes for n in (lane, lane + 1)))
        longest = int(items_of(self.recipe, self.source.possible[0]).max())
        if longest <= self.items.sum() // self._lanes and not self.source.resampled:
            return range(self._bound(lane), self._bound(lane + 1))
        return range(*self._bounds_apart[lane : lane + 2])

    @cached_property
    def _bounds_apart(self) -> list[int]:
        """A row that is longer than a lane's share must not leave a lane empty."""
        lane = np.arange(self._lanes + 1)
        spare = np.maximum.accumulate([self._bound(n) - n for n in lane.tolist()])
        bounds: list[int] = (np.minimum(spare, self.rows - self._lanes) + lane).tolist()
        return bounds

    def _bound(self, lane: int) -> int:
        if lane in (0, self._lanes):
            return self.rows if lane else 0
        ends = offsets_of(self.items)
        wanted = int(ends[-1]) * lane // self._lanes
        piece = int(ends.searchsorted(wanted, "right")) - 1
        before = self.items_before(piece, self.lengths(piece, 0))
        return int(self.firsts[piece] + before.searchsorted(wanted - ends[piece]))


class Chain:
    """Each pass has the lane's `own` rows of the division, as fragments in an order of its own, or
    with no `seed` in stored order."""

    def __init__(self, division: LaneDivision, lane: int, own: range, seed: int | None) -> None:
        self._division, self._source, firsts = division, division.source, division.firsts
        self.rows, self.recipe, self.resampled = len(own), division.recipe, self._source.resampled
        first = int(firsts.searchsorted(own.start, "right")) - 1
        # The places of its pieces in the division.
        self._pieces = np.arange(first, firsts.searchsorted(own.stop))
        # The lane's rows of each of its pieces, counted within the piece.
        self._low = np.maximum(own.start - firsts[self._pieces], 0)
        self._high = np.minimum(own.stop, firsts[self._pieces + 1]) - firsts[self._pieces]
        self._seed = seed if seed is None else derive_seed(seed, self._source.name, lane)
        self._latest: tuple[int, Ints, Ints] | None = None
        # Windows begin and end in the same few pieces that were read to find their bounds.
        self._read = lru_cache(4)(division.lengths)

    def fragments(self, start: int, stop: int) -> Layout:
        """Those of the rows from one position to another."""
        place, low, high, turn = map(np.concatenate, zip(*self._between(start, stop), strict=True))
        piece = self._division.pieces[self._pieces[place]]
        base = self._source.pieces.start[piece]
        return Layout.one_window(piece, base + low, base + high, turn)

    def histograms(self, start: int, stop: int) -> list[Histogram]:
        """Of the rows from one position to another."""
        first, last = -(-start // self.rows), stop // self.rows
        if first >= last or self.resampled:
            return self._histograms(start, stop)
        lengths, counts = self._whole_pass
        ends = self._histograms(start, first * self.rows) + self._histograms(last * self.rows, stop)
        return [(lengths, counts * (last - first)), *ends]

    def fragment_start(self, position: int) -> int:
        """Where the fragment begins that has this position."""
        turn, row = divmod(position, self.rows)
        ends = self._pass(turn)[1]
        return turn * self.rows + int(ends[ends.searchsorted(row, "right") - 1])

    @cached_property
    def items(self) -> int:
        """Of a pass."""
        return int(self._fragment_items.sum())

    def items_before(self, position: int) -> int:
        turn, row = divmod(position, self.rows)
        order, ends = self._pass(turn)
        number = int(ends.searchsorted(row, "right")) - 1
        inside = self._within(order[number], turn)[row - ends[number]] if row > ends[number] else 0
        return turn * self.items + int(self._fragment_items[order[:number]].sum() + inside)

    def position_after(self, items: int) -> int:
        """The first position that has this many items before it."""
        turn, items = divmod(items, self.items)
        order, ends = self._pass(turn)
        before = offsets_of(self._fragment_items[order])
        number = int(before.searchsorted(items, "right")) - 1
        inside = self._within(order[number], turn).searchsorted(items - before[number])
        return turn * self.rows + int(min(ends[number] + inside, ends[number + 1]))

    @cached_property
    def _whole_pass(self) -> Histogram:
        return joined(self._histograms(0, self.rows))

    @cached_property
    def _fragment_items(self) -> Ints:
        items = self._division.items[self._pieces]
        for place in {0, len(items) - 1}:
            if not self._is_whole(place, self._low[place], self._high[place]):
                items[place] = self._within(place, 0)[-1]
        return items

    def _within(self, place: int, turn: int) -> Ints:
        """The items of a fragment before each of its rows, and after the last."""
        before = self._division.items_before(int(self._pieces[place]), self._lengths(place, turn))
        before = before[self._low[place] : self._high[place] + 1]
        return np.asarray(before - before[0])

    def _lengths(self, place: int, turn: int) -> Ints:
        return self._read(int(self._pieces[place]), turn if self.resampled else 0)

    def _is_whole(self, place: int, low: int, high: int) -> bool:
        piece, firsts = self._pieces[place], self._division.firsts
        return bool(high - low == firsts[piece + 1] - firsts[piece])

    def _histograms(self, start: int, stop: int) -> list[Histogram]:
        if self._source.tabulated and start < stop:
            return [self._source.counted(self.fragments(start, stop))]
        found, pieces = [], self._division.pieces
        for fragments in self._between(start, stop):
            for place, low, high, turn in zip(
                *(column.tolist() for column in fragments), strict=True
            ):
                if self._is_whole(place, low, high):
                    found.append(self._source.histograms[pieces[self._pieces[place]]])
                else:
                    found.append((self._lengths(place, turn)[low:high], np.ones(high - low, int)))
        return found

    def _between(self, start: int, stop: int) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """Pass by pass: each fragment's place in the lane, its rows in its piece, and the pass."""
        for turn in range(start // self.rows, -(-stop // self.rows) if start < stop else 0):
            order, ends = self._pass(turn)
            low, high = max(start - turn * self.rows, 0), min(stop - turn * self.rows, self.rows)
            numbers = np.arange(ends.searchsorted(low, "right") - 1, ends.searchsorted(high))
            place, before = order[numbers], ends[numbers]
            shift = self._low[place] - before
            rows = np.maximum(before, low) + shift, np.minimum(ends[numbers + 1], high) + shift
            yield place, *rows, np.full(len(place), turn)

    def _pass(self, turn: int) -> tuple[Ints, Ints]:
        """The order of the fragments in a pass, and the rows before each."""
        turn = turn if self._seed is not None and len(self._pieces) > 1 else -1
        if self._latest is None or self._latest[0] != turn:
            order = np.arange(len(self._pieces))
            if self._seed is not None and turn >= 0:
                order = self._shuffled(derive_seed(self._seed, turn))
            self._latest = turn, order, offsets_of((self._high - self._low)[order])
        return self._latest[1:]

    def _shuffled(self, seed: int) -> Ints:
        pieces, own = self._source.pieces, self._division.pieces[self._pieces]
        if self._source.interleaved:
            rising = np.argsort(own)
            return rising[pieces.shuffle(own[rising], seed)]
        first, last = own[[0, -1]]
        order = pieces.order(range(pieces.shard[first], pieces.shard[last] + 1), seed)
        return np.asarray(order[(order >= first) & (order <= last)] - first)
