"""The page cache, and the memory that a loader holds."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil

from shardloader.memory.mapping import map_file, read_ahead

_SAMPLE_SECONDS = 0.03


def evict(files: Iterable[Path]) -> None:
    """Drop these files, and no others, from the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_afresh(files: list[Path]) -> None:
    """Have the files in the page cache, in huge pages. Otherwise a file's history decides the size
    of its pages, and with it the speed of random reads."""
    evict(files)
    for path in files:
        read_ahead(map_file(path))


def total_pss() -> int:
    """Of this process and its workers. A shared page counts once, and mapped files count."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


class PeakMemory:
    """Passes batches on, and samples the total PSS between them."""

    peak = 0

    def watch(self, batches: Iterable[dict]) -> Iterator[dict]:
        due = 0.0
        for batch in batches:
            if perf_counter() > due:
                self.peak = max(self.peak, total_pss())
                due = perf_counter() + _SAMPLE_SECONDS
            yield batch
        self.peak = max(self.peak, total_pss())
