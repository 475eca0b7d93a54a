"""The batches of a window, and the orders in which rows and batches are taken."""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of, ranges_of
from shardloader.columns.kernel import kernel
from shardloader.columns.layout import COUNT, FIRST
from shardloader.ordering import derive_seed, random_bits, stable_order


class Sizes(NamedTuple):
    """Into how many parts each batch of a window can be divided: its rows, or with `Concat` its
    tokens, of which `line` fill a line."""

    units: Ints
    line: int = 1


@dataclass(frozen=True)
class Batches:
    """Batch b is `rows[starts[b]:starts[b] + sizes[b]]`."""

    rows: Ints
    starts: Ints
    sizes: Ints
    widths: Ints | None = None  # [batches, fields], where a recipe fixes them
    lines: Ints | None = None  # for each of `rows`, its line in a packed batch
    cuts: Ints | None = None  # for each of `rows`, the part of it there; see columns/layout.py

    @classmethod
    def consecutive(
        cls,
        rows: Ints,
        sizes: Ints,
        widths: Ints | None = None,
        lines: Ints | None = None,
        cuts: Ints | None = None,
    ) -> "Batches":
        return cls(rows, offsets_of(sizes)[:-1], sizes, widths, lines, cuts)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def bounds(self) -> Ints:
        """Where each batch begins and ends, if they are consecutive."""
        return offsets_of(self.sizes)

    def pick(self, which: Ints | slice | NDArray[np.bool_]) -> "Batches":
        widths = None if self.widths is None else self.widths[which]
        return replace(self, starts=self.starts[which], sizes=self.sizes[which], widths=widths)

    def run(self, first: int, last: int) -> "Batches":
        """Those batches, consecutive."""
        part = self.pick(slice(first, last))
        places = ranges_of(part.starts, part.sizes)
        lines = None if self.lines is None else self.lines[places]
        cuts = None if self.cuts is None else self.cuts[places]
        return Batches.consecutive(self.rows.take(places), part.sizes, part.widths, lines, cuts)

    def divided(self, boundaries: tuple[int, ...]) -> "Batches":
        """These batches, with a new one from each of those places in their rows on."""
        if not boundaries:
            return self
        whole = self.run(0, len(self))
        # Only if a shard has changed is one outside. The window's batches are then too few.
        inside = [place for place in boundaries if place < len(whole.rows)]
        starts = np.sort(np.array([*whole.starts, *inside], np.int64))
        parts = whole.pick(whole.starts.searchsorted(starts, "right") - 1)
        sizes = np.diff(starts, append=len(whole.rows))
        lines = None if whole.lines is None else whole.lines - np.repeat(whole.lines[starts], sizes)
        return replace(parts, starts=starts, sizes=sizes, lines=lines)

    def keeping(self, keep: NDArray[np.bool_]) -> "Batches":
        """Consecutive batches without some of their rows. A batch may become empty."""
        sizes = np.diff(offsets_of(keep)[self.bounds])
        lines = None if self.lines is None else self.lines[keep]
        cuts = None if self.cuts is None else self.cuts[keep]
        return Batches.consecutive(self.rows[keep], sizes, self.widths, lines, cuts)

    def already_cut(self) -> "Batches":
        """These batches, for columns that hold only the parts of their rows."""
        cuts = None if self.cuts is None else self.cuts.copy()
        if cuts is not None:
            cuts[:, FIRST], cuts[:, COUNT] = 0, sys.maxsize
        return replace(self, cuts=cuts)


@dataclass(frozen=True)
class Order:
    """Without a seed nothing is shuffled. With several `shares`, the window's rows come from that
    many sources, one after another, and are spread evenly among each other. `boundaries` divide
    its batches; see plan/division.py."""

    seed: int | None = None
    shares: tuple[int, ...] = ()
    boundaries: tuple[int, ...] = ()

    def of(self, what: str, count: int) -> Ints:
        if self.seed is None:
            return np.arange(count, dtype=np.int64)
        return self._dealt(what, None, np.array([count]))

    def rows(self, count: int) -> Ints:
        if len(self.shares) < 2:
            return self.of("rows", count)
        starts = offsets_of(self.shares)
        rows = [starts[s] + self.of(f"source {s}", share) for s, share in enumerate(self.shares)]
        due = [(2 * np.arange(share) + 1) * count // max(share, 1) for share in self.shares]
        return np.concatenate(rows)[stable_order(np.concatenate(due))]

    def grouped(self, groups: Ints, counts: Ints) -> Ints:
        """The rows by rising group, of which group g has `counts[g]`."""
        if self.seed is not None and len(self.shares) < 2:
            return self._dealt("rows", groups, counts)
        rows = self.rows(len(groups))
        return rows[stable_order(groups[rows])]

    def _dealt(self, what: str, groups: Ints | None, counts: Ints) -> Ints:
        assert self.seed is not None
        rows = np.empty(counts.sum(), np.int64)
        words = random_bits(derive_seed(self.seed, what), (len(rows) + 1) // 2)
        bits = words.astype("<u8", copy=False).view("<u4").astype(np.uint32, copy=False)
        kernel.deal(groups, bits, offsets_of(counts)[:-1], rows)
        return rows
