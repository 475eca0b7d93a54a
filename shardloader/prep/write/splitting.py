"""Which split each row goes to: seeded, in exact shares, and the same however the input is cut."""

from itertools import accumulate

import numpy as np

from shardloader.columns import Ints
from shardloader.errors import ConfigError
from shardloader.samplers.randomness import derive_seed, permutation

_GROUP = 1 << 16  # rows that are dealt out together


class Splitter:
    """With no shares, there is one split, named ""."""

    def __init__(self, shares: dict[str, float], rows: int, seed: int) -> None:
        self.names = list(shares) or [""]
        self._ends = np.array(list(accumulate(shares.values()))[:-1])
        self._rows, self._seed, self._dealt = rows, seed, 0
        self._ready = np.empty(0, np.int64)
        sizes = np.diff([0, *self._bounds(rows), rows])
        if shares and not sizes.all():
            raise ConfigError(
                f"--split: {self.names[int(sizes.argmin())]!r} would get none of the {rows:,} "
                "rows; give it a larger share"
            )

    def take(self, count: int) -> Ints:
        """For the next rows, the position of each one's split in `names`."""
        if len(self.names) == 1:
            return np.zeros(count, np.int64)
        while len(self._ready) < count:
            self._ready = np.concatenate([self._ready, self._deal()])
        taken, self._ready = self._ready[:count], self._ready[count:]
        return taken

    def _bounds(self, rows: int) -> Ints:
        return np.asarray(np.floor(self._ends * rows + 0.5), np.int64)

    def _deal(self) -> Ints:
        start = self._dealt
        # The last group takes the remainder, so that no group is too small to divide.
        self._dealt = self._rows if 0 < self._rows - start < 2 * _GROUP else start + _GROUP
        bounds = np.maximum.accumulate(self._bounds(self._dealt) - self._bounds(start))
        order = permutation(derive_seed(self._seed, "split", start), self._dealt - start)
        return np.searchsorted(bounds, order, side="right").astype(np.int64)
