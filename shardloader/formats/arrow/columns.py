"""Arrow arrays as columns: without a copy where the layouts agree, and never a null as a number."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardloader.columns.column import (
    BadRows,
    Column,
    DenseColumn,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    chain,
    offsets_of,
)
from shardloader.columns.dtypes import LossyCastError, cast
from shardloader.errors import ConfigError, DataError
from shardloader.formats.arrow.types import ArrowField, choose_fields, dtype_of, is_variable_list
from shardloader.formats.info import MAX_NESTING, ReadOptions
from shardloader.formats.storage.content import SMALL_BYTES, damaged
from shardloader.formats.write.flat import flatten
from shardloader.wording import fields_option

Keep = Callable[[NDArray[Any]], NDArray[Any]]


_TOO_DEEP = ("too deeply nested", "recursion depth")


class _BadRow(Exception):
    """Carries a fault's place up through the levels of lists, until it is a row's number."""

    def __init__(
        self,
        place: int,
        fault: str = "a null",
        remedy: str = "say what replaces nulls with sl.Field(fill=...)",
    ) -> None:
        self.place, self.fault, self.remedy = place, fault, remedy

    def message(self, name: str, where: str = "") -> str:
        return (
            f"field {name!r} has {self.fault}{where}; {self.remedy}, "
            f"or leave the field out with {fields_option()}"
        )


@contextmanager
def arrow_errors(what: str) -> Iterator[None]:
    """Turn pyarrow's complaints about a file into ours."""
    try:
        yield
    except pa.ArrowNotImplementedError as error:
        raise DataError(f"pyarrow cannot read {what} ({error}); write the file again") from error
    except (pa.ArrowException, OSError, UnicodeDecodeError, RecursionError) as error:
        if any(words in str(error) for words in _TOO_DEEP):
            raise DataError(
                f"a field nests lists or structs too deeply (the limit is {MAX_NESTING} levels); "
                "write the file again with that field flattened, or as JSON text"
            ) from error
        raise damaged(f"{what} is damaged or cut short ({str(error).strip()})") from error


def columns_from_arrow(table: Any, fill: Mapping[str, Any] | None = None) -> dict[str, Column]:
    """A table's or record batch's fields, each in one piece. `fill` replaces nulls, by field."""
    options = ReadOptions(fill=fill or {})
    fields = choose_fields(table.schema, options)
    return {name: flatten(columns_of(table, name, own, options)) for name, own in fields.items()}


def column_of(
    table: Any,
    name: str,
    field: ArrowField,
    options: ReadOptions,
    first_row: int = 0,
    keep: Keep = np.asarray,
) -> Column:
    """One field of a table. Many small chunks cost more to keep track of than to copy."""
    parts = columns_of(table, name, field, options, first_row, keep)
    small = sum(part.nbytes for part in parts) < SMALL_BYTES * len(parts)
    return flatten(parts) if small else chain(parts)


def combined(table: Any) -> Any:
    """A table in few chunks. pyarrow would not check the indices of dictionaries that it joins."""
    encoded = any("dictionary<" in str(column.type) for column in table.schema)
    return table if encoded else table.combine_chunks()


def columns_of(
    table: Any,
    name: str,
    field: ArrowField,
    options: ReadOptions,
    first_row: int = 0,
    keep: Keep = np.asarray,
) -> list[Column]:
    """One field of a table, as a column for each of its chunks."""
    columns, fill = [], options.fill.get(name)
    convert = partial(_column, name=name, field=field, fill=fill, keep=np.asarray)
    for array in _chunks(table, field):
        try:
            try:
                columns.append(convert(array, keep=keep))
            except (_BadRow, LossyCastError):
                if options.taken is None and options.bad_rows is None:
                    raise
                taken = np.ones(len(array), bool)
                if options.taken is not None:
                    taken &= options.taken[1][first_row - options.taken[0] :][: len(array)]
                if options.bad_rows is not None:
                    for rows, reason in _bad_rows(_plain(array), name, field, fill):
                        options.bad_rows.append((first_row + rows, reason))
                        taken[rows] = False
                columns.append(_only(taken, array, convert))
        except _BadRow as bad:
            raise DataError(bad.message(name, f" in row {first_row + bad.place:,}")) from None
        first_row += len(array)
    return columns


def _bad_rows(array: Any, name: str, field: ArrowField, fill: Any) -> BadRows:
    """Nulls are found at once. Other faults are rare, and are found by halving the rest."""
    nulls = _has_null(array, field.type.dtype is not None) & (fill is None)
    found = [(np.flatnonzero(nulls), _BadRow(0).message(name))]
    rest = np.flatnonzero(~nulls)
    waiting = [(rest, _filtered(array, ~nulls))]
    while waiting:
        rows, part = waiting.pop()
        try:
            _column(part, name, field, fill, np.asarray)
        except (_BadRow, LossyCastError) as error:
            if half := len(rows) // 2:
                waiting += [(rows[half:], part[half:]), (rows[:half], part[:half])]
            else:
                reason = error.message(name) if isinstance(error, _BadRow) else str(error)
                found.append((rows, reason))
    return found


def _filtered(array: Any, taken: NDArray[np.bool_]) -> Any:
    array.validate(full=True)
    if str(array.type) in ("string_view", "binary_view"):  # pyarrow cannot filter these
        array = _large(array, "binary" in str(array.type))
    return _plain(array).filter(pa.array(taken))


def _only(taken: NDArray[np.bool_], array: Any, convert: Callable[[Any], Column]) -> Column:
    """The column of an array, with zeros or empty text in place of the rows that are not taken.
    A ragged row keeps its length, since batches may have been counted from that."""
    try:
        column = convert(_filtered(array, taken))
    except _BadRow as bad:
        bad.place = int(np.flatnonzero(taken)[bad.place])
        raise
    values, *offsets = column.buffers()
    if isinstance(column, TextColumn):
        return TextColumn(values, offsets[0][offsets_of(taken)], column.binary)
    if offsets and array.null_count == len(array):  # It may be stored as any type.
        return RaggedColumn(values, np.zeros(len(array) + 1, np.int64))
    ends = _lists(_plain(array))[1] if offsets else None
    filled = taken if ends is None else np.repeat(taken, np.diff(ends))
    every = np.zeros((len(filled), *values.shape[1:]), values.dtype)
    every[filled] = values
    return DenseColumn(every) if ends is None else RaggedColumn(every, ends)


def lengths_of(table: Any, field: ArrowField) -> Ints:
    """The row lengths of a ragged field. A null row has none, whatever it is filled with."""
    return np.concatenate([np.diff(_lists(_plain(array))[1]) for array in _chunks(table, field)])


def null_rows(table: Any, field: ArrowField) -> int:
    """Among numbers, a null inside a row's lists counts too, since it needs a fill as well."""
    inside = field.type.dtype is not None
    return sum(int(_has_null(array, inside).sum()) for array in _chunks(table, field))


def _has_null(array: Any, inside: bool) -> NDArray[np.bool_]:
    array = _plain(array)
    found = ~_valid(array)
    if inside and array.type.num_fields:
        items, offsets = _lists(array)
        found |= np.diff(offsets_of(_has_null(items, inside))[offsets]) > 0
    return found


def _expanded_bytes(array: Any) -> int:
    """What the dictionary-encoded strings in an array take once each row has its own copy."""
    if "dictionary<" not in str(array.type):
        return 0
    if isinstance(array, pa.ChunkedArray):
        return sum(map(_expanded_bytes, array.chunks))
    array.validate(full=True)
    if isinstance(array, pa.StructArray):
        return sum(map(_expanded_bytes, array.flatten()))
    if isinstance(array, pa.MapArray):
        return _expanded_bytes(array.cast(pa.list_(array.type.field(0))))
    if not isinstance(array, pa.DictionaryArray):
        return _expanded_bytes(array.flatten()) if hasattr(array, "flatten") else 0
    if not str(array.dictionary.type).endswith(("string", "binary", "_view")):
        return 0
    sizes = np.diff(_offsets(array.dictionary.cast(pa.large_binary()), large=True))
    return int(sizes[array.indices.drop_null().to_numpy()].sum())


def check_dictionaries(table: Any, what: str, options: ReadOptions) -> None:
    """A file's headers do not tell what its dictionary-encoded strings will take."""
    if nbytes := sum(map(_expanded_bytes, table.columns)):
        remedy = "pick fewer fields, or pass a larger memory_budget"
        options.check_budget(f"the dictionary-encoded strings of {what}", nbytes, remedy)


def _chunks(table: Any, field: ArrowField) -> Iterator[Any]:
    column = table.column(field.path[0])
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    for array in chunks or [pa.nulls(0, column.type)]:
        array.validate()
        for step in field.path[1:]:
            struct = _plain(array)
            # Unlike field(), flatten() hands the struct's own nulls down.
            array = struct.flatten()[struct.type.get_field_index(step)]
        if field.optional and array.null_count and field.type.kind in ("text", "binary"):
            array.validate(full=True)
            array = _large(_plain(array), field.type.kind == "binary").fill_null(b"")
            array = array.take(pa.array(np.arange(len(array)), mask=~_valid(struct)))
        yield array


def _column(array: Any, name: str, field: ArrowField, fill: Any, keep: Keep) -> Column:
    kind = field.type.kind
    if kind == "object":
        return _objects(array, name, fill)
    array = _plain(array)
    if array.null_count and fill is None:
        raise _BadRow(_first_null(array))
    if array.null_count == len(array) and kind != "dense":  # It may be stored as any type.
        array = pa.nulls(len(array), pa.list_(pa.null()) if kind == "ragged" else pa.string())
    if kind in ("text", "binary"):
        return _strings(array, name, fill, kind == "binary", keep)
    if kind == "dense":
        return DenseColumn(keep(_regular(array, name, field, fill)))
    items, offsets = _lists(array)
    try:
        # An empty list can stand for a null row, but not for a null inside a row.
        values = _regular(items, name, field, fill if np.size(fill) else None)
    except _BadRow as bad:
        bad.place = int(np.searchsorted(offsets, bad.place, "right")) - 1
        raise
    return RaggedColumn(keep(values), offsets)


def _plain(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if isinstance(array, pa.DictionaryArray):
        array.validate(full=True)  # pyarrow's kernels trust their input, and crash on damage.
        values = array.dictionary
        if str(values.type).endswith(("string", "binary", "_view")):
            # pyarrow cannot take from views, nor put over 2 GiB behind 32-bit offsets.
            values = _large(values, "binary" in str(values.type))
        return _plain(values.take(array.indices))
    return array


def _large(strings: Any, binary: bool) -> Any:
    return strings.cast(pa.large_binary() if binary else pa.large_string())


def _valid(array: Any) -> NDArray[np.bool_]:
    if array.null_count in (0, len(array)):  # It may have no bitmap.
        return np.full(len(array), not array.null_count)
    return _bits(array.buffers()[0], array)


def _first_null(array: Any) -> int:
    return int(_valid(array).argmin())


def _bits(buffer: Any, array: Any) -> NDArray[np.bool_]:
    skipped, slack = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[skipped:]
    return np.unpackbits(packed, count=slack + len(array), bitorder="little")[slack:].view(bool)


def _offsets(array: Any, large: bool) -> Ints:
    if not len(array):
        return np.zeros(1, np.int64)
    dtype = np.dtype(np.int64 if large else np.int32)
    stored = np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)
    return stored.astype(np.int64)


def _lists(array: Any) -> tuple[Any, Ints]:
    """The items of a list array, and offsets into them from 0. Null lists are empty."""
    if not (is_variable_list(array.type) or pa.types.is_fixed_size_list(array.type)):
        raise _unlike(array)
    large = pa.types.is_large_list(array.type)
    if array.null_count or not (large or pa.types.is_list(array.type)):
        array.validate(full=True)
        lengths = array.value_lengths().fill_null(0).to_numpy()
        return array.flatten(), offsets_of(lengths)
    offsets = _offsets(array, large)
    first, last = int(offsets[0]), int(offsets[-1])
    if first < 0 or last > len(array.values) or (offsets[1:] < offsets[:-1]).any():
        raise damaged("the offsets of a list fall, or point outside its values")
    offsets -= first
    return array.values.slice(first, last - first), offsets


def _regular(array: Any, name: str, field: ArrowField, fill: Any) -> NDArray[Any]:
    dtype, shape = field.type.dtype, field.type.shape
    assert dtype is not None
    flat = _numbers(array, name, dtype, field.levels, fill)
    if not field.axes:
        return flat.reshape(len(array), *shape)
    stored = flat.reshape(len(array), *(shape[axis] for axis in np.argsort(field.axes)))
    return np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in field.axes)))


def _numbers(
    array: Any, name: str, dtype: np.dtype[Any], levels: tuple[int, ...], fill: Any
) -> NDArray[Any]:
    """All the numbers under `levels` of lists, flat."""
    array = _plain(array)
    if not len(array):
        return np.empty(0, dtype)
    if array.null_count:
        if fill is None:
            raise _BadRow(_first_null(array))
        array.validate(full=True)
        valid = _valid(array)
        filled = np.full((len(array), math.prod(levels)), _filler(fill, dtype, name), dtype)
        try:
            rest = _numbers(array.drop_null(), name, dtype, levels, fill)
        except _BadRow as bad:
            bad.place = int(np.flatnonzero(valid)[bad.place])
            raise
        filled[valid] = rest.reshape(len(array) - array.null_count, filled.shape[1])
        return filled.reshape(-1)
    if levels:
        size = levels[0]
        if pa.types.is_fixed_size_list(array.type) and array.type.list_size == size:
            items = array.values.slice(array.offset * size, len(array) * size)
        else:
            items, offsets = _lists(array)
            if (odd := np.flatnonzero(np.diff(offsets) != size)).size:
                fault = f"a list of {np.diff(offsets)[odd[0]]:,} items where {size:,} are expected"
                raise _BadRow(
                    int(odd[0]), fault, "only the outermost list may vary, so pad the others"
                )
        try:
            return _numbers(items, name, dtype, levels[1:], fill)
        except _BadRow as bad:
            bad.place //= size
            raise
    if pa.types.is_decimal(array.type):
        array = _of_decimals(array, name, dtype)
    if (own := dtype_of(array.type)) is None:
        raise _unlike(array)
    if own.kind == "b":
        return cast(_bits(array.buffers()[1], array), dtype, name)
    stored = np.dtype(np.int32) if pa.types.is_date32(array.type) else own
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
    return cast(values.astype(own, copy=False), dtype, name)


def _of_decimals(array: Any, name: str, dtype: np.dtype[Any]) -> Any:
    try:
        if dtype.kind in "biu":
            return array.cast(pa.uint64() if dtype.kind == "u" else pa.int64())
        # pyarrow's direct cast does not always give the nearest float.
        return array.cast(pa.string()).cast(pa.float64())
    except pa.ArrowInvalid as error:
        raise LossyCastError(
            f"field {name!r} cannot be cast to {dtype} ({error}); use a float"
        ) from None


def _unlike(array: Any) -> _BadRow:
    return _BadRow(0, f"{array.type}, unlike the other shards,", "write them all with one type")


def _filler(fill: Any, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    try:
        if dtype.kind in "mM":
            return np.array(fill, dtype).reshape(())
        if np.asarray(fill).dtype.kind in "biuf":
            return cast(np.asarray(fill).reshape(1), dtype, name)
    except (ValueError, TypeError):
        pass
    raise ConfigError(
        f"field {name!r} is {dtype}, which cannot hold fill={fill!r}; choose another, "
        "or cast the field with sl.Field(dtype=...)"
    )


def _strings(array: Any, name: str, fill: Any, binary: bool, keep: Keep) -> Column:
    if array.null_count or str(array.type).removeprefix("large_") not in ("string", "binary"):
        array.validate(full=True)
        array = _large(array, binary)
    if array.null_count:
        if not isinstance(fill, bytes if binary else str):
            needed = 'bytes, such as b""' if binary else 'text, such as ""'
            raise ConfigError(f"the fill of field {name!r} must be {needed}, not {fill!r}")
        array = array.fill_null(fill)
    offsets = _offsets(array, large=str(array.type).startswith("large_"))
    column = TextColumn(np.frombuffer(array.buffers()[2] or b"", np.uint8), offsets, binary)
    column.utf8 = keep(column.utf8)
    return column


def _objects(array: Any, name: str, fill: Any) -> Column:
    if "pickled_object" in str(array.type):  # Once Ray is imported, to_pylist would unpickle it.
        raise DataError(
            f"field {name!r} holds pickled objects; leave it out with {fields_option()}"
        )
    array.validate(full=True)
    try:
        items = array.to_pylist()
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"field {name!r} of type {array.type} has no Python value ({error}); "
            f"leave it out with {fields_option()}"
        ) from error
    if fill is not None:
        items = [fill if item is None else item for item in items]
    return ObjectColumn(items, copy=True)
