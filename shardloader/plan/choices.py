"""Which stored rows a pass over a source takes, and how often.

The rest of the plan sees such a source as a row of positions, the same number in every pass, cut
into pieces like any other. Only when a window is opened do positions become stored rows.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader import pickles
from shardloader.columns.column import Ints, offsets_of
from shardloader.formats.info import ShardInfo
from shardloader.ordering import derive_seed, permutation
from shardloader.plan.windows import Pieces

Mask = NDArray[np.bool_]
_SUMMED_TOGETHER = 4096


def digest_of(values: NDArray[Any]) -> str:
    data = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return hashlib.sha256(data.data).hexdigest()[:16]


class Choice(ABC):
    """A pass has `rows` positions, each of which stands for one of the `stored` rows."""

    rows: int
    stored: int

    @property
    @abstractmethod
    def digest(self) -> str: ...

    @abstractmethod
    def most(self, start: int, stop: int) -> NDArray[Any]:
        """How often, at most, a pass takes each of these stored rows."""

    @abstractmethod
    def positions(self, edges: Ints) -> Ints:
        """The positions that come before each of these stored rows, of which the first is 0."""


class Subset(Choice):
    """The same rows in every pass, held as one bit a stored row."""

    def __init__(self, bits: NDArray[np.uint8], stored: int, rows: int) -> None:
        self.bits, self.stored, self.rows = bits, stored, rows

    @classmethod
    def empty(cls, stored: int) -> "Subset":
        return cls(np.zeros(-(-stored // 8), np.uint8), stored, 0)

    def add(self, start: int, mask: Mask) -> None:
        first, slack = divmod(start, 8)
        packed = np.packbits(np.concatenate([np.zeros(slack, bool), mask]) if slack else mask)
        self.bits[first : first + len(packed)] |= packed
        self.rows += int(np.count_nonzero(mask))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("Subset", self.bits, self.stored, self.rows)

    def __repr__(self) -> str:
        return f"<{self.rows:,} of {self.stored:,} rows>"

    @cached_property
    def digest(self) -> str:
        return f"{self.rows} {digest_of(self.bits)}"

    def most(self, start: int, stop: int) -> Mask:
        first, slack = divmod(start, 8)
        return np.unpackbits(self.bits[first:], count=slack + stop - start)[slack:].view(bool)

    def positions(self, edges: Ints) -> Ints:
        masks = (self.most(*pair) for pair in pairwise(edges.tolist()))
        return offsets_of([int(np.count_nonzero(mask)) for mask in masks])


class Draws(Choice):
    """Systematic sampling. Rows lie end to end, each as long as its expected number of draws, and
    position j is the row at j plus an offset that each pass draws anew. Lengths are whole `units`,
    of which a draw has `scale`, so that every machine agrees."""

    def __init__(self, units: Ints, scale: int, rows: int, seed: int) -> None:
        self.units, self.scale, self.rows, self.seed = units, scale, rows, seed
        self.stored = len(units)

    @classmethod
    def of(cls, weights: NDArray[np.float64], rows: int, seed: int) -> "Draws":
        """This overwrites `weights`."""
        scale = 1 << min(40, 62 - rows.bit_length())
        weights /= weights.max()
        # np.sum may add in another order on another machine.
        starts = range(0, len(weights), _SUMMED_TOGETHER)
        total = math.fsum(weights[at : at + _SUMMED_TOGETHER].cumsum()[-1] for at in starts)
        weights *= rows * scale / total
        units = np.rint(weights, out=weights).astype(np.int64)
        if missing := rows * scale - int(units.sum()):
            # Rounding errors go to the row that is furthest from a whole number of draws.
            units[np.where(units > 0, abs(units % scale - scale // 2), scale).argmin()] += missing
        return cls(units, scale, rows, seed)

    @cached_property
    def digest(self) -> str:
        return f"{self.rows} {digest_of(self.units)}"

    def most(self, start: int, stop: int) -> Ints:
        return -(-self.units[start:stop] // self.scale)

    def ends(self, edges: Ints) -> Ints:
        return offsets_of(np.add.reduceat(self.units, edges[:-1]))

    def positions(self, edges: Ints) -> Ints:
        return -(-self.ends(edges) // self.scale)

    def draw(self, positions: Ints, edges: Ints, ends: Ints, turn: int) -> Ints:
        """Rows are shuffled between each two `edges`, or neighbours would never come together."""
        points = positions * self.scale + derive_seed(self.seed, turn) % self.scale
        cuts, rows = points.searchsorted(ends), []
        for place in np.flatnonzero(np.diff(cuts)).tolist():
            start, stop = edges[place : place + 2].tolist()
            order = permutation(derive_seed(self.seed, turn, start), stop - start) + start
            own = points[cuts[place] : cuts[place + 1]] - ends[place]
            drawn = order[self.units[order].cumsum().searchsorted(own, "right")]
            rows.append(np.sort(drawn))
        return np.concatenate(rows)


def density(choice: Choice | None, infos: Iterable[ShardInfo | None]) -> Fraction:
    """The share that a pass takes of the rows of the blocks which it has to read."""
    sizes = np.array([rows for info in infos if info for rows in info.blocks], np.int64)
    if choice is None or not len(sizes):
        return Fraction(1)
    counts = np.diff(choice.positions(offsets_of(sizes)))
    return Fraction(int(np.minimum(counts, sizes).sum()), int(sizes[counts > 0].sum()))


class ChosenPieces:
    """One source's `pieces`, whose rows are positions, and the way back to its `stored` pieces.

    `edges` has the source's row at which each stored piece begins."""

    def __init__(self, choice: Choice, stored: Pieces, window: int) -> None:
        self.choice, self.stored = choice, stored
        sizes = stored.stop - stored.start
        self.edges = offsets_of(sizes)
        self._before = choice.positions(self.edges)
        counts, most = np.diff(self._before), np.full(len(sizes), window)
        if isinstance(choice, Draws):  # the repeats of a heavy piece are spread over the pass
            self._ends = choice.ends(self.edges)
            most = np.minimum(np.maximum(sizes + 1, window // 64), window)
        self._cuts = -(-counts // most)
        self._origin = origin = np.repeat(np.arange(len(sizes)), self._cuts)
        self._cut = np.arange(len(origin)) - offsets_of(self._cuts)[origin]
        rows = (counts[origin] - self._cut - 1) // self._cuts[origin] + 1
        self._first = offsets_of(rows)
        scattered = isinstance(choice, Draws) and bool((self._cuts > 1).any())
        self.pieces = Pieces(
            stored.shard[origin],
            stored.block[origin],
            np.zeros_like(rows),
            rows,
            stored.part[origin],
            np.arange(len(rows)) if scattered else stored.unit[origin],
            np.full(len(rows), scattered),
        )

    def rows(self, piece: int, start: int, stop: int, turn: int) -> Sequence[tuple[int, Ints]]:
        """Some positions of a piece, as stored pieces and their rising rows, counted from the
        piece's start. A draw at the very end of a piece may fall into one that follows."""
        origin, choice = int(self._origin[piece]), self.choice
        if not isinstance(choice, Draws):
            skipped = int(self._first[piece] - self._before[origin])
            picks = np.flatnonzero(choice.most(*self.edges[origin : origin + 2].tolist()))
            return [(origin, picks[skipped + start : skipped + stop])]
        first, last = self._before[origin : origin + 2]
        positions = np.arange(first + self._cut[piece], last, self._cuts[origin])
        rows = choice.draw(positions, self.edges, self._ends, turn)[start:stop]
        cuts = rows.searchsorted(self.edges)
        return [
            (place, rows[cuts[place] : cuts[place + 1]] - self.edges[place])
            for place in np.flatnonzero(np.diff(cuts)).tolist()
        ]
