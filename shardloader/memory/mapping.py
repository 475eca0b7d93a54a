"""Files and shared memory seen as NumPy arrays, without holding a descriptor.

The guard (guard.c) keeps a mapped file that is cut short from raising SIGBUS. Files that are mapped
inside `guarded` are watched for as long as they are mapped. A read past the new end of such a file
gives zeros, and counts as a fault. So whoever reads watched memory must afterwards ask
`guard_faults()`, and then `damaged_file`, before trusting what it read.
"""

import importlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import DataError, ran_out
from shardloader.memory import libc
from shardloader.wording import or_skip

_HUGE_PAGE_BYTES = 2 << 20
T = TypeVar("T")
_TRIES = 5

try:
    native_guard: Any = importlib.import_module("shardloader.memory._guard")
except ImportError:  # without a compiler, shards are read in worker processes by default
    native_guard = None

_guarding: ContextVar[bool] = ContextVar("guarding", default=False)


def guard_faults() -> int:
    """How often a watched file has been read past its end, in this process."""
    return native_guard.faults() if native_guard else 0


def arm_guard() -> None:
    """Call this before reading watched memory, since the program may set a handler at any time."""
    if native_guard:
        native_guard.arm()


def guarded(read: Callable[..., T], *args: Any) -> T:
    """`read(*args)`, which opens files anew. After a fault it is called again, and so finds out
    for itself what is wrong."""
    token = _guarding.set(True)
    try:
        for _ in range(_TRIES):
            arm_guard()
            before = guard_faults()
            try:
                result = read(*args)
            except Exception:
                if guard_faults() == before:
                    raise
            if guard_faults() == before:
                return result
    finally:
        _guarding.reset(token)
    raise DataError("shards keep being cut short while they are read; stop what writes to them")


class FileStamp(NamedTuple):
    """A file as it was when opened. `stamps.py` fills in and checks the fields after `size`."""

    path: str
    size: int
    version: int = 0
    inode: int = 0
    checksum: str = ""
    modified: int = 0

    def check(self) -> os.stat_result:
        """Raise if the file has gone or changed size; reading a mapping past its end is fatal."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            if ran_out(error):
                raise
            gone = isinstance(error, FileNotFoundError)
            cause = "was deleted" if gone else f"became unreadable ({error.strerror})"
        else:
            if (size := status.st_size) == self.size:
                return status
            verb = "was cut short" if size < self.size else "grew"
            cause = f"{verb} (from {self.size:,} bytes to {size:,})"
        raise self.error(cause)

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.path}: the file {cause} while in use; put it back{or_skip()}")


class FileStatus(NamedTuple):
    """A part of `os.stat_result`, and the file's bytes if they were read."""

    st_ino: int
    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    content: bytes | None


def look_at(paths: Iterable[str | bytes], limit: int = 0) -> list[FileStatus | None]:
    """The status of many files, and the bytes of those that are smaller than `limit`.

    Threads that did this in Python would queue for the GIL after each system call, which doubles
    the time of tiny shards. Where something is None, the caller has to ask the system itself."""
    encoded = tuple(map(os.fsencode, paths))
    found = native_guard.look(encoded, limit) if native_guard else [None] * len(encoded)
    return [own and FileStatus._make(own) for own in found]


def version_of(status: os.stat_result | FileStatus) -> int:
    """A number that moves whenever the file may have changed. native/gather.c has the same."""
    version = 0
    for part in (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns):
        version = version * 1_000_003 + part
    return version % 2**63


class Mapping:
    """One `mmap` call, undone when the last array over it dies."""

    size = 0
    slot: int | None = None  # in the guard's table

    def __init__(
        self, fd: int, offset: int, size: int, mode: Literal["read", "write", "private"]
    ) -> None:
        protection = mmap.PROT_READ | (0 if mode == "read" else mmap.PROT_WRITE)
        flags = mmap.MAP_PRIVATE if mode == "private" else mmap.MAP_SHARED
        self.address = libc.mmap(size, protection, flags, fd, offset)
        self.offset, self.size = offset, size
        self.file: FileStamp | None = None
        self.keeps: object = None
        self.__array_interface__ = byte_interface(self.address, size, writable=mode != "read")

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # modules may be gone
            return
        if self.slot is not None:
            native_guard.unwatch(self.slot)
        if self.size:
            libc.munmap(self.address, self.size)

    def array(self) -> NDArray[np.uint8]:
        return np.asarray(self)

    def make_private(self, fd: int) -> None:
        """Keep later writes to this process. Without the file's descriptor, that takes a copy."""
        protection, content = mmap.PROT_READ | mmap.PROT_WRITE, self.array()
        if fd >= 0:
            libc.mmap(self.size, protection, mmap.MAP_PRIVATE, fd, self.offset, self.address)
        else:
            saved = content.copy()
            libc.mmap(self.size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0, self.address)
            content[:] = saved

    def lock(self) -> bool:
        """Keep the pages in RAM. False if the process's limit forbids it."""
        return bool(libc.mlock(self.address, self.size) == 0)

    def populate(self, nbytes: int) -> None:
        """Make the first pages at once, for a third less than a fault on each."""
        if sys.platform == "linux":
            libc.madvise(self.address, nbytes, libc.MADV_POPULATE_WRITE)

    def discard(self) -> None:
        """Give the pages of shared memory back to the system, for every process that maps them."""
        if hasattr(mmap, "MADV_REMOVE"):
            libc.munlock(self.address, self.size)
            libc.madvise(self.address, self.size, mmap.MADV_REMOVE)


def byte_interface(address: int, size: int, *, writable: bool) -> dict[str, Any]:
    return {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, not writable)}


_recorded: ContextVar[set[FileStamp] | None] = ContextVar("recorded_files", default=None)


@contextmanager
def recording_files() -> Iterator[set[FileStamp]]:
    """Collect every file that `map_file` maps inside the block."""
    files: set[FileStamp] = set()
    token = _recorded.set(files)
    try:
        yield files
    finally:
        _recorded.reset(token)


_watched: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()


def watched_mappings() -> list[Mapping]:
    """The live mappings of files that loaders have made."""
    return [mapping for ref in _watched.valuerefs() if (mapping := ref())]


def remap(file: FileStamp, fd: int, inode: int) -> bool:
    """Put an open copy of a file under the mappings of its forerunners. Whether there were any."""
    found = False
    for mapping in watched_mappings():
        if mapping.file and mapping.file[:2] == file[:2] and mapping.file.inode != inode:
            place = mapping.offset, mapping.address
            libc.mmap(mapping.size, mmap.PROT_READ, mmap.MAP_SHARED, fd, *place)
            mapping.file, found = mapping.file._replace(inode=inode), True
    return found


def map_file(
    path: str | os.PathLike[str], offset: int = 0, size: int | None = None, watched: bool = False
) -> NDArray[np.uint8]:
    """`size` read-only bytes of a file from `offset`; by default all the rest. Inside
    `guarded` it is `watched` in any case."""
    path = os.path.abspath(path)
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        stamp = FileStamp(path, status.st_size, version_of(status), status.st_ino)
        size = stamp.size - offset if size is None else size
        if offset < 0 or size < 0 or offset + size > stamp.size:
            raise DataError(
                f"{path}: the file is cut short (needs {offset + max(size, 0):,} bytes, "
                f"has {stamp.size:,}); copy it again"
            )
        if size == 0:
            return np.frombuffer(b"", np.uint8)
        if not libc.AVAILABLE:
            return np.asarray(np.memmap(file, np.uint8, "r", offset, (size,)))
        # In huge pages a file is read sooner, and rows at random miss the TLB half as often.
        # Linux uses them only for whole ones, so the mapping is widened to their borders.
        huge = size >= _HUGE_PAGE_BYTES // 2 and hasattr(mmap, "MADV_HUGEPAGE")
        page = _HUGE_PAGE_BYTES if huge else mmap.PAGESIZE
        start, end = (
            offset - offset % page,
            min(offset + size + -(offset + size) % page, stamp.size),
        )
        mapping = Mapping(file.fileno(), start, end - start, "read")
    if huge:
        libc.madvise(mapping.address, mapping.size, mmap.MADV_HUGEPAGE)
    mapping.file = stamp
    if native_guard and _guarding.get():
        mapping.slot = native_guard.watch(mapping.address, mapping.size)
    if watched or _guarding.get():
        _watched[id(mapping)] = mapping
    if (files := _recorded.get()) is not None:
        files.add(stamp)
    return mapping.array()[offset - start :][:size]


def extent(array: NDArray[Any]) -> int:
    """Bytes from the first element to the end of the last, for strides that are not negative."""
    if array.flags.c_contiguous:  # as an empty one is
        return array.nbytes
    return array.itemsize + sum(
        (count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)
    )


def spanned_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The `extent` of an array as a view, gaps included."""
    first = array[(slice(1),) * array.ndim].reshape(-1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (extent(array),), (1,))


def _owner(array: NDArray[Any]) -> Any:
    """The Mapping or the `np.memmap` that an array is a view of, if any."""
    owner: Any = array
    while owner is not None and not isinstance(owner, Mapping):
        if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
            break
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def file_origin(array: NDArray[Any]) -> tuple[FileStamp, int] | None:
    """The file and offset at which a view of a read-only mapping starts."""
    if (owner := _owner(array)) is None or min(array.strides, default=0) < 0:
        return None
    address = array.__array_interface__["data"][0]
    if isinstance(owner, Mapping):
        return owner.file and (owner.file, owner.offset + address - owner.address)
    if owner.mode != "r" or not owner.filename or not os.path.exists(owner.filename):
        return None
    stamp = FileStamp(str(owner.filename), os.path.getsize(owner.filename))
    return stamp, owner.offset + address - owner.__array_interface__["data"][0]


def damaged_file(view: NDArray[Any] | Mapping) -> FileStamp | None:
    """The file under a view, if the guard has put zeros in place of a part of its mapping."""
    owner = view if isinstance(view, Mapping) else _owner(view)
    watched = isinstance(owner, Mapping) and owner.slot is not None
    return owner.file if watched and native_guard.damaged(owner.slot) else None


def read_ahead(array: NDArray[Any]) -> None:
    """Bring a mapped array into the page cache, in file order, so that random reads hit."""
    if not libc.AVAILABLE or array.size == 0 or file_origin(array) is None:
        return
    address = array.__array_interface__["data"][0]
    slack = address % mmap.PAGESIZE
    start, size = address - slack, extent(array) + slack
    # Populating waits for the disk, and reports a shortened file instead of raising SIGBUS.
    if libc.madvise(start, size, libc.MADV_POPULATE_READ) != 0:
        libc.madvise(start, size, mmap.MADV_WILLNEED)
