"""The lengths of rows, from which batches are counted before any window is read.

Lengths come from the manifest where it has them, else from a scan."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, groupby, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.kernel import kernel
from shardloader.errors import ConfigError, DataError
from shardloader.execution.task import Future
from shardloader.formats.info import ReadOptions, collector_paused
from shardloader.formats.row_lengths import saved_lengths
from shardloader.memory.mapping import guarded
from shardloader.ordering import distinct, histogram, narrowed
from shardloader.plan.choices import Draws
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.schedule import Counts
from shardloader.plan.steps.chain import LaneDivision
from shardloader.plan.windows import GROUPED, SCATTERED, Layout, MixedLayout
from shardloader.sources.cut_corpus import CutCorpus, Range, StoredRanges
from shardloader.sources.problems import Problem, skippable
from shardloader.sources.shard import FileShard, Shard, Tasks, guarded_task, label, task_size
from shardloader.wording import counted

# Flat lengths (one value for each field in `by`, line after line), and each line's count.
Histogram = tuple[Ints, Ints]
# The chosen rows of this many blocks are listed at once for one task.
_CHOSEN_BLOCKS_A_TASK = 16
_COUNTED_AT_ONCE = 1 << 18


class LengthScan:
    """The lengths that a recipe goes by, of the rows of some pieces. It is taken once, and kept."""

    #: Once it is taken, the histogram of all rows that a pass may have.
    possible: tuple[Ints, Ints]

    def __init__(self, cut: CutCorpus, recipe: Recipe, by: tuple[str, ...]) -> None:
        self.cut, self.corpus, self.by = cut, cut.corpus, cut.corpus.sized_by or by
        self.recipe = self.unfitted = recipe  # The second stays as the user gave it.
        #: Of each piece. It is None where `tables` has the lengths.
        self.histograms: list[Histogram | None] = []
        #: The lengths of all stored rows of each source that `_needs_table`.
        self.tables: dict[int, NDArray[Any]] = {}
        #: The error of each shard whose lengths could not be found, so that they count as 0.
        self.unmeasured: dict[int, str] = {}
        self._kept: dict[int, list[NDArray[Any]] | None] = {}

    @property
    def lost(self) -> dict[int, str]:
        """The `unmeasured` shards in `tables`. They stay skipped even if they are put back."""
        unmeasured = list(self.unmeasured.items())
        return {n: error for n, error in unmeasured if self.corpus.source_of(n) in self.tables}

    def take(self, workers: Tasks) -> None:
        """Choose the recipe's buckets, and find a row that is too long now, not weeks from now."""
        if not self.by:
            return
        used: dict[int, list[Histogram]] = {}
        counts = np.diff(self.cut.first_pieces).tolist()
        for source, pieces in zip(self.cut.sources, counts, strict=True):
            if self._needs_table(source):
                self.tables[source] = self._tabulate(source, workers)
            if source in self.tables and not self.corpus.choice(source):
                starts = range(0, len(table := self.tables[source]), _COUNTED_AT_ONCE)
                found = [_histogram(table[start:][:_COUNTED_AT_ONCE]) for start in starts]
            else:
                found = self._measure(self._possible(source), pieces, workers)
            self.histograms += [None] * pieces if source in self.tables else found
            if not self.cut.shares or self.cut.shares[source]:
                used[source] = found
        self.possible = histogram(*self.joined([h for found in used.values() for h in found]))
        self.recipe = recipe = self.recipe._fitted(*self.possible)
        refuses = recipe.too_long == "error" and not self.corpus.skip
        if refuses and np.any(recipe._exceeds(self.possible[0])):
            for source, found in used.items():
                if source in self.tables:
                    found = self._measure(self._possible(source), len(found), workers)
                for rows, own in zip(self._possible(source), found, strict=True):
                    if np.any(recipe._exceeds(self.joined([own])[0])):
                        self._refuse_long(rows, workers)

    def counts(self, layout: Layout | MixedLayout, workers: Tasks) -> Counts:
        """The batches of each window, from histograms of lengths alone."""
        recipe = self.recipe
        if self.by:
            # A piece whose rows are drawn anew is not the same in each pass of a mix.
            parts = map(layout.window, range(len(layout))) if self.cut.redraws else [layout]
            each = (self._histograms(*part.distinct(), workers) for part in parts)
            counts = [recipe._count(*found) for found in chain.from_iterable(each)]
        else:
            rows, table = layout.sizes.tolist(), np.empty((1, 0), np.int64)
            known = {count: recipe._count(table, np.array([count])) for count in set(rows)}
            counts = [known[count] for count in rows]
        batches, dropped = np.array(counts, np.int64).T
        problems = self._taken_for_empty(layout, workers) if recipe._splits_rows else []
        not_skipped = int(dropped.sum()) - sum(problem.rows for problem in problems)
        if long := int((layout.sizes - dropped)[batches == 0].sum()):
            problems.append(Problem(f"{counted(long, 'row')}: too long for {recipe!r}", long))
        return Counts(batches, not_skipped, tuple(problems))

    def _taken_for_empty(self, layout: Layout | MixedLayout, workers: Tasks) -> list[Problem]:
        """The rows of `unmeasured` shards that a recipe drops because their lengths count as 0."""
        shards, rows = list(self.unmeasured), Counter[int]()
        for window in map(layout.window, range(len(layout)) if shards else ()):
            places = np.flatnonzero(np.isin(self.cut.pieces.shard[window.piece], shards))
            if places.size:
                ranges = self.cut.stored(window, places)
                lengths = self.expected(window, workers, places)
                rows.update(np.repeat(ranges.shard, ranges.counts)[lengths[:, 0] == 0].tolist())
        paths = {n: self.corpus.shards[n].path for n in shards if rows[n]}
        return [Problem(self.unmeasured[n], rows[n], path) for n, path in paths.items()]

    def sizes(self, ranges: StoredRanges) -> Ints | None:
        """The lengths of those rows, if they were worked out when the loader was made."""
        if not self.corpus.sized_by:
            return None
        rows = ranges.rows(self.cut.first_rows[ranges.shard])
        return self.corpus.sizes.take(rows, axis=0).astype(np.int64, copy=False)

    def lengths(self, layout: Layout, workers: Tasks, places: Ints | None = None) -> Ints:
        """The lengths of the rows of a layout's fragments, or of those at `places`."""
        found = []
        for source, _, own in self.cut.by_source(layout, places):
            ranges = self.cut.stored(layout, own)
            if source in self.tables:
                rows = ranges.rows(self._shifts(source, ranges))
                found.append(self.tables[source].take(rows, axis=0))
            else:
                found += self._measure(ranges.each(), len(ranges.place), workers, raw=True)
        return np.concatenate(found, dtype=np.int64)

    def expected(self, layout: Layout, workers: Tasks, places: Ints | None = None) -> Ints:
        """The same, but where a histogram tells them, a fragment's lengths are in rising order."""
        found = []
        for source, _, own in self.cut.by_source(layout, places):
            if source in self.tables:
                found.append(self.lengths(layout, workers, own))
            else:
                histograms = self._of_fragments(layout, own, workers).values()
                found.append(np.repeat(*self.joined([*histograms]), axis=0))
        return np.concatenate(found)

    def for_lost(
        self, layout: Layout, paths: Set[str], tokens: str | None, workers: Tasks
    ) -> tuple[Ints, set[str]]:
        """The lengths to plan a window with, in `by` or else in `tokens`, if the shards at `paths`
        cannot be read. Their saved lengths keep every batch. Others are guessed, which keeps only
        the number of batches, so the names of those shards come second."""
        ranges, shards = self.cut.stored(layout), self.corpus.shards
        lengths = np.zeros((ranges.counts.sum(), 1), np.int64)
        lengths = lengths if tokens else self.expected(layout, workers)
        lost = {n for n in ranges.shard.tolist() if shards[n].path in paths} - {*self.unmeasured}
        saved = self._saved_of_lost(lost, (tokens,) if tokens else self.by)
        for rows, first in zip(ranges.each(), offsets_of(ranges.counts), strict=False):
            if rows.shard in saved:
                own = _rows_of(saved[rows.shard], rows)
                lengths[first : first + len(own)] = own
        exact = {n for n in lost if not tokens and self.corpus.source_of(n) in self.tables}
        return lengths, {shards[n].name for n in lost - exact - saved.keys()}

    def _of_fragments(self, layout: Layout, places: Ints, workers: Tasks) -> dict[int, Histogram]:
        """By place. A mix cuts pieces anywhere, so parts of pieces are scanned as they come up."""
        found: Any = {at: self.histograms[layout.piece[at]] for at in places.tolist()}
        rows = layout.stop[places] - layout.start[places]
        cut = places[rows != self.cut.pieces.rows[layout.piece[places]]]
        cut = cut[np.argsort(layout.piece[cut], kind="stable")]
        measured = self._measure(self.cut.ranges(layout, cut), len(cut), workers)
        return {**found, **dict(zip(cut.tolist(), measured, strict=True))}

    def _histograms(
        self, fragments: Layout, repeats: Ints, workers: Tasks
    ) -> Iterator[tuple[Ints, Ints]]:
        """Of each window, which has each of its fragments `repeats` times."""
        has_table = np.isin(self.cut.sources, list(self.tables))
        tabulated = has_table[self.cut.source_places(fragments.piece)]
        found = self._of_fragments(fragments, np.flatnonzero(~tabulated), workers)
        for start, stop in pairwise(fragments.bounds.tolist()):
            places, in_table = np.arange(start, stop), tabulated[start:stop]
            own = [(found[at][0], found[at][1] * repeats[at]) for at in places[~in_table].tolist()]
            for times in distinct(repeats[places[in_table]]).tolist():
                alike = places[in_table & (repeats[start:stop] == times)]
                own += [(lines, counts * times) for lines, counts in self.counted(fragments, alike)]
            yield self.joined(own)

    def counted(self, layout: Layout, places: Ints | None) -> Iterator[Histogram]:
        """Histograms that together are of those fragments, whose sources have `tables`."""
        for source, _, own in self.cut.by_source(layout, places):
            table, ranges = self.tables[source], self.cut.stored(layout, own)
            shifts = self._shifts(source, ranges)
            if table.shape[1] > 1 or table.dtype not in (np.uint8, np.uint16):
                yield _histogram(table.take(ranges.rows(shifts), axis=0))
                continue
            bounds = np.stack([ranges.start + shifts, ranges.stop + shifts], axis=1)
            if ranges.picks is not None:
                table, bounds = table.take(ranges.rows(shifts)), np.array([0, len(ranges.picks)])
            totals = np.zeros(1 << 8 * table.itemsize, np.int64)
            kernel.count(np.ascontiguousarray(table), bounds, totals)
            yield (lengths := np.flatnonzero(totals > 0)), totals[lengths]

    def _shifts(self, source: int, ranges: StoredRanges) -> Ints:
        """The line of the source's table at which each range's shard begins."""
        first_rows = self.cut.first_rows
        return np.asarray(first_rows[ranges.shard] - first_rows[self.corpus.sources[source].start])

    def known_histograms(self) -> list[Histogram]:
        """Together they are of all rows whose lengths are known."""
        if self.tables:
            return [(self.possible[0].reshape(-1), self.possible[1])]
        return [own for own in self.histograms if own]

    def joined(self, histograms: Sequence[Histogram]) -> tuple[Ints, Ints]:
        lengths = np.concatenate([lengths for lengths, _ in histograms])
        return lengths.reshape(-1, len(self.by)), np.concatenate([c for _, c in histograms])

    def _measure(
        self, ranges: Iterable[Range], about: int, workers: Tasks, raw: bool = False
    ) -> list[Any]:
        """The histogram of each of `about` that many ranges, or with `raw` its lengths."""
        shards, skip = self.corpus.shards, self.corpus.skip
        options = replace(self.corpus.options, fields=self.by, bad_rows=[] if skip else None)
        found: list[Any] = []
        failed: list[tuple[Range, DataError]] = []

        def missing() -> Iterator[Range]:
            for rows in ranges:
                found.append(self._known(rows, options, raw))
                if found[-1] is None:
                    yield rows._replace(place=len(found) - 1)

        def start(chunk: list[tuple[Shard, list[Range]]]) -> Future[Any]:
            name = label([shard for shard, _ in chunk])
            return workers.submit(guarded_task, _scan, chunk, options, skip, raw, label=name)

        groups = groupby(missing(), lambda rows: (rows.shard, rows.block))
        blocks = ((shards[shard].light(), list(group)) for (shard, _), group in groups)
        size = min(task_size(about, workers), _CHOSEN_BLOCKS_A_TASK if self.cut.chosen else about)
        chunks = iter(lambda: list(islice(blocks, size or 1)), [])
        for scanned, errors in workers.map(start, chunks):
            for place, value in scanned.items():
                found[place] = value
            failed += errors
        saved = self._saved_of_lost({rows.shard for rows, _ in failed}, self.by)
        for rows, error in failed:
            if rows.shard not in saved:
                self._do_without(rows.shard, error, workers)
            fields = saved.get(rows.shard) or [np.broadcast_to(0, rows.stop)] * len(self.by)
            found[rows.place] = _measured(_rows_of(fields, rows), raw)
        return found

    def _do_without(self, shard: int, error: DataError, workers: Tasks) -> None:
        """Another rank may have been able to read those lengths, and would count other batches."""
        if not workers.alone:
            error.add_note(
                "Ranks count their batches from the lengths of all rows, so they can skip a shard "
                "only if those are saved. Repair or delete the file, and then run `shardloader "
                "index` on the folder."
            )
            raise error
        self.unmeasured[shard] = str(error)

    def _saved_of_lost(self, numbers: set[int], by: Sequence[str]) -> dict[int, list[NDArray[Any]]]:
        """As `_saved`. They are kept, since every window that has such a shard asks again."""
        if new := numbers - self._kept.keys():
            self._kept.update(dict.fromkeys(new) | self._saved(new, by))
        return {number: own for number in numbers if (own := self._kept[number])}

    @collector_paused()
    def _saved(self, numbers: Iterable[int], by: Sequence[str]) -> dict[int, list[NDArray[Any]]]:
        """The lengths in each field of `by`, for those shards that have them beside a manifest."""
        shards = {number: self.corpus.shards[number] for number in numbers}
        listed = {
            n: (s.path, s.info) for n, s in shards.items() if isinstance(s, FileShard) and s.info
        }
        saved = zip(listed, *(saved_lengths([*listed.values()], name) for name in by), strict=True)
        return {n: fields for n, *fields in saved if all(own is not None for own in fields)}

    def _known(self, rows: Range, options: ReadOptions, raw: bool) -> Any:
        """What `_measure` gives, if that needs no worker."""
        corpus, first = self.corpus, self.cut.first_rows[rows.shard]
        shard, source = corpus.shards[rows.shard], corpus.source_of(rows.shard)
        assert shard.info
        if corpus.sized_by:
            lengths = corpus.sizes[first:][rows.start : rows.stop]
        elif source in self.tables:
            first -= self.cut.first_rows[corpus.sources[source].start]
            lengths = self.tables[source][first:][rows.start : rows.stop]
        elif shard.in_memory:
            lengths = guarded(_lengths, shard, rows.start, rows.stop, [rows], options)
        else:
            whole = rows.picks is None and rows.stop - rows.start == shard.info.blocks[rows.block]
            listed = whole and not raw and len(self.by) == 1 and shard.info.lengths.get(self.by[0])
            return listed[rows.block] if listed else None
        return _measured(_taken(lengths, rows.picks), raw)

    def _needs_table(self, source: int) -> bool:
        """Whether its pieces are too many for histograms, or have other rows in each pass."""
        return self.cut.order[source] == SCATTERED or isinstance(self.corpus.choice(source), Draws)

    def _possible(self, source: int) -> Iterator[Range]:
        """All rows that a pass over the source may take. Where pieces have histograms, a range is
        a piece, and otherwise a block."""
        corpus, choice, first = self.corpus, self.corpus.choice(source), 0
        if not self._needs_table(source):
            pieces = self.cut.pieces.order(corpus.sources[source], None)
            yield from self.cut.ranges(self.cut.pieces.whole(pieces), np.arange(len(pieces)))
            return
        for shard in corpus.sources[source]:
            info = corpus.shards[shard].info
            edges = accumulate(info.blocks if info else (), initial=0)
            for block, (start, stop) in enumerate(pairwise(edges)):
                picks = np.flatnonzero(choice.most(first + start, first + stop)) if choice else None
                if picks is None or len(picks):
                    yield Range(0, shard, block, start, stop, picks)
            first += info.rows if info else 0

    def _tabulate(self, source: int, workers: Tasks) -> NDArray[Any]:
        """From the file beside a manifest, as far as that has them, and else from the shards."""
        corpus, numbers = self.corpus, self.corpus.sources[source]
        first, last = self.cut.first_rows[[numbers.start, numbers.stop]]
        if corpus.sized_by:
            return corpus.sizes[first:last]
        known = self._saved(numbers, self.by)
        if known and len(known) == len(numbers):
            return np.stack([*map(np.concatenate, zip(*known.values(), strict=True))], axis=1)
        unknown = [rows for rows in self._possible(source) if rows.shard not in known]
        read = self._measure(unknown, len(unknown), workers, raw=True)
        dtypes = {own.dtype for own in chain(read, *known.values())}
        table = np.zeros((last - first, len(self.by)), np.result_type(np.uint8, *dtypes))
        for number, fields in known.items():
            for place, own in enumerate(fields):
                table[self.cut.first_rows[number] - first :][: len(own), place] = own
        for rows, own in zip(unknown, read, strict=True):
            stored = table[self.cut.first_rows[rows.shard] - first :][rows.start : rows.stop]
            stored[slice(None) if rows.picks is None else rows.picks] = own
        return table

    def _refuse_long(self, rows: Range, workers: Tasks) -> None:
        lengths = np.zeros((rows.stop - rows.start, len(self.by)), np.int64)
        (own,) = self._measure([rows], 1, workers, raw=True)
        lengths[slice(None) if rows.picks is None else rows.picks] = own
        try:
            self.recipe._refuse_long(lengths, self.by, rows.start)
        except DataError as error:
            raise DataError(f"{self.corpus.shards[rows.shard].path}: {error}") from None


def _taken(lengths: Ints, picks: Ints | None) -> Ints:
    return lengths if picks is None else lengths.take(picks, axis=0)


def _rows_of(fields: Sequence[NDArray[Any]], rows: Range) -> Ints:
    """The table of a range's rows, given the lengths of its shard's rows in each field."""
    return _taken(np.stack([own[rows.start : rows.stop] for own in fields], axis=1), rows.picks)


def _measured(lengths: Ints, raw: bool) -> Ints | Histogram:
    return narrowed(lengths) if raw else _histogram(lengths)


def _histogram(lengths: Ints) -> Histogram:
    lines, counts = histogram(lengths.astype(np.int64, copy=False))
    return lines.reshape(-1), counts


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
    skip: bool,
    raw: bool,
) -> tuple[dict[int, Any], list[tuple[Range, DataError]]]:
    """What is found by the place of each range, and with `skip` the ranges that cannot be read."""
    found, failed = {}, []
    for shard, ranges in blocks:
        first, last = min(rows.start for rows in ranges), max(rows.stop for rows in ranges)
        try:
            lengths = _lengths(shard, first, last, ranges, options)
        except DataError as error:
            if not skippable(error, skip):
                raise
            failed += [(rows, DataError(str(error))) for rows in ranges]
            continue
        for rows in ranges:
            own = lengths[rows.start - first : rows.stop - first]
            found[rows.place] = _measured(_taken(own, rows.picks), raw)
    return found, failed


class ScannedSource:
    """One source on its own, as the lanes of `plan.steps` see it."""

    def __init__(self, name: str, scan: LengthScan, workers: Tasks) -> None:
        self.name, self.scan, self._workers = name, scan, workers
        cut = scan.cut
        self.pieces, self.window, self.resampled = cut.pieces, cut.window, cut.redraws
        self.interleaved = cut.order[cut.sources[0]] != GROUPED
        self.tabulated = bool(scan.tables)

    @property
    def possible(self) -> Histogram:
        return self.scan.possible

    @cached_property
    def histograms(self) -> Sequence[Histogram]:
        return [self.scan.joined([own]) for own in self.scan.histograms if own]

    def lengths(self, fragments: Layout) -> Ints:
        return self.scan.lengths(fragments, self._workers)

    def counted(self, fragments: Layout) -> Histogram:
        return self.scan.joined([*self.scan.counted(fragments, None)])

    def mean_length(self) -> float:
        division = LaneDivision(self, self.scan.unfitted, 1, False)
        if not division.items.any():
            raise ConfigError(
                f'source {self.name!r} has no tokens, so unit="tokens" cannot give it a share; '
                "set its weight to 0"
            )
        return int(division.items.sum()) / division.rows
