"""Which fields an Arrow schema has, and what kind of column each becomes."""

import json
import math
import pickle
import pickletools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, time
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardloader.columns.column import FieldType
from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.numpy.stored_array import check_dimensions
from shardloader.formats.storage.content import damaged

_DATASETS_ARRAY = re.compile(rb"datasets\..*\.Array\dDExtensionType")
_RAY_TENSOR = re.compile(rb"ray\.data\.arrow_tensor(_v2)?")
_FREQUENCY = re.compile(rb'"freq": *"([\w-]+)"')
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
    optional: bool = False
    """Whether a null stands for an empty string, since the other member of its struct is used."""


def fields_of(schema: Any) -> dict[str, ArrowField]:
    """A schema's fields, with the members of structs under dotted names."""
    fields: dict[str, ArrowField] = {}
    for field in _leaves(schema, ()):
        name = ".".join(field.path)
        if fields.setdefault(name, field) is not field:
            raise _twice(name)
    if not fields:
        raise DataError("it has no columns")
    for name, classes in _class_labels((schema.metadata or {}).get(b"huggingface", b"")).items():
        if name in fields and classes:
            fields[name] = fields[name]._replace(type=replace(fields[name].type, classes=classes))
    return fields


def choose_fields(schema: Any, options: ReadOptions) -> dict[str, ArrowField]:
    """The fields to read, with the types that they are to have."""
    stored = fields_of(schema)
    fields = {name: stored[name] for name in options.choose(stored)}
    for name, field in fields.items():
        if (wanted := (options.types or {}).get(name, field.type)) != field.type:
            if not field.type.differs_in_dtype(wanted):
                field = field._replace(levels=wanted.shape, axes=())
            field = field._replace(type=wanted)
        check_dimensions(name, len(field.type.shape) + 1)
        # Empty bytes would mislead without the path that stands for them.
        if field.optional and (
            name in options.fill or f"{name.rpartition('.')[0]}.path" not in fields
        ):
            field = field._replace(optional=False)
        fields[name] = field
    return fields


def valueless(names: Iterable[str], leaves: Iterable[tuple[str, bool]]) -> frozenset[str]:
    """Those of these fields that hold no value, given which of the innermost columns do."""
    paths = [(f"{path}.", filled) for path, filled in leaves]
    empty = [path for path, filled in paths if not filled]
    suspects = [name for name in names if any(path.startswith(f"{name}.") for path in empty)]
    return frozenset(
        name
        for name in suspects
        if not any(filled for path, filled in paths if path.startswith(f"{name}."))
    )


def members_of(type_: Any) -> list[Any]:
    """The fields directly inside a list, struct or map type."""
    type_ = type_.storage_type if isinstance(type_, pa.BaseExtensionType) else type_
    return [type_.field(index) for index in range(type_.num_fields)]


def is_variable_list(type_: Any) -> bool:
    return str(type_).startswith(("list<", "large_list<", "list_view<", "large_list_view<"))


def loses_time(values: Iterable[Any], type_: Any) -> bool:
    """Whether pyarrow, which goes by the first object, has made dates of times of day."""
    if "date32" not in str(type_):
        return False
    if types.is_struct(type_):
        rows = [row for row in values if isinstance(row, dict)]
        return any(loses_time((row.get(own.name) for row in rows), own.type) for own in type_)
    if is_variable_list(type_):
        lists = (row for row in values if isinstance(row, Iterable))
        return loses_time(chain.from_iterable(lists), type_.value_type)
    return any(own == own and own.time() != time() for own in values if isinstance(own, datetime))


def _leaves(columns: Any, above: tuple[str, ...]) -> Iterator[ArrowField]:
    # Hugging Face keeps an image or a sound as its bytes, its path, or both.
    media = bool(above) and len(columns) == 2 and {c.name for c in columns} == {"bytes", "path"}
    for column in columns:
        path = (*above, column.name)
        if columns.get_field_index(column.name) < 0:
            raise _twice(".".join(path))
        # Such a type is known only once its library is imported, which must make no difference.
        type_ = _stored(column.type) if isinstance(column.type, pa.ExtensionType) else column.type
        if types.is_struct(type_) and type_.num_fields:
            yield from _leaves(type_, path)
        else:
            yield _classify(column, path)._replace(optional=media)


@lru_cache(16)
def _class_labels(metadata: bytes) -> dict[str, tuple[str, ...]]:
    """The names of each Hugging Face `ClassLabel`, or list of them, by field."""

    def found(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
        if isinstance(feature, list):
            yield from found(feature[0], path)
        elif feature.get("_type") == "ClassLabel":
            yield ".".join(path), tuple(map(str, feature.get("names") or ()))
        elif isinstance(feature.get("_type"), str):
            yield from found(feature.get("feature", {}), path)
        else:
            for name, member in feature.items():
                yield from found(member, (*path, name))

    try:
        return dict(found(json.loads(metadata)["info"]["features"], ()))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}


def _twice(name: str) -> DataError:
    return DataError(f"two of its fields are both called {name!r}; rename one")


def _classify(column: Any, path: tuple[str, ...]) -> ArrowField:
    type_ = _stored(column.type)
    if str(type_) in _TEXT:
        return ArrowField(path, FieldType("text"))
    if str(type_) in _BINARY or types.is_fixed_size_binary(type_):
        return ArrowField(path, FieldType("binary"))
    extension, details = _extension(column)
    if extension == b"pandas.period" and (unit := _FREQUENCY.search(details)):
        # A period is a code, so its unit is kept as the name of a class, which manifests record.
        classes = (f"period[{unit[1].decode()}]",)
        return ArrowField(path, FieldType("dense", dtype_of(type_), (), classes))
    if _RAY_TENSOR.fullmatch(extension) and is_variable_list(type_):
        sizes, dtype = _ray_shape(column.name, details), dtype_of(type_.value_type)
        if dtype is not None:
            return ArrowField(path, FieldType("dense", dtype, sizes), (math.prod(sizes),))
    declared = _datasets_shape(details) if _DATASETS_ARRAY.fullmatch(extension) else []
    ragged = is_variable_list(type_) and (not declared or declared[0] is None)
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
        elif is_variable_list(stored) and declared and declared[0] is not None:
            size = declared[0]
        else:
            break
        shape.append(size)
        levels.append(size)
        item, declared = stored.value_type, declared[1:]
    dtype = dtype_of(_stored(item))
    if dtype is None:
        return ArrowField(path, FieldType("object"))
    kind = FieldType("ragged" if ragged else "dense", dtype, tuple(shape))
    return ArrowField(path, kind, tuple(levels), axes)


def _stored(type_: Any) -> Any:
    """The type of the values behind extensions and dictionaries."""
    if isinstance(type_, pa.BaseExtensionType):
        return _stored(type_.storage_type)
    return _stored(type_.value_type) if types.is_dictionary(type_) else type_


def _extension(column: Any) -> tuple[bytes, bytes]:
    """The name and the parameters of a column's extension type, if Python code defines it."""
    if isinstance(column.type, pa.ExtensionType):  # It is one only once its library is imported.
        return column.type.extension_name.encode(), column.type.__arrow_ext_serialize__()
    metadata = column.metadata or {}
    return metadata.get(b"ARROW:extension:name", b""), metadata.get(
        b"ARROW:extension:metadata", b""
    )


def _ray_shape(name: str, details: bytes) -> tuple[int, ...]:
    """The shape of a Ray Data tensor, which is stored as one flat list."""
    try:
        if details.startswith(pickle.PROTO):  # A pickled tuple: its numbers are read, not run.
            sizes = [size for op, size, _ in pickletools.genops(details) if "BININT" in op.name]
        else:
            sizes = json.loads(details)
        return tuple(max(int(size or 0), 0) for size in sizes)
    except (ValueError, TypeError) as error:
        raise damaged(f"the shape of the tensors in {name!r} cannot be read ({error})") from None


def _datasets_shape(details: bytes) -> list[int | None]:
    """The shape of a Hugging Face Array2D to Array5D, which is stored as plain nested lists."""
    try:
        return [None if size is None else max(int(size), 0) for size in json.loads(details)[0]]
    except (ValueError, TypeError, LookupError):
        return []


def dtype_of(type_: Any) -> np.dtype[Any] | None:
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
