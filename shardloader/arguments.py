"""Checks of numbers and lengths that users pass as arguments."""

import math
import numbers
import operator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError

Ints = NDArray[np.int64]
T = TypeVar("T")
LARGEST = 2**63 - 1
#: Of rows in an epoch. Sums of these must not overflow.
MOST_ROWS = 2**44
#: Of things that are an object each, such as buckets.
MOST_PARTS = 2**20
MOST_WORKERS = 4096


def whole_number(value: Any, name: str, least: int = 1, most: float = LARGEST) -> int:
    """`value` as an int, if it is one from `least` to `most`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ConfigError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ConfigError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise ConfigError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def is_finite(value: Any) -> bool:
    """Whether it is a real number that a float can hold."""
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:
        return False


def place_among(index: Any, count: Any, index_name: str, count_name: str) -> tuple[int, int]:
    """A checked pair such as (rank, number of ranks)."""
    count = whole_number(count, count_name)
    index = whole_number(index, index_name, 0)
    if index >= count:
        raise ConfigError(f"{index_name} must be below {count_name} ({count}), not {index}")
    return index, count


def one_per_row(values: Any, name: str) -> Any:
    """An array or a list, from those, a lazy dataset, an MXNet array or any other iterable."""
    if isinstance(values, np.ndarray) and values.ndim and values.dtype != object:
        return values
    if hasattr(values, "asnumpy"):
        return values.asnumpy()
    try:
        rows = iter(values)
    except TypeError:
        raise ConfigError(f"{name} must have one entry a row, but is {values!r}") from None
    return list(rows)


def length_table(lengths: Any, name: str = "lengths") -> tuple[Ints, bool]:
    """Lengths as int64[rows, fields], and whether they came as tuples."""
    rule = f"{name} must be all integers, or all tuples with one integer a field"
    rows = one_per_row(lengths, name)
    try:
        # Asking for a dtype makes old NumPy refuse uneven tuples too, rather than warn.
        given = rows if isinstance(rows, np.ndarray) else np.array(rows, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigError(f"{rule} ({error})") from None
    if given.dtype.kind not in "iuf" or given.ndim > 2 or given.shape[1:] == (0,):
        raise ConfigError(f"{rule}, not {given.dtype} of shape {given.shape}")
    table = given if given.ndim == 2 else given[:, None]
    bad = (table < 0) | (table > np.float64(2**62))
    if table.dtype.kind == "f":
        bad |= ~np.isfinite(table) | (table != np.floor(table))
    if bad.any():
        row = int(bad.any(axis=1).argmax())
        raise ConfigError(
            f"{name}[{row}] is {rows[row]}, but a length is a whole number from 0 to 2**62"
        )
    return table.astype(np.int64), given.ndim == 2


def copy_with(value: T, **attributes: object) -> T:
    """A shallow copy with other attributes. It works on frozen classes, and checks nothing."""
    vars(twin := object.__new__(type(value))).update(vars(value), **attributes)
    return twin
