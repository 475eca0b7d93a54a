"""One source's or one mix's pieces, and the lengths of their rows.

Lengths come from the manifest where it has them, else from a scan."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.execution.future import Future
from shardloader.formats.info import ReadOptions, collector_paused
from shardloader.formats.manifest import unpack_small
from shardloader.memory import guard
from shardloader.ordering import derive_seed, histogram
from shardloader.plan import choices, windows
from shardloader.plan.choices import ChosenPieces, Draws
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.rows import Rows
from shardloader.plan.schedule import Counts
from shardloader.plan.steps.chain import Division, Spans
from shardloader.plan.windows import Layout, MixedLayout, Pieces
from shardloader.sources.corpus import Corpus, describe_shards
from shardloader.sources.problems import skippable
from shardloader.sources.shard import Shard

# Flat lengths (one value for each field in `by`, line after line), and each line's count.
Histogram = tuple[Ints, Ints]
# The chosen rows of this many blocks are listed at once for one task.
_CHOSEN_BLOCKS_A_TASK = 16
_SHARDS_A_TASK = 256
T = TypeVar("T")


class Tasks(Protocol):
    """The dataset workers of a loader."""

    @property
    def depth(self) -> int:
        """How many small tasks keep them busy."""

    @property
    def alone(self) -> bool:
        """Whether no other rank must take the same steps."""

    def submit(self, fn: Callable[..., Any], *args: Any, label: str) -> Future[Any]: ...

    def map(self, start: Callable[[Any], Future[T]], items: Iterable[Any]) -> Iterator[T]: ...


class Range(NamedTuple):
    """Stored rows of one block, for span `place` of a layout. `part` is the range that is read to
    get them. If `picks` is not None, only those of them are taken, counted from `start`."""

    place: int
    shard: int
    block: int
    part: tuple[int, int]
    start: int
    stop: int
    picks: Ints | None = None


class LengthScan:
    """All that plans are made from. It is taken once, and kept with the job.

    With `source`, it covers only that one source of a mix, as if it stood alone."""

    #: Once it is taken, the histogram of all rows that a pass may have.
    possible: tuple[Ints, Ints]

    def __init__(
        self,
        corpus: Corpus,
        recipe: Recipe,
        by: tuple[str, ...],
        window: int | None,
        source: int | None = None,
    ) -> None:
        self.corpus, self.recipe, self.by = corpus, recipe, corpus.sized_by or by
        self.unfitted = recipe  # as the user gave it
        self.sources = list(range(len(corpus.sources))) if source is None else [source]
        self.first_rows = offsets_of(corpus.rows)
        densities = {n: choices.density(corpus.choice(n), corpus.infos(n)) for n in self.sources}
        infos = corpus.infos(source)
        self.window = window or windows.default_window(infos, min(densities.values()))
        if isinstance(recipe, Rows):  # whole batches, so that only the last can be short
            self.window = max(self.window // recipe.size, 1) * recipe.size
        #: For each source with a choice of rows, the number of its first piece, and its pieces.
        self._chosen: dict[int, tuple[int, ChosenPieces]] = {}
        if any(map(corpus.choice, self.sources)):
            parts: list[Pieces] = []
            for n in self.sources:
                own = Pieces.of(corpus.infos(n), int(self.window / densities[n]), bool(self.by))
                if choice := corpus.choice(n):
                    self._chosen[n] = sum(map(len, parts)), ChosenPieces(choice, own, self.window)
                parts.append(self._chosen[n][1].pieces if choice else own)
            self.pieces = Pieces.joined(parts)
        else:
            self.pieces = Pieces.of(infos, self.window, bool(self.by))
        #: Of each piece, or None where every pass draws other rows.
        self.histograms: list[Histogram | None] = []
        self.shares: list[int] = []
        if source is None and (mix := corpus.mix):
            weights = [weight for _, weight in mix.sources]
            weighted = sum(corpus.pass_rows(n) for n in self.sources if weights[n])
            self.shares = windows.quotas(weights, mix.rows or weighted)

    @classmethod
    def take(
        cls,
        corpus: Corpus,
        recipe: Recipe,
        by: tuple[str, ...],
        window: int | None,
        workers: Tasks,
        source: int | None = None,
    ) -> "LengthScan":
        describe_all(corpus, len(by) == 1, workers)
        with collector_paused():
            scan = cls(corpus, recipe, by, window, source)
            if len(by) == 1:
                unpack_small((info and info.lengths for info in corpus.infos(source)), by[0])
        if scan.by:
            scan._fit(workers)
        return scan

    @property
    def redraws(self) -> bool:
        """Whether a piece has other rows in each pass."""
        return any(isinstance(own.choice, Draws) for _, own in self._chosen.values())

    def layout(self, epoch: int, seed: int | None) -> Layout | MixedLayout:
        sources = self.corpus.sources
        if self.shares:
            return MixedLayout(self.pieces, sources, self.shares, self.window, epoch, seed)
        seed = None if seed is None else derive_seed(seed, epoch, "layout")
        shards = sources[self.sources[0]]
        return windows.single(self.pieces, shards, self.window, not self.by, seed, epoch)

    def counts(self, layout: Layout | MixedLayout, workers: Tasks) -> Counts:
        """The batches of each window, from histograms of lengths alone."""
        recipe = self.recipe
        if self.by and self.redraws:
            parts = (self.span_histograms(layout.window(w), workers) for w in range(len(layout)))
            counts = [recipe._count(*self.joined(part)) for part in parts]
        elif self.by:
            spans, repeats = layout.distinct()
            found, bounds = self.span_histograms(spans, workers), spans.bounds.tolist()
            for place in np.flatnonzero(repeats > 1).tolist():
                found[place] = found[place][0], found[place][1] * repeats[place]
            counts = [recipe._count(*self.joined(found[a:b])) for a, b in pairwise(bounds)]
        else:
            rows, table = layout.sizes.tolist(), np.empty((1, 0), np.int64)
            known = {count: recipe._count(table, np.array([count])) for count in set(rows)}
            counts = [known[count] for count in rows]
        batches, dropped = np.array(counts, np.int64).T
        return Counts(batches, int(dropped.sum()) if recipe._drops_rows else 0)

    def share_by_tokens(self, source: Callable[[int], "ScannedSource"]) -> None:
        """Set the rows that each source of the mix has in an epoch from its rows' mean length."""
        assert self.corpus.mix
        weights = [
            w and w / source(n).mean_length() for n, (_, w) in enumerate(self.corpus.mix.sources)
        ]
        self.shares = windows.quotas(weights, sum(self.shares))

    def ranges(self, layout: Layout, places: Ints | None = None) -> Iterator[Range]:
        """The stored rows of a layout's spans, or of those at `places`."""
        places = np.arange(len(layout.piece)) if places is None else places
        pieces, own = self.pieces, layout.piece[places]
        spans = (places, own, pieces.shard[own], pieces.block[own], pieces.part[own])
        spans += (layout.start[places], layout.stop[places], layout.turn[places])  # type: ignore[assignment]
        for place, piece, shard, block, part, start, stop, turn in zip(
            *(column.tolist() for column in spans), strict=True
        ):
            if found := self._chosen and self._chosen.get(self.corpus.source_of(shard)):
                for stored, picks in found[1].rows(piece - found[0], start, stop, turn):
                    yield _picked(place, found[1].stored, stored, picks)
            else:
                yield Range(place, shard, block, tuple(part), start, stop)

    def sizes(self, rows: Range) -> Ints | None:
        """The lengths of those rows, if they were worked out when the loader was made."""
        if not self.corpus.sized_by:
            return None
        first = self.first_rows[rows.shard]
        return _taken(self.corpus.sizes[first + rows.start : first + rows.stop], rows.picks)

    def lengths(self, layout: Layout, workers: Tasks) -> Ints:
        """The lengths of all rows of a layout, in its order."""
        ranges = list(self.ranges(layout))
        return np.concatenate(self._measure(ranges, len(ranges), workers, raw=True), dtype=np.int64)

    def span_histograms(self, layout: Layout, workers: Tasks) -> list[Histogram]:
        """A mix cuts pieces anywhere, so parts of pieces are scanned as they come up."""
        piece = layout.piece
        found: list[Any] = [self.histograms[number] for number in piece.tolist()]
        cut = layout.stop - layout.start != (self.pieces.stop - self.pieces.start)[piece]
        wanted = np.flatnonzero(cut | np.array([own is None for own in found], bool))
        wanted = wanted[np.argsort(piece[wanted], kind="stable")]
        places: list[int] = []
        ranges = (places.append(rows.place) or rows for rows in self.ranges(layout, wanted))  # type: ignore[func-returns-value]
        measured = zip(self._measure(ranges, len(wanted), workers), places, strict=True)
        for place, group in groupby(measured, lambda pair: pair[1]):
            lengths, counts = self.joined([own for own, _ in group])
            found[place] = lengths.reshape(-1), counts
        return found

    def range_histograms(self, ranges: Sequence[Range], layout: Layout, workers: Tasks) -> Any:
        """The same for the `ranges` of a layout. Only a drawn span can have several."""
        if self.redraws:
            return self._measure(ranges, len(ranges), workers)
        return self.span_histograms(layout, workers)

    def joined(self, histograms: Sequence[Histogram]) -> tuple[Ints, Ints]:
        lengths = np.concatenate([lengths for lengths, _ in histograms])
        return lengths.reshape(-1, len(self.by)), np.concatenate([c for _, c in histograms])

    def _measure(
        self, ranges: Iterable[Range], about: int, workers: Tasks, raw: bool = False
    ) -> list[Any]:
        """The histogram of each of `about` that many ranges, or with `raw` its lengths."""
        shards, options = self.corpus.shards, replace(self.corpus.options, fields=self.by)
        lenient = self.corpus.skip and workers.alone
        found: list[Any] = []

        def missing() -> Iterator[Range]:
            for rows in ranges:
                found.append(self._known(rows, options, raw))
                if found[-1] is None:
                    yield rows._replace(place=len(found) - 1)

        def start(chunk: list[tuple[Shard, list[Range]]]) -> Future[dict[int, Any]]:
            name = label([shard for shard, _ in chunk])
            return workers.submit(guarded_task, _scan, chunk, options, lenient, raw, label=name)

        groups = groupby(missing(), lambda rows: (rows.shard, rows.block))
        blocks = ((shards[shard].light(), list(group)) for (shard, _), group in groups)
        size = min(task_size(about, workers), _CHOSEN_BLOCKS_A_TASK if self._chosen else about)
        for scanned in workers.map(start, iter(lambda: list(islice(blocks, size or 1)), [])):
            for place, value in scanned.items():
                found[place] = value
        return found

    def _known(self, rows: Range, options: ReadOptions, raw: bool) -> Any:
        """What `_measure` gives, if that needs no worker."""
        shard, lengths = self.corpus.shards[rows.shard], self.sizes(rows)
        if lengths is None and shard.in_memory:
            read = guard.guarded(_lengths, shard, rows.start, rows.stop, [rows], options)
            lengths = _taken(read, rows.picks)
        if lengths is not None:
            return _measured(lengths.astype(np.int64), raw)
        assert shard.info
        whole = rows.picks is None and rows.stop - rows.start == shard.info.blocks[rows.block]
        listed = whole and not raw and len(self.by) == 1 and shard.info.lengths.get(self.by[0])
        return listed[rows.block] if listed else None

    def _possible(self, source: int) -> Iterator[Range]:
        """All rows that a pass over the source may take: piece by piece, unless they are drawn."""
        if (chosen := self._chosen.get(source)) and isinstance(chosen[1].choice, Draws):
            for piece, edges in enumerate(pairwise(chosen[1].edges.tolist())):
                if len(picks := np.flatnonzero(chosen[1].choice.most(*edges))):
                    yield _picked(0, chosen[1].stored, piece, picks)
        else:
            pieces = self.pieces.order(self.corpus.sources[source], None)
            spans = pieces, self.pieces.start[pieces], self.pieces.stop[pieces]
            yield from self.ranges(
                Layout(*spans, 0 * pieces, np.array([0, len(pieces)]), 0 * pieces)
            )

    def _fit(self, workers: Tasks) -> None:
        """Choose the recipe's buckets, and find a row that is too long now, not weeks from now."""
        used: dict[int, list[Histogram]] = {}
        for source in self.sources:
            pieces = len(self.pieces.order(self.corpus.sources[source], None))
            found = self._measure(self._possible(source), pieces, workers)
            drawn = isinstance(self.corpus.choice(source), Draws)
            self.histograms += [None] * pieces if drawn else found
            if not self.shares or self.shares[source]:
                used[source] = found
        lengths, counts = histogram(*self.joined([h for found in used.values() for h in found]))
        self.possible = lengths, counts
        self.recipe = recipe = self.recipe._fitted(lengths, counts)
        over = recipe._exceeds(lengths)
        if recipe.too_long == "error" and not self.corpus.skip and over is not None and over.any():
            for source, found in used.items():
                for rows, own in zip(self._possible(source), found, strict=True):
                    if np.any(recipe._exceeds(self.joined([own])[0])):
                        self._refuse_long(rows, workers)

    def _refuse_long(self, rows: Range, workers: Tasks) -> None:
        lengths = np.zeros((rows.stop - rows.start, len(self.by)), np.int64)
        (own,) = self._measure([rows], 1, workers, raw=True)
        lengths[slice(None) if rows.picks is None else rows.picks] = own
        try:
            self.recipe._refuse_long(lengths, self.by, rows.start)
        except DataError as error:
            raise DataError(f"{self.corpus.shards[rows.shard].path}: {error}") from None


class ScannedSource:
    """One source on its own, as the lanes of `plan.steps` see it."""

    def __init__(self, name: str, scan: LengthScan, workers: Tasks) -> None:
        self.name, self.scan, self._workers = name, scan, workers
        self.pieces, self.window, self.resampled = scan.pieces, scan.window, scan.redraws

    @property
    def possible(self) -> Histogram:
        return self.scan.possible

    @cached_property
    def histograms(self) -> Sequence[Histogram]:
        found = self.scan.span_histograms(
            self._whole(np.arange(len(self.pieces)), 0), self._workers
        )
        return [(lengths.reshape(-1, len(self.scan.by)), counts) for lengths, counts in found]

    def lengths(self, piece: int, turn: int) -> Ints:
        return self.scan.lengths(self._whole(np.array([piece]), turn), self._workers)

    def mean_length(self) -> float:
        division = Division(self, self.scan.unfitted, 1, False)
        if not division.items.any():
            raise ConfigError(
                f'source {self.name!r} has no tokens, so unit="tokens" cannot give it a share; '
                "set its weight to 0"
            )
        return int(division.items.sum()) / division.rows

    def _whole(self, pieces: Ints, turn: int) -> Layout:
        rows = self.pieces.start[pieces], self.pieces.stop[pieces]
        return Spans(pieces, *rows, np.full(len(pieces), turn)).layout


def describe_all(corpus: Corpus, lengths: bool, workers: Tasks) -> None:
    """Have the workers read the headers that have not been read yet."""

    def start(numbers: list[int]) -> Future[list[Shard | DataError]]:
        shards = [corpus.shards[number] for number in numbers]
        arguments = describe_shards, shards, corpus.options, lengths
        return workers.submit(guarded_task, *arguments, label=label(shards))

    size = task_size(len(unknown := corpus.unknown), workers)
    chunks = (unknown[first : first + size] for first in range(0, len(unknown), size))
    outcomes = chain.from_iterable(workers.map(start, chunks))
    for number, outcome in zip(unknown, outcomes, strict=True):
        corpus.learn(number, outcome)


def guarded_task(context: object, read: Callable[..., T], *args: Any) -> T:
    return guard.guarded(read, context, *args)


def label(shards: Sequence[Shard]) -> str:
    """What errors call a task on these shards."""
    paths = list(dict.fromkeys(shard.path for shard in shards))
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8:,} more" if len(paths) > 8 else "")


def task_size(shards: int, workers: Tasks) -> int:
    """How many of these shards one task takes."""
    return min(max(shards // (4 * workers.depth + 4), 1), _SHARDS_A_TASK)


def _picked(place: int, stored: Pieces, piece: int, picks: Ints) -> Range:
    shard, block, start, stop = (
        int(column[piece]) for column in (stored.shard, stored.block, stored.start, stored.stop)
    )
    return Range(place, shard, block, tuple(stored.part[piece].tolist()), start, stop, picks)


def _taken(lengths: Ints, picks: Ints | None) -> Ints:
    return lengths if picks is None else lengths.take(picks, axis=0)


def _measured(lengths: Ints, raw: bool) -> Ints | Histogram:
    if raw:
        return lengths
    distinct, counts = histogram(lengths)
    return distinct.reshape(-1), counts


def _lengths(
    shard: Shard, start: int, stop: int, ranges: list[Range], options: ReadOptions
) -> Ints:
    if ranges[0].picks is not None:
        taken = np.zeros(stop - start, bool)
        for rows in ranges:
            taken[rows.start - start :][rows.picks] = True
        options = replace(options, taken=(start, taken))
    columns = shard.read(start, stop, options)
    return np.stack([columns[name].lengths() for name in options.fields or ()], axis=1)


def _scan(
    context: object,
    blocks: list[tuple[Shard, list[Range]]],
    options: ReadOptions,
    lenient: bool,
    raw: bool,
) -> dict[int, Any]:
    found = {}
    for shard, ranges in blocks:
        first, last = min(rows.start for rows in ranges), max(rows.stop for rows in ranges)
        try:
            lengths = _lengths(shard, first, last, ranges, options)
        except DataError as error:
            if not skippable(error, lenient):
                raise
            # It is reported, and its rows left out, when its window is opened.
            lengths = np.zeros((last - first, len(options.fields or ())), np.int64)
        for rows in ranges:
            own = lengths[rows.start - first : rows.stop - first]
            found[rows.place] = _measured(_taken(own, rows.picks), raw)
    return found
