"""The reading side of shared memory: a region is not reused until its last view has died."""

import os
import weakref
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.memory import forks
from shardloader.memory.arena import HEADER_BYTES, Region, shared_file
from shardloader.memory.mapping import Mapping, byte_interface

# Linux allows a process 65,530 mappings. Past this many leases, arrays are copied out instead.
_MOST_LEASES = 16_384
_MOST_CACHED_MAPPINGS = 512

_live: dict[int, "weakref.ref[Lease]"] = {}


class Lease:
    """The right to read and write one region, for as long as this object or a view of it lives.

    No Python code runs when it dies: that would cost the trainer time, and could swallow a Ctrl-C.
    """

    def __init__(self, lessor: "Lessor", region: Region, mapping: Mapping) -> None:
        self.region, self._lessor, self._mapping = region, lessor, mapping
        self.views: list[None] = []  # not empty once this process has seen the region
        self._writes_through = False  # whether it has a view that other processes share

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return byte_interface(self._mapping.address, self.region.used, writable=True)

    def array(self) -> NDArray[np.uint8]:
        self.views.append(None)
        self._writes_through = True
        view = np.asarray(self)
        return view if len(_live) <= _MOST_LEASES else view.copy()

    def private_array(self) -> NDArray[np.uint8]:
        """A view whose writes no other reader sees."""
        self.views.append(None)
        mapping = Mapping(self._lessor.fd, self.region.offset, self.region.size, "private")
        mapping.keeps = self
        return mapping.array()[: self.region.used]

    def unshare(self, in_child: bool) -> None:
        """After a fork, neither process may see what the other writes to its arrays. A closed
        lessor has no descriptor, so then the child takes a copy."""
        lessor = self._lessor
        if self._writes_through and ((fd := lessor.fd) >= 0 or in_child):
            if fd >= 0:
                lessor.map_anew(self, fd)
            self._mapping.make_private(fd)
            self._writes_through = False
            if lessor.lock and not in_child:
                self._mapping.lock()


def _unshare_all(in_child: bool) -> None:
    for ref in list(_live.values()):
        if lease := ref():
            lease.unshare(in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_unshare_all, False), after_in_child=partial(_unshare_all, True)
    )


class _Leased(NamedTuple):
    mapping: Mapping
    writer: int
    forks: int
    views: list[None]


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
        self._leases: dict[weakref.ref[Lease], _Leased] = {}
        self._dropped: deque[weakref.ref[Lease]] = deque()
        self._forked: deque[tuple[Mapping, int, range]] = deque()

    @property
    def leased_bytes(self) -> int:
        return sum(leased.mapping.size for ref, leased in self._leases.copy().items() if ref())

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
        lease = Lease(self, region, mapping)
        ref = weakref.ref(lease, self._dropped.append)
        self._leases[ref] = _Leased(mapping, self.writer, forks.count, lease.views)
        _live[id(ref)] = ref
        return lease

    def map_anew(self, lease: Lease, fd: int) -> None:
        """Leave the region's mapping to the lease, and use another from now on."""
        ref, (offset, size, _) = weakref.ref(lease), lease.region
        mapping = Mapping(fd, offset, size, "write")
        self._mappings.pop(offset, None)
        self._leases[ref] = self._leases[ref]._replace(mapping=mapping)

    def reclaim(self) -> None:
        """Free the regions whose leases have died, once no child of a fork maps them."""
        while self._dropped:
            self._end_lease(self._dropped.popleft())
        for _ in range(len(self._forked)):
            mapping, writer, children = self._forked.popleft()
            self._take_back(mapping, writer, children if forks.alive(children) else range(0))

    def _end_lease(self, ref: "weakref.ref[Lease]") -> None:
        _live.pop(id(ref), None)
        if leased := self._leases.pop(ref, None):
            # A forked child may still read what was alive at the fork.
            children = range(leased.forks, forks.count) if leased.views else range(0)
            self._take_back(leased.mapping, leased.writer, children)

    def _take_back(self, mapping: Mapping, writer: int, children: range) -> None:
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

    def writer_gone(self) -> None:
        """Free all that is not leased. The rest is freed lease by lease."""
        self.writer += 1
        self.returned = deque()
        self._mappings.clear()
        self.header[:] = 0
        start = HEADER_BYTES
        for offset, size in [*sorted(self._out.copy().items()), (os.fstat(self.fd).st_size, 0)]:
            if offset > start:
                with suppress(OSError):  # without address space, it is freed with the file
                    Mapping(self.fd, start, offset - start, "write").discard()
            start = offset + size

    def close(self) -> None:
        if self.fd < 0:
            return
        if os.getpid() == self._owner:
            self.reclaim()
            self.writer_gone()
            for ref in list(self._leases):  # nobody will call `reclaim` again
                if lease := ref():
                    weakref.finalize(lease, self._end_lease, ref).atexit = False
                else:
                    self._end_lease(ref)
        self._mappings.clear()
        self.header = self.header.copy()
        fd, self.fd = self.fd, -1
        os.close(fd)
