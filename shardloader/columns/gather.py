"""Gathers and pads a column's rows for a run of batches, through the kernel."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.columns import twin
from shardloader.columns.build import chain
from shardloader.columns.casting import cast_column, pad_value
from shardloader.columns.column import (
    Column,
    DenseColumn,
    Ints,
    RaggedColumn,
    TextColumn,
    offsets_of,
)
from shardloader.columns.kernel import kernel
from shardloader.columns.stripes import Empty, Stripe
from shardloader.errors import DataError
from shardloader.memory.mapping import spanned_bytes


class Gather:
    """Batch b is `rows[bounds[b]:bounds[b + 1]]`. Row -1 is filler: empty, or all padding."""

    def __init__(
        self,
        column: Column,
        *,
        name: str = "data",
        pad: Any = 0,
        dtype: DTypeLike | None = None,
        round_to: int = 1,
    ) -> None:
        stored = column.type
        if stored.dtype is None:
            raise TypeError(f"field {name!r} holds {stored}, and only arrays can be gathered")
        self.column, self.name, self.round_to = column, name, round_to
        self.ragged = stored.kind == "ragged"
        self.dtype = stored.dtype if dtype is None else np.dtype(dtype)
        self._stored, self._shape = stored.dtype, stored.shape
        self._pad = pad_value(pad, self.dtype, name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_source"}

    @cached_property
    def _source(self) -> twin.Source:
        item_bytes = math.prod(self._shape) * self._stored.itemsize
        return kernel.source([_segment(s, item_bytes) for s in self.column.segments], item_bytes)

    def lengths(self, rows: Ints) -> Ints:
        out = np.empty(len(rows), np.int64)
        try:
            kernel.lengths(self._source, _ints(rows), out)
        except ValueError as error:
            raise DataError(f"field {self.name!r}: {error}") from None
        return out

    def __call__(
        self, rows: Ints, bounds: Ints, empty: Empty = np.empty, widths: Ints | None = None
    ) -> Stripe:
        """Ragged rows are padded to `widths`, and cut to them; by default to the longest."""
        rows, bounds = _ints(rows), _ints(bounds)
        sizes = np.diff(bounds)
        if not self.ragged:
            widths = np.ones(len(sizes), np.int64)
        elif widths is None:
            widths = round_up(longest(self.lengths(rows), bounds), self.round_to)
        leading = [sizes, widths] if self.ragged else [sizes]
        return self._stripe(rows, bounds, widths, leading, None, empty)

    def packed(self, rows: Ints, bounds: Ints, lines: Ints, width: int, empty: Empty) -> Stripe:
        """Line i holds `rows[bounds[i]:bounds[i + 1]]` end to end; batch b has `lines[b]` lines."""
        widths = np.full(len(bounds) - 1, width, np.int64)
        leading = [lines, np.full(len(lines), width, np.int64)]
        return self._stripe(_ints(rows), _ints(bounds), widths, leading, offsets_of(lines), empty)

    def compact(self, rows: Ints) -> Column:
        """A new column of just these rows, in their stored dtype."""
        rows = _ints(rows)
        offsets = offsets_of(self.lengths(rows)) if self.ragged else None
        items = len(rows) if offsets is None else int(offsets[-1])
        values = np.empty((items, *self._shape), self._stored)
        bounds, widths = _ints([0, len(rows)]), _ints([items if self.ragged else 1])
        out = values.reshape(-1).view(np.uint8)
        kernel.gather(self._source, rows, bounds, widths, self.ragged, b"\0", out)
        return DenseColumn(values) if offsets is None else RaggedColumn(values, offsets)

    def _stripe(
        self,
        rows: Ints,
        bounds: Ints,
        widths: Ints,
        leading: list[Ints],
        line_bounds: Ints | None,
        empty: Empty,
    ) -> Stripe:
        source, widths = self._source, _ints(widths)
        if self.dtype != self._stored:
            # The cast comes first, since the stored dtype may not hold the pad value.
            source = Gather(cast_column(self.compact(rows), self.dtype, self.name))._source
            rows = np.where(rows < 0, -1, np.arange(len(rows)))
        pad = self._pad.tobytes()
        pad = pad if len(set(pad)) > 1 else pad[:1] or b"\0"
        packed = line_bounds is not None

        def fill(first: int, last: int, out: NDArray[np.uint8]) -> None:
            if line_bounds is not None:
                first, last = line_bounds[first], line_bounds[last]
            kernel.gather(
                source, rows, bounds[first : last + 1], widths[first:last], packed, pad, out
            )

        return Stripe(leading, self._shape, self.dtype, empty, fill)


def numbering(
    lengths: Ints,
    bounds: Ints,
    widths: Ints,
    empty: Empty,
    lines: Ints | None = None,
    positions: bool = False,
) -> Stripe:
    """int32 arrays shaped like padded batches (with `lines`, packed ones, and `widths` of lines):
    each item's row in its line, from 1, or its position in its row. Padding is 0."""
    packed = lines is not None
    groups = np.arange(len(bounds)) if lines is None else offsets_of(lines)
    leading = [np.diff(bounds) if lines is None else lines, widths[groups[:-1]]]

    def fill(first: int, last: int, out: NDArray[np.uint8]) -> None:
        first, last = groups[first], groups[last]
        kernel.number(lengths, bounds[first : last + 1], widths[first:last], packed, positions, out)

    return Stripe(leading, (), np.dtype(np.int32), empty, fill)


class TextGather:
    """Rows of text or bytes, copied by the kernel and then decoded. Filler is empty."""

    def __init__(self, column: Column) -> None:
        encoded = [
            RaggedColumn(a, b) for a, b in (segment.buffers() for segment in column.segments)
        ]
        self._gather, self._binary = Gather(chain(encoded)), column.type.kind == "binary"

    def __call__(self, rows: Ints) -> list[Any]:
        utf8, offsets = self._gather.compact(rows).buffers()
        return TextColumn(utf8, offsets, self._binary).tolist()


def longest(lengths: Ints, bounds: Ints) -> Ints:
    """The greatest length in each batch; 0 in an empty one."""
    greatest = np.maximum.reduceat(np.append(lengths[: bounds[-1]], 0), bounds[:-1])
    return np.where(bounds[1:] > bounds[:-1], greatest, 0)


def round_up(lengths: Ints, multiple: int) -> Ints:
    return lengths if multiple == 1 else -(-lengths // multiple) * multiple


def _ints(values: Any) -> Ints:
    return np.ascontiguousarray(values, np.int64)


def _segment(column: Column, item_bytes: int) -> twin.Segment:
    array, *offsets = column.buffers()
    stride = array.strides[0] if len(array) > 1 and item_bytes and not offsets else item_bytes
    return spanned_bytes(array), offsets[0] if offsets else None, len(array), stride
