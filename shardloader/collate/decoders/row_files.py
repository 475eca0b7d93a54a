"""Finds each row's file, which may lie in memory, under a path or in a tar."""

import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from shardloader.collate.decoders.base import Decoder, PendingRow, RowFile, undecodable
from shardloader.collate.decoders.local_files import MappedFiles, mapped_files_of
from shardloader.columns.column import Column, Ints, offsets_of
from shardloader.errors import DataError, RefusedError
from shardloader.formats.files.contents import FileColumn, read_file
from shardloader.formats.storage.content import CHANGED, errors_with_path
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.formats.storage.remote import details, fetch
from shardloader.formats.tar.members import MemberColumn

#: The largest file that is read by the path in a Hugging Face column.
MAX_FILE_BYTES = 2 << 30
# Linux reads less than was asked for only at the end of a file, or past this many bytes.
_ONE_READ = 1 << 30


class BytesFile(RowFile):
    def __init__(self, data: bytes, name: str | None = None) -> None:
        self._data, self.name = data, name

    def size(self) -> int:
        return len(self._data)

    def read(self, offset: int, count: int) -> bytes:
        return self._data[offset : offset + count]


class PathFile(RowFile):
    """`mapped` is shared by a field's files."""

    def __init__(self, path: str, remote: bool, listed: int | None, mapped: MappedFiles) -> None:
        self.name = self._path = path
        self.remote, self.local_path = remote, None if remote else path
        self.listed, self.mapped = listed, mapped

    def size(self) -> int:
        if self.remote and self.listed is not None:
            return self.listed
        with self._errors():
            size = details(self._path).get("size") if self.remote else os.stat(self._path).st_size
            return len(self.whole()) if size is None else self._checked(int(size))

    def read(self, offset: int, count: int) -> bytes:
        with self._errors():
            if self.remote:
                data = fetch(self._path, offset, offset + count) if count else b""
                # A server that knows no ranges sends the whole file.
                return data if len(data) <= count else data[offset : offset + count]
            # A named pipe among the files would block an ordinary open for ever.
            file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.pread(file, count, offset)
                while _ONE_READ < len(data) < count:
                    if not (more := os.pread(file, count - len(data), offset + len(data))):
                        break
                    data += more
                return data
            finally:
                os.close(file)

    def whole(self) -> bytes:
        with self._errors():
            data = read_file(self._path, self.mapped.max_bytes)
            self._checked(len(data))
        return data

    def _checked(self, size: int) -> int:
        if self.listed not in (None, size):
            raise DataError(
                f"the file has {size:,} bytes where its folder's listing says {self.listed:,}; "
                f"{CHANGED}"
            )
        return size

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (DataError, OSError, MemoryError):
            with errors_with_path(self._path):
                raise


class MemberFile(RowFile):
    def __init__(self, members: MemberColumn, row: int) -> None:
        self._members, self._row = members, row
        self.name, self.remote = members.origin(row), members.remote

    def size(self) -> int:
        return self._members.size(self._row)

    def read(self, offset: int, count: int) -> bytes:
        return self._members.part(self._row, offset, count)


class FieldFiles:
    """Finds the files of a decoder's field in the `stored` columns."""

    def __init__(self, decoder: Decoder, stored: Mapping[str, Column]) -> None:
        self._decoder, self._mapped = decoder, mapped_files_of(decoder)
        self._segments = stored[str(decoder.stored_name)].segments
        self._starts = offsets_of(list(map(len, self._segments)))
        self._paths = stored.get(decoder._path_name or "")
        self._numbers = {name: stored[name] for name in decoder._number_names}

    def rows(self, rows: Ints) -> list[PendingRow]:
        """No file is read yet, unless the column holds its bytes."""
        numbers = self._starts.searchsorted(rows, "right") - 1
        places, found = rows - self._starts[numbers], list[PendingRow]()
        for row, number, place in np.stack([rows, numbers, places], axis=1).tolist():
            found.append(own := PendingRow(_NO_FILE, len(found), row))
            try:
                own.file = self._file(self._segments[number], place, row)
            except DataError as error:
                own.error = error
            if self._numbers:
                own.numbers = {name: column[row] for name, column in self._numbers.items()}
        return found

    def _file(self, segment: Column, place: int, row: int) -> RowFile:
        if isinstance(segment, FileColumn):
            listed = None if segment.sizes is None else int(segment.sizes[place])
            return PathFile(segment.origin(place), segment.remote, listed, self._mapped)
        if isinstance(segment, MemberColumn):
            if segment.size(place) > 0:
                return MemberFile(segment, place)
            segment.check_empty(place)
            return BytesFile(segment[place], segment.origin(place))
        path = None if self._paths is None else self._paths[row]
        return file_of(self._decoder, segment[place], path, self._mapped)


_NO_FILE = BytesFile(b"")


def item_row(decoder: Decoder, value: Any, item: Mapping[str, Any]) -> PendingRow:
    """For the `value` of a field of a dataset's item."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, "")
    row = PendingRow(_NO_FILE)
    try:
        row.file = file_of(decoder, data, path, mapped_files_of(decoder))
        for name in decoder._number_names:
            if name not in item:
                raise RefusedError(f"the item has no field {name!r}, which places the part")
        row.numbers = {name: item[name] for name in decoder._number_names}
    except DataError as error:
        row.error = error
    return row


def file_of(decoder: Decoder, value: Any, path: str | None, mapped: MappedFiles) -> RowFile:
    """The file that a stored value is or names. A Hugging Face column has a `path` beside it."""
    root = None if decoder.root is None else str(decoder.root)
    if root and isinstance(value, (str, os.PathLike)):
        return _below_root(root, os.fspath(value), mapped)
    if not isinstance(value, bytes | bytearray | memoryview | None):
        hint = "; for a path, give root=" if isinstance(value, str | os.PathLike) else ""
        raise RefusedError(
            f"it is an {decoder._label}, which decodes the bytes of files, but the item has "
            f"{value!r:.60}{hint}"
        )
    if value or not path:
        return BytesFile(bytes(value or b""), path or None)
    return _below_root(root, path, mapped) if root else _at_own_path(path, mapped)


def _below_root(root: str, path: str, mapped: MappedFiles) -> RowFile:
    """Links are followed, since caches of datasets are made of them."""
    if not path:
        raise undecodable("the path is empty or missing", "fill it in")
    if "\0" in path:
        raise undecodable(f"the path {path!r} has a null character", "correct it")
    if ("://" in path and is_url(path)) or ("::" in path and not root.startswith("/")):
        raise undecodable(
            f"the path {path!r} is a URL", "give its beginning as root, and store the rest"
        )
    inner = posixpath.normpath(path) if ".." in path else path
    if root != "/" and inner.startswith("/"):
        fault = f"the path {path!r} is absolute, and not relative to root={root!r}"
        if inner.startswith(root.rstrip("/") + "/"):  # All rows will be alike, so none is skipped.
            raise RefusedError(f'{fault}; give root="/"')
        raise undecodable(fault, 'give root="/"')
    if inner.partition("/")[0] == "..":
        raise undecodable(f"the path {path!r} leaves root={root!r}", "give a root that holds it")
    if root.startswith("/"):
        return PathFile(f"{root.rstrip('/')}/{inner.lstrip('/')}", False, None, mapped)
    return PathFile(locate(root)[0].join(root, inner), True, None, mapped)


def _at_own_path(path: str, mapped: MappedFiles) -> RowFile:
    with suppress(OSError):  # the file may go away between the two calls
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES:
            return PathFile(path, False, None, mapped)
    raise undecodable(
        f"the row holds only a path, {path!r}, and no local file of up to "
        f"{MAX_FILE_BYTES >> 30} GiB is there",
        "give its folder as root=, or store the file's bytes in the row",
    )
