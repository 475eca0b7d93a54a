"""The writing side of shared memory: one nameless, sparse file, cut into regions that are reused.

One process allocates in a file. Others inherit its descriptor and map regions by offset, so no
descriptor is needed for a region, and the kernel frees everything when the processes are gone.
"""

import mmap
import os
import tempfile
from collections import defaultdict
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import WorkerError
from shardloader.memory import libc
from shardloader.memory.mapping import Mapping

# The first page holds the writer's progress.
HEADER_BYTES = mmap.ALLOCATIONGRANULARITY
# Fresh pages cost more than the copy into them, so this much idle memory is kept by default. More
# is given back once it has lain idle for a while, or to make up for a new region.
IDLE_BYTES = 64 << 20
_IDLE_SECONDS = 2.0


class Region(NamedTuple):
    offset: int
    size: int
    used: int


def shared_file() -> int:
    """A descriptor of nameless shared memory that does not count against /dev/shm."""
    # With a standard stream closed we would get its number, which a new worker overwrites.
    while (placeholder := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(placeholder)
    if (fd := libc.memfd_create(b"shardloader")) < 0:
        fd, path = tempfile.mkstemp(prefix="shardloader-")
        os.unlink(path)
    os.ftruncate(fd, HEADER_BYTES)
    return fd


def _size_class(nbytes: int) -> int:
    """Four sizes to an octave, in whole pages."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), mmap.ALLOCATIONGRANULARITY)
    return max(-(-nbytes // step), 1) * step


class Arena:
    """Allocates past the file's present end, so it can follow a writer that died."""

    def __init__(self, fd: int, number: int, kept_idle: int = IDLE_BYTES) -> None:
        self.number, self._kept_idle = number, kept_idle
        self._fd = fd
        self._end = os.fstat(fd).st_size
        self._busy: dict[int, Mapping] = {}
        self._idle: list[tuple[Mapping, float]] = []  # oldest first
        self._holes: defaultdict[int, list[int]] = defaultdict(list)
        self._busy_bytes = self._idle_bytes = 0

    def allocate(self, nbytes: int) -> tuple[Region, NDArray[np.uint8]]:
        """A region of at least `nbytes`, at most about twice that, and its first `nbytes`."""
        size = _size_class(nbytes)
        mapping = self._reuse(size, max(size, 2 * nbytes))
        if mapping is None:
            try:
                mapping = self._grow(size)
            except OSError as error:
                raise WorkerError(
                    f"there is no room for another {size:,} bytes of shared memory, beside "
                    f"{self._busy_bytes:,} in use ({error.strerror}); raise `ulimit -f` or "
                    "`ulimit -v`, or use smaller batches, a smaller window or fewer workers"
                ) from error
            mapping.populate(nbytes)
        self._busy[mapping.offset] = mapping
        self._busy_bytes += mapping.size
        return Region(mapping.offset, mapping.size, nbytes), mapping.array()[:nbytes]

    def free(self, offset: int) -> None:
        mapping, now = self._busy.pop(offset), monotonic()
        self._idle.append((mapping, now))
        self._busy_bytes -= mapping.size
        self._idle_bytes += mapping.size
        self._trim(now - _IDLE_SECONDS)

    def _trim(self, idle_since: float, keep: int = 0) -> None:
        allowed = max(self._kept_idle, self._busy_bytes // 4, keep)
        while self._idle_bytes > allowed and self._idle[0][1] <= idle_since:
            oldest, _ = self._idle.pop(0)
            oldest.discard()
            self._idle_bytes -= oldest.size
            self._holes[oldest.size].append(oldest.offset)

    def _reuse(self, least: int, most: int) -> Mapping | None:
        # Newest first: its pages are the likeliest to be in the processor's cache.
        for place in range(len(self._idle) - 1, -1, -1):
            if least <= (size := self._idle[place][0].size) <= most:
                self._idle_bytes -= size
                return self._idle.pop(place)[0]
        return None

    def _grow(self, size: int) -> Mapping:
        self._trim(monotonic(), keep=self._idle_bytes - 2 * size)
        if self._holes[size]:
            return Mapping(self._fd, self._holes[size].pop(), size, "write")
        mapping = Mapping(self._fd, self._end, size, "write")
        os.ftruncate(self._fd, self._end + size)
        self._end += size
        return mapping
