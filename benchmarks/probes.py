"""What Linux says a loader does: files opened, memory held, CPU used."""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter

import psutil

from shardloader.memory.mapping import map_file, read_ahead

_IN_OPEN, _IN_Q_OVERFLOW = 0x20, 0x4000
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name that follows
_QUEUE_BYTES = 16 << 20
_SAMPLE_SECONDS = 0.03


@contextmanager
def opened_shards(folder: Path) -> Iterator[set[str]]:
    """After the block, the set has the names of the shards that any process opened in it."""
    libc, names = ctypes.CDLL(None, use_errno=True), set()
    with open(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "rb", buffering=0) as queue:
        if libc.inotify_add_watch(queue.fileno(), bytes(folder), _IN_OPEN) < 0:
            raise OSError(ctypes.get_errno(), f"cannot watch {folder}")
        yield names
        events, place = queue.read(_QUEUE_BYTES) or b"", 0
    while place < len(events):
        _, mask, _, length = _EVENT.unpack_from(events, place)
        if mask & _IN_Q_OVERFLOW:
            raise OSError(f"more files were opened in {folder} than inotify can queue")
        place += _EVENT.size + length
        if (name := events[place - length : place].rstrip(b"\0").decode()).endswith(".npz"):
            names.add(name)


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


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def total_pss() -> int:
    """Of this process and its workers. A shared page counts once, and mapped files count."""
    total = 0
    for process in _family():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, to the nanosecond."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def thread_seconds(thread: threading.Thread) -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def workers_cpu_seconds() -> float:
    return sum(cpu_seconds(process.pid) for process in _family()[1:])


class PeakMemory:
    """Passes batches on, and samples the total PSS between them."""

    def __init__(self, every: float = _SAMPLE_SECONDS) -> None:
        self.peak, self._every = 0, every

    def watch(self, batches: Iterable[dict]) -> Iterator[dict]:
        due = 0.0
        for batch in batches:
            if perf_counter() > due:
                self.peak = max(self.peak, total_pss())
                due = perf_counter() + self._every
            yield batch
        self.peak = max(self.peak, total_pss())
