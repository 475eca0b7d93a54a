"""What a loader has done so far."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns.column import Ints
from shardloader.columns.layout import CELLS, CUT_ITEMS, CUT_ROWS, ITEMS, ROWS
from shardloader.execution.gauge import BufferStats, Gauge
from shardloader.execution.task import Future
from shardloader.loader.spec import Options
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.sources.problems import Problem
from shardloader.wording import without_or_skip

_log = logging.getLogger("shardloader")
_MOST_LOGGED = 100
_MOST_UNSUMMED = 64


@dataclass(frozen=True)
class SourceStats:
    """What this rank has had of one source of a named mix. Each adds up over the ranks."""

    rows: int
    """A document that is cut counts where it begins."""
    tokens: int
    """After truncation, and without padding or overlap."""
    passes: float
    """`rows` over those that the source has."""


@dataclass(frozen=True)
class LoaderStats:
    """Totals since the loader was made, over the batches delivered to this rank."""

    batches: int
    rows: int
    seconds: float
    """From the first request for a batch to the latest delivery."""
    wait_seconds: float
    """The part of that time which the training loop spent waiting for batches."""
    padding_share: float
    """Of the ragged fields that `load` padded."""
    kernel_batches: int
    """Batches that were made without Python code running for each row."""
    dropped_rows: int
    """Left out by the recipe in finished epochs, over all ranks."""
    dropped_batches: int
    """Left out by `tail="drop"` in finished epochs, over all ranks."""
    repeated_rows: int
    skipped_rows: int
    skipped_shards: int
    cache_hits: int
    cache_misses: int
    bytes_read: int
    """Loaded by the dataset tier, prefetch included."""
    restarts: int
    memory_bytes: int
    """What prefetched and kept batches hold now, and with processes the decoded shards too."""
    pinning: str
    """One of "off", "framework", "mlock" and "refused" (by the limit on locked memory)."""
    workers: tuple[int, int]
    buffers: tuple[BufferStats, ...]
    executor: str
    """One of "inline", "threads" and "processes"."""
    truncated_rows: int = 0
    """Cut by `too_long="truncate"`, or by an `Audio`'s `max_seconds`."""
    truncated_items: int = 0
    """What those rows lost, in all the fields that the recipe goes by."""
    sources: Mapping[str, SourceStats] = field(default_factory=dict, hash=False)
    """By name, for a named mix. Rows are counted as planned, so skipped ones are among them."""
    unused_tokens: int = 0
    """At the ends of the files of `sl.Tokens`, which fill no row. Each pass leaves out the same."""
    short_series: int = 0
    """Those of `sl.Sliding` that are too short for a row."""

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def batches_per_second(self) -> float:
        return self.batches / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        waiting = self.wait_seconds / self.seconds if self.seconds else 0.0
        lines = {
            "delivered": f"{self.rows:,} rows in {self.batches:,} batches, in {self.seconds:.2f} s",
            "speed": f"{self.rows_per_second:,.0f} rows/s, "
            f"{self.batches_per_second:,.1f} batches/s",
            "waiting": f"{self.wait_seconds:.2f} s ({waiting:.1%})",
            "padding": f"{self.padding_share:.1%}",
            "dropped": f"{self.dropped_rows:,} rows, {self.dropped_batches:,} batches",
            "skipped": f"{self.skipped_rows:,} rows, {self.skipped_shards:,} shards",
            "truncated": f"{self.truncated_rows:,} rows, {self.truncated_items:,} items",
            "repeated": f"{self.repeated_rows:,} rows",
            "cache": f"{self.cache_hits:,} hits, {self.cache_misses:,} misses, "
            f"{self.bytes_read / 2**20:,.1f} MiB read",
            "workers": f"{self.executor}: {self.workers[0]} dataset, {self.workers[1]} batch, "
            f"{self.restarts:,} restarts",
            "memory": f"{self.memory_bytes / 2**20:,.1f} MiB, pinning {self.pinning}",
        }
        if self.unused_tokens:
            lines["unused"] = f"{self.unused_tokens:,} tokens at the ends of files"
        if self.short_series:
            lines["too short"] = f"{self.short_series:,} series"
        table = [f"{name:<10} {text}" for name, text in lines.items()]
        table += [
            f"{'source':<10} {name}: {own.rows:,} rows, {own.tokens:,} tokens, "
            f"{own.passes:,.2f} passes"
            for name, own in self.sources.items()
        ]
        return "\n".join([*table, *(f"{'buffer':<10} {buffer}" for buffer in self.buffers)])


class Delivered(NamedTuple):
    """The first `taken` batches of a run have been delivered, and these rows passed over."""

    batch_stats: Ints
    taken: int
    by_source: SourceCounts | None
    on_kernel: bool
    repeated: bool
    skipped_rows: int
    dropped_rows: int
    dropped_batches: int


class Counters:
    """The running totals. They outlive engines, which are replaced after a fork or a Ctrl-C.

    The window reader writes what the dataset tier has done, and the stream all the rest."""

    def __init__(self) -> None:
        self.cache_hits = self.cache_misses = self.bytes_read = self.restarts = self.problems = 0
        self.skipped_shards: set[str] = set()
        self.started: float | None = None
        self.latest = self.waited = 0.0
        self.lock_refused = False
        self.windows, self.runs = Gauge("windows"), Gauge("runs")
        self.cache, self.arena = Gauge("cache bytes"), Gauge("arena bytes")
        self.observers: list[Callable[[Future[Any]], None]] = []  # each sees every finished task
        self._totals: tuple[Counter[Any], list[Delivered]] = Counter(), []

    def add(self, delivered: Delivered) -> None:
        """Summing many at once costs the training loop far less than one at a time."""
        summed, unsummed = self._totals
        unsummed.append(delivered)
        if len(unsummed) >= _MOST_UNSUMMED:
            self._totals = summed + _summed(unsummed), []

    def waited_since(self, start: float) -> None:
        self.latest = perf_counter()
        self.waited += self.latest - start
        if self.started is None:
            self.started = start

    def log(self, problems: Iterable[Problem]) -> None:
        for message, _, shard in problems:
            if shard in self.skipped_shards:
                continue
            if shard is not None:
                self.skipped_shards.add(shard)
            self.problems += 1
            if self.problems <= _MOST_LOGGED or shard is not None:
                _log.warning("skipped: %s", without_or_skip(message))
            if self.problems == _MOST_LOGGED:
                _log.warning("further skipped rows are only counted, in stats()")

    def stats(
        self, current: Delivered, options: Options, sources: Mapping[str, int]
    ) -> LoaderStats:
        summed, unsummed = self._totals
        totals = summed + _summed([*unsummed, current])
        return LoaderStats(
            batches=totals["batches"],
            rows=totals["rows"],
            seconds=0.0 if self.started is None else self.latest - self.started,
            wait_seconds=self.waited,
            padding_share=1 - totals["items"] / totals["cells"] if totals["cells"] else 0.0,
            kernel_batches=totals["kernel_batches"],
            dropped_rows=totals["dropped_rows"],
            dropped_batches=totals["dropped_batches"],
            repeated_rows=totals["repeated_rows"],
            skipped_rows=totals["skipped_rows"],
            skipped_shards=len(self.skipped_shards),
            cache_hits=self.cache_hits,
            cache_misses=self.cache_misses,
            bytes_read=self.bytes_read,
            restarts=self.restarts,
            memory_bytes=self.arena.size,
            pinning="refused" if self.lock_refused else options.converter.pinning,
            workers=options.fitted_workers,
            buffers=tuple(g.stats() for g in (self.windows, self.runs, self.cache, self.arena)),
            executor=options.executor,
            truncated_rows=totals["truncated_rows"],
            truncated_items=totals["truncated_items"],
            sources={
                name: SourceStats(totals[n, 0], totals[n, 1], totals[n, 0] / max(rows, 1))
                for n, (name, rows) in enumerate(sources.items())
            },
        )


def _summed(delivered: list[Delivered]) -> Counter[Any]:
    """By name, and for a named mix also by (source, 0 for rows or 1 for tokens)."""
    tables, counts, by_source, on_kernel, repeated, *passed_over = zip(*delivered, strict=True)
    tables = tuple(table[:count] for table, count in zip(tables, counts, strict=True))
    sums = np.einsum("ij->j", np.concatenate(tables)).tolist()
    totals: Counter[Any] = Counter()
    if named := [own.run(0, n).lines() for own, n in zip(by_source, counts, strict=True) if own]:
        source, amounts = map(np.concatenate, zip(*named, strict=True))
        cells = np.ndenumerate(np.column_stack([np.bincount(source, own) for own in amounts.T]))
        totals.update({place: int(count) for place, count in cells})
    totals.update(
        **dict(zip(Delivered._fields[5:], map(sum, passed_over), strict=True)),
        batches=sum(counts),
        kernel_batches=sum(compress(counts, on_kernel)),
        repeated_rows=sum(int(table[:, ROWS].sum()) for table in compress(tables, repeated)),
        rows=sums[ROWS],
        items=sums[ITEMS],
        cells=sums[CELLS],
        truncated_rows=sums[CUT_ROWS],
        truncated_items=sums[CUT_ITEMS],
    )
    return totals
