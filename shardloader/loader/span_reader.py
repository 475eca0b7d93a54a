"""Turns the stored ranges of a window into the spans that its batches are gathered from."""

import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.parts import Span, cost_of_reading
from shardloader.collate.spans import SpanTable, TakenRows
from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import DataError
from shardloader.formats.storage.content import SMALL_BYTES
from shardloader.loader.cache import MOST_MAPPINGS, BlockCache, FileVersions, PartKey
from shardloader.loader.workers import Workers
from shardloader.memory.mapping import guard_faults
from shardloader.ordering import distinct
from shardloader.plan.windows import SCATTERED, SHARDS_TOGETHER
from shardloader.sources.corpus import Corpus
from shardloader.sources.cut_corpus import StoredRanges
from shardloader.sources.shard import label

# A window that is larger than this, or than the budget, is read as its rows are needed.
_MOST_READ_AHEAD = 1 << 30
# Shards are opened whole only if that copies less than this, and than half of the budget.
_MOST_COPIED = 1 << 30
# Nor if it has to check more offsets than this, which takes about a second.
_MOST_CHECKED = 4 << 30
_TOGETHER = SHARDS_TOGETHER[SCATTERED]
Flags = NDArray[np.bool_]


class LoadedRows(NamedTuple):
    rows: TakenRows
    label: str
    nbytes: int


class _Spans(NamedTuple):
    table: SpanTable
    label: str
    held_bytes: int


class SpanReader:
    """A scattered window has thousands of ranges. So where reading a shard only maps it, each
    shard is one span and stays mapped from window to window. Where it copies, a shard's ranges
    are read together, into one span. Other ranges are read one by one."""

    def __init__(
        self, corpus: Corpus, order: tuple[str, ...], versions: FileVersions, workers: Workers
    ) -> None:
        self._corpus, self._order, self._workers = corpus, order, workers
        self._blocks = BlockCache(corpus, versions, workers)
        self._first_rows = offsets_of(corpus.rows)
        self._rows = np.diff(self._first_rows)
        self._source = np.repeat(np.arange(len(order)), [len(own) for own in corpus.sources])
        sizes = [shard.info.data_bytes if shard.info else 0 for shard in corpus.shards]
        self._row_bytes = np.array(sizes) / np.maximum(self._rows, 1)
        on_disk = [not shard.in_memory for shard in corpus.shards]
        self._on_disk, self._bytes = np.array(on_disk), sum(sizes)
        self._sliceable = np.array([bool(s.info and s.info.sliceable) for s in corpus.shards])
        self._damaged = np.zeros(len(sizes), bool)  # those whose ranges must be read one by one
        self._scattered = np.array([own == SCATTERED for own in order])[self._source]
        self._lock = threading.RLock()
        self._whole: dict[int, bool] = {}  # for each source, whether its shards are opened whole
        # The latest shards that were all opened whole, what waits for them, and the guard's faults.
        self._mapped: tuple[Ints, Callable[[], _Spans], int] | None = None
        # The bytes read through those mappings, and after how many they are made anew.
        self._touched, self._most_touched = 0.0, float(workers.window_budget)

    def read(
        self, ranges: StoredRanges, carry: Hashable, lost: Mapping[int, str]
    ) -> Callable[[], LoadedRows]:
        """Start to read. The result waits. `carry` is as in `BlockCache.read`, and `lost` has the
        errors of shards whose rows are skipped even if they can be read."""
        shard, budget = ranges.shard, self._workers.window_budget
        sizes = self._row_bytes[shard] * (ranges.stop - ranges.start)
        fits = sizes.sum() <= min(budget, _MOST_READ_AHEAD)
        with self._lock:
            together = self._scattered[shard] & ~self._damaged[shard]
            whole = together & self._opened_whole(shard)
            # Large ranges cost little to read one by one, and then mostly stay mapped.
            together &= whole | (self._sliceable[shard] & (fits | (sizes.mean() < SMALL_BYTES)))
            scattered_bytes = float(sizes[whole].sum())
            self._touch(mapped_bytes := float(sizes[whole & self._on_disk[shard]].sum()))
            if whole.all():
                shards, wait = self._map(shard, carry)
                starts = offsets_of(self._rows[shards])[shards.searchsorted(shard)] + ranges.start
            else:
                starts, wait = self._read_parts(ranges, whole, together, fits, carry)

        def loaded() -> LoadedRows:
            try:
                table, name, held = wait()
            except BaseException:
                self._mapped = None
                raise
            if table.has_lost:
                self._mapped = None  # so that the next window tries again
                unread = np.array([own.bundle is None for own in table.spans])
                failed = together & unread[table.span_of(starts)]
                if failed.any():  # A bad row must not cost all the others of its shard.
                    self._damaged[shard[failed]] = True
                    return self.read(ranges, carry, lost)()
            if lost:
                table = table.without({self._corpus.shards[n].path: why for n, why in lost.items()})
            stops, ahead = starts + ranges.stop - ranges.start, bool(fits and mapped_bytes)
            rows = TakenRows(table, starts, stops, ranges.counts, ranges.picks, ahead)
            return LoadedRows(rows, name, held + int(scattered_bytes))

        return loaded

    def _opened_whole(self, shard: Ints) -> Flags:
        source = self._source[shard]
        firsts = np.flatnonzero(np.diff(source, prepend=-1))
        for number, first in zip(source[firsts].tolist(), shard[firsts].tolist(), strict=True):
            if number not in self._whole:
                self._whole[number] = self._order[number] == SCATTERED and self._is_cheap(first)
        return np.array([self._whole.get(number, False) for number in range(len(self._order))])[
            source
        ]

    def _is_cheap(self, shard: int) -> bool:
        """Whether to open whole the shards of this one's source. It does not change the order."""
        rows = self._rows[self._corpus.sources[self._source[shard]]]
        shards = min(int(np.count_nonzero(rows)), _TOGETHER)
        copied, checked, mappings = self._row_bytes[shard], 0.0, 1
        if self._sliceable[shard]:
            with suppress(DataError):  # It is reported when its rows are read.
                copied, checked, mappings = self._blocks.ask(cost_of_reading, shard)
        opened = rows.sum() * shards / np.count_nonzero(rows)
        few_copies = copied * opened <= min(self._workers.window_budget // 2, _MOST_COPIED)
        cheap = (
            few_copies and checked * opened <= _MOST_CHECKED and mappings * shards <= MOST_MAPPINGS
        )
        self._most_touched = max(self._most_touched, 2 * checked * opened * cheap)
        return bool(cheap)

    def _touch(self, nbytes: float) -> None:
        """Count bytes that are read through mappings. Their pages stay in a process for as long
        as the mappings do, so those are made anew before they outgrow the budget."""
        if nbytes and self._touched + nbytes > self._most_touched < self._bytes:
            self._mapped, self._touched = None, 0
            self._blocks.forget_whole()
        self._workers.counters.bytes_read += int(min(nbytes, max(self._bytes - self._touched, 0)))
        self._touched += nbytes

    def _map(self, needed: Ints, carry: Hashable) -> tuple[Ints, Callable[[], _Spans]]:
        shards = distinct(needed)
        if self._mapped and self._mapped[2] == guard_faults():
            known, wait, _ = self._mapped
            if len(both := distinct(known, shards)) == len(known):
                self._workers.counters.cache_hits += len(shards)
                return known, wait
            if len(both) <= max(_TOGETHER, len(shards) * 5 // 4):
                shards = both
        keys: list[PartKey] = [(shard, 0, int(self._rows[shard])) for shard in shards.tolist()]
        wait = self._spans(keys, [np.array([key[1:]]) for key in keys], set(keys), False, carry)
        self._mapped = shards, wait, guard_faults()
        return shards, wait

    def _read_parts(
        self, ranges: StoredRanges, whole: Flags, together: Flags, fits: bool, carry: Hashable
    ) -> tuple[Ints, Callable[[], _Spans]]:
        """A span for each part as it first comes, but one for all that are read `together` from a
        shard. Also returns where each range begins in their table."""
        parts = np.column_stack([ranges.shard, ranges.part])
        parts[whole, 1], parts[whole, 2] = 0, self._rows[ranges.shard[whole]]
        part, first = _numbered(self._first_rows[ranges.shard] + parts[:, 1])
        parts, whole = parts[first], whole[first]
        bounds = np.where(whole[:, None], parts[:, 1:], parts[:, :0:-1])  # of the rows in use
        np.minimum.at(bounds[:, 0], part, ranges.start)
        np.maximum.at(bounds[:, 1], part, ranges.stop)

        span, first = _numbered(np.where(together[first], ~parts[:, 0], np.arange(len(parts))))
        order, starts = np.lexsort((bounds[:, 0], span)), np.empty_like(span)
        starts[order] = offsets_of(np.diff(bounds[order]))[:-1]
        bounds_in_order, cuts = bounds[order], offsets_of(np.bincount(span)).tolist()
        each = [bounds_in_order[start:stop] for start, stop in pairwise(cuts)]
        keys = [
            (shard, *(own.ravel().tolist() if len(own) > 1 else rows))
            for (shard, *rows), own in zip(parts[first].tolist(), each, strict=True)
        ]
        wait = self._spans(keys, each, set(compress(keys, whole[first])), fits, carry)
        return (starts - bounds[:, 0])[part] + ranges.start, wait

    def _spans(
        self,
        keys: list[PartKey],
        used: list[Ints],
        whole: set[PartKey],
        fits: bool,
        carry: Hashable,
    ) -> Callable[[], _Spans]:
        """Start to read parts, of which the spans have the `used` ranges."""
        wait = self._blocks.read(keys, whole, fits, carry)
        # `_mapped` may keep the result. If that held `self`, only the collector could unmap shards.
        shards, first_rows, sources = self._corpus.shards, self._first_rows, self._source

        @cache
        def spans() -> _Spans:
            made, held = [], set()
            for key, ranges, (bundle, place, problem) in zip(keys, used, wait(), strict=True):
                shard, bounds = key[0], ranges.ravel().tolist()
                start = bounds[0]
                span = Span(
                    path=shards[shard].path,
                    rows=sum(bounds[1::2]) - sum(bounds[::2]),
                    first=start,
                    source_row=int(first_rows[shard]) + start,
                    bundle=bundle,
                    place=place,
                    offset=start - key[1],
                    problem=problem,
                    source=int(sources[shard]),
                    ranges=ranges if len(ranges) > 1 else None,
                )
                made.append(span)
                held.add(None if key in whole else bundle)
            nbytes = sum(bundle.summary.nbytes for bundle in held if bundle)
            return _Spans(SpanTable(made), label([shards[key[0]] for key in keys]), nbytes)

        return spans


def _numbered(values: Ints) -> tuple[Ints, Ints]:
    """Number the distinct values as they first come. Returns each one's number, and for each number
    its first place."""
    _, first, number = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[number], np.sort(first)
