"""Fields that are not stored as they are delivered: partition values, and objects that are cast."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from shardloader.columns.column import Column, DenseColumn, FieldType, TextColumn
from shardloader.columns.dtypes import cast
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.formats.info import ShardInfo

# "007" is a name, and would not survive as a number.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
#: For each field of times that comes as numbers, its unit and the first path that has it.
Units = Mapping[str, tuple[str, str]]


def partition_type(values: Iterable[str | None], dtype: Any) -> FieldType:
    """Whole numbers if every value is one, else text, unless the field is cast to `dtype`."""
    if dtype is None and not all(value is None or _INTEGER.fullmatch(value) for value in values):
        return FieldType("text")
    return FieldType("dense", np.dtype(np.int64) if dtype is None else dtype)


def partition_column(name: str, text: str | None, field: FieldType, fill: Any, rows: int) -> Column:
    if text is None and fill is None:
        raise DataError(
            f"the partition field {name!r} is null; say what replaces nulls with "
            "sl.Field(fill=...), or leave the field out with fields=[...]"
        )
    value = fill if text is None else text
    if field.kind == "text":
        if not isinstance(value, str):
            raise ConfigError(f'the fill of field {name!r} must be text, such as "", not {fill!r}')
        utf8 = np.frombuffer(value.encode("utf-8", "surrogatepass"), np.uint8)
        return TextColumn(np.tile(utf8, rows), np.arange(rows + 1) * len(utf8))
    try:
        if field.dtype is None:
            raise ValueError
        if field.dtype.kind == "M":
            value = np.datetime64(value)
        elif isinstance(value, str):
            value = _number(value)
    except ValueError:
        raise DataError(f"the partition field {name!r} is {value!r}, which is no {field}") from None
    return DenseColumn(cast(np.array([value]), field.dtype, name).repeat(rows))


def _number(text: str) -> float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def checked_units(
    seen: Units, path: str, info: ShardInfo, names: Iterable[str], casts: Mapping[str, Any]
) -> Units:
    """`seen` with the units of these fields of one more shard. A field of times is refused if it
    would come as counts of two units."""
    for name in names:
        if not (field := info.schema.get(name)) or field.dtype is None or name in info.valueless:
            continue
        if field.classes and field.classes[0].startswith("period["):
            unit, remedy = field.classes[0], "write them with one frequency, or as timestamps"
        elif field.dtype.kind in "mM" and casts.get(name, field.dtype).kind not in "mM":
            unit, common = str(field.dtype), f"{field.dtype.type.__name__}[us]"
            remedy = f"read it with sl.Field(dtype={common!r}) and make the numbers in a transform"
        else:
            continue
        seen = {name: (unit, path), **seen}
        first, where = seen[name]
        if unit != first:
            raise RefusedError(
                f"{path}: field {name!r} is {unit}, but {first} in {where}, so its numbers would "
                f"count in two units; {remedy}, or leave it out of `fields`"
            )
    return seen


def numeric_type(rows: Iterable[Any], dtype: Any) -> FieldType | None:
    """The type that decimals, lists of lists or nulls have once cast; None for other objects.

    It reads `rows` up to the first that holds a value.
    """
    listed = False
    for row in rows:
        listed |= isinstance(row, list)
        if found := _first_value(row):
            value, shape = found
            if not isinstance(value, int | float | Decimal):
                return None
            return FieldType("ragged" if shape else "dense", dtype, shape[1:])
    return FieldType("ragged" if listed else "dense", dtype)


def _first_value(item: Any) -> tuple[Any, tuple[int, ...]] | None:
    """The first value in nested lists, and the lengths of the lists around it."""
    if not isinstance(item, list):
        return None if item is None else (item, ())
    found = next(filter(None, map(_first_value, item)), None)
    return found and (found[0], (len(item), *found[1]))
