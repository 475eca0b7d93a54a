"""The quick ways to read local files.

A batch's files are read in one call of the kernel: in Python, threads would queue for the GIL after
each system call. Large files stay mapped, since mapping one anew costs far more than copying a
patch. Whatever is not read here is left to `RowFile`, which words the errors.
"""

import os
from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from shardloader.collate.decoders.base import Decoder, PendingRow, for_each, whole_file
from shardloader.columns.fetched import READING
from shardloader.columns.kernel import NATIVE, kernel
from shardloader.errors import DataError
from shardloader.execution.task import section
from shardloader.formats.storage.content import damaged, errors_with_path
from shardloader.memory import libc
from shardloader.memory.host import default_budget
from shardloader.memory.mapping import Mapping, arm_guard, native_guard

# For a larger file the wait for the GIL matters less than another copy.
_SMALL_BYTES = 256 << 10
#: Without the guard, a file that is cut short under its mapping would end the process.
CAN_MAP = bool(native_guard and libc.AVAILABLE)
_MOST_MAPPED = 1024


def local_rows(rows: list[PendingRow]) -> list[PendingRow]:
    """Those whose files the kernel can read."""
    return [row for row in rows if row.file.local_path and not row.error] if NATIVE else []


def read_ranges(files: Sequence[Any], ranges: Sequence[Sequence[int]], memory: Any) -> list[Any]:
    """Read a range of each file, which is a path or a mapped array, into `memory`. Returns each
    file's size, or -1 if it cannot be read, and for a path a stamp that changes with the file.

    A range is an offset in the file, a number of lines, the bytes of a line, the first line's place
    in the memory, the stride of the lines there, and the gap between them in a mapped file. By
    path, there is no gap, and reading stops early at the file's end."""
    if not files:
        return []
    table = np.array([(*each, 0, 0) for each in ranges], np.int64)
    given = [os.fsencode(file) if isinstance(file, str) else file for file in files]
    kernel.read_files(tuple(given), table, memory)
    return table[:, -2:].tolist()  # type: ignore[no-any-return]


def read_heads(
    rows: list[PendingRow], counts: list[int]
) -> list[tuple[PendingRow, bytes, int, int]]:
    """Each row whose file can be read, with up to so many of its first bytes, size and stamp."""
    *places, total = accumulate(counts, initial=0)
    memory = np.empty(total, np.uint8).data
    ranges = [(0, 1, count, place, 0, 0) for count, place in zip(counts, places, strict=True)]
    found = read_ranges([row.file.local_path for row in rows], ranges, memory)
    return [
        (row, memory[place : place + min(count, size)].tobytes(), size, stamp)
        for row, count, place, (size, stamp) in zip(rows, counts, places, found, strict=True)
        if size >= 0 and row.file.listed in (None, size)
    ]


def read_whole(rows: list[PendingRow]) -> None:
    """Make each row's value the bytes of its file."""

    def read(row: PendingRow) -> None:
        row.value = whole_file(row.file)

    with section(READING):
        local = local_rows(rows)
        sizes = read_ranges([r.file.local_path for r in local], [[0] * 6] * len(local), bytearray())
        small = [(r, n) for r, (n, _) in zip(local, sizes, strict=True) if 0 < n <= _SMALL_BYTES]
        for row, data, size, _ in read_heads([row for row, _ in small], [n for _, n in small]):
            row.value = data if len(data) == size else None
        for_each([row for row in rows if not row.value], read, together=True)


class MappedFile:
    """After reading its `memory`, ask whether it is still `whole`."""

    def __init__(self, path: str, size: int, stamp: int | None) -> None:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if os.fstat(file).st_size != size:
                raise changed()
            self._mapping = mapping = Mapping(file, 0, size, "read")
        finally:
            os.close(file)
        mapping.slot = native_guard.watch(mapping.address, size)
        self.stamp, self.memory = stamp, mapping.array()

    @property
    def whole(self) -> bool:
        return not native_guard.damaged(self._mapping.slot)


class MappedFiles:
    """The first files stay mapped, up to `max_bytes` in all, and others only while being read."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes, self._bytes = max_bytes, 0
        self._kept: dict[str, MappedFile] = {}

    def open(self, path: str, size: int, stamp: int | None) -> MappedFile:
        """The file whose header was read with this size and stamp. With none it is mapped anew."""
        arm_guard()
        kept = self._kept.get(path)
        if kept and stamp is not None and kept.stamp == stamp and kept.whole:
            return kept
        try:
            file = MappedFile(path, size, stamp)
        except OSError:
            with errors_with_path(path):
                raise
        self.max_bytes = self.max_bytes or default_budget()
        if stale := self._kept.pop(path, None):
            self._bytes -= stale.memory.nbytes
        if len(self._kept) < _MOST_MAPPED and self._bytes + size <= self.max_bytes:
            self._kept[path], self._bytes = file, self._bytes + size
        return file


_shared: WeakValueDictionary[int, MappedFiles] = WeakValueDictionary()


def mapped_files_of(decoder: Decoder) -> MappedFiles:
    """A field's windows share them, so that the mappings last for as long as any window does."""
    return _shared.setdefault(id(decoder), MappedFiles(decoder._max_bytes))


def changed() -> DataError:
    return damaged("the file changed while it was being read")
