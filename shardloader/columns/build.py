"""Makes columns of arrays and lists, and joins them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardloader.columns.column import (
    ChainedColumn,
    Column,
    DenseColumn,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    offsets_of,
)
from shardloader.columns.dtypes import kind_of
from shardloader.errors import DataError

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
        rows = [_numbers(item) for item in items if len(item)]
        rows = rows or [np.zeros(0, np.int64) if lists else np.asarray(items[0])]
        values = np.concatenate(rows)
    except (TypeError, ValueError):
        return None
    if kind_of(values.dtype) not in _NUMBERS:
        return None
    return RaggedColumn(values, offsets_of([len(item) for item in items]), lists)


def _numbers(item: Any) -> Any:
    # Old NumPy warns, where new NumPy raises, when nested lists differ in length.
    if isinstance(item, list) and hasattr(item[0], "__len__") and len(set(map(len, item))) > 1:
        raise ValueError("nested rows differ in length")
    return np.asarray(item)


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
