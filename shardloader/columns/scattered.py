"""Rows that are scattered over large mapped columns: their lengths, and reading them ahead."""

import mmap
import sys
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shardloader.columns.column import (
    Column,
    DenseColumn,
    Ints,
    RaggedColumn,
    TextColumn,
    offsets_of,
    ranges_of,
)
from shardloader.columns.kernel import kernel
from shardloader.memory import libc

# This many ranges show whether a window's rows are in the page cache.
_SAMPLED = 16
# Ranges that are this close are read as one, since a disk gives 32 KiB as soon as 4 KiB.
_GAP_BYTES = 32 << 10


class RowFinder:
    """Finds rows among columns that lie end to end, without looking at any other row."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._segments = [part for column in columns for part in column.segments if len(part)]
        self._ragged = all(isinstance(own, RaggedColumn | TextColumn) for own in self._segments)
        self._dense = all(isinstance(own, DenseColumn) for own in self._segments)
        self._starts = offsets_of([len(segment) for segment in self._segments])

    def lengths(self, rows: Ints, counts: Ints | None = None) -> Ints:
        """With `counts`, each of `rows` begins a range of so many."""
        lengths = np.empty(len(rows) if counts is None else counts.sum(), np.int64)
        kernel.extents(self._offsets, self._starts, rows, counts, None, lengths)
        return lengths

    def memory(self, starts: Ints, stops: Ints, values: bool) -> Ints:
        """[ranges, 2]: the addresses that bound the offsets of ranges of rows, or their `values`.
        To find the values of ragged rows, their offsets are read."""
        if not ((ragged := self._ragged) or (values and self._dense)):
            return np.empty((0, 2), np.int64)
        first, last = (self._starts.searchsorted(rows, "right") - 1 for rows in (starts, stops - 1))
        segment = ranges_of(first, last - first + 1)
        low = np.maximum(np.repeat(starts, last - first + 1), self._starts[segment])
        high = np.minimum(np.repeat(stops, last - first + 1), self._starts[segment + 1]) - 1
        ends = np.stack([low, high], axis=1)
        if ragged and values:
            rows, ends, lengths = ends, np.empty_like(ends), np.empty_like(ends)
            kernel.extents(self._offsets, self._starts, rows, None, ends, lengths)
            ends[:, 1] += lengths[:, 1]
        else:
            ends -= self._starts[segment, None]
            ends[:, 1] += 1 + ragged
        address, stride, items = self._buffers[segment, 0 if values else -1].T[:, :, None]
        return np.asarray(address + stride * np.clip(ends, 0, items))

    @cached_property
    def _offsets(self) -> tuple[Ints, ...]:
        return tuple(
            own.offsets if isinstance(own, RaggedColumn | TextColumn) else offsets_of(own.lengths())
            for own in self._segments
        )

    @cached_property
    def _buffers(self) -> Ints:
        """[segments, buffers, 3]: the address, stride and length of each."""
        return np.array(
            [
                [(array.ctypes.data, array.strides[0], len(array)) for array in own.buffers()]
                for own in self._segments
            ],
            np.int64,
        )


def read_ahead(columns: Sequence[RowFinder], starts: Ints, stops: Ints) -> None:
    """Bring ranges of rows into the page cache, with all of the requests in flight at once."""
    if sys.platform != "linux" or not columns:
        return
    import resource

    def pages(which: slice, values: bool) -> Ints:
        return _pages([own.memory(starts[which], stops[which], values) for own in columns])

    # `mincore` would be simpler, but calls every page resident if the file belongs to another user.
    waits = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    sample = slice(None, None, -(-len(starts) // _SAMPLED))
    kernel.advise(pages(sample, True), libc.MADV_POPULATE_READ)
    if resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == waits:
        return
    for values in (False, True):
        bounds = pages(slice(None), values)
        kernel.advise(bounds, mmap.MADV_WILLNEED)
        kernel.advise(bounds, libc.MADV_POPULATE_READ)  # This waits for them.


def _pages(tables: list[Ints]) -> Ints:
    """The same ranges of memory in rising order, from the start of a page, and joined if close."""
    bounds = np.concatenate(tables)
    starts, stops = np.sort(bounds[bounds[:, 0] < bounds[:, 1]], axis=0).T
    first = np.flatnonzero(starts - np.append(-_GAP_BYTES, stops[:-1])[: len(starts)] > _GAP_BYTES)
    last = np.append(first[1:], len(starts))[: len(first)] - 1
    return np.stack([starts[first] & -mmap.PAGESIZE, stops[last]], axis=1)
