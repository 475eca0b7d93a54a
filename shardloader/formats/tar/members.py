"""The members of one field as a column, each read by its offset and parsed."""

import json
import os
import zlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from tarfile import BLOCKSIZE
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import FieldType, Ints, TextColumn
from shardloader.columns.fetched import FetchedColumn
from shardloader.errors import DataError, RefusedError
from shardloader.formats.numpy.stored_array import StoredArray
from shardloader.formats.storage.content import CHANGED, MemoryContent, errors_with_path
from shardloader.formats.storage.download import Download
from shardloader.formats.tar.index import format_of
from shardloader.wording import fields_option

T = TypeVar("T")
#: Gives the bytes at an offset. There may be fewer than were asked for.
ReadRange = Callable[[int, int], bytes]


class BadMemberError(DataError):
    """One member is lacking or cannot be parsed, and the rest of its tar may be whole."""


@dataclass(eq=False)
class MemberColumn(FetchedColumn):
    """`places` has each row's number in `extensions`, offset, size and header CRC. Where the member
    is lacking its size is -1, and the number is that of the file in another format, or -1."""

    path: str
    download: Download | None
    name: str
    extensions: list[str]
    kind: FieldType
    fill: Any
    keys: TextColumn
    places: Ints

    def __post_init__(self) -> None:
        self.remote = self.download is not None

    @property
    def type(self) -> FieldType:
        return self.kind

    def __len__(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        return int(self.lengths().sum())

    def lengths(self) -> Ints:
        """The size of each member in bytes, or 0 if it is missing, whatever its fill."""
        return self.places[:, 2].clip(0)

    def origin(self, row: int) -> str:
        number, _, size, _ = self.places[row]
        return f"{self.keys[row]}.{self.name if size < 0 else self.extensions[number]}"

    def check_empty(self, row: int) -> None:
        """Raise if a member is lacking because of the settings, and not because of damage."""
        number, _, size, _ = self.places[row]
        if size < 0 <= number:
            raise other_format(f"the key {self.keys[row]!r}", self.name, self.extensions[number])

    def slice(self, start: int, stop: int) -> "MemberColumn":
        return replace(self, keys=self.keys.slice(start, stop), places=self.places[start:stop])

    def buffers(self) -> list[NDArray[Any]]:
        return [self.places, *self.keys.buffers()]

    def size(self, row: int) -> int:
        return int(self.places[row, 2])

    def part(self, row: int, offset: int, count: int) -> bytes:
        """Some bytes of a member that is there. There are fewer if it ends before."""
        return self._reading(partial(self._bytes, row, offset, count))

    def _row(self, row: int) -> Any:
        return self._reading(partial(self.parsed, row))

    def _reading(self, use: Callable[[ReadRange], T]) -> T:
        if self.download:
            with errors_with_path(self.path):
                return use(self.download.read)
        try:
            file = os.open(self.path, os.O_RDONLY)
            try:
                return use(lambda at, count: os.pread(file, count, at))
            finally:
                os.close(file)
        except OSError:
            with errors_with_path(self.path):
                raise

    def _bytes(self, row: int, skipped: int, count: int, read: ReadRange) -> bytes:
        _, offset, size, check = self.places[row].tolist()
        count = max(min(count, size - skipped), 0)
        block = read(offset - BLOCKSIZE, BLOCKSIZE + (0 if skipped else count))
        data = read(offset + skipped, count) if skipped and count else block[BLOCKSIZE:]
        if len(data) != count or zlib.crc32(block[:BLOCKSIZE]) != check:
            raise DataError(
                f"the member {self.origin(row)!r} is not where it was when the tar was indexed, "
                f"so the file has changed or was cut short; {CHANGED}"
            )
        return data

    def parsed(self, row: int, read: ReadRange) -> Any:
        number, _, size, _ = self.places[row].tolist()
        if size < 0:
            if self.fill is not None:
                return deepcopy(self.fill)  # a batch may be written to
            self.check_empty(row)
            raise BadMemberError(
                f"the key {self.keys[row]!r} has no member {self.name!r}; say what replaces "
                f"it with sl.Field(fill=...), or leave the field out with {fields_option()}"
            )
        data = self._bytes(row, 0, size, read)
        if self.kind.kind == "binary":
            return data
        parse, what = _PARSERS[format_of(self.extensions[number])]
        try:
            return parse(data)
        except (ValueError, OverflowError, RecursionError) as error:
            cause = str(error).partition("; ")[0][:200]
            raise BadMemberError(
                f"the member {self.origin(row)!r} is not {what} ({cause}); "
                f"write it again, or leave the field out with {fields_option()}"
            ) from None


def other_format(what: str, name: str, other: str) -> RefusedError:
    return RefusedError(
        f"{what} has no member {name!r}, but has {other!r}; to read whichever a row has, give "
        f'"{name};{other}" as the stored name in `fields`'
    )


def _array(data: bytes) -> NDArray[Any]:
    stored = StoredArray(MemoryContent(data))
    if stored.pickled:
        raise ValueError("it holds pickled objects, which are never read from a tar")
    return stored.whole().astype(stored.header.dtype.newbyteorder("="), order="C")


_PARSERS: dict[str, tuple[Callable[[bytes], Any], str]] = {
    "cls": (lambda data: np.int64(int(data.decode("utf-8-sig"))), "a whole number"),
    "txt": (lambda data: data.decode("utf-8-sig"), "UTF-8 text"),
    "json": (json.loads, "JSON"),
    "npy": (_array, "a plain NumPy array"),
}
