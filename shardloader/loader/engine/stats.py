"""What a loader has done so far."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from shardloader.collate.runs import CELLS, ITEMS, ROWS
from shardloader.columns import Ints
from shardloader.execution import BufferStats, Gauge, Task
from shardloader.sources.problems import Problem

_log = logging.getLogger("shardloader")
_MOST_LOGGED = 100
_MOST_UNSUMMED = 64
# The tally of delivered batches; whether the kernel made them; whether they were repeats.
Handed = tuple[Ints, bool, bool]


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
    """Shared memory that cached shards, prefetched runs and kept batches hold now."""
    pinning: str
    """One of "off", "framework", "mlock" and "refused" (by the limit on locked memory)."""
    workers: tuple[int, int]
    buffers: tuple[BufferStats, ...]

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
            "repeated": f"{self.repeated_rows:,} rows",
            "cache": f"{self.cache_hits:,} hits, {self.cache_misses:,} misses, "
            f"{self.bytes_read / 2**20:,.1f} MiB read",
            "workers": f"{self.workers[0]} dataset, {self.workers[1]} batch, "
            f"{self.restarts:,} restarts",
            "memory": f"{self.memory_bytes / 2**20:,.1f} MiB shared, pinning {self.pinning}",
        }
        table = [f"{name:<10} {text}" for name, text in lines.items()]
        return "\n".join([*table, *(f"{'buffer':<10} {buffer}" for buffer in self.buffers)])


class Ledger:
    """The running totals. It outlives engines, which are replaced after a fork or a Ctrl-C."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.skipped_shards: set[str] = set()
        self.started: float | None = None
        self.latest = self.waited = 0.0
        self.lock_refused = False
        self.windows, self.runs = Gauge("windows"), Gauge("runs")
        self.cache, self.arena = Gauge("cache bytes"), Gauge("arena bytes")
        self.observers: list[Callable[[Task[Any]], None]] = []  # each sees every finished task
        self._logged = 0
        self._unsummed: list[Handed] = []

    def add(self, handed: Handed) -> None:
        """Summing many at once costs the training loop far less than one at a time."""
        self._unsummed.append(handed)
        if len(self._unsummed) >= _MOST_UNSUMMED:
            self.totals.update(_summed(self._unsummed))
            self._unsummed.clear()

    def waited_since(self, start: float) -> None:
        self.latest = perf_counter()
        self.waited += self.latest - start
        if self.started is None:
            self.started = start

    def skip(self, problems: Iterable[Problem]) -> None:
        for message, rows, shard in problems:
            self.totals["skipped_rows"] += rows
            if shard in self.skipped_shards:
                continue
            if shard is not None:
                self.skipped_shards.add(shard)
            self._logged += 1
            if self._logged <= _MOST_LOGGED or shard is not None:
                _log.warning("skipped: %s", message.replace(', or pass on_error="skip"', ""))
            if self._logged == _MOST_LOGGED:
                _log.warning("further skipped rows are only counted, in stats()")

    def stats(self, current: Handed, pinning: str, workers: tuple[int, int]) -> LoaderStats:
        totals = self.totals + _summed([*self._unsummed, current])
        counted = (
            *("batches", "rows", "kernel_batches", "dropped_rows", "dropped_batches"),
            *("repeated_rows", "skipped_rows", "cache_hits", "cache_misses", "bytes_read"),
            "restarts",
        )
        return LoaderStats(
            **{name: totals[name] for name in counted},
            seconds=0.0 if self.started is None else self.latest - self.started,
            wait_seconds=self.waited,
            padding_share=1 - totals["items"] / totals["cells"] if totals["cells"] else 0.0,
            skipped_shards=len(self.skipped_shards),
            memory_bytes=self.arena.size,
            pinning="refused" if self.lock_refused else pinning,
            workers=workers,
            buffers=tuple(g.stats() for g in (self.windows, self.runs, self.cache, self.arena)),
        )


def _summed(handed: list[Handed]) -> Counter[str]:
    sums = np.einsum("ij->j", np.concatenate([tally for tally, _, _ in handed])).tolist()
    return Counter(
        batches=sum(len(tally) for tally, _, _ in handed),
        kernel_batches=sum(len(tally) for tally, on_kernel, _ in handed if on_kernel),
        repeated_rows=sum(int(tally[:, ROWS].sum()) for tally, _, again in handed if again),
        rows=sums[ROWS],
        items=sums[ITEMS],
        cells=sums[CELLS],
    )
