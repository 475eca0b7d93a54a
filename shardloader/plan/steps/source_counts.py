"""The rows and tokens that batches have from each source of a mix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of, ranges_of
from shardloader.columns.layout import BEGINS, COUNT, FIRST
from shardloader.ordering import narrowed
from shardloader.plan.recipes.base import Batches, Recipe
from shardloader.plan.steps.chain import items_of

# Tables of batches by sources are made with about this many cells at a time.
_CELLS_AT_ONCE = 1 << 18


class SourceCounts(NamedTuple):
    """Batch b has the lines `bounds[b]:bounds[b + 1]`, each with a `source` and its `amounts`: rows
    and tokens. A table of all batches by all sources could be far larger than the rows."""

    bounds: Ints
    source: Ints
    amounts: Ints

    @classmethod
    def of(cls, sizes: Ints, source: Ints, rows: Ints | None, tokens: Ints) -> "SourceCounts":
        """From the rows of batches of these `sizes`. Without `rows`, each counts as one."""
        count = int(source.max(initial=0)) + 1
        line = np.repeat(np.arange(len(sizes)) * count, sizes) + source
        if len(sizes) * count > len(line):
            cells, line = np.unique(line, return_inverse=True)
        else:
            cells = np.arange(len(sizes) * count)
        amounts = np.empty((len(cells), 2), np.int64)
        for column, values in enumerate((rows, tokens)):
            amounts[:, column] = np.bincount(line, values, len(cells))
        return cls(cells.searchsorted(np.arange(len(sizes) + 1) * count), cells % count, amounts)

    @classmethod
    def joined(cls, parts: Sequence["SourceCounts"]) -> "SourceCounts":
        if len(parts) == 1:
            return parts[0]
        parts = [part.pick(np.arange(part.batches)) for part in parts]
        bounds, source, amounts = zip(*parts, strict=True)
        sizes = np.concatenate(list(map(np.diff, bounds)))
        return cls(offsets_of(sizes), np.concatenate(source), np.concatenate(amounts))

    @property
    def batches(self) -> int:
        return len(self.bounds) - 1

    def run(self, first: int, last: int) -> "SourceCounts":
        """Those batches, with nothing copied."""
        return self._replace(bounds=self.bounds[first : last + 1])

    def pick(self, batches: Ints) -> "SourceCounts":
        sizes = self.bounds[batches + 1] - self.bounds[batches]
        lines = ranges_of(self.bounds[batches], sizes)
        return SourceCounts(offsets_of(sizes), self.source[lines], self.amounts[lines])

    def lines(self) -> tuple[Ints, Ints]:
        """The source and the amounts of each line of these batches."""
        own = slice(self.bounds[0], self.bounds[-1])
        return self.source[own], self.amounts[own]

    def totals(self, column: int) -> Ints:
        """Of each source, up to the last that these batches have a line for."""
        source, amounts = self.lines()
        return np.bincount(source, amounts[:, column]).astype(np.int64)

    def tables(self, column: int, sources: Ints) -> Iterator[Ints]:
        """[batches, sources], a few batches at a time."""
        count = int(self.lines()[0].max(initial=sources[-1])) + 1
        step = max(_CELLS_AT_ONCE // count, 1)
        for part in (self.run(first, first + step) for first in range(0, self.batches, step)):
            source, amounts = part.lines()
            cell = np.repeat(np.arange(part.batches) * count, np.diff(part.bounds)) + source
            table = np.bincount(cell, amounts[:, column], part.batches * count)
            yield table.astype(np.int64).reshape(-1, count)[:, sources]


def rows_by_source(recipe: Recipe, batches: Batches, lengths: Ints, sources: Ints) -> SourceCounts:
    """The rows that begin in each batch, and its items. `sources` has the source of each row."""
    batches = batches.run(0, len(batches))
    if batches.cuts is not None:
        begins, items = batches.cuts[:, BEGINS], _new_items(batches.rows, batches.cuts)
    else:
        each = items_of(recipe, lengths) if lengths.shape[1] else np.zeros(len(lengths), np.int64)
        begins, items = None, narrowed(each).take(batches.rows)
    return SourceCounts.of(batches.sizes, sources.take(batches.rows), begins, items)


def _new_items(rows: Ints, cuts: Ints) -> Ints:
    """The items of each part of a row, without those that the part before it has too."""
    ends, items = cuts[:, FIRST] + cuts[:, COUNT], cuts[:, COUNT].copy()
    again = np.flatnonzero(rows[1:] == rows[:-1]) + 1
    items[again] = ends[again] - ends[again - 1]
    return items
