"""Row counts and length histograms: from the manifest where it has them, else by a scan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, TypeVar

import numpy as np

from shardloader.columns import Ints, offsets_of
from shardloader.errors import DataError
from shardloader.execution import Future
from shardloader.formats import ReadOptions
from shardloader.formats.histograms import unpack_small
from shardloader.formats.info import collector_paused
from shardloader.loader.engine.workers import Workers
from shardloader.memory import FileStamp, guard, stamps
from shardloader.plan import windows
from shardloader.plan.recipes import Recipe, Rows
from shardloader.plan.windows import Layout, MixedLayout, Pieces
from shardloader.samplers.ordering import histogram
from shardloader.samplers.randomness import derive_seed
from shardloader.sources.corpus import Corpus, describe_shards
from shardloader.sources.problems import skippable
from shardloader.sources.shard import Shard

T = TypeVar("T")
# Flat lengths (one value for each field in `by`, line after line), and each line's count.
Histogram = tuple[Ints, Ints]
Span = tuple[int, int, int]  # piece, start, stop
_SHARDS_A_TASK = 256


class LengthScan:
    """All that plans are made from. It is taken once, and kept with the job."""

    def __init__(self, corpus: Corpus, recipe: Recipe, by: tuple[str, ...], window: int | None):
        self.corpus, self.recipe, self.by = corpus, recipe, by
        infos = [shard.info for shard in corpus.shards]
        self.window = window or windows.default_window(infos)
        if isinstance(recipe, Rows):  # whole batches, so that only the last can be short
            self.window = max(self.window // recipe.size, 1) * recipe.size
        self.pieces = Pieces.of(infos, self.window, bool(by))
        self.first_rows = offsets_of(corpus.rows)
        self.histograms: list[Histogram] = []  # of each piece
        self.shares: list[int] = []
        if mix := corpus.mix:
            rows = [int(self.first_rows[s.stop] - self.first_rows[s.start]) for s in corpus.sources]
            weights = [weight for _, weight in mix.sources]
            weighted = sum(count for count, weight in zip(rows, weights, strict=True) if weight)
            self.shares = windows.quotas(weights, mix.rows or weighted)

    @classmethod
    def take(
        cls,
        corpus: Corpus,
        recipe: Recipe,
        by: tuple[str, ...],
        window: int | None,
        workers: Workers,
    ) -> "LengthScan":
        describe_all(corpus, len(by) == 1, workers)
        with collector_paused():
            scan = cls(corpus, recipe, by, window)
            if len(by) == 1:
                unpack_small((shard.info and shard.info.lengths for shard in corpus.shards), by[0])
        if by:
            pieces = scan.pieces
            spans = zip(
                range(len(pieces)), pieces.start.tolist(), pieces.stop.tolist(), strict=True
            )
            scan.histograms = scan._measure(list(spans), workers)
            scan._fit(workers)
        return scan

    def layout(self, epoch: int, seed: int | None) -> Layout | MixedLayout:
        sources = self.corpus.sources
        if self.shares:
            return MixedLayout(self.pieces, sources, self.shares, self.window, epoch, seed)
        seed = None if seed is None else derive_seed(seed, epoch, "layout")
        return windows.single(self.pieces, sources[0], self.window, not self.by, seed)

    def span_histograms(self, layout: Layout, workers: Workers) -> list[Histogram]:
        """A mix cuts pieces anywhere, so parts of pieces are scanned as they come up."""
        piece, start, stop = layout.piece, layout.start, layout.stop
        found = [self.histograms[number] for number in piece.tolist()]
        cut = np.flatnonzero(stop - start != (self.pieces.stop - self.pieces.start)[piece]).tolist()
        wanted = [(int(piece[i]), int(start[i]), int(stop[i])) for i in cut]
        for place, measured in zip(cut, (self._measure(wanted, workers)), strict=True):
            found[place] = measured
        return found

    def joined(self, histograms: Sequence[Histogram]) -> tuple[Ints, Ints]:
        lengths = np.concatenate([lengths for lengths, _ in histograms])
        return lengths.reshape(-1, len(self.by)), np.concatenate([c for _, c in histograms])

    def _measure(self, spans: list[Span], workers: Workers) -> list[Histogram]:
        shard_of, block_of = self.pieces.shard.tolist(), self.pieces.block.tolist()
        found: dict[Span, Histogram] = {}
        for span in spans:
            info, block = self.corpus.shards[shard_of[span[0]]].info, block_of[span[0]]
            assert info
            listed = info.lengths.get(self.by[0]) if len(self.by) == 1 else None
            if listed and span[2] - span[1] == info.blocks[block]:
                found[span] = listed[block]
        missing = sorted(set(spans) - found.keys())
        blocks = [
            (self.corpus.shards[shard].light(), list(group))
            for (shard, _), group in groupby(missing, lambda s: (shard_of[s[0]], block_of[s[0]]))
        ]
        options = replace(self.corpus.options, fields=self.by)
        lenient = self.corpus.skip and workers.place.world_size == 1

        def start(chunk: list[tuple[Shard, list[Span]]]) -> Future[dict[Span, Histogram]]:
            name = label([shard for shard, _ in chunk])
            return workers.submit(guarded_task, _scan, chunk, options, lenient, label=name)

        for scanned in workers.map(start, _chunks(blocks, workers)):
            found.update(scanned)
        return [found[span] for span in spans]

    def _fit(self, workers: Workers) -> None:
        """Choose the recipe's buckets, and find a row that is too long now, not weeks from now."""
        used = [s for i, s in enumerate(self.corpus.sources) if not self.shares or self.shares[i]]
        pieces = np.concatenate([self.pieces.order(source, None) for source in used]).tolist()
        lengths, counts = histogram(*self.joined([self.histograms[piece] for piece in pieces]))
        self.recipe = recipe = self.recipe._fitted(lengths, counts)
        over = recipe._exceeds(lengths)
        if recipe.too_long == "error" and not self.corpus.skip and over is not None and over.any():
            for piece in pieces:
                if np.any(recipe._exceeds(self.joined([self.histograms[piece]])[0])):
                    shard = self.corpus.shards[self.pieces.shard[piece]].light()
                    rows = int(self.pieces.start[piece]), int(self.pieces.stop[piece])
                    options = replace(self.corpus.options, fields=self.by)
                    arguments = _refuse_long, shard, *rows, options, recipe
                    workers.submit(guarded_task, *arguments, label=shard.path).result()


def describe_all(corpus: Corpus, lengths: bool, workers: Workers) -> None:
    def start(numbers: list[int]) -> Future[list[Shard | DataError]]:
        shards = [corpus.shards[number] for number in numbers]
        arguments = describe_shards, shards, corpus.options, lengths
        return workers.submit(guarded_task, *arguments, label=label(shards))

    unknown = corpus.unknown
    outcomes = chain.from_iterable(workers.map(start, _chunks(unknown, workers)))
    for number, outcome in zip(unknown, outcomes, strict=True):
        corpus.learn(number, outcome)


def stamp_all(
    files: list[FileStamp], whole: bool, since: int, workers: Workers
) -> Iterator[FileStamp]:
    def start(chunk: list[FileStamp]) -> Future[list[FileStamp]]:
        return workers.submit(_stamp, chunk, whole, since, label=chunk[0].path)

    chunks = (files[at : at + _SHARDS_A_TASK] for at in range(0, len(files), _SHARDS_A_TASK))
    return chain.from_iterable(workers.map(start, chunks))


def _stamp(context: object, *arguments: Any) -> list[FileStamp]:
    return stamps.stamp_files(*arguments)


def guarded_task(context: object, read: Callable[..., T], *args: Any) -> T:
    return guard.guarded(read, context, *args)


def label(shards: Sequence[Shard]) -> str:
    """What errors call a task on these shards."""
    paths = list(dict.fromkeys(shard.path for shard in shards))
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8:,} more" if len(paths) > 8 else "")


def _chunks(items: list[T], workers: Workers) -> Iterator[list[T]]:
    size = min(max(len(items) // (4 * workers.depth + 4), 1), _SHARDS_A_TASK)
    return (items[start : start + size] for start in range(0, len(items), size))


def _lengths(shard: Shard, start: int, stop: int, options: ReadOptions) -> Ints:
    columns = shard.read(start, stop, options)
    return np.stack([columns[name].lengths() for name in options.fields or ()], axis=1)


def _scan(
    context: object, blocks: list[tuple[Shard, list[Span]]], options: ReadOptions, lenient: bool
) -> dict[Span, Histogram]:
    found = {}
    for shard, spans in blocks:
        first, last = spans[0][1], max(stop for _, _, stop in spans)
        try:
            lengths = _lengths(shard, first, last, options)
        except DataError as error:
            if not skippable(error, lenient):
                raise
            # It is reported, and its rows left out, when its window is opened.
            lengths = np.zeros((last - first, len(options.fields or ())), np.int64)
        for span in spans:
            distinct, counts = histogram(lengths[span[1] - first : span[2] - first])
            found[span] = distinct.reshape(-1), counts
    return found


def _refuse_long(
    context: object, shard: Shard, start: int, stop: int, options: ReadOptions, recipe: Recipe
) -> None:
    lengths = _lengths(shard, start, stop, options)
    try:
        recipe._refuse_long(lengths, options.fields or (), start)
    except DataError as error:
        raise DataError(f"{shard.path}: {error}") from None
