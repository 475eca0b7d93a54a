"""A file's bytes, and the errors that reading them can give.

Every range is checked against the file's size before anything is allocated.
"""

import errno
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar
from io import SEEK_SET, RawIOBase
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError, DataError, RefusedError, redacted
from shardloader.memory.mapping import look_at, map_file, recording_files, version_of
from shardloader.wording import or_skip

# Below this a copy is cheaper than a mapping, and a process may only have about 65,000 mappings.
SMALL_BYTES = 64 << 10
# The fields of a file up to this size share one mapping.
_MAPPED_WHOLE_BYTES = 16 << 20
CHANGED = "copy it again, or run `shardloader index` on its folder if it was changed on purpose"
_NO_DISK = "disk space", "free some, or set SHARDLOADER_CACHE to another disk"
_SHORTAGES = {
    errno.EMFILE: ("file descriptors", "it needs two; close some files, or raise `ulimit -n`"),
    errno.ENFILE: ("file descriptors", "it needs two; close some files, or raise fs.file-max"),
    errno.ENOMEM: ("memory", "pass a smaller window or memory_budget, or write smaller shards"),
    errno.ENOSPC: _NO_DISK,
    errno.EDQUOT: _NO_DISK,
}
# These say that the storage cannot be reached, as when a mount has gone, and nothing of the file.
_OUTAGES = (
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNABORTED),
    *(errno.ECONNREFUSED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH),
)


def damaged(cause: str) -> DataError:
    return DataError(f"{cause}; copy the file again{or_skip()}")


class Content(ABC):
    """Random access to the bytes of a shard."""

    size: int
    stamp: Hashable = None
    """Equal only for the same, unchanged file, unless it is None."""

    @abstractmethod
    def _read(self, offset: int, count: int) -> bytes: ...

    def require(self, offset: int, count: int, what: str) -> None:
        if offset < 0 or count < 0:
            raise damaged(f"{what} has a negative place or size")
        if offset + count > self.size:
            has = max(self.size - offset, 0)
            raise damaged(f"{what} is cut short (needs {count:,} bytes, has {has:,})")

    def read(self, offset: int, count: int, what: str) -> bytes:
        self.require(offset, count, what)
        data = self._read(offset, count)
        if len(data) != count:
            raise damaged(f"{what} was shortened while it was being read")
        return data

    def head(self, count: int) -> bytes:
        """The first bytes, which are fewer than `count` if the file is shorter."""
        return self.read(0, min(self.size, count), "the header")

    def view(self, offset: int, count: int, what: str) -> NDArray[np.uint8]:
        """A range for use while the file is open. Pass what must last longer through `keep`."""
        return np.frombuffer(self.read(offset, count, what), np.uint8)

    def keep(self, part: NDArray[Any]) -> NDArray[Any]:
        """A part of a view as a C-ordered array that stays valid after the file is closed."""
        return np.ascontiguousarray(part)


class MemoryContent(Content):
    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self.size = data, len(data)

    def _read(self, offset: int, count: int) -> bytes:
        return bytes(self._data[offset : offset + count])


class FileContent(Content):
    """A local file. A `transient` one may be deleted once closed, so no mapping of it is kept."""

    def __init__(self, path: str, file: BinaryIO, stat: os.stat_result, transient: bool) -> None:
        self._path, self._file, self._transient = path, file, transient
        self._whole: NDArray[np.uint8] | None = None
        self.size = stat.st_size
        self.stamp = path, version_of(stat)

    def _read(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def close(self) -> None:
        self._file.close()

    def view(self, offset: int, count: int, what: str) -> NDArray[np.uint8]:
        if count < SMALL_BYTES:
            return super().view(offset, count, what)
        self.require(offset, count, what)
        if self.size <= _MAPPED_WHOLE_BYTES:
            return self.mapped()[offset : offset + count]
        return self._map(offset, count)

    def mapped(self) -> NDArray[np.uint8]:
        if self._whole is None:
            self._whole = self._map(0, self.size)
        return self._whole

    def _map(self, offset: int, count: int) -> NDArray[np.uint8]:
        # The loader watches the files that were mapped, and a transient one is free to go.
        with recording_files() if self._transient else nullcontext():
            return map_file(self._path, offset, count)

    def keep(self, part: NDArray[Any]) -> NDArray[Any]:
        if self._transient or not part.flags.c_contiguous:
            return np.array(part, order="C")
        return part


def refuse_joined(content: Content, seam: bytes, before: int) -> None:
    """Refuse files that were joined end to end, of which the last footer describes only one.

    `before` is the number of bytes that this footer does not account for, so the `seam` between
    the last two files lies shortly before that place.
    """
    start = max(before - SMALL_BYTES, 0)
    count = min(before + len(seam), content.size) - start
    if before > 2 * len(seam) and count > 0 and seam in content.read(start, count, "the file"):
        raise DataError(
            "it is several files joined end to end, which this format does not allow; "
            "load the separate files"
        )


class ContentFile(RawIOBase):
    """Content for libraries that want a file object."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        at = offset + (0, self._at, self._content.size)[whence]
        if at < 0:
            raise OSError("a seek went before the start of the file")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._content.size - self._at, 0)
        data = self._content.read(self._at, left if size < 0 else min(size, left), "the file")
        self._at += len(data)
        return data


_preloaded: ContextVar[dict[str, bytes | None]] = ContextVar("preloaded")
_turn = threading.RLock()
_LONGEST_TURN_SECONDS = 0.5  # A thread that is stuck must not hold up the others.
_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


@contextmanager
def preloading(paths: Collection[str]) -> Iterator[None]:
    """Read the small ones among these files in one go, for the first `open_content` of each.

    If they are all small, only Python's work is left. Threads then take turns at the whole block,
    which is quicker than handing the GIL back and forth."""
    found = look_at(paths, SMALL_BYTES) if len(paths) > 1 else []
    small = {path: own.content for path, own in zip(paths, found, strict=False) if own}
    all_small = found and all(own and own.content for own in found)
    has_turn = all_small and _HAS_GIL and _turn.acquire(timeout=_LONGEST_TURN_SECONDS)
    token = _preloaded.set(small)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()
        _preloaded.reset(token)


def open_content(path: str, transient: bool = False) -> AbstractContextManager[Content]:
    """A small file is read at once."""
    if (data := _preloaded.get({}).pop(path, None)) is not None:
        return nullcontext(MemoryContent(data))
    file = open(path, "rb")  # noqa: SIM115
    stat = os.fstat(file.fileno())
    if stat.st_size >= SMALL_BYTES:
        return closing(FileContent(path, file, stat, transient))
    with file:
        return nullcontext(MemoryContent(file.read()))


@contextmanager
def errors_with_path(path: str) -> Iterator[None]:
    """Turn file errors in the block into shardloader's, with the path before their message."""
    try:
        yield
    except (ConfigError, DataError, OSError, MemoryError) as error:
        if not isinstance(error, ConfigError | RefusedError) and (why := _refusal(error)):
            raise RefusedError(f"{path}: {why}") from error
        if isinstance(error, FileNotFoundError):
            raise DataError(f"{path}: the file is missing; put it back{or_skip()}") from None
        if not isinstance(error, ConfigError | DataError):
            detail = getattr(error, "strerror", None) or error
            raise DataError(f"{path}: the file cannot be read ({detail})") from error
        if not str(error).startswith(redacted(f"{path}: ")):
            error.args = (f"{path}: {error}",)
        raise


def _refusal(error: BaseException | None) -> str | None:
    """What to say of a shortage, an outage or a lack of permission, which are no damage."""
    while error:
        code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", 0)
        detail = getattr(error, "strerror", None) or str(error)
        if code in _SHORTAGES:
            what, remedy = _SHORTAGES[code]
            return f"reading it ran out of {what} ({detail or 'an allocation failed'}); {remedy}"
        if code in _OUTAGES or isinstance(error, PermissionError):
            return f"the file cannot be read ({detail})"
        error = error.__cause__
    return None
