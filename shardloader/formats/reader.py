"""What each file format provides."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Column
from shardloader.formats.info import ShardInfo


class Reader(ABC):
    """An open shard with its fields chosen. Its errors leave out the path; the caller adds it."""

    rows: int

    @abstractmethod
    def describe(self) -> ShardInfo:
        """The layout, without histograms."""

    @abstractmethod
    def read(self, start: int, stop: int) -> dict[str, Column]: ...

    @abstractmethod
    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[NDArray[np.int64]]:
        """The row lengths of these ragged fields."""

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        """For each field that could have any, the number of rows that are or hold a null."""
        return {}


def overlaps(bounds: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each part in `bounds` that a range touches: its index, rows to skip, rows to take."""
    index = bisect.bisect_right(bounds, start) - 1
    while start < stop:
        end = min(stop, bounds[index + 1])
        if end > start:
            yield index, start - bounds[index], end - start
        start, index = end, index + 1
