"""What each file format provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardloader.columns import Column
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
