"""`Stack` and `Pad`: one field's rows into one array."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.arguments import whole_number
from shardloader.batchify.base import ONLY_FIELD, Batchify
from shardloader.columns.dtypes import (
    as_array,
    cast,
    join_alike,
    kind_of,
    pad_value,
    stack_alike,
    unrounded,
)
from shardloader.errors import ConfigError, DataError


class Stack(Batchify):
    """A function that stacks rows of one shape into an array, along a new first axis.

    Args:
        dtype: The type to cast to; by default that of the rows. Without it, text stays a list.

    Raises:
        ConfigError: `dtype` is not a NumPy type.
        DataError: When called, the rows differ in shape, or a value does not fit `dtype`.

    Example:
        >>> batchify.Stack()([[1, 2], [3, 4]]).tolist()
        [[1, 2], [3, 4]]
    """

    def __init__(self, dtype: DTypeLike | None = None) -> None:
        self.dtype = _checked_dtype(dtype)

    def _batch(self, rows: Sequence[Any], name: str) -> Any:
        name = name or ONLY_FIELD
        if self.dtype is None and len(rows) and all(isinstance(row, str | bytes) for row in rows):
            return list(rows)
        batch = _stacked(rows, name)
        return batch if self.dtype is None else cast(batch, self.dtype, name)

    def __repr__(self) -> str:
        return f"Stack(dtype={_shown(self.dtype)})"


class Pad(Batchify):
    """A function that pads rows to the length of the longest, and stacks them into an array.

    Args:
        val: The value of padding.
        axis: The axis of a row along which lengths may differ.
        dtype: The type to cast to; by default that of the rows.
        round_to: Rounds the padded length up to a multiple of this.

    Raises:
        ConfigError: `axis` or `round_to` is not an integer, or `dtype` is not a NumPy type.
        DataError: When called, the rows differ along another axis, or a value does not fit `dtype`.

    Example:
        >>> batchify.Pad(val=-1)([[1, 2, 3], [4]]).tolist()
        [[1, 2, 3], [4, -1, -1]]
    """

    def __init__(
        self,
        val: Any = 0,
        axis: int = 0,
        dtype: DTypeLike | None = None,
        round_to: int | None = None,
    ) -> None:
        if not hasattr(axis, "__index__"):
            raise ConfigError(f"Pad's axis must be an integer, not {axis!r}")
        self.val = 0 if val is None else val  # a vocabulary without a pad token gives None
        self.axis = operator.index(axis)
        self.dtype = _checked_dtype(dtype)
        self.round_to = None if round_to is None else whole_number(round_to, "Pad's round_to")

    def _batch(self, rows: Sequence[Any], name: str) -> NDArray[Any]:
        name = name or ONLY_FIELD
        if self.axis == 0 and (values := join_alike(rows, ragged=True)) is not None:
            axis, lengths = 0, np.array(list(map(len, rows)))
        else:
            arrays = _as_arrays(rows, name)
            axis = self._checked_axis(arrays, name)
            lengths, dtype = np.array([a.shape[axis] for a in arrays]), _common_dtype(arrays, name)
            values = np.concatenate(arrays, axis, dtype=dtype, casting="unsafe")
        values = values if self.dtype is None else cast(values, self.dtype, name)
        step = self.round_to or 1
        shape = list(values.shape)
        shape[axis] = -(-int(lengths.max()) // step) * step
        batch = np.full((len(rows), *shape), pad_value(self.val, values.dtype, name), values.dtype)
        filled = np.arange(shape[axis]) < lengths[:, None]
        batch.swapaxes(1, axis + 1)[filled] = values.swapaxes(0, axis)
        return batch

    def _checked_axis(self, arrays: list[NDArray[Any]], name: str) -> int:
        """The axis, from 0, once all rows are known to agree on the other axes."""
        first = arrays[0].shape
        if not -len(first) <= self.axis < len(first):
            raise DataError(
                f"field {name!r} has rows of shape {first}, with no axis {self.axis} to pad"
                + ("" if first else "; use Stack() for it")
            )
        axis = self.axis % len(first)
        others = first[:axis] + first[axis + 1 :]
        shapes = list(map(operator.attrgetter("shape"), arrays))
        for shape in dict.fromkeys(shapes):
            if len(shape) != len(first) or shape[:axis] + shape[axis + 1 :] != others:
                i = shapes.index(shape)
                raise DataError(
                    f"field {name!r} cannot be padded: row {i} of the batch has shape {shape}, "
                    f"and row 0 has {first}; only axis {self.axis} may differ"
                )
        return axis

    def __repr__(self) -> str:
        return (
            f"Pad(val={self.val}, axis={self.axis}, dtype={_shown(self.dtype)}, "
            f"round_to={self.round_to})"
        )


def _stacked(rows: Sequence[Any], name: str) -> NDArray[Any]:
    if (batch := stack_alike(rows)) is not None:
        return batch
    arrays = _as_arrays(rows, name)
    for i, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise DataError(
                f"field {name!r} cannot be stacked: row {i} of the batch has shape "
                f"{array.shape}, and row 0 has {arrays[0].shape}; use Pad() for it"
            )
    return np.array(arrays, _common_dtype(arrays, name), order="C")


def _as_arrays(rows: Sequence[Any], name: str) -> list[NDArray[Any]]:
    if not len(rows):
        raise DataError(f"field {name!r}: a batch needs at least one row")
    arrays = [_as_array(row, name) for row in rows]
    # An empty list has no type or trailing shape of its own, so it takes its neighbours'.
    blank = [i for i, row in enumerate(rows) if isinstance(row, list | tuple) and not row]
    if blank:
        model = next((a for a in arrays if a.size and a.ndim), np.empty(0, np.int64))
        for i in blank:
            arrays[i] = model[:0]
    return arrays


def _as_array(row: Any, name: str) -> NDArray[Any]:
    try:
        array = as_array(row.asnumpy() if hasattr(row, "asnumpy") else row)
    except ValueError as error:
        raise DataError(
            f"field {name!r} has a row that is not one array ({error}); "
            "for rows with several fields use Tuple or Dict"
        ) from None
    if not isinstance(row, list | tuple):
        return array
    if array.dtype.kind in "SU" and any(isinstance(value, int | float) for value in row):
        raise DataError(
            f"field {name!r} has text beside numbers in the row {row!r:.60}; "
            "give each row as a tuple or a dict of its fields"
        )
    return unrounded(array, [row], name)


def _common_dtype(arrays: list[NDArray[Any]], name: str) -> np.dtype[Any]:
    """A native type for all rows. Empty rows have no say, as `np.array([])` is float64."""
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    kinds = set(map(kind_of, dtypes))
    if kinds & set("biufc") and kinds - set("biufc"):
        row = next(i for i, a in enumerate(arrays) if a.size and kind_of(a.dtype) not in "biufc")
        raise DataError(
            f"field {name!r} has numbers, but row {row} of the batch is "
            f"{arrays[row].tolist()!r:.60}; mend it, or use List() for the field"
        )
    common = np.result_type(*sorted(dtypes, key=operator.attrgetter("str"))).newbyteorder("=")
    if common.kind == "f" and "f" not in kinds:  # int64 and uint64, which a float would round
        common = np.dtype(np.int64 if any((a < 0).any() for a in arrays) else np.uint64)
    if len(dtypes) > 1 and kinds & set("iu"):  # or beside a float
        for array in arrays:
            cast(array, common, name)
    return common


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    try:
        return None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise ConfigError(f"dtype must be a NumPy type such as 'int32', not {dtype!r}") from None


def _shown(dtype: np.dtype[Any] | None) -> str:
    return repr(None if dtype is None else str(dtype))
