"""The rows of one array of a store, whether they lie in one piece or in chunks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import (
    BadRows,
    Column,
    DenseColumn,
    Ints,
    RaggedColumn,
    TextColumn,
    offsets_of,
    ranges_of,
)
from shardloader.errors import DataError, RefusedError, ran_out
from shardloader.formats.numpy.reader import string_column
from shardloader.formats.numpy.stored_array import Header
from shardloader.formats.reader import slices_of
from shardloader.formats.recent import Recent
from shardloader.formats.storage.content import damaged
from shardloader.formats.stores.store import ArrayLayout, Store, library_errors

# These four decide the blocks, and so users' streams. A block has at least this many bytes or
# rows, which still gives a window a thousand of them.
_BLOCK_BYTES, _BLOCK_ROWS, _MOST_BLOCKS = 512 << 10, 1024, 1 << 18
_SHARED_BYTES = 64 << 20
# Decoded chunks that several blocks have a part of, as those of labels beside images.
_shared: Recent[NDArray[Any]] = Recent(_SHARED_BYTES, lambda rows: rows.nbytes + 1024)


class StoreArray:
    """It has what `ArraysReader` needs of an array. `fill` is the user's, for absent chunks."""

    def __init__(self, store: Store, name: str, layout: ArrayLayout, fill: Any = None) -> None:
        self._store, self._name, self.layout, self.fill = store, name, layout, fill
        self.what = f"field {name!r}"
        self.header = Header(layout.dtype, layout.shape, False, 0)
        self.nbytes = self.header.nbytes

    def view(self, start: int, stop: int) -> NDArray[Any]:
        """Rows for use while the store is open."""
        layout, content = self.layout, self._store.content
        if layout.offset is None or not content:
            return self.take(np.array([[start, stop]]))
        offset, size = layout.offset + start * layout.row_bytes, (stop - start) * layout.row_bytes
        shape, raw = (stop - start, *layout.shape[1:]), content.view(offset, size, self.what)
        return np.ndarray(shape, layout.dtype, raw)

    def keep(self, part: NDArray[Any]) -> NDArray[Any]:
        mapped = self.layout.offset is not None and self._store.content
        return mapped.keep(part) if mapped else np.ascontiguousarray(part)

    def take(self, ranges: Ints) -> NDArray[Any]:
        """A copy of rising `[start, stop]` ranges, end to end."""
        layout = self.layout
        if layout.offset is not None:
            return slices_of(self.view(0, layout.shape[0]), ranges)
        filled = [(start, stop) for start, stop in ranges.tolist() if start < stop]
        if not (filled and layout.row_bytes):
            return np.empty((int(np.diff(ranges).sum()), *layout.shape[1:]), layout.dtype)
        try:
            with library_errors(f"{self.what} is damaged in {_rows(filled[0][0], filled[-1][1])}"):
                if layout.raw:
                    return self._assembled(ranges_of(ranges[:, 0], ranges[:, 1] - ranges[:, 0]))
                parts = [part for own in filled for part in self._decoded(*own)]
                return parts[0] if len(parts) == 1 else np.concatenate(parts)
        finally:  # A change may be the cause of an error, too.
            for start, stop in _joined(filled, layout.chunks[0] if layout.chunks else 1):
                self._check(start, stop)

    def intact(self, start: int, stop: int, bad_rows: BadRows) -> NDArray[Any]:
        """Rows of one size, with zeros for those of bad chunks, which are added to `bad_rows`.
        It is an error if no chunk is good."""
        try:
            return self.view(start, stop)
        except DataError as error:
            if not (self.layout.chunks and _is_damage(error)) or self.layout.variable:
                raise
            size, lost = self.layout.chunks[0], []
            rows = np.zeros((stop - start, *self.layout.shape[1:]), self.layout.dtype)
            bounds = [start, *range(start - start % size + size, stop, size), stop]
            for first, last in pairwise(bounds):
                try:
                    rows[first - start : last - start] = self.view(first, last)
                except DataError as own:
                    if not _is_damage(own):
                        raise
                    lost.append((np.arange(first, last), str(own)))
            if len(lost) == len(bounds) - 1:
                raise
            bad_rows.extend(lost)
            return rows

    def column(self, rows: NDArray[Any]) -> Column:
        """The column of rows that were read, or of a member of their records."""
        kind = self.layout.variable
        if kind is None:
            strings = rows.dtype.kind in "US"
            return string_column(self._name, rows) if strings else DenseColumn(self.keep(rows))
        items = rows.tolist()
        if kind.kind == "ragged":
            values = np.concatenate([np.empty(0, kind.dtype), *items], dtype=kind.dtype)
            return RaggedColumn(values, offsets_of(list(map(len, items))))
        column = TextColumn.of(items)
        return TextColumn(column.utf8, column.offsets, binary=kind.kind == "binary")

    def absent_rows(self, start: int, stop: int) -> int:
        spans = {own[:2] for own in self._store.absent(self.layout, start, stop)}
        return sum(min(last, stop) - max(first, start) for first, last in spans)

    def _check(self, start: int, stop: int) -> None:
        """A chunk that is not stored may be lost, so only the user can say what it holds."""
        absent = self._store.absent(self.layout, start, stop)
        value = self.layout.fill_value
        if absent and not _is_fill(self.fill, value):
            first, last, name = absent[0]
            shown = _as_code(value)
            raise DataError(
                f"{self.what} lacks {name} of {_rows(first, min(last, self.layout.shape[0]))}. If "
                "it was lost or is yet to be written, complete the store. If it was left out "
                f"because all its values are {shown}, say so with sl.Field(fill={shown})"
            )

    def _decoded(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        """The rows in parts. Chunks that other reads need too are kept for those."""
        layout, size = self.layout, self.layout.decoded_rows
        if not size or not _can_be_shared(layout):
            yield self._values(start, stop)
            return
        inner = min(start + -start % size, stop), stop - stop % size * (stop < layout.shape[0])
        for first, last in pairwise(sorted({start, inner[0], max(inner), stop})):
            base = first - first % size
            end = min(base + size, layout.shape[0])
            if first == base and last >= end:
                yield self._values(first, last)
                continue
            rows = _shared.get((layout, base), partial(self._checked, base, end))
            yield rows[first - base : last - base].copy()

    def _checked(self, start: int, stop: int) -> NDArray[Any]:
        rows = self._values(start, stop)
        self._check(start, stop)
        return rows

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        rows, packing = self._store.decode(self.layout, start, stop), self.layout.packing
        if packing and packing.rounds(rows := packing(rows)):
            raise RefusedError(
                f"{self.what} marks missing values, so it is read as floats, which would round its "
                "integers; give it as an open array, or leave it out of `fields`"
            )
        return rows

    def _assembled(self, rows: Ints) -> NDArray[Any]:
        """These rising rows, copied from chunks that need no decoding."""
        layout, chunks = self.layout, self.layout.chunks or ()
        result = np.empty((len(rows), *layout.shape[1:]), layout.dtype)
        across = [
            [
                (n, slice(at, at + size), slice(length - at))
                for n, at in enumerate(range(0, length, size))
            ]
            for length, size in zip(layout.shape[1:], chunks[1:], strict=True)
        ]
        numbers, within = np.divmod(rows, chunks[0])
        cuts = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()
        for first, last in pairwise(cuts):
            low, high = int(within[first]), int(within[last - 1]) + 1
            own = slice(low, high) if high - low == last - first else within[first:last]
            for axes in product(*across):
                place = (int(numbers[first]), *(axis[0] for axis in axes))
                target = (slice(first, last), *(axis[1] for axis in axes))
                if (raw := self._store.raw_chunk(layout, place)) is None:
                    result[target] = layout.fill_value
                elif len(raw) != (size := math.prod(chunks) * layout.dtype.itemsize):
                    raise damaged(
                        f"chunk {place} of {self.what} has {len(raw):,} of {size:,} bytes"
                    )
                else:
                    chunk = raw.view(layout.dtype).reshape(chunks)
                    result[target] = chunk[(own, *(axis[2] for axis in axes))]
        return result


def chunk_blocks(layouts: Iterable[ArrayLayout], rows: int, nbytes: int) -> tuple[int, ...] | None:
    """Blocks that are whole chunks of the largest array which is decoded; None if there is none."""
    decoded = [layout for layout in layouts if layout.decoded_rows]
    if not (decoded and rows):
        return None
    # An array with other rows has the values of a ragged field, or is not among the fields.
    aligned = [layout for layout in decoded if layout.shape[0] == rows] or decoded
    largest = max(aligned, key=lambda layout: layout.shape[0] * layout.row_bytes)
    step = max(largest.decoded_rows * rows // max(largest.shape[0], 1), 1)
    least = max(min(_BLOCK_BYTES * rows // max(nbytes, 1), _BLOCK_ROWS), rows // _MOST_BLOCKS, 1)
    least = max([least, *(own.decoded_rows for own in aligned if not _can_be_shared(own))])
    size = least + -least % step
    return (size,) * (rows // size) + (rows % size,) * bool(rows % size)


def _is_damage(error: DataError) -> bool:
    return not (isinstance(error, RefusedError) or ran_out(error))


def _can_be_shared(layout: ArrayLayout) -> bool:
    return layout.decoded_rows * layout.row_bytes <= _SHARED_BYTES // 4


def _joined(ranges: list[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    """Rising ranges, of which those that meet in a chunk of `size` rows are made one."""
    start, stop = ranges[0]
    for first, last in ranges[1:]:
        if first // size > (stop - 1) // size:
            yield start, stop
            start = first
        stop = last
    yield start, stop


def _rows(start: int, stop: int) -> str:
    return f"rows {start:,} to {stop - 1:,}"


def _is_fill(given: Any, stored: Any) -> bool:
    if given is None or _as_code(given) == _as_code(stored):
        return given is not None
    with suppress(TypeError, ValueError):
        return bool(given == stored)
    return False


def _as_code(value: Any) -> str:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return repr(str(value))
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return "0" if value is None or isinstance(value, tuple) else repr(value)
