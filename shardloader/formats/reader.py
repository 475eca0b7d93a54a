"""What each file format provides."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Column, Ints, chain
from shardloader.formats.info import ShardInfo


class Reader(ABC):
    """An open shard with its fields chosen. Its errors leave out the path; the caller adds it."""

    rows: int

    @abstractmethod
    def describe(self) -> ShardInfo:
        """The layout, without histograms."""

    @abstractmethod
    def read(self, start: int, stop: int) -> dict[str, Column]: ...

    def take(self, ranges: Ints) -> dict[str, Column]:
        """Rising `[start, stop]` ranges of rows, end to end. An error may name the wrong row."""
        return chained([self.read(start, stop) for start, stop in ranges.tolist()])

    @abstractmethod
    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[NDArray[np.int64]]:
        """The row lengths of these ragged fields."""

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        """For each field that could have any, the number of rows that are or hold a null."""
        return {}


def chained(parts: Sequence[dict[str, Column]]) -> dict[str, Column]:
    return {name: chain([part[name] for part in parts]) for name in parts[0]}


def slices_of(array: NDArray[Any], ranges: Ints) -> NDArray[Any]:
    """A copy of some ranges of an array, end to end."""
    return np.concatenate([array[start:stop] for start, stop in ranges.tolist()])


def overlaps(bounds: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each part in `bounds` that a range touches: its index, rows to skip, rows to take."""
    index = bisect.bisect_right(bounds, start) - 1
    while start < stop:
        end = min(stop, bounds[index + 1])
        if end > start:
            yield index, start - bounds[index], end - start
        start, index = end, index + 1
