"""The page cache, and the memory that a loader holds."""

import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.contest.consumer import consume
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
        read_ahead(mapped := map_file(path))
        np.frombuffer(mapped, np.uint8)[:: mmap.PAGESIZE].sum()  # waits until all of it is read


def total_pss() -> tuple[int, int]:
    """Of this process and its workers, with mapped files and without. A shared page counts once."""
    total = files = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
            total, files = total + sizes["Pss"], files + sizes["Pss_File"]
    return total, total - files


def peak_pss(batches: Iterable[dict], field: str) -> tuple[int, int]:
    """The peaks of `total_pss`, which is sampled while the batches are read."""
    samples, batches = [], iter(batches)
    while consume(batches, field, seconds=_SAMPLE_SECONDS):
        samples.append(total_pss())
    with_files, without = zip(*samples, strict=True)
    return max(with_files), max(without)
