"""Files as a column of bytes, each read when its batch is made."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import FieldType, Ints, TextColumn
from shardloader.columns.fetched import FetchedColumn, map_requests
from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.storage.content import CHANGED, errors_with_path
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.formats.storage.remote import details, fetch

_SAMPLED_FILES = 16
# Asking for the memory budget costs more than reading a small file.
_SMALL_FILE_BYTES = 16 << 20


@dataclass(eq=False)
class FileColumn(FetchedColumn):
    root: str
    paths: TextColumn
    sizes: Ints | None
    mean_bytes: int
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        self.remote = is_url(self.root)

    @property
    def type(self) -> FieldType:
        return FieldType("binary")

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def nbytes(self) -> int:
        return self.mean_bytes * len(self)

    def origin(self, row: int) -> str:
        path = self.paths[row]
        if "/../" in f"/{path}/":
            raise DataError(f"{self.root}: its listing names {path!r}, which is outside it")
        return locate(self.root)[0].join(self.root, path) if self.remote else f"{self.root}/{path}"

    def slice(self, start: int, stop: int) -> "FileColumn":
        sizes = None if self.sizes is None else self.sizes[start:stop]
        return replace(self, paths=self.paths.slice(start, stop), sizes=sizes)

    def buffers(self) -> list[NDArray[Any]]:
        return self.paths.buffers() + ([] if self.sizes is None else [self.sizes])

    def _row(self, row: int) -> bytes:
        path = self.origin(row)
        try:
            data = read_file(path, self.max_bytes)
            if self.sizes is not None and len(data) != self.sizes[row]:
                raise DataError(
                    f"the file has {len(data):,} bytes where its folder's listing says "
                    f"{self.sizes[row]:,}; {CHANGED}"
                )
        except (DataError, OSError, MemoryError):
            with errors_with_path(path):
                raise
        return data

    def sampled_mean(self) -> int:
        """About how large a file is. It decides how many are read ahead, and not their order."""
        if self.sizes is not None:
            return int(self.sizes.mean())
        rows = np.unique(np.linspace(0, len(self) - 1, _SAMPLED_FILES).astype(int)).tolist()
        return sum(self._ask_sizes(rows)) // len(rows)

    def lengths(self) -> Ints:
        """The size of each file in bytes, or 0 if it no longer exists."""
        if self.sizes is not None:
            return self.sizes
        return np.array(self._ask_sizes(range(len(self))), np.int64)

    def _ask_sizes(self, rows: Iterable[int]) -> list[int]:
        paths = list(map(self.origin, rows))
        return map_requests(_size, paths) if self.remote else list(map(_size, paths))


def read_file(path: str, max_bytes: int | None = None) -> bytes:
    if is_url(path):
        return fetch(path)
    # A named pipe among the files would block an ordinary open for ever.
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        size = os.fstat(file).st_size
        if size > _SMALL_FILE_BYTES:
            remedy = "leave it out with a glob, or pass a larger memory_budget"
            ReadOptions(max_bytes=max_bytes).check_budget("the file", size, remedy)
        data = os.read(file, size)
        while len(data) < size and (more := os.read(file, size - len(data))):
            data += more
        return data
    finally:
        os.close(file)


def _size(path: str) -> int:
    # Whoever reads a missing file says so. An outage must not pass for a length of 0.
    with errors_with_path(path), suppress(FileNotFoundError, NotADirectoryError):
        return int(details(path).get("size") or 0) if is_url(path) else os.path.getsize(path)
    return 0
