"""Rows that may differ on every axis, padded to one shape, and their place in a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.batch_memory import batch_array
from shardloader.collate.decoders.base import Decoder
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, FieldType, Ints
from shardloader.columns.dtypes import as_array, pad_value, unrounded
from shardloader.errors import DataError

Shape = tuple[int, ...]
SHAPE = "_shape"


@dataclass(eq=False)
class PaddedColumn(Column):
    """`array` has each row at the start of every axis, and `shapes` has their shapes. Their lengths
    are along `axis`. No batch of them is smaller than `least`."""

    array: NDArray[Any]
    shapes: Ints
    pad: Any
    axis: int
    least: Shape

    @classmethod
    def blank(
        cls,
        shapes: Sequence[Shape | None],
        dtype: np.dtype[Any],
        pad: Any,
        axis: int = 0,
        least: Shape | None = None,
        pool: Pool | None = None,
    ) -> "PaddedColumn":
        """A column whose rows have yet to be written. A row of the shape None has failed."""
        none = (0,) * next((len(shape) for shape in shapes if shape is not None), 1)
        table = np.array([none if shape is None else shape for shape in shapes], np.int64)
        least = least or none
        greatest = np.maximum(table.max(axis=0), least).astype(np.int64)
        array = batch_array((len(table), *greatest.tolist()), dtype, pool)
        if (table != greatest).any():
            _fill(array, pad)
        return cls(array, table, pad, axis, least)

    @property
    def type(self) -> FieldType:
        return FieldType("ragged", self.array.dtype)

    def __len__(self) -> int:
        return len(self.array)

    def view(self, row: int) -> NDArray[Any]:
        index: Any = row, *map(slice, self.shapes[row].tolist()), ...
        return self.array[index]  # type: ignore[no-any-return]

    def _row(self, row: int) -> NDArray[Any]:
        return self.view(row).copy()

    def slice(self, start: int, stop: int) -> "PaddedColumn":
        return self.taken(np.arange(start, stop))

    def buffers(self) -> list[NDArray[Any]]:
        return [self.array, self.shapes]

    def lengths(self) -> Ints:
        """A single value counts as one item."""
        return self.shapes[:, self.axis] if self.has_axis else np.ones(len(self), np.int64)

    @property
    def has_axis(self) -> bool:
        return 1 - self.array.ndim <= self.axis < self.array.ndim - 1

    @property
    def width(self) -> int:
        return int(self.array.shape[1:][self.axis]) if self.has_axis else 1

    def taken(self, places: Ints) -> "PaddedColumn":
        """Those rows, with no more padding than they need."""
        shapes = self.shapes[places]
        sides = np.maximum(shapes.max(axis=0), self.least).astype(np.int64).tolist()
        index: Any = places, *map(slice, sides)
        return replace(self, array=self.array[index], shapes=shapes)

    def with_width(self, width: int, pool: Pool | None = None) -> "PaddedColumn":
        """The rows, cut or padded to this length."""
        shape, shapes = list(self.array.shape[1:]), self.shapes.copy()
        if self.width == width or not self.has_axis:
            return self
        shape[self.axis] = width
        shapes[:, self.axis] = np.minimum(self.lengths(), width)
        array = batch_array((len(self), *shape), self.array.dtype, pool)
        _fill(array, self.pad)
        common = tuple(map(slice, map(min, array.shape, self.array.shape)))
        array[common] = self.array[common]
        return replace(self, array=array, shapes=shapes)


def padded_rows(
    name: str,
    rows: Sequence[NDArray[Any] | None],
    pad: Any,
    axis: int = 0,
    least: Shape | None = None,
    pool: Pool | None = None,
) -> PaddedColumn:
    """A row that is None has failed."""
    whole = [row for row in rows if row is not None]
    if len(ranks := {row.ndim for row in whole}) > 1:
        raise DataError(
            f"field {name!r} has arrays of {min(ranks)} and of {max(ranks)} dimensions; give all "
            "rows the same number"
        )
    dtype = whole[0].dtype if whole else np.dtype(np.uint8)
    if any(row.dtype != dtype for row in whole):
        dtype = unrounded(np.concatenate(whole, axis=None), whole, name).dtype
    shapes = [None if row is None else row.shape for row in rows]
    column = PaddedColumn.blank(shapes, dtype, pad_value(pad, dtype, name), axis, least, pool)
    for place, row in enumerate(rows):
        if row is not None:
            column.view(place)[...] = row
    return column


def padded_again(decoders: Mapping[str, Decoder], rows: Sequence[Any]) -> dict[str, Column]:
    """The padded fields in the `rows` of a transform or a dataset, where they are still arrays of
    numbers."""
    columns: dict[str, Column] = {}
    for name, decoder in decoders.items():
        values = [row.get(name) if isinstance(row, Mapping) else None for row in rows]
        if decoder._padding and all(hasattr(value, "__array__") for value in values):
            arrays, (pad, axis) = list(map(as_array, values)), decoder._padding
            if not any(each.dtype.hasobject for each in arrays):
                columns[name] = padded_rows(name, arrays, pad, axis)
    return columns


def _fill(array: NDArray[Any], pad: Any) -> None:
    if any(np.asarray(pad).tobytes()):
        array[...] = pad
    elif array.size:  # Bytes are set several times as fast as wider numbers.
        array.reshape(-1).view(np.uint8).fill(0)
