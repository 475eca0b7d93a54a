"""Reads the headers of a batch's .npy files, and then the parts of them that are kept."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import PendingRow, RowFile, empty_file, for_each, undecodable
from shardloader.collate.decoders.crops import Crop
from shardloader.collate.decoders.local_files import (
    CAN_MAP,
    MappedFile,
    changed,
    local_rows,
    read_heads,
    read_ranges,
)
from shardloader.collate.decoders.padded import Shape
from shardloader.collate.decoders.row_files import BytesFile, PathFile
from shardloader.columns.dtypes import cast, unrounded
from shardloader.errors import DataError, RefusedError
from shardloader.formats.info import ReadOptions
from shardloader.formats.numpy.stored_array import MAGIC, Header, StoredArray, read_header
from shardloader.formats.storage.content import MemoryContent, damaged

# NumPy pads a header to 128 bytes, unless the array has named fields or many axes.
_HEAD_BYTES = 256
# If a crop's lines lie this far apart in all, mapping them costs less than reading the gaps.
_MAPPED_GAPS = 128 << 10
# Asking for the memory budget costs more than reading a small file.
_SMALL_BYTES = 16 << 20


class ArrayFile:
    """Making one checks the header, which `head` begins, against the file's `size`. `dtype` is in
    this machine's byte order."""

    def __init__(
        self, file: RowFile, head: bytes, size: int, stamp: int | None, options: ReadOptions
    ) -> None:
        self.file, self.size, self._stamp, self._options = file, size, stamp, options
        self._values: NDArray[Any] | None = None
        self.header, self.dtype, self.nbytes = _header_of(file, head)
        self.shape, spare = self.header.shape, size - self.header.size - self.nbytes
        if self.dtype.hasobject:
            self._values = values = self._unpickled()
            self.dtype, self.shape = values.dtype, values.shape
        elif spare < 0:
            raise damaged(f"the array is cut short (needs {size - spare:,} bytes, has {size:,})")
        elif spare:
            raise undecodable(
                f"the file has {spare:,} bytes after the end of its array",
                "save one array to a file",
            )

    def check_budget(self, crop: Crop | None) -> None:
        nbytes = math.prod(crop.sides) * self.dtype.itemsize if crop else self.nbytes
        if nbytes > _SMALL_BYTES:
            remedy = "crop it with size=, or pass a larger memory_budget"
            self._options.check_budget("the array", nbytes, remedy)

    def copy(self, crop: Crop | None, out: NDArray[Any], name: str) -> None:
        """Write the crop to `out`, which is a row of the field `name`."""
        if not out.size:
            return
        if self._values is not None:
            self._write(self._values[crop.box] if crop else self._values, crop, out, name)
            return
        starts, sides = crop.touched if crop else ((), self.shape)
        strides, span, gaps = _extent(self.shape, sides, self.dtype.itemsize, self.header.fortran)
        first, dtype = self.header.size + sum(map(mul, starts, strides)), self.header.dtype
        if mapped := self.mapped(gaps):
            memory: Any = mapped.memory[first:]
        elif len(memory := self.file.read(first, span)) != span:
            raise changed()
        self._write(np.ndarray(sides, dtype, memory, 0, strides), crop, out, name)
        if mapped and not mapped.whole:
            raise changed()

    def mapped(self, gaps: int) -> MappedFile | None:
        """None if a part with so many bytes between its items is better read."""
        file = self.file
        if gaps > _MAPPED_GAPS and CAN_MAP and isinstance(file, PathFile) and file.local_path:
            return file.mapped.open(file.local_path, self.size, self._stamp)
        return None

    def _write(self, part: NDArray[Any], crop: Crop | None, out: NDArray[Any], name: str) -> None:
        if crop and crop.resized:
            part = crop.resampled(part)
        if out.dtype != self.dtype:
            part = cast(np.atleast_1d(part), out.dtype, name).reshape(out.shape)
        out[...] = part

    def _unpickled(self) -> NDArray[Any]:
        if not self._options.allow_pickle:
            raise RefusedError(
                "the array holds pickled objects, which can run code when they are loaded; if you "
                "trust the file, pass allow_pickle=True"
            )
        objects = StoredArray(MemoryContent(self.file.whole())).whole().tolist()
        try:
            values = np.array(objects)
        except ValueError:
            values = np.array(None)
        if values.dtype.kind not in "biufc":
            raise RefusedError(
                "the array's objects do not form an array of numbers; leave sl.Array out, and "
                "read the file's bytes in a transform"
            )
        return unrounded(values, objects if values.ndim else [objects], "data")


def open_arrays(
    rows: list[PendingRow], whole: bool, allow_pickle: bool, max_bytes: int | None
) -> None:
    """Give each row an `ArrayFile` as its value. If they are to be read `whole`, a remote file is
    fetched in one request."""
    options = ReadOptions(allow_pickle=allow_pickle, max_bytes=max_bytes)
    local = local_rows(rows)
    for row, *found in read_heads(local, [_HEAD_BYTES] * len(local)):
        row.value = found

    def open_one(row: PendingRow) -> None:
        file = row.file
        if whole and file.remote:
            file = BytesFile(file.whole())
        if row.value:
            head, size, stamp = row.value
        else:  # This also words the error, if the kernel has met one.
            head, stamp = file.read(0, min(size := file.size(), _HEAD_BYTES)), None
        row.value = ArrayFile(file, head, size, stamp, options)

    for_each(rows, open_one, together=True)


def read_directly(rows: list[PendingRow], batch: NDArray[Any]) -> list[PendingRow]:
    """Have the kernel copy each row that is evenly spaced lines of a local file straight into its
    place in the `batch`, without the GIL. Returns the other rows."""
    direct: list[tuple[PendingRow, MappedFile | None]] = []
    ranges, padded, dtype, row_bytes = [], batch.shape[1:], batch.dtype, batch.strides[0]
    for row in local_rows(rows) if batch.size else ():
        file, crop = row.value, row.crop
        if file.header.dtype != dtype or file.header.fortran or (crop and crop.resized):
            continue
        starts, sides = crop.touched if crop else ((), file.shape)
        if not (lines := _lines(file.shape, sides, padded, dtype.itemsize)):
            continue
        count, nbytes, stride, gap, strides = lines
        with suppress(DataError):  # it is raised again, for its row
            if (mapped := file.mapped((count - 1) * gap)) or not gap:
                offset = file.header.size + sum(map(mul, starts, strides))
                direct.append((row, mapped))
                ranges.append((offset, count, nbytes, row.place * row_bytes, stride, gap))
    files = [mapped.memory if mapped else row.file.local_path for row, mapped in direct]
    sizes = read_ranges(files, ranges, batch.reshape(-1).view(np.uint8)) if files else []
    done = {
        row.place
        for (row, mapped), (size, _) in zip(direct, sizes, strict=True)
        if size == row.value.size and (not mapped or mapped.whole)
    }
    return [row for row in rows if row.place not in done]


@lru_cache(4096)
def _lines(shape: Shape, sides: Shape, padded: Shape, itemsize: int) -> tuple[Any, ...] | None:
    """How a part with these `sides` of a stored array goes into its padding, if one stride will do:
    its lines, their bytes, their stride there, their gap in the file, and the file's strides."""
    short = [n for n in range(1, len(shape)) if not shape[n] == sides[n] == padded[n]]
    strides = _extent(shape, sides, itemsize, False)[0]
    if not short:
        return 1, math.prod(sides) * itemsize, 0, 0, strides
    if len(short) > 1:
        return None
    (axis,), item = short, strides[short[0]]
    count, gap = math.prod(sides[:axis]), (shape[axis] - sides[axis]) * item
    return count, sides[axis] * item, padded[axis] * item, gap * (count > 1), strides


def _header_of(file: RowFile, head: bytes) -> tuple[Header, np.dtype[Any], int]:
    if not head.startswith(MAGIC):
        if not head:
            raise empty_file()
        raise undecodable(f"the file, which begins with {head[:16]!r}, is not an .npy file")
    if head[6:7] == b"\1" and (size := 10 + int.from_bytes(head[8:10], "little")) <= len(head):
        return _known_header(head[: max(size, 12)])
    return _parsed(lambda count: head[:count] if count <= len(head) else file.read(0, count))


@lru_cache(4096)  # Files mostly differ in one length only.
def _known_header(head: bytes) -> tuple[Header, np.dtype[Any], int]:
    return _parsed(lambda count: head[:count])


def _parsed(read: Callable[[int], bytes]) -> tuple[Header, np.dtype[Any], int]:
    def first_bytes(count: int) -> bytes:
        if len(data := read(count)) < count:
            raise damaged("the header of the array is cut short")
        return data

    header = read_header(first_bytes, "the array")
    return header, header.dtype.newbyteorder("="), header.nbytes


@lru_cache(1024)
def _extent(shape: Shape, sides: Shape, itemsize: int, fortran: bool) -> tuple[Shape, int, int]:
    """The strides of a stored array, the bytes that a part with these `sides` spans, and those of
    them that lie between its items."""
    inner = (shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape)))
    strides = tuple(itemsize * math.prod(each) for each in inner)
    span = itemsize + sum((side - 1) * stride for side, stride in zip(sides, strides, strict=True))
    return strides, span, span - itemsize * math.prod(sides)
