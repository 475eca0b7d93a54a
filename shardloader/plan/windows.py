"""How `load` cuts shards into pieces, and lays pieces out in windows.

Every constant here decides users' streams, and so the meaning of their checkpoints.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of
from shardloader.formats.info import ShardInfo
from shardloader.ordering import derive_seed, permutation, stable_order

_WINDOW_BYTES, _WINDOW_ROWS = 512 << 20, 1 << 20
# Files and datasets are listed class by class, so they are best shuffled all at once.
_LISTED_WINDOW_ROWS = 1 << 22
# Opening a shard costs about as much as reading this, which also bounds the shards in a window.
_LEAST_SHARD_BYTES = 128 << 10
# Pieces a window. Recipes by length take fewer, so that the manifest's histograms mostly serve.
_PIECES, _PIECES_BY_LENGTH = 64, 8
_SMALL_BLOCK_BYTES, _LEAST_PIECE_BYTES = 1 << 20, 64 << 10
_MOST_PIECES = 1 << 20
# Shards whose pieces are shuffled together. More would have each rank touch more shards.
_SHARDS_TOGETHER = 16


def default_window(infos: Sequence[ShardInfo | None], density: Fraction = Fraction(1)) -> int:
    """`density` is the share that is chosen of the rows that are read."""
    filled = [info for info in infos if info and info.rows]
    rows = sum(info.rows for info in filled)
    cost = sum(max(info.data_bytes, _LEAST_SHARD_BYTES) for info in filled)
    most = _LISTED_WINDOW_ROWS if all(info.listing_only for info in filled) else _WINDOW_ROWS
    return max(min(_WINDOW_BYTES * rows * density // max(cost, 1), most), 1)


@dataclass(frozen=True)
class Pieces:
    """Ranges of rows, in source order, that are the same in every epoch."""

    shard: Ints
    block: Ints  # within its shard
    start: Ints
    stop: Ints
    part: Ints  # [pieces, 2]: the range of rows that is read and cached to get the piece
    unit: Ints  # pieces that must be decoded together are shuffled as one unit
    scattered: NDArray[np.bool_]  # whether it is shuffled among those of all shards

    @classmethod
    def of(cls, infos: Sequence[ShardInfo | None], window: int, by_length: bool) -> "Pieces":
        rows = sum(info.rows for info in infos if info)
        finest = max(window // (_PIECES_BY_LENGTH if by_length else _PIECES), rows // _MOST_PIECES)
        table: list[tuple[int, ...]] = []
        unit = 0
        for shard, info in enumerate(infos):
            first = 0
            for block, count in enumerate(info.blocks if info else ()):
                assert info
                nbytes = max(info.data_bytes * count // info.rows, 1)
                whole = not info.sliceable or nbytes <= _SMALL_BLOCK_BYTES
                if whole and count <= window:  # a short cut, for corpora of many small shards
                    unit += 1
                    table.append((shard, block, first, first + count, first, first + count, unit))
                    first += count
                    continue
                least = min(window // 4, _LEAST_PIECE_BYTES * count // nbytes)
                size = min(max(finest, least, 1), window)
                cuts = -(-count // size)
                for cut in range(cuts):
                    start, stop = first + count * cut // cuts, first + count * (cut + 1) // cuts
                    part = (first, first + count) if whole else (start, stop)
                    unit += info.sliceable or cut == 0
                    table.append((shard, block, start, stop, *part, unit))
                first += count
        columns = np.array(table, np.int64).reshape(-1, 7)
        shards, blocks, starts, stops = np.ascontiguousarray(columns[:, :4].T)
        scattered = np.zeros(len(table), bool)
        return cls(shards, blocks, starts, stops, columns[:, 4:6], columns[:, 6], scattered)

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.shard)

    def order(self, shards: range, seed: int | None) -> Ints:
        """The pieces of these shards, in the order of one pass over them."""
        pieces = np.arange(*np.searchsorted(self.shard, [shards.start, shards.stop]).tolist())
        if seed is None or not len(pieces):
            return pieces
        shard = np.unique(self.shard[pieces], return_inverse=True)[1]
        unit = self.unit[pieces] - self.unit[pieces[0]]
        group = permutation(derive_seed(seed, "shards"), shard[-1] + 1) // _SHARDS_TOGETHER
        group *= not self.scattered[pieces[0]]
        turn = permutation(derive_seed(seed, "units"), unit[-1] + 1)
        return np.asarray(pieces[stable_order(group[shard] * len(turn) + turn[unit])])


@dataclass(frozen=True)
class Layout:
    """An epoch. Window w has the spans `bounds[w]:bounds[w + 1]`, each all or some of a piece.
    `turn` counts the passes over its source that came before a span's."""

    piece: Ints
    start: Ints
    stop: Ints
    source: Ints
    bounds: Ints
    turn: Ints

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes(self) -> Ints:
        """The rows of each window."""
        return np.diff(offsets_of(self.stop - self.start)[self.bounds])

    def window(self, number: int) -> "Layout":
        here = slice(*self.bounds[number : number + 2])
        spans = self.piece[here], self.start[here], self.stop[here], self.source[here]
        return Layout(*spans, np.array([0, len(spans[0])]), self.turn[here])

    def distinct(self) -> tuple["Layout", Ints]:
        """Each window's spans in any order, and how often the window has each."""
        return self, np.ones(len(self.piece), np.int64)


def single(
    pieces: Pieces, shards: range, window: int, exact: bool, seed: int | None, turn: int = 0
) -> Layout:
    """One pass over one source, in windows of `exact`ly that many rows, or of whole pieces."""
    order = pieces.order(shards, seed)
    ends = offsets_of((pieces.stop - pieces.start)[order])
    total = int(ends[-1])
    if exact:
        cuts = [*range(0, total, window), total]
    else:
        cuts = [0]
        while cuts[-1] < total:
            cuts.append(int(ends[ends.searchsorted(cuts[-1] + window, "right") - 1]))
    return _join([_divide(pieces, order, cuts, turn)], len(cuts) - 1)


def quotas(weights: Sequence[float], rows: int) -> list[int]:
    """Whole numbers in these shares that add up to `rows`, by largest remainder."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) * rows / total for weight in weights]
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(counts)), key=lambda s: counts[s] - exact[s])
    for source in by_remainder[: rows - sum(counts)]:
        counts[source] += 1
    return counts


class MixedLayout:
    """An epoch of a mix. Each source is an endless chain of passes, of which each epoch takes the
    next share. A tiny source makes millions of passes, so windows are laid out as they come."""

    def __init__(
        self,
        pieces: Pieces,
        sources: Sequence[range],
        shares: Sequence[int],
        window: int,
        epoch: int,
        seed: int | None,
    ) -> None:
        rest = sum(shares)
        cuts = [*range(0, rest, window), rest]
        self.sizes: Ints = np.diff(cuts)
        self._chains = []
        for number, (shards, share) in enumerate(zip(sources, shares, strict=True)):
            # Taking each source's part of what earlier ones left keeps every window's size exact.
            own = [cut * share // max(rest, 1) for cut in cuts]
            cuts, rest = [cut - taken for cut, taken in zip(cuts, own, strict=True)], rest - share
            seeds = None if seed is None else (seed, number)
            self._chains.append(_Chain(pieces, shards, [epoch * share + c for c in own], seeds))

    def __len__(self) -> int:
        return len(self.sizes)

    def window(self, number: int) -> Layout:
        return _join([chain.window(number) for chain in self._chains], 1)

    def distinct(self) -> tuple[Layout, Ints]:
        parts = [part for chain in self._chains for part in chain.distinct()]
        *spans, repeats = map(np.concatenate, zip(*parts, strict=True))
        return _join([tuple(spans)], len(self)), repeats[stable_order(spans[-1])]


class _Chain:
    """One source's passes, end to end. Window w has the rows from `cuts[w]` to `cuts[w + 1]`."""

    def __init__(
        self, pieces: Pieces, shards: range, cuts: list[int], seeds: tuple[int, int] | None
    ) -> None:
        self._pieces, self._shards, self._cuts = pieces, shards, cuts
        self._plain = pieces.order(shards, None)
        self._rows = max(int((pieces.stop - pieces.start)[self._plain].sum()), 1)
        self._seeds = seeds if len(np.unique(pieces.unit[self._plain])) > 1 else None
        self._latest = -1, self._plain

    def _pass(self, turn: int) -> Ints:
        if (latest := self._latest)[0] != turn and self._seeds:
            order = self._pieces.order(self._shards, derive_seed(*self._seeds, turn))
            self._latest = latest = turn, order
        return latest[1]

    def window(self, number: int) -> tuple[Ints, ...]:
        start, stop = self._cuts[number : number + 2]
        first, skipped = divmod(start, self._rows)
        order = np.concatenate([self._pass(t) for t in range(first, stop // self._rows + 1)])
        return _divide(self._pieces, order, [skipped, skipped + stop - start], first, self._rows)

    def distinct(self) -> Iterator[tuple[Ints, ...]]:
        """What `_divide` gives, and the repeats of each span. Only passes that are cut need to be
        put in order, and have their own turn."""
        pieces, rows, cuts = self._pieces, self._rows, self._cuts
        whole = np.array([b // rows + -a // rows for a, b in pairwise(cuts)])
        window = np.repeat(np.flatnonzero(whole > 0), len(self._plain))
        piece = np.resize(self._plain, len(window))
        yield piece, pieces.start[piece], pieces.stop[piece], 0 * piece, window, whole[window]
        inside = (number for number, cut in enumerate(cuts) if cut % rows)
        for turn, group in groupby(inside, lambda number: cuts[number] // rows):
            numbers = list(group)
            before, after = [0] * (numbers[0] > 0), [rows] * (numbers[-1] < len(cuts) - 1)
            own = [*before, *(cuts[number] % rows for number in numbers), *after]
            *spans, window = _divide(pieces, self._pass(turn), own, turn)
            yield *spans, window + numbers[0] - len(before), np.ones(len(window), np.int64)


def _divide(
    pieces: Pieces, order: Ints, cuts: list[int], turn: int, pass_rows: int = 0
) -> tuple[Ints, ...]:
    """Lay pieces end to end and cut them: each span's piece, start, stop, turn and window. They
    are one pass, or several of `pass_rows` each."""
    ends = offsets_of((pieces.stop - pieces.start)[order])
    marks = np.union1d(ends[(ends > cuts[0]) & (ends < cuts[-1])], cuts)
    place = ends.searchsorted(marks[:-1], "right") - 1
    start = pieces.start[order[place]] + marks[:-1] - ends[place]
    window = np.searchsorted(cuts, marks[:-1], "right") - 1
    turns = turn + marks[:-1] // (pass_rows or max(cuts[-1], 1))
    return order[place], start, start + np.diff(marks), turns, window


def _join(divided: list[tuple[Ints, ...]], windows: int) -> Layout:
    piece, start, stop, turn, window = map(np.concatenate, zip(*divided, strict=True))
    source = np.repeat(np.arange(len(divided)), [len(spans[0]) for spans in divided])
    order = stable_order(window)
    bounds = offsets_of(np.bincount(window, minlength=windows))
    return Layout(piece[order], start[order], stop[order], source[order], bounds, turn[order])
