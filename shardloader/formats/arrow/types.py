"""Which fields an Arrow schema has, and what kind of column each becomes."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardloader.columns import FieldType
from shardloader.errors import DataError

_DATASETS_ARRAY = re.compile(rb"datasets\..*\.Array\dDExtensionType")
_TEXT = {"string", "large_string", "string_view"}
_BINARY = {"binary", "large_binary", "binary_view"}


class ArrowField(NamedTuple):
    path: tuple[str, ...]
    """The column's name, then the way down through structs."""
    type: FieldType
    levels: tuple[int, ...] = ()
    """The size of each level of lists in which a regular array is stored."""
    axes: tuple[int, ...] = ()
    """For a tensor that is stored transposed, the stored axis of each of its axes."""


def fields_of(schema: Any) -> dict[str, ArrowField]:
    """A schema's fields, with the members of structs under dotted names."""
    fields: dict[str, ArrowField] = {}
    for field in _leaves(schema, ()):
        name = ".".join(field.path)
        if fields.setdefault(name, field) is not field:
            raise _twice(name)
    if not fields:
        raise DataError("it has no columns")
    return fields


def _is_variable_list(type_: Any) -> bool:
    return str(type_).startswith(("list<", "large_list<", "list_view<", "large_list_view<"))


def _leaves(columns: Any, above: tuple[str, ...]) -> Iterator[ArrowField]:
    for column in columns:
        path = (*above, column.name)
        if columns.get_field_index(column.name) < 0:
            raise _twice(".".join(path))
        if types.is_struct(column.type) and column.type.num_fields:
            yield from _leaves(column.type, path)
        else:
            yield _classify(column, path)


def _twice(name: str) -> DataError:
    return DataError(f"two of its fields are both called {name!r}; rename one")


def _classify(column: Any, path: tuple[str, ...]) -> ArrowField:
    type_ = _stored(column.type)
    if str(type_) in _TEXT:
        return ArrowField(path, FieldType("text"))
    if str(type_) in _BINARY or types.is_fixed_size_binary(type_):
        return ArrowField(path, FieldType("binary"))
    declared = _declared_shape(column)
    ragged = _is_variable_list(type_) and (not declared or declared[0] is None)
    item = type_.value_type if ragged else column.type
    declared = declared[ragged:]
    shape: list[int] = []
    levels: list[int] = []
    axes: tuple[int, ...] = ()
    while True:
        stored = _stored(item)
        if isinstance(item, pa.FixedShapeTensorType):
            order = item.permutation or range(len(item.shape))
            if list(order) != sorted(order):
                axes = (*range(len(shape)), *(len(shape) + axis for axis in order))
            shape += [item.shape[axis] for axis in order]
            levels.append(stored.list_size)
            item = stored.value_type
            break
        if types.is_fixed_size_list(stored):
            size = stored.list_size
        elif _is_variable_list(stored) and declared and declared[0] is not None:
            size = declared[0]
        else:
            break
        shape.append(size)
        levels.append(size)
        item, declared = stored.value_type, declared[1:]
    dtype = _dtype(_stored(item))
    if dtype is None:
        return ArrowField(path, FieldType("object"))
    kind = FieldType("ragged" if ragged else "dense", dtype, tuple(shape))
    return ArrowField(path, kind, tuple(levels), axes)


def _stored(type_: Any) -> Any:
    """The type of the values behind extensions and dictionaries."""
    if isinstance(type_, pa.BaseExtensionType):
        return _stored(type_.storage_type)
    return _stored(type_.value_type) if types.is_dictionary(type_) else type_


def _declared_shape(column: Any) -> list[int | None]:
    """The shape of a Hugging Face Array2D to Array5D, which is stored as plain nested lists."""
    if isinstance(column.type, pa.ExtensionType):  # It is one only once `datasets` is imported.
        name, details = column.type.extension_name.encode(), column.type.__arrow_ext_serialize__()
    else:
        metadata = column.metadata or {}
        name = metadata.get(b"ARROW:extension:name", b"")
        details = metadata.get(b"ARROW:extension:metadata", b"")
    if not _DATASETS_ARRAY.fullmatch(name):
        return []
    try:
        return [None if size is None else max(int(size), 0) for size in json.loads(details)[0]]
    except (ValueError, TypeError, LookupError):
        return []


def _dtype(type_: Any) -> np.dtype[Any] | None:
    if types.is_boolean(type_):
        return np.dtype(bool)
    if types.is_integer(type_) or types.is_floating(type_):
        kind = "f" if types.is_floating(type_) else "i" if types.is_signed_integer(type_) else "u"
        return np.dtype(f"{kind}{type_.bit_width // 8}")
    if types.is_timestamp(type_):
        return np.dtype(f"M8[{type_.unit}]")
    if types.is_duration(type_):
        return np.dtype(f"m8[{type_.unit}]")
    if types.is_date(type_):
        return np.dtype("M8[D]" if types.is_date32(type_) else "M8[ms]")
    return None
