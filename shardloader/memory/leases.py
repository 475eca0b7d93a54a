"""The reading side of shared memory: a region is not reused until its last view has died."""

import os
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.memory import forks
from shardloader.memory.arena import HEADER_BYTES, Region, shared_file
from shardloader.memory.mapping import Mapping, byte_interface

# Linux allows a process 65,530 mappings. Past this many leases, arrays are copied out instead.
_MOST_LEASES = 16_384
_MOST_CACHED_MAPPINGS = 512

_live: set[int] = set()


class Lease:
    """The right to read and write one region, for as long as this object or a view of it lives."""

    def __init__(self, lessor: "Lessor", region: Region, mapping: Mapping) -> None:
        self.region = region
        self._lessor, self._mapping = lessor, mapping
        self._writer, self._forks = lessor.writer, forks.count
        self._viewed = False
        _live.add(id(self))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return byte_interface(self._mapping.address, self.region.used, writable=True)

    def array(self) -> NDArray[np.uint8]:
        self._viewed = True
        view = np.asarray(self)
        return view if len(_live) <= _MOST_LEASES else view.copy()

    def private_array(self) -> NDArray[np.uint8]:
        """A view whose writes no other reader sees."""
        self._viewed = True
        mapping = Mapping(self._lessor.fd, self.region.offset, self.region.size, "private")
        mapping.keeps = self
        return mapping.array()[: self.region.used]

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # this module's globals may be gone
            return
        _live.discard(id(self))
        # A forked child may still read what was alive at the fork.
        children = range(self._forks, forks.count) if self._viewed else range(0)
        self._lessor.take_back(self._mapping, self._writer, children)


class Lessor:
    """Owns one arena file, and outlives the workers that write to it in turn."""

    def __init__(self, lock: bool = False) -> None:
        forks.watch()
        self.fd = shared_file()
        self.writer = 0  # counts the writers that have gone
        self.returned: deque[int] = deque()  # offsets that the writer may reuse
        self.header = Mapping(self.fd, 0, HEADER_BYTES, "write").array().view(np.int64)
        self.lock, self.lock_refused = lock, False
        self._owner = os.getpid()
        self._mappings: dict[int, Mapping] = {}
        self._out: dict[int, int] = {}
        self._forked: deque[tuple[Mapping, int, range]] = deque()

    @property
    def leased_bytes(self) -> int:
        return sum(self._out.copy().values())

    def lease(self, region: Region) -> Lease:
        mapping = self._mappings.get(region.offset)
        if mapping is None:
            if len(self._mappings) >= _MOST_CACHED_MAPPINGS:
                del self._mappings[next(iter(self._mappings))]
            mapping = Mapping(self.fd, region.offset, region.size, "write")
            self._mappings[region.offset] = mapping
            if self.lock and not mapping.lock():
                self.lock_refused = True
        self._out[region.offset] = region.size
        return Lease(self, region, mapping)

    def take_back(self, mapping: Mapping, writer: int, children: range) -> None:
        """Called by the collector, on any thread: only atomic steps here."""
        if os.getpid() != self._owner:
            return
        if children:
            self._forked.append((mapping, writer, children))
            return
        del self._out[mapping.offset]
        if writer == self.writer:
            self.returned.append(mapping.offset)
        else:
            mapping.discard()

    def reclaim_forked(self) -> None:
        """Free regions that were alive at a fork, once no child maps them."""
        for _ in range(len(self._forked)):
            mapping, writer, children = self._forked.popleft()
            self.take_back(mapping, writer, children if forks.alive(children) else range(0))

    def writer_gone(self) -> None:
        """Free all that is not leased. The rest is freed lease by lease."""
        self.writer += 1
        self.returned = deque()
        self._mappings.clear()
        self.header[:] = 0
        start = HEADER_BYTES
        for offset, size in [*sorted(self._out.copy().items()), (os.fstat(self.fd).st_size, 0)]:
            if offset > start:
                Mapping(self.fd, start, offset - start, "write").discard()
            start = offset + size

    def close(self) -> None:
        if self.fd < 0:
            return
        if os.getpid() == self._owner:
            self.reclaim_forked()
            self.writer_gone()
        self._mappings.clear()
        self.header = self.header.copy()
        os.close(self.fd)
        self.fd = -1
