"""Dense, ragged, text and object columns, and making them from rows or from each other."""

import bisect
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.dtypes import (
    LossyCastError,
    as_array,
    cast,
    cast_lossily,
    join_alike,
    kind_of,
    unrounded,
)
from shardloader.errors import DataError

Ints = NDArray[np.int64]
#: Rows of a shard whose values cannot be read, in groups with the reason of each.
BadRows = list[tuple[Ints, str]]


@dataclass(frozen=True)
class FieldType:
    """`shape` is that of a dense row, or the trailing dimensions of a ragged one."""

    kind: Literal["dense", "ragged", "text", "binary", "object"]
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    #: The name of each label, where the source tells them.
    classes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def differs_in_dtype(self, other: "FieldType") -> bool:
        """And in nothing else."""
        return (self.kind, self.shape) == (other.kind, other.shape) and self != other

    def __str__(self) -> str:
        if self.dtype is None:
            return self.kind
        dimensions = ["*"] * (self.kind == "ragged") + [str(size) for size in self.shape]
        return f"{self.dtype}[{', '.join(dimensions)}]" if dimensions else str(self.dtype)


class Column(ABC):
    """A row that is handed out is a copy, so that no function can alter a cached shard."""

    @property
    @abstractmethod
    def type(self) -> FieldType: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _row(self, row: int) -> Any: ...

    @abstractmethod
    def slice(self, start: int, stop: int) -> "Column": ...

    @abstractmethod
    def buffers(self) -> list[NDArray[Any]]:
        """The arrays that hold the rows."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    @property
    def segments(self) -> Sequence["Column"]:
        return (self,)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return self.take(range(len(self))[row])
        row, count = operator.index(row), len(self)
        if not -count <= row < count:
            raise IndexError(f"row {row} is out of range for {count} rows")
        return self._row(row % count)

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, range(len(self)))

    def take(self, rows: Iterable[int] | Ints) -> list[Any]:
        numbers = rows.tolist() if isinstance(rows, np.ndarray) else list(rows)
        inside = numbers and 0 <= min(numbers) <= max(numbers) < len(self)
        return self._rows(numbers) if inside else list(map(self.__getitem__, numbers))

    def _rows(self, rows: list[int]) -> list[Any]:
        return list(map(self._row, rows))

    def lengths(self) -> Ints:
        raise TypeError(f"rows of type {self.type} have no lengths")


def _plain(array: NDArray[Any], *, whole: bool) -> NDArray[Any]:
    """Native-endian, with each row (or the whole) contiguous; copied only if it is not."""
    array = as_array(array)
    ordered = (array if whole else array[:1]).flags.c_contiguous and array.strides[0] >= 0
    if array.dtype.isnative and ordered:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


class DenseColumn(Column):
    """Rows of one shape. They may overlap or lie apart in memory."""

    def __init__(self, array: NDArray[Any]) -> None:
        if np.ndim(array) == 0:
            raise DataError("a single value has no rows; give an array of one dimension or more")
        self.array = _plain(array, whole=False)

    @property
    def type(self) -> FieldType:
        return FieldType("dense", self.array.dtype, self.array.shape[1:])

    def __len__(self) -> int:
        return len(self.array)

    def _row(self, row: int) -> Any:
        value = self.array[row]
        return value.copy() if isinstance(value, (np.ndarray, np.void)) else value

    def _rows(self, rows: list[int]) -> list[Any]:
        return list(self.array[rows]) if self._has_scalars else super()._rows(rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array) if self._has_scalars else super().__iter__()

    @property
    def _has_scalars(self) -> bool:
        return self.array.ndim == 1 and self.array.dtype.kind != "V"

    def slice(self, start: int, stop: int) -> "DenseColumn":
        return DenseColumn(self.array[start:stop])

    def buffers(self) -> list[NDArray[Any]]:
        return [self.array]


def _trim(values: NDArray[Any], offsets: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Check offsets, and cut the values to the part that they cover."""
    offsets = np.asarray(offsets)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) == 0:
        raise DataError(
            f"offsets must be one or more integers in a row, not {offsets.dtype}{offsets.shape}"
        )
    if np.ndim(values) == 0:
        raise DataError("the values of ragged rows need one dimension or more")
    offsets = np.ascontiguousarray(offsets, np.int64)
    falling = np.flatnonzero(offsets[1:] < offsets[:-1])
    if len(falling):
        row = falling[0]
        raise DataError(f"the offsets fall at row {row}, from {offsets[row]} to {offsets[row + 1]}")
    first, last = int(offsets[0]), int(offsets[-1])
    if first < 0 or last > len(values):
        raise DataError(
            f"the offsets run from {first:,} to {last:,}, outside the {len(values):,} values"
        )
    return _plain(values[first:last], whole=True), offsets - first if first else offsets


class RaggedColumn(Column):
    """Row i is `values[offsets[i]:offsets[i + 1]]`; `lists` hands it out as a Python list."""

    def __init__(self, values: NDArray[Any], offsets: NDArray[Any], lists: bool = False) -> None:
        self.values, self.offsets = _trim(values, offsets)
        self.lists = lists

    @property
    def type(self) -> FieldType:
        return FieldType("ragged", self.values.dtype, self.values.shape[1:])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _row(self, row: int) -> Any:
        value = self.values[self.offsets[row] : self.offsets[row + 1]]
        return value.tolist() if self.lists else value.copy()

    def _rows(self, rows: list[int]) -> list[Any]:
        numbers = np.array(rows)
        return list(self._between(self.offsets[numbers], self.offsets[numbers + 1]))

    def __iter__(self) -> Iterator[Any]:
        return self._between(self.offsets[:-1], self.offsets[1:])

    def _between(self, starts: Ints, stops: Ints) -> Iterator[Any]:
        spans = map(slice, starts.tolist(), stops.tolist())
        own: Any = np.ndarray.tolist if self.lists else np.ndarray.copy
        return map(own, map(self.values.__getitem__, spans))

    def slice(self, start: int, stop: int) -> "RaggedColumn":
        return RaggedColumn(self.values, self.offsets[start : stop + 1], self.lists)

    def buffers(self) -> list[NDArray[Any]]:
        return [self.values, self.offsets]

    def lengths(self) -> Ints:
        return np.diff(self.offsets)


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges_of(starts: Ints, counts: Ints) -> Ints:
    """The ranges that begin at `starts` and have `counts` numbers, end to end."""
    ends = offsets_of(counts)
    numbers: Ints = np.repeat(starts - ends[:-1], counts)
    numbers += np.arange(ends[-1])
    return numbers


class TextColumn(Column):
    """Strings stored end to end as UTF-8, or with `binary`, bytes."""

    def __init__(self, utf8: NDArray[Any], offsets: NDArray[Any], binary: bool = False) -> None:
        self.utf8, self.offsets = _trim(utf8, offsets)
        self.binary = binary
        if self.utf8.ndim != 1 or self.utf8.itemsize != 1:
            raise DataError(f"text must be stored as bytes, not as {utf8.dtype}{utf8.shape}")

    @classmethod
    def of(cls, strings: Iterable[str | bytes], binary: bool = False) -> "TextColumn":
        items = list(strings)
        binary = binary or (bool(items) and all(isinstance(item, bytes) for item in items))
        parts = [s if isinstance(s, bytes) else s.encode("utf-8", "surrogatepass") for s in items]
        utf8 = np.frombuffer(b"".join(parts), np.uint8)
        return cls(utf8, offsets_of([len(part) for part in parts]), binary)

    @property
    def type(self) -> FieldType:
        return FieldType("binary" if self.binary else "text")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def _row(self, row: int) -> str | bytes:
        return self._decode(self.utf8[self.offsets[row] : self.offsets[row + 1]].tobytes())

    def _decode(self, data: bytes) -> str | bytes:
        try:
            return data if self.binary else data.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            raise DataError(f"the text {data[:40]!r} is not UTF-8: {error.reason}") from None

    def tolist(self) -> list[Any]:
        data = self.utf8.tobytes()
        return [self._decode(data[start:stop]) for start, stop in pairwise(self.offsets.tolist())]

    def slice(self, start: int, stop: int) -> "TextColumn":
        return TextColumn(self.utf8, self.offsets[start : stop + 1], self.binary)

    def buffers(self) -> list[NDArray[Any]]:
        return [self.utf8, self.offsets]

    def lengths(self) -> Ints:
        return np.diff(self.offsets)


class ObjectColumn(Column):
    """Anything with a length and indexing: the slow path. `copy` guards rows of a shard."""

    def __init__(self, items: Any, copy: bool = False) -> None:
        self.items, self.copy = items, copy

    @property
    def type(self) -> FieldType:
        return FieldType("object")

    def __len__(self) -> int:
        return len(self.items)

    def _row(self, row: int) -> Any:
        return deepcopy(self.items[row]) if self.copy else self.items[row]

    def slice(self, start: int, stop: int) -> "ObjectColumn":
        return ObjectColumn(self.items[start:stop], self.copy)

    def buffers(self) -> list[NDArray[Any]]:
        return []

    @property
    def nbytes(self) -> int:
        """An estimate, from a few rows."""
        sample = range(0, len(self), max(len(self) // 16, 1))
        return sum(sys.getsizeof(self.items[i]) for i in sample) * len(self) // max(len(sample), 1)


class ChainedColumn(Column):
    """Columns of one type, end to end, without a copy."""

    def __init__(self, segments: Sequence[Column]) -> None:
        self._segments = segments
        self._starts = [0, *accumulate(map(len, segments))]

    @property
    def type(self) -> FieldType:
        return self._segments[0].type

    @property
    def segments(self) -> Sequence[Column]:
        return self._segments

    def __len__(self) -> int:
        return self._starts[-1]

    def _row(self, row: int) -> Any:
        place = bisect.bisect_right(self._starts, row) - 1
        return self._segments[place]._row(row - self._starts[place])

    def slice(self, start: int, stop: int) -> Column:
        pieces = [
            segment.slice(max(start - first, 0), min(stop - first, len(segment)))
            for segment, first in zip(self._segments, self._starts, strict=False)
            if first < stop and first + len(segment) > start
        ]
        return ChainedColumn(pieces) if pieces else self._segments[0].slice(0, 0)

    def buffers(self) -> list[NDArray[Any]]:
        return [buffer for segment in self._segments for buffer in segment.buffers()]

    def lengths(self) -> Ints:
        return np.concatenate([segment.lengths() for segment in self._segments])


_NUMBERS = "biufc"


def as_column(data: Any) -> Column:
    """Ragged if the rows are arrays or lists of numbers, text if strings, else as they are."""
    if isinstance(data, Column):
        return data
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return DenseColumn(data)
    if not isinstance(data, np.ndarray | list | tuple):
        return ObjectColumn(data)
    if isinstance(data, np.ndarray) and data.ndim == 0:
        raise DataError("a single object has no rows; give an array of one dimension or more")
    items = data.tolist() if isinstance(data, np.ndarray) else list(data)
    if (values := join_alike(items, ragged=True)) is not None:
        return RaggedColumn(values, offsets_of(list(map(len, items))))
    kinds = set(map(type, items))
    if kinds in ({str}, {bytes}, {np.str_}):
        return TextColumn.of(items)
    column: Column | None = None
    if kinds and kinds <= {np.ndarray, list}:
        column = _ragged(items, lists=kinds == {list})
    elif len(kinds) == 1 and isinstance(items[0], int | float | np.number | np.bool_):
        array = np.array(items)
        # NumPy makes floats of integers that no one integer type holds.
        exact = array.dtype.kind in ("iu" if kinds == {int} else _NUMBERS)
        column = DenseColumn(array) if exact else None
    return ObjectColumn(items, copy=True) if column is None else column


def _ragged(items: list[Any], lists: bool) -> RaggedColumn | None:
    try:
        # An empty list has no dtype or trailing shape of its own.
        rows = [i if type(i) is np.ndarray else _numbers(i) for i in items if len(i)]
        rows = rows or [np.zeros(0, np.int64) if lists else np.asarray(items[0])]
        values = unrounded(np.concatenate(rows), items, "")
    except (TypeError, ValueError):
        return None
    if kind_of(values.dtype) not in _NUMBERS:
        return None
    return RaggedColumn(values, offsets_of(list(map(len, items))), lists)


def _numbers(item: Any) -> Any:
    if isinstance(item, list) and hasattr(item[0], "__len__"):
        if hasattr(item[0], "requires_grad"):  # NumPy cannot convert every tensor by itself
            return np.stack(list(map(as_array, item)))
        # Old NumPy warns, where new NumPy raises, when nested lists differ in length.
        if len(set(map(len, item))) > 1:
            raise ValueError("nested rows differ in length")
    return as_array(item)


def chain(columns: Sequence[Column]) -> Column:
    """The columns end to end. Empty ones are passed over, whatever their type."""
    segments = [part for column in columns for part in column.segments if len(part)]
    if len(segments) <= 1:
        return segments[0] if segments else columns[0]
    types = {segment.type for segment in segments}
    if len(types) > 1:
        dense = [part.array for part in segments if isinstance(part, DenseColumn)]
        forms = {(array.dtype.kind, array.shape[1:]) for array in dense}
        if len(dense) == len(segments) and len(forms) == 1 and dense[0].dtype.kind in "SU":
            return DenseColumn(np.concatenate(dense))  # strings of several widths
        raise DataError(f"cannot join rows of types {' and '.join(sorted(map(str, types)))}")
    return ChainedColumn(segments)


def cast_column(
    column: Column, dtype: Any, name: str, bad_rows: BadRows | None = None, first_row: int = 0
) -> Column:
    """One dense or ragged segment as `dtype`. With `bad_rows`, the rows that would change are
    added to that list, and their values mean nothing."""
    values, *offsets = column.buffers()
    try:
        values = cast(values, dtype, name)
    except LossyCastError as error:
        if bad_rows is None:
            raise
        values, lost = cast_lossily(values, dtype)
        items = np.asarray(lost.reshape(len(values), -1).any(axis=1))
        rows = np.diff(offsets_of(items)[offsets[0]]) if offsets else items
        bad_rows.append((first_row + np.flatnonzero(rows), str(error)))
    return RaggedColumn(values, offsets[0]) if offsets else DenseColumn(values)
