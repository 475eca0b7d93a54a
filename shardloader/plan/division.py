"""`tail="split"`: which of an epoch's last batches are divided, so that ranks take equal steps.

A window's batches are measured in units, which are rows or, with `Concat`, tokens. Counted along
the batches in their order, a *boundary* is the unit at which a batch begins. Dividing a batch adds
boundaries to its window, and the recipe then gives the window that many more batches.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.plan.ranks import Interval, Split
from shardloader.plan.recipes.base import Sizes


class _Batch(NamedTuple):
    number: int  # in the epoch
    window: int
    start: int
    size: int
    line: int


class Division:
    """The windows of an epoch, with the boundaries that have been added to them so far."""

    def __init__(self, batches: Ints, sizes: Callable[[int], Sizes]) -> None:
        """`sizes` measures a window's batches as they are before any is divided."""
        self.batches, self._sizes = batches.copy(), cache(sizes)
        self.boundaries: dict[int, tuple[int, ...]] = {}

    def divide(self, split: Split) -> Split:
        """The split with as many more batches as it is missing, if its rows are enough for that."""
        if split.tail != "split" or not split.missing:
            return split
        batches = list(islice(self._last_first(split.intervals), split.world_size))
        if sum(batch.size - 1 for batch in batches) < split.missing:
            return split
        # Each further part goes to the batch whose parts then stay largest.
        parts = [1] * len(batches)
        queue = sorted((-batch.size / 2, place) for place, batch in enumerate(batches))
        for _ in range(split.missing):
            parts[place := queue[0][1]] += 1
            heapq.heapreplace(queue, (-batches[place].size / (parts[place] + 1), place))
        for batch, count in zip(batches, parts, strict=True):
            added = *self.boundaries.get(batch.window, ()), *_boundaries(batch, count)
            self.boundaries[batch.window] = tuple(sorted(added))
            self.batches[batch.window] += count - 1
        divided = np.repeat([batch.number for batch in batches], np.subtract(parts, 1))[::-1]
        intervals = np.add(split.intervals, divided.searchsorted(split.intervals))
        return replace(split, intervals=[(start, stop) for start, stop in intervals.tolist()])

    def _last_first(self, intervals: Sequence[Interval]) -> Iterator[_Batch]:
        """The batches in these intervals that have more than one unit."""
        firsts, ends = offsets_of(self.batches), np.ravel(intervals)
        for window in np.flatnonzero(self.batches)[::-1].tolist():
            numbers = np.arange(firsts[window], firsts[window + 1])
            if not (left := ends.searchsorted(numbers, "right") % 2 == 1).any():
                continue
            units, line = self._sizes(window)
            added = np.array(self.boundaries.get(window, ()), np.int64)
            bounds = np.sort(np.concatenate([offsets_of(units), added]))
            sizes = np.diff(bounds)
            for at in np.flatnonzero(left & (sizes > 1))[::-1]:
                yield _Batch(int(numbers[at]), window, int(bounds[at]), int(sizes[at]), line)


def _boundaries(batch: _Batch, parts: int) -> list[int]:
    """Between lines if there are enough of them, since a token after a cut loses its context."""
    lines = -(-batch.size // batch.line)
    count, unit = (lines, batch.line) if lines >= parts else (batch.size, 1)
    return [batch.start + count * part // parts * unit for part in range(1, parts)]
