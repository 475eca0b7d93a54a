"""Cuts a corpus into pieces and windows, and finds the stored rows of a window's pieces."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import compress, pairwise, repeat
from typing import NamedTuple

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.kernel import kernel
from shardloader.errors import ConfigError
from shardloader.formats.info import ShardInfo
from shardloader.ordering import derive_seed
from shardloader.plan import windows
from shardloader.plan.choices import ChosenPieces, Draws, density
from shardloader.plan.groups import with_whole_stretches
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.rows import Rows
from shardloader.plan.windows import BLOCKS, GROUPED, SCATTERED, Layout, MixedLayout, Pieces
from shardloader.sources.corpus import Corpus, advice_on_mixing

# To count the batches of scattered pieces by length, every rank holds each row's length.
_MOST_TABULATED_ROWS = 1 << 27
# With a total of steps, other sources can shrink a window to little of one source. They may join
# later, so `fine` pieces are cut for a window that has only one part in this many of a lane's rows.
_LEAST_SHARE = 32
# Any number of sources may join such a run, so each may hold only this much beside one block.
_HELD_BYTES = 64 << 20
# A source of no more rows keeps the stream of earlier releases wherever it fits in a window.
_FEW_ROWS = 4096
# To bound memory, rows are chosen from about this many stored ones, or pieces, at once.
_CHOSEN_FROM, _CHOSEN_AT_ONCE = 1 << 23, 16


class Range(NamedTuple):
    """Stored rows of one block, for fragment `place` of a layout. If `picks` is not None, only
    those of them are taken, counted from `start`."""

    place: int
    shard: int
    block: int
    start: int
    stop: int
    picks: Ints | None = None


class StoredRanges(NamedTuple):
    """Such ranges as arrays. `part` has the rows that are read to get each. Of range i, `counts[i]`
    rows are taken: all of them, or else the next of `picks`."""

    place: Ints
    shard: Ints
    block: Ints
    part: Ints
    start: Ints
    stop: Ints
    counts: Ints
    picks: Ints | None = None

    @classmethod
    def joined(cls, parts: Sequence["StoredRanges"]) -> "StoredRanges":
        if len(parts) == 1:
            return parts[0]
        columns = map(np.concatenate, zip(*(part[:-1] for part in parts), strict=True))
        if all(part.picks is None for part in parts):
            return cls(*columns)
        return cls(*columns, np.concatenate([part.rows(-part.start) for part in parts]))  # type: ignore[call-arg]

    def rows(self, shifts: Ints) -> Ints:
        """The number of each taken row in its shard, plus the shift of its range."""
        rows = np.empty(self.counts.sum(), np.int64)
        kernel.look_up(self.start + shifts, offsets_of(self.counts), None, rows, self.picks)
        return rows

    def each(self) -> Iterator[Range]:
        picks = repeat(None) if self.picks is None else np.split(self.picks, self.counts.cumsum())
        columns = self.place, self.shard, self.block, self.start, self.stop
        for *line, own in zip(*(column.tolist() for column in columns), picks, strict=False):
            yield Range(*line, own)  # type: ignore[call-arg]


class CutCorpus:
    """`order` says how each source is shuffled. With `source`, it covers only that one source of a
    mix, as if it stood alone and were divided into `lanes`. `fine` is as in `Rules`."""

    def __init__(
        self,
        corpus: Corpus,
        recipe: Recipe,
        order: Sequence[str],
        *,
        window: int | None,
        by_length: bool,
        source: int | None = None,
        lanes: int = 1,
        fine: bool = False,
    ) -> None:
        self.corpus, self.order, self._by_length = corpus, order, by_length
        self.sources = list(range(len(corpus.sources))) if source is None else [source]
        self.first_rows = offsets_of(corpus.rows)
        self.window = window_rows(corpus, self.sources, recipe, window, order)
        #: The rows that each source of a mix has in an epoch, on average.
        self.shares: Sequence[Fraction | int]
        self.shares = epoch_shares(corpus) if source is None and corpus.mix else []
        self.weighed_by_tokens = False  # whether those have been worked out from mean lengths
        rows = int(sum(self.shares)) or corpus.pass_rows(self.sources[0]) // lanes
        #: For each source with a choice of rows, the way back from its pieces.
        self.chosen: dict[int, ChosenPieces] = {}
        rows //= _LEAST_SHARE if fine else 1
        parts = [self._cut(n, max(min(self.window, rows), 1)) for n in self.sources]
        self.pieces, self.first_pieces = Pieces.joined(parts), offsets_of(list(map(len, parts)))
        #: Adjacent rows of one group, which an epoch must not part.
        self._stretches = np.empty((0, 2), np.int64)
        if isinstance(recipe, Rows) and recipe.group is not None and source is None:
            from shardloader.sources.groups import stretches_to_keep

            self._stretches = stretches_to_keep(corpus, recipe.size)

    def _cut(self, source: int, filled: int) -> Pieces:
        """`filled` is the rows that a window has in fact."""
        corpus, order, by_length = self.corpus, self.order[source], self._by_length
        infos, mixed = corpus.infos(source), filled if order == SCATTERED else self.window
        if choice := corpus.choice(source):
            self.chosen[source] = ChosenPieces(choice, infos, order, self.window, mixed, by_length)
            return self.chosen[source].pieces
        alone = len(self.sources) == 1 or any(map(corpus.choice, self.sources))
        rows = corpus.pass_rows(source) if alone else int(self.first_rows[-1])
        return Pieces.of(
            infos, order, self.window, windows.piece_rows(order, mixed, rows, by_length)
        )

    @property
    def redraws(self) -> bool:
        """Whether a piece has other rows in each pass."""
        return any(isinstance(own.choice, Draws) for own in self.chosen.values())

    def layout(self, epoch: int, seed: int | None) -> Layout | MixedLayout:
        sources = self.corpus.sources
        layout: Layout | MixedLayout
        if self.shares:
            layout = MixedLayout(self.pieces, sources, self.shares, self.window, epoch, seed)
        else:
            seed = None if seed is None else derive_seed(seed, epoch, "layout")
            shards, exact = sources[self.sources[0]], not self._by_length
            layout = windows.single(self.pieces, shards, self.window, exact, seed, epoch)
        if not len(self._stretches):
            return layout
        return with_whole_stretches(layout, self.pieces, self._stretches)

    def stored(self, layout: Layout, places: Ints | None = None) -> StoredRanges:
        """The stored rows of a layout's fragments, or of those at `places`."""
        found = []
        for source, first, own in self.by_source(layout, places):
            piece, start, stop = layout.piece[own], layout.start[own], layout.stop[own]
            if (chosen := self.chosen.get(source)) is None:
                found.append(
                    StoredRanges(own, *self.pieces.where(piece), start, stop, stop - start)
                )
                continue
            share = chosen.stored_rows(piece - first).cumsum() // _CHOSEN_FROM
            for some in np.split(np.arange(len(own)), np.flatnonzero(np.diff(share)) + 1):
                fragment, kept, counts, picks = chosen.rows(
                    piece[some] - first, start[some], stop[some], layout.turn[own[some]]
                )
                stored = chosen.stored
                bounds = stored.start[kept], stored.stop[kept]
                found.append(
                    StoredRanges(own[some][fragment], *stored.where(kept), *bounds, counts, picks)
                )
        return StoredRanges.joined(found)

    def source_places(self, pieces: Ints) -> Ints:
        """For each piece, the place of its source in `sources`."""
        return self.first_pieces.searchsorted(pieces, "right") - 1

    def by_source(self, layout: Layout, places: Ints | None) -> Iterator[tuple[int, int, Ints]]:
        """Each stretch of `places` that has one source: that, its first piece, and the places."""
        places = np.arange(len(layout.piece)) if places is None else places
        source = self.source_places(layout.piece[places])
        cuts = np.flatnonzero(np.diff(source, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(cuts):
            own = source[start]
            yield self.sources[own], int(self.first_pieces[own]), places[start:stop]

    def ranges(self, layout: Layout, places: Ints) -> Iterator[Range]:
        step = _CHOSEN_AT_ONCE if self.chosen else len(places) + 1
        for start in range(0, len(places), step):
            for _, _, own in self.by_source(layout, places[start : start + step]):
                yield from self.stored(layout, own).each()


def default_order(
    corpus: Corpus, recipe: Recipe, window: int | None, *, by_length: bool, lanes: int | None
) -> tuple[str, ...]:
    """For each source of a shuffled loader, one of the orders in `plan/windows.py`. `lanes` is set
    for a stream with no epochs. There an order does not depend on the other sources, which may
    join the run later."""
    sources, epochs = range(len(corpus.sources)), lanes is None
    grouped, rows = (GROUPED,) * len(sources), [corpus.pass_rows(source) for source in sources]
    if epochs and corpus.mix:
        shares = epoch_shares(corpus)
        size = min(window_rows(corpus, sources, recipe, window, grouped), total := sum(shares))
        fits = [sum(compress(rows, shares)) <= size] * len(sources)
        in_full = [shares[n] * size >= rows[n] * total for n in sources]
    else:
        fits = [rows[n] <= window_rows(corpus, [n], recipe, window, grouped) for n in sources]
        in_full = [own and not corpus.mix and lanes in (None, 1) for own in fits]

    def order_of(source: int) -> str:
        shards = [corpus.shards[number] for number in corpus.sources[source]]
        infos = [shard.info for shard in shards if shard.info and shard.info.rows]
        # A source that a window has in full is mixed as well as it can be. Remote shards are
        # downloaded whole, so a window draws on few.
        few = fits[source] and rows[source] <= _FEW_ROWS
        if in_full[source] or few or any(shard.remote for shard in shards):
            return GROUPED
        if not epochs and isinstance(recipe, Rows) and recipe.group is not None:
            from shardloader.sources.groups import mostly_in_stretches

            if mostly_in_stretches(corpus, source, recipe.size):
                return BLOCKS  # Lanes part a group at the end of each piece, so they get few.
        measured = by_length and not corpus.sized_by
        too_many = measured and sum(info.rows for info in infos) > _MOST_TABULATED_ROWS
        # Blocks that are decoded whole can be cut too, if memory holds all of them at once.
        held = all(info.sliceable for info in infos) or (
            fits[source] and (epochs or _beside_largest_block(infos) <= _HELD_BYTES)
        )
        return SCATTERED if held and not too_many else BLOCKS

    return tuple(map(order_of, sources))


def _beside_largest_block(infos: Sequence[ShardInfo]) -> int:
    """The decoded bytes of all other blocks."""
    sizes = [info.data_bytes * rows // info.rows for info in infos for rows in info.blocks]
    return sum(sizes) - max(sizes)


def epoch_shares(corpus: Corpus) -> list[int]:
    """The rows that each source of a mix has in an epoch."""
    assert corpus.mix
    weights = [weight for _, weight in corpus.mix.sources]
    weighted = sum(corpus.pass_rows(source) for source, weight in enumerate(weights) if weight)
    return windows.quotas(weights, corpus.mix.rows or weighted)


def window_rows(
    corpus: Corpus, sources: Sequence[int], recipe: Recipe, window: int | None, order: Sequence[str]
) -> int:
    """The rows of a window over all sources, or over one. `window` is the user's."""
    if window is None:
        infos = {source: corpus.infos(source) for source in sources}
        densities = dict.fromkeys(sources, Fraction(1)) | {
            n: density(choice, infos[n]) for n in sources if (choice := corpus.choice(n))
        }
        every = [info for own in infos.values() for info in own]
        window = windows.default_window(every, min(densities.values()))
        for source in (source for source in sources if order[source] == BLOCKS):
            block, grown = (
                int(n * densities[source]) for n in windows.window_for_blocks(infos[source])
            )
            window = max(window, grown)
            if window < min(2 * block, corpus.pass_rows(source)) > block:
                _refuse_unmixed(corpus, source, block)
    if isinstance(recipe, Rows):  # whole batches, so that only the last can be short
        return max(window // recipe.size, 1) * recipe.size
    return window


def _refuse_unmixed(corpus: Corpus, source: int, block: int) -> None:
    shards = (corpus.shards[number] for number in corpus.sources[source])
    largest = max(shards, key=lambda shard: max(shard.info.blocks if shard.info else (), default=0))
    raise ConfigError(
        f"{largest.path}: a row group, or other part that is decoded at once, has {block:,} rows, "
        "and two of them would take more than 2 GiB, so shuffle=True could mix nothing; pass "
        f"window={min(8 * block, corpus.pass_rows(source))} if there is memory for that, "
        + advice_on_mixing(largest)
    )
