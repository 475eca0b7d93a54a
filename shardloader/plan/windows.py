"""How `load` cuts shards into pieces, and lays pieces out in windows.

Every constant here decides users' streams, and so the meaning of their checkpoints.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from operator import add

import numpy as np

from shardloader.columns.column import Ints, offsets_of, ranges_of
from shardloader.formats.info import MAX_ROWS, ShardInfo
from shardloader.ordering import derive_seed, distinct, permutation, stable_order

#: How a source is shuffled. Checkpoints hold these words.
#: SCATTERED: a window has thousands of small pieces, from all shards.
#: BLOCKS: it has whole blocks, or a few large pieces, from all shards.
#: GROUPED: it has the same from a few shards at a time. No source of release 0.2.0 had another.
SCATTERED, BLOCKS, GROUPED = "scattered", "blocks", "grouped"

_WINDOW_BYTES, _WINDOW_ROWS = 512 << 20, 1 << 20
# Files and datasets are listed class by class, so they are best shuffled all at once.
_LISTED_WINDOW_ROWS = 1 << 22
# Opening a shard costs about as much as reading this, which also bounds the shards in a window.
_LEAST_SHARD_BYTES = 128 << 10
# A window of blocks that are decoded whole grows to hold this many, up to this size. Planning a
# row takes memory too.
_BLOCKS_A_WINDOW, _GROWN_WINDOW_BYTES, _LEAST_ROW_BYTES = 8, 2 << 30, 32
# Pieces a window. With 4,096, data that is stored class by class trains as it does in a true
# shuffle. Otherwise recipes by length take few, so that the manifest's histograms mostly serve.
_SCATTERED_PIECES, _PIECES, _PIECES_BY_LENGTH = 4096, 64, 8
_SMALL_BLOCK_BYTES, _LEAST_PIECE_BYTES = 1 << 20, 64 << 10
_MOST_PIECES = 1 << 20
#: The decimals of a share that count. Later ones come from weights such as 0.3, which no float is.
SHARE_DIGITS = 9
#: The shards whose pieces are shuffled together. More would have each rank open more shards.
SHARDS_TOGETHER = {SCATTERED: 1024, BLOCKS: 1 << 30, GROUPED: 16}


def default_window(infos: Sequence[ShardInfo | None], density: Fraction = Fraction(1)) -> int:
    """The rows of a default window. `density` is the share of rows that a selection keeps."""
    filled = [info for info in infos if info and info.rows]
    rows = sum(info.rows for info in filled)
    cost = sum(max(info.data_bytes, _LEAST_SHARD_BYTES) for info in filled)
    most = _LISTED_WINDOW_ROWS if all(info.listing_only for info in filled) else _WINDOW_ROWS
    return max(min(_WINDOW_BYTES * rows * density // max(cost, 1), most), 1)


def window_for_blocks(infos: Sequence[ShardInfo | None]) -> tuple[int, int]:
    """The rows of the largest block that is decoded whole, and of a window that mixes several."""
    decoded = [info for info in infos if info and info.rows and not info.sliceable]
    largest = max((max(info.blocks) for info in decoded), default=0)
    rows = sum(info.rows for info in decoded)
    nbytes = max(sum(info.data_bytes for info in decoded), _LEAST_ROW_BYTES * rows, 1)
    return largest, min(_BLOCKS_A_WINDOW * largest, _GROWN_WINDOW_BYTES * rows // nbytes)


def piece_rows(order: str, window: int, rows: int, by_length: bool) -> int:
    """The size of the pieces that `rows` are cut into, unless blocks or the window are smaller."""
    few = _PIECES_BY_LENGTH if by_length else _PIECES
    return max(
        window // (_SCATTERED_PIECES if order == SCATTERED else few), rows // _MOST_PIECES, 1
    )


@dataclass(frozen=True)
class Pieces:
    """Ranges of rows, in source order, that are the same in every epoch."""

    shard: Ints
    block: Ints  # within its shard
    start: Ints
    stop: Ints
    part: Ints  # [pieces, 2]: the least range of rows that is read and cached to get the piece
    unit: Ints  # pieces that must be decoded together are shuffled as one unit
    together: Ints  # as in `SHARDS_TOGETHER`

    @classmethod
    def of(cls, infos: Sequence[ShardInfo | None], order: str, window: int, size: int) -> "Pieces":
        """Cut shards into pieces of about `size` rows. A shard whose info is None gives none."""
        blocks = [
            (shard, block, stop - rows, rows, info.data_bytes * rows // info.rows, info.sliceable)
            for shard, info in enumerate(infos)
            if info
            for block, (rows, stop) in enumerate(
                zip(info.blocks, accumulate(info.blocks), strict=True)
            )
        ]
        shard, block, first, rows, nbytes, sliceable = np.array(blocks, np.int64).reshape(-1, 6).T
        window, size = min(window, 4 * MAX_ROWS), min(size, MAX_ROWS)
        whole, least = sliceable == 0, 0 * rows
        if order != SCATTERED:
            whole |= nbytes <= _SMALL_BLOCK_BYTES
            least = np.minimum(window // 4, _LEAST_PIECE_BYTES * rows // np.maximum(nbytes, 1))
        cuts = -(-rows // np.minimum(np.maximum(size, least), window))
        cuts[whole & (rows <= window) & (order != SCATTERED)] = 1

        # From here on, each array has a line for each piece.
        cut = ranges_of(0 * cuts, cuts)
        columns = shard, block, first, rows, sliceable, whole, cuts
        shard, block, first, rows, sliceable, whole, cuts = (np.repeat(c, cuts) for c in columns)
        start, stop = first + rows * cut // cuts, first + rows * (cut + 1) // cuts
        part = np.stack([np.where(whole, first, start), np.where(whole, first + rows, stop)], 1)
        unit = np.cumsum((sliceable > 0) | (cut == 0) | (order == SCATTERED))
        return cls(shard, block, start, stop, part, unit, np.full(len(cut), SHARDS_TOGETHER[order]))

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(own, f.name) for own in parts]) for f in fields(cls)))

    @cached_property
    def rows(self) -> Ints:
        return self.stop - self.start

    def __len__(self) -> int:
        return len(self.shard)

    def where(self, pieces: Ints) -> tuple[Ints, Ints, Ints]:
        """The shard, block and part of each."""
        return self.shard.take(pieces), self.block.take(pieces), self.part.take(pieces, axis=0)

    def whole(self, pieces: Ints, turn: int = 0) -> "Layout":
        """A window that has all rows of these pieces."""
        turns = np.full(len(pieces), turn)
        return Layout.one_window(pieces, self.start[pieces], self.stop[pieces], turns)

    def order(self, shards: range, seed: int | None) -> Ints:
        """The pieces of these shards, in the order of one pass over them."""
        pieces = np.arange(*np.searchsorted(self.shard, [shards.start, shards.stop]).tolist())
        return pieces if seed is None or not len(pieces) else pieces[self.shuffle(pieces, seed)]

    def shuffle(self, pieces: Ints, seed: int) -> Ints:
        """The order in which to take some pieces of one source, whose numbers rise."""
        shard, unit = (offsets_of(np.diff(of[pieces]) > 0) for of in (self.shard, self.unit))
        shards, together = int(shard[-1]) + 1, int(self.together[pieces[0]])
        place = permutation(derive_seed(seed, "shards"), shards)
        if together == SHARDS_TOGETHER[GROUPED]:
            group, unit = place // together, self.unit[pieces] - self.unit[pieces[0]]
        else:  # in even groups, since a small last one would be poorly mixed
            group = place * -(-shards // together) // shards
        turn = permutation(derive_seed(seed, "units"), unit[-1] + 1)
        return stable_order(group[shard] * len(turn) + turn[unit])


@dataclass(frozen=True)
class Layout:
    """An epoch. Window w has the fragments `bounds[w]:bounds[w + 1]`, each all or some of a piece.
    `turn` counts the passes over its source that came before a fragment's."""

    piece: Ints
    start: Ints
    stop: Ints
    source: Ints
    bounds: Ints
    turn: Ints

    @classmethod
    def one_window(cls, piece: Ints, start: Ints, stop: Ints, turn: Ints) -> "Layout":
        """Of one source."""
        return cls(piece, start, stop, np.zeros_like(piece), np.array([0, len(piece)]), turn)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes(self) -> Ints:
        """The rows of each window."""
        return np.diff(offsets_of(self.stop - self.start)[self.bounds])

    def window(self, number: int) -> "Layout":
        here = slice(*self.bounds[number : number + 2])
        fragments = self.piece[here], self.start[here], self.stop[here], self.source[here]
        return Layout(*fragments, np.array([0, len(fragments[0])]), self.turn[here])

    def distinct(self) -> tuple["Layout", Ints]:
        """Each window's fragments in any order, and how often the window has each."""
        return self, np.ones(len(self.piece), np.int64)


def single(
    pieces: Pieces, shards: range, window: int, exact: bool, seed: int | None, turn: int = 0
) -> Layout:
    """One pass over one source, in windows of `exact`ly that many rows, or of whole pieces."""
    order = pieces.order(shards, seed)
    ends = offsets_of(pieces.rows[order])
    total = int(ends[-1])
    if exact:
        cuts = [*range(0, total, window), total]
    else:
        cuts = [0]
        while cuts[-1] < total:
            cuts.append(int(ends[ends.searchsorted(cuts[-1] + window, "right") - 1]))
    return _in_windows(_divide(pieces, order, cuts, turn), len(cuts) - 1)


def quotas(weights: Sequence[float], rows: int) -> list[int]:
    """Whole numbers in these shares that add up to `rows`, by largest remainder."""
    exact = exact_shares(weights, rows)
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(counts)), key=lambda s: counts[s] - exact[s])
    for source in by_remainder[: rows - sum(counts)]:
        counts[source] += 1
    return counts


def exact_shares(weights: Sequence[float], rows: int) -> list[Fraction]:
    total = sum(map(Fraction, weights))
    return [Fraction(weight) * rows / total for weight in weights]


def rows_before(shares: Sequence[Fraction | int], epoch: int) -> list[int]:
    """The rows that each source has had before an epoch. In every epoch they have their whole
    sum, and each has its share rounded up or down. Over n epochs, each is within about log2(n)
    rows of n shares.

    The shares lie end to end, and an epoch rounds their ends after it has shifted them by its term
    of van der Corput's sequence. A block of 2**k terms is evenly spaced, so its sum is one step."""
    scale, bits = 10**SHARE_DIGITS, epoch.bit_length()
    # These are whole numbers: the ends in parts of `scale << bits`, and the shift of `1 << bits`.
    ends = [(round(end * scale) + scale // 2) << bits for end in accumulate(shares, initial=0)]
    sums, shift = [0] * len(ends), 0
    for bit in (bit for bit in reversed(range(bits)) if epoch >> bit & 1):
        terms = (((end - shift * scale) << bit) // (scale << bits) for end in ends)
        sums, shift = list(map(add, sums, terms)), shift + 2 ** (bits - bit - 1)
    return [after - before for before, after in pairwise(sums)]


class MixedLayout:
    """An epoch of a mix. Each source is an endless chain of passes, of which each epoch takes the
    next share. A tiny source makes millions of passes, so windows are laid out as they come."""

    def __init__(
        self,
        pieces: Pieces,
        sources: Sequence[range],
        exact: Sequence[Fraction | int],
        window: int,
        epoch: int,
        seed: int | None,
    ) -> None:
        firsts, lasts = rows_before(exact, epoch), rows_before(exact, epoch + 1)
        shares = [last - first for first, last in zip(firsts, lasts, strict=True)]
        rest = sum(shares)
        cuts = [*range(0, rest, window), rest]
        self.sizes: Ints = np.diff(cuts)
        self._pieces, self._chains = pieces, []
        edges = pieces.shard.searchsorted([*(own.start for own in sources), sources[-1].stop])
        for number, share in enumerate(shares):
            # Taking each source's part of what earlier ones left keeps every window's size exact.
            own = [cut * share // max(rest, 1) for cut in cuts]
            cuts, rest = [cut - taken for cut, taken in zip(cuts, own, strict=True)], rest - share
            seeds = None if seed is None else (seed, number)
            plain = np.arange(edges[number], edges[number + 1])
            self._chains.append(_Chain(pieces, plain, [firsts[number] + c for c in own], seeds))

    def __len__(self) -> int:
        return len(self.sizes)

    def window(self, number: int) -> Layout:
        """Each source's passes are laid end to end, and cut to the rows that the window has."""
        orders, *numbers = zip(*(chain.window(number) for chain in self._chains), strict=True)
        piece, counts = np.concatenate(orders), list(map(len, orders))
        ends = offsets_of(self._pieces.rows[piece])
        ends = np.stack([ends[:-1], ends[1:]]) - ends[offsets_of(counts)[:-1]].repeat(counts)
        source = np.arange(len(counts)).repeat(counts)
        turn, rows, low, high = np.array(numbers, np.int64)
        kept = (ends[0] < high[source]) & (ends[1] > low[source]) & (low < high)[source]
        piece, source, ends = piece[kept], source[kept], ends[:, kept]
        start, stop = ends.clip(low[source], high[source]) - ends[0] + self._pieces.start[piece]
        turns = turn[source] + ends[0] // rows[source]
        return Layout(piece, start, stop, source, np.array([0, len(piece)]), turns)

    def distinct(self) -> tuple[Layout, Ints]:
        parts = [part for chain in self._chains for part in chain.distinct()]
        *fragments, repeats = map(np.concatenate, zip(*parts, strict=True))
        order = stable_order(fragments[-1])
        return _in_windows([column[order] for column in fragments], len(self)), repeats[order]


class _Chain:
    """One source's passes, end to end. Window w has the rows from `cuts[w]` to `cuts[w + 1]`."""

    def __init__(
        self, pieces: Pieces, plain: Ints, cuts: list[int], seeds: tuple[int, int] | None
    ) -> None:
        self._pieces, self._plain, self._cuts = pieces, plain, cuts
        self._rows = max(int(pieces.rows[plain].sum()), 1)
        several = len(plain) and pieces.unit[plain[0]] != pieces.unit[plain[-1]]
        self._seeds, self._latest = seeds if several else None, (-1, plain)

    def _pass(self, turn: int) -> Ints:
        if (latest := self._latest)[0] != turn and self._seeds:
            order = self._pieces.shuffle(self._plain, derive_seed(*self._seeds, turn))
            self._latest = latest = turn, self._plain[order]
        return latest[1]

    def window(self, number: int) -> tuple[Ints, int, int, int, int]:
        """The pieces of the passes that it draws on, the first one's turn, the rows of a pass, and
        where in those the window starts and stops."""
        start, stop = self._cuts[number : number + 2]
        first, skipped = divmod(start, self._rows)
        turns = range(first, max(-(-stop // self._rows), first + 1))
        order = np.concatenate([self._pass(turn) for turn in turns])
        return order, first, self._rows, skipped, skipped + stop - start

    def distinct(self) -> Iterator[tuple[Ints, ...]]:
        """What `_divide` gives, and the repeats of each fragment. Only passes that are cut need to
        be put in order, and have their own turn."""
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
            *fragments, window = _divide(pieces, self._pass(turn), own, turn)
            yield *fragments, window + numbers[0] - len(before), np.ones(len(window), np.int64)


def _divide(pieces: Pieces, order: Ints, cuts: list[int], turn: int) -> tuple[Ints, ...]:
    """Lay out a pass and cut it: each fragment's piece, start, stop, turn and window."""
    ends = offsets_of(pieces.rows[order])
    marks = distinct(ends[(ends > cuts[0]) & (ends < cuts[-1])], cuts)
    place = ends.searchsorted(marks[:-1], "right") - 1
    start = pieces.start[order[place]] + marks[:-1] - ends[place]
    window = np.searchsorted(cuts, marks[:-1], "right") - 1
    return order[place], start, start + np.diff(marks), np.full(len(place), turn), window


def _in_windows(fragments: Sequence[Ints], windows: int) -> Layout:
    """From what `_divide` gives, by rising window. All count as one source."""
    piece, start, stop, turn, window = fragments
    bounds = offsets_of(np.bincount(window, minlength=windows))
    return Layout(piece, start, stop, np.zeros_like(piece), bounds, turn)
