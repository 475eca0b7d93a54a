"""Reads the headers of a batch's .npy files, and then the parts of them that are kept."""

import math
import os
from collections.abc import Callable
from functools import lru_cache
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import FileRow, RowFile, empty_file, for_each, undecodable
from shardloader.collate.decoders.crops import Crop
from shardloader.collate.decoders.mapped_files import CAN_MAP, changed
from shardloader.collate.decoders.row_files import BytesFile, PathFile
from shardloader.columns.dtypes import cast, unrounded
from shardloader.columns.kernel import NATIVE, kernel
from shardloader.errors import RefusedError
from shardloader.formats.info import ReadOptions
from shardloader.formats.numpy.stored_array import MAGIC, Header, StoredArray, read_header
from shardloader.formats.storage.content import MemoryContent, damaged

# NumPy pads a header to 128 bytes, unless the array has named fields or many axes.
_HEAD_BYTES = 256
# If a crop's lines lie this far apart in all, mapping them costs less than reading the gaps.
_MAPPED_GAPS = 128 << 10
# Asking for the memory budget costs more than reading a small file.
_SMALL_BYTES = 16 << 20
# The columns of the table of `kernel.read_files`.
_OFFSET, _LINES, _LINE_BYTES, _PLACE, _STRIDE, _SIZE, _COLUMNS = range(7)


class ArrayFile:
    """Making one checks the header, which `head` begins, against the file's `size`. `dtype` is in
    this machine's byte order."""

    def __init__(self, file: RowFile, head: bytes, size: int, options: ReadOptions) -> None:
        self.file, self.size, self._options = file, size, options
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

        def write(part: NDArray[Any]) -> None:
            part = crop.resampled(part) if crop else part
            if out.dtype != self.dtype:
                part = cast(np.atleast_1d(part), out.dtype, name).reshape(out.shape)
            out[...] = part

        if not out.size:
            return
        if self._values is not None:
            write(self._values[crop.box] if crop else self._values)
            return
        header, file = self.header, self.file
        starts, sides = crop.touched if crop else ((), self.shape)
        strides, span, gaps = _extent(self.shape, sides, self.dtype.itemsize, header.fortran)
        first = header.size + sum(map(mul, starts, strides))

        def write_from(memory: Any, offset: int = first) -> None:
            write(np.ndarray(sides, header.dtype, memory, offset, strides))

        if gaps > _MAPPED_GAPS and CAN_MAP and isinstance(file, PathFile) and file.local_path:
            file.mapped.read(file.local_path, self.size, write_from)
        elif len(data := file.read(first, span)) == span:
            write_from(data, 0)
        else:
            raise changed()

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
    rows: list[FileRow], whole: bool, allow_pickle: bool, max_bytes: int | None
) -> None:
    """Give each row an `ArrayFile` as its value. If they are to be read `whole`, a remote file is
    fetched in one request."""
    options = ReadOptions(allow_pickle=allow_pickle, max_bytes=max_bytes)
    local = [row for row in rows if NATIVE and row.file.local_path and not row.error]
    table = np.zeros((len(local), _COLUMNS), np.int64)
    table[:, _LINES], table[:, _LINE_BYTES] = 1, _HEAD_BYTES
    table[:, _PLACE] = _HEAD_BYTES * np.arange(len(local))
    heads = bytearray(_HEAD_BYTES * len(local))
    _read_files(local, table, heads)
    data = bytes(heads)
    for row, (place, size) in zip(local, table[:, [_PLACE, _SIZE]].tolist(), strict=True):
        if size >= 0 and isinstance(row.file, PathFile) and row.file.listed in (None, size):
            row.value = data[place : place + min(size, _HEAD_BYTES)], size

    def open_one(row: FileRow) -> None:
        file = row.file
        if whole and file.remote:
            file = BytesFile(file.whole())
        if row.value:
            head, size = row.value
        else:  # This also words the error, if the kernel has met one.
            head = file.read(0, min(size := file.size(), _HEAD_BYTES))
        row.value = ArrayFile(file, head, size, options)

    for_each(rows, open_one, together=True)


def read_directly(rows: list[FileRow], batch: NDArray[Any]) -> list[FileRow]:
    """Have the kernel read each row that is one range of a local file straight into its place in
    the `batch`, without the GIL. Returns the other rows."""
    direct, others, lines = [], [], []
    padded, row_bytes, dtype = batch.shape[1:], batch.strides[0], batch.dtype
    for place, row in enumerate(rows):
        if row.error:
            continue
        file, crop, layout = row.value, row.crop, None
        header = file.header
        if NATIVE and file.file.local_path and header.dtype == dtype and not header.fortran:
            if not crop:
                layout, offset = _layout(file.shape, padded, dtype.itemsize), 0
            elif crop.axes == (0,) and not crop.resized:
                layout = _layout(crop.sides, padded, dtype.itemsize)
                offset = int(crop.starts[0]) * (file.nbytes // max(file.shape[0], 1))
        if layout:
            direct.append(row)
            lines.append((header.size + offset, *layout[:2], place * row_bytes, layout[2], 0))
        else:
            others.append(row)
    if not (direct and batch.size):
        return others
    _read_files(direct, table := np.array(lines, np.int64), batch.reshape(-1).view(np.uint8))
    sizes = zip(direct, table[:, _SIZE].tolist(), strict=True)
    return others + [row for row, size in sizes if size != row.value.size]


def _read_files(rows: list[FileRow], table: NDArray[np.int64], memory: Any) -> None:
    """For each row, read from `_OFFSET` on until the file ends or `_LINES` of `_LINE_BYTES` are
    full. They begin at `_PLACE` of the memory, `_STRIDE` apart. `_SIZE` is set to the file's size,
    or to -1 if it cannot be read."""
    if rows:
        paths = tuple([os.fsencode(str(row.file.local_path)) for row in rows])
        kernel.read_files(paths, table, memory)


@lru_cache(4096)
def _layout(
    shape: tuple[int, ...], padded: tuple[int, ...], itemsize: int
) -> tuple[int, int, int] | None:
    """The lines, bytes of a line and stride of an array in its padding, if one stride will do."""
    short = [axis for axis in range(1, len(shape)) if shape[axis] != padded[axis]]
    if not short:
        return 1, math.prod(shape) * itemsize, 0
    if len(short) > 1:
        return None
    before, after = math.prod(shape[: short[0]]), math.prod(shape[short[0] + 1 :]) * itemsize
    return before, shape[short[0]] * after, padded[short[0]] * after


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
def _extent(
    shape: tuple[int, ...], sides: tuple[int, ...], itemsize: int, fortran: bool
) -> tuple[tuple[int, ...], int, int]:
    """The strides of a stored array, the bytes that a part with these `sides` spans, and those of
    them that lie between its items."""
    inner = (shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape)))
    strides = tuple(itemsize * math.prod(each) for each in inner)
    span = itemsize + sum((side - 1) * stride for side, stride in zip(sides, strides, strict=True))
    return strides, span, span - itemsize * math.prod(sides)
