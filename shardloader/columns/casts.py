"""Changes of dtype that must not change a value."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.columns.column import Column, DenseColumn, Ints, RaggedColumn, offsets_of
from shardloader.columns.dtypes import kind_of
from shardloader.errors import ConfigError, DataError

#: Rows of a shard whose values cannot be read, in groups with the reason of each.
BadRows = list[tuple[Ints, str]]


class LossyCastError(DataError):
    """A value does not fit a dtype, though others of its field may."""


def cast(array: NDArray[Any], dtype: DTypeLike, name: str) -> NDArray[Any]:
    """`array` as `dtype`. Floats may round to a narrower float; any other change is an error."""
    target = np.dtype(dtype)
    if array.dtype == target:
        return array
    try:
        with np.errstate(all="ignore"):
            result = _converted(array, target)
            lost = _lost(array, result)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"field {name!r} cannot be cast to {target}: {error}") from None
    if lost is not None and lost.any():
        raise LossyCastError(
            f"field {name!r} holds {array[lost].flat[0]}, which {target} cannot hold; "
            "choose a wider dtype"
        )
    return result


def as_flags(array: NDArray[Any], name: str) -> NDArray[np.bool_]:
    """A loss mask as booleans."""
    flags: NDArray[np.bool_] = array != 0
    if (others := array[flags & (array != 1)]).size:
        raise DataError(
            f"field {name!r} holds {others[0]}, but a loss mask has 1 for a token that counts and "
            "0 for any other; name another field as loss_mask, or pass loss_mask=False"
        )
    return flags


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
        with np.errstate(all="ignore"):
            before, values = values, _converted(values, np.dtype(dtype))
            lost = _lost(before, values).reshape(len(values), -1).any(axis=1)
        rows = np.diff(offsets_of(lost)[offsets[0]]) if offsets else lost
        bad_rows.append((first_row + np.flatnonzero(rows), str(error)))
    return RaggedColumn(values, offsets[0]) if offsets else DenseColumn(values)


def _converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Without NumPy's warning about imaginary parts, which no thread can turn off for itself."""
    return (array.real if array.dtype.kind == "c" != dtype.kind else array).astype(dtype)


def _lost(before: NDArray[Any], after: NDArray[Any]) -> Any:
    old, new = before.dtype, after.dtype
    kinds = kind_of(old) + kind_of(new)
    if kinds in ("MM", "mm"):  # A time overflows when its unit gets finer.
        return after.astype(old).view(np.int64) != before.view(np.int64)
    # NumPy calls int64 to float64 safe, though it rounds above 2**53.
    if np.can_cast(old, new) and not (kinds in ("if", "uf", "ic", "uc") and old.itemsize == 8):
        return None
    if kinds in ("ff", "fc", "cc"):
        return np.isfinite(before) & ~np.isfinite(after)
    lost = _converted(after, old) != before
    if set(kinds) <= set("iuf"):
        lost |= ((before < 0) != (after < 0)) | ~np.isfinite(after) | ~np.isfinite(before)
    return np.asarray(lost)


def pad_value(value: Any, dtype: DTypeLike, name: str) -> NDArray[Any]:
    """`value` as a 0-d array of `dtype`."""
    if np.ndim(value) != 0:
        raise ConfigError(f"the pad value of field {name!r} must be one value, not {value!r}")
    if isinstance(value, int) and value == 0:
        return np.zeros((), dtype)
    try:
        return cast(np.asarray(value).reshape(1), dtype, name).reshape(())
    except DataError:
        raise ConfigError(
            f"field {name!r} is {np.dtype(dtype)}, which cannot hold the pad value {value!r}; "
            "give it a wider dtype, or another pad value"
        ) from None
