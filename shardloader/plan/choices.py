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
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader import pickles
from shardloader.columns.column import Ints, offsets_of, ranges_of
from shardloader.columns.kernel import kernel
from shardloader.formats.info import ShardInfo
from shardloader.ordering import derive_seed, permutation, random_bits, unique
from shardloader.plan.windows import BLOCKS, GROUPED, SCATTERED, SHARDS_TOGETHER, Pieces, piece_rows

Mask = NDArray[np.bool_]
#: For each of some ranges: the place of its fragment, its stored piece, and its number of rows.
#: Then all of their rows, each counted within its stored piece.
ChosenRows = tuple[Ints, Ints, Ints, Ints]
_SUMMED_TOGETHER = 4096
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)
# Draws come from rows that are shuffled within a stored piece, so it has at least this many.
_LEAST_DRAWN_PIECE = 64


def digest_of(values: NDArray[Any]) -> str:
    data = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return hashlib.sha256(data.data).hexdigest()[:16]


class Choice(ABC):
    """A pass has `rows` positions, each of which stands for one of the `stored` rows."""

    rows: int
    stored: int
    #: The user's array of weights, if it was made from one in this process.
    weights: Any = None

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
        byte, bit = np.divmod(edges, 8)
        firsts, place = np.unique(np.minimum(byte, len(self.bits)), return_inverse=True)
        ones = np.frombuffer((self.bits.tobytes() + b"\0").translate(_ONES.tobytes()), np.uint8)
        before = offsets_of(np.add.reduceat(ones, firsts, dtype=np.int64))[place]
        return np.asarray(before + _ONES[self.bits.take(byte, mode="clip") >> (8 - bit)])


class Draws(Choice):
    """Systematic sampling. Rows lie end to end, each as long as its expected number of draws, and
    are drawn at whole distances from an offset that each pass draws anew. Lengths are whole
    `units`, of which a draw has `scale`, so that every machine agrees."""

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

    def shifted(self, ends: Ints, turn: int) -> Ints:
        """The `ends` of pieces, each moved by an offset of its own, for draws at whole numbers.

        One offset would take the same rows from all pieces of periodic data. So each end is rounded
        to a whole number of draws by ordered pivotal sampling: it goes the way of the one before,
        except with just the chance that makes it right on average. A piece then has its due rounded
        up or down, and its offset is any of those that give it so many draws."""
        scale, bits = self.scale, random_bits(derive_seed(self.seed, turn), 2 * len(ends) - 2)
        turning, placing = (bits >> np.uint64(11)).view(np.int64).reshape(2, -1) * 2.0**-53
        whole, rest = np.divmod(ends, scale)
        step = np.diff(rest)
        rises = step > 0
        turns = turning * np.where(rises, scale - rest[:-1], rest[:-1]) < abs(step)
        before = whole + np.append(False, rises[turns])[offsets_of(turns)]
        spare = np.diff(ends - before * scale)  # what each piece has beyond its draws, or lacks
        offsets = np.maximum(spare, 0) + (placing * (scale - abs(spare))).astype(np.int64)
        return np.asarray(before * scale - np.append(offsets, 0))


def density(choice: Choice, infos: Iterable[ShardInfo | None]) -> Fraction:
    """The share that a pass takes of the rows of the blocks which it has to read."""
    sizes = np.array([rows for info in infos if info for rows in info.blocks], np.int64)
    if not len(sizes):
        return Fraction(1)
    counts = np.diff(choice.positions(offsets_of(sizes)))
    return Fraction(int(np.minimum(counts, sizes).sum()), int(sizes[counts > 0].sum()))


class ChosenPieces:
    """One source's `pieces`, whose rows are positions, and the way back to its `stored` pieces.

    `edges` has the source's row at which each stored piece begins. A window has `window`
    positions, and pieces are cut as for one of `mixed` positions."""

    def __init__(
        self,
        choice: Choice,
        infos: Sequence[ShardInfo | None],
        order: str,
        window: int,
        mixed: int,
        by_length: bool,
    ) -> None:
        self.choice, self._scattered, self._grouped = choice, order == SCATTERED, order == GROUPED
        #: `Draws.shifted` for the turns that were last drawn.
        self._shifted: dict[int, Ints] = {}
        #: The rows that were last drawn. A window is often opened right after it is counted.
        self._latest: tuple[bytes, ChosenRows] | None = None
        share, drawn = density(choice, infos), isinstance(choice, Draws)
        size = piece_rows(order, int(mixed / share), choice.stored, by_length)
        size = max(size, _LEAST_DRAWN_PIECE) if drawn and self._scattered else size
        self.stored = stored = Pieces.of(infos, order, int(window / share), size)
        self._sizes = sizes = stored.rows
        self.edges = offsets_of(sizes)
        self._before = choice.positions(self.edges)
        if isinstance(choice, Draws):
            self._ends = choice.ends(self.edges)
        # A piece with many positions is cut, so that the repeats of a heavy one are spread out.
        most: Any = window
        if self._scattered:
            most = min(2 * piece_rows(order, mixed, choice.rows, by_length), window)
        elif drawn:
            most = np.minimum(np.maximum(sizes + 1, window // 64), window)
        counts = np.diff(self._before)
        self._cuts = -(-counts // most)
        self._origin = origin = np.repeat(np.arange(len(sizes)), self._cuts)
        self._cut = ranges_of(0 * self._cuts, self._cuts)
        rows = (counts[origin] - self._cut - 1) // self._cuts[origin] + 1
        self._first = offsets_of(rows)
        heavy = drawn and not self._scattered and bool((self._cuts > 1).any())
        self.pieces = Pieces(
            shard=stored.shard[origin],
            block=stored.block[origin],
            start=np.zeros_like(rows),
            stop=rows,
            part=stored.part[origin],
            unit=np.arange(len(rows)) if heavy or self._scattered else stored.unit[origin],
            together=np.full(len(rows), SHARDS_TOGETHER[BLOCKS if heavy else order]),
        )

    def stored_rows(self, pieces: Ints) -> Ints:
        """How many stored rows each of these pieces chooses from."""
        return self._sizes[self._origin[pieces]]

    def rows(self, piece: Ints, start: Ints, stop: Ints, turn: Ints) -> ChosenRows:
        """The stored rows at some positions of each of these pieces."""
        origin, picks = self._origin[piece], np.empty((stop - start).sum(), np.int64)
        if isinstance(self.choice, Draws):
            key, latest = np.stack([piece, start, stop, turn]).tobytes(), self._latest
            if latest is None or latest[0] != key:
                latest = key, self._drawn(self.choice, piece, start, stop, turn, picks)
            self._latest = latest
            return latest[1]
        assert isinstance(self.choice, Subset)
        skips = self._first[piece] - self._before[origin] + start
        ranges = self.edges[origin], self._sizes[origin], skips, stop - start
        kernel.select(self.choice.bits, np.column_stack(ranges), picks)
        return np.arange(len(piece)), origin, stop - start, picks

    def _drawn(
        self, choice: Draws, piece: Ints, start: Ints, stop: Ints, turn: Ints, picks: Ints
    ) -> ChosenRows:
        """A piece has every n-th position of its stored piece, and lists their rows rising."""
        origin, rows = self._origin[piece], self.pieces.stop[piece]
        first = self._before[origin] + self._cut[piece]
        positions = np.stack([first, first + (rows - 1) * self._cuts[origin]])
        # The last draw may fall into a stored piece that follows, so each fragment has two samples.
        following, (first, last) = self._located(choice, origin, positions * choice.scale, turn)
        own = rows - (following != origin)
        stored, point, draws, skip, until = (
            np.column_stack(pair).ravel()
            for pair in (
                (origin, following),
                (first, last),
                (own, rows - own),
                (start, 0 * start),
                (np.minimum(stop, own), stop - own),
            )
        )
        used = np.flatnonzero(skip < until)
        fragment, stored, counts = used // 2, stored[used], (until - skip)[used]
        shuffles, order = self._shuffles(choice.seed, stored, turn[fragment])
        ranges = self.edges[stored], self._sizes[stored], skip[used], counts
        points = point[used], self._cuts[origin[fragment]], draws[used]
        samples = np.column_stack([*ranges, order, *points])
        kernel.draw(choice.units, choice.scale.bit_length() - 1, shuffles, samples, picks)
        return fragment, stored, counts, picks

    def _located(self, choice: Draws, origin: Ints, points: Ints, turn: Ints) -> tuple[Ints, Ints]:
        """`points` has each fragment's first and last draw. Returns the stored piece of the last,
        and how far the first lies within `origin`, and the last within that piece."""
        turns, which, _ = unique(turn)
        if self._grouped:  # All pieces have one offset, as they had up to release 0.2.0.
            offsets = [derive_seed(choice.seed, own) % choice.scale for own in turns.tolist()]
            points += np.array(offsets)[which]
            ends = [self._ends]
        else:
            known = self._shifted
            ends = [known[n] if n in known else choice.shifted(self._ends, n) for n in turns]
            self._shifted = dict(zip(turns, ends, strict=True))
        following = origin.copy()
        for number, own in enumerate(ends):
            here = which == number if len(ends) > 1 else slice(None)
            following[here] = own.searchsorted(points[1, here], "right") - 1
            points[:, here] -= own[origin[here]], own[following[here]]
        return following, points

    def _shuffles(self, seed: int, stored: Ints, turn: Ints) -> tuple[Ints, Ints]:
        """Shuffles end to end, and where that of each stored piece begins. Without them, neighbours
        would never be drawn together. Scattered pieces are thousands, so one serves each size."""
        keys = (self._sizes if self._scattered else self.edges)[stored]
        kind = unique((turn - turn.min()) * (keys.max() + 1) + keys)[1]
        kinds = np.empty((kind.max() + 1, 3), np.int64)
        kinds[kind] = np.column_stack([turn, keys, self._sizes[stored]])
        shuffles = [permutation(derive_seed(seed, *parts), size) for *parts, size in kinds.tolist()]
        return np.concatenate(shuffles), offsets_of(kinds[:, 2])[kind]
