"""Chooses each field's type from the first pass, and converts values to that type."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.columns.column import Column, DenseColumn, FieldType, RaggedColumn
from shardloader.columns.dtypes import cast
from shardloader.errors import ConfigError, DataError
from shardloader.formats.arrow.columns import columns_from_arrow
from shardloader.prep.advice import fill_flag, type_flag
from shardloader.prep.encode.classes import is_list
from shardloader.prep.encode.scan import FieldSummary
from shardloader.prep.read.chat_fields import as_json
from shardloader.prep.read.chunk import TEXT, Chunk, converted, is_blank, no_value, shown
from shardloader.prep.read.csv.cells import parse_cells
from shardloader.prep.request import PrepRequest
from shardloader.prep.settings import fold

T = TypeVar("T")


@dataclass(frozen=True)
class FieldPlan:
    """How the values of one input field are converted to a stored column."""

    name: str
    type: Any  # what every chunk is brought to: an Arrow type, a FieldType, or None for "as it is"
    dtype: np.dtype[Any] | None = None  # the user's choice of number type
    decimal: str | None = None
    fill: Any = None
    is_class: bool = False

    @property
    def reads_plain_numbers(self) -> bool:
        """Whether a cell such as `1.500` has the value that it has in a program."""
        return isinstance(self.type, pa.DataType) and is_number(self.type) and self.decimal != ","

    def converted(self, chunk: Chunk, convert: Callable[[Any], T]) -> T:
        """`convert` of this field's typed values in a chunk."""
        values = chunk.values_of(fold(self.name))
        return converted(chunk, self.name, values, lambda rows: convert(self.typed(rows)))

    def typed(self, values: Any) -> Any:
        """One chunk's values in this field's type, with no nulls at the top."""
        if isinstance(values, Column):
            is_dumped = isinstance(self.type, pa.DataType) and self.type == TEXT
            if not is_dumped:
                return values
            values = pa.array(map(as_json, values), TEXT)
        try:
            if values.type == TEXT and self.dtype is not None:
                values = parse_cells(values, _parsed_as(self.dtype), self.decimal)
            elif values.type == TEXT and self.type != TEXT:
                values = parse_cells(values, self.type, self.decimal)
            elif self.dtype is not None and (
                values.type == pa.null() or pa.types.is_decimal(values.type)
            ):
                values = values.cast(_parsed_as(self.dtype))
            elif pa.types.is_nested(values.type) and self.type == TEXT:
                values = pa.array(map(as_json, values.to_pylist()), TEXT)
            elif self.type is not None and values.type != self.type:
                values = values.cast(self.type)
        except pa.ArrowException:
            value = values[len(values) - 1].as_py()
            raise DataError(
                f"{shown(value)} cannot be stored as {self.dtype or self.type}; mend it, give the "
                f"decimal mark with --decimal, or choose a type with {type_flag(self.name, 'TYPE')}"
            ) from None
        if self.is_class and values.type == TEXT:
            # On a copy: pyarrow 14's if_else garbles a slice of strings.
            values = pc.if_else(is_blank(values), None, pa.concat_arrays([values]))
        return self._filled(values) if values.null_count else values

    def column(self, values: Any) -> Column:
        """Typed values as a stored column."""
        column: Column = values
        if isinstance(values, pa.NumericArray) and is_number(values.type):
            column = DenseColumn(values.to_numpy())
        elif not isinstance(values, Column):
            fill = {} if self.fill is None else {self.name: self._item_fill(values.type)}
            if is_list(values.type):
                values = self._with_even_items(values)
            column = columns_from_arrow(pa.table({self.name: values}), fill=fill)[self.name]
        if column.type.kind == "object":
            raise DataError(
                "a shard stores numbers, even arrays of them and text, and this is none of those; "
                f"store it as text with {type_flag(self.name)} or choose others with --fields"
            )
        if self.dtype is None:
            return column
        if isinstance(column, DenseColumn):
            return DenseColumn(cast(column.array, self.dtype, self.name))
        if isinstance(column, RaggedColumn):
            return RaggedColumn(cast(column.values, self.dtype, self.name), column.offsets)
        raise DataError(f"it is {column.type}, not numbers; leave out its --type")

    def _with_even_items(self, lists: pa.Array) -> pa.Array:
        """Lists of lists of one length, such as (frames, 80), with that length in their type."""
        items, sizes = lists.flatten(), []
        while True:
            if items.null_count and self.fill is None:
                raise DataError(no_value(self.name))
            if not is_list(items.type):
                break
            sizes.append(pc.unique(pc.list_value_length(items).drop_null()).to_pylist())
            items = items.flatten()
        if not sizes or any(len(found) != 1 for found in sizes):
            return lists
        kind = items.type
        for (size,) in reversed(sizes):
            kind = pa.list_(kind, size)
        # A copy, since the cast of a slice also checks the items outside it.
        return pa.concat_arrays([lists]).cast(pa.list_(kind, getattr(lists.type, "list_size", -1)))

    def _filled(self, values: pa.Array) -> pa.Array:
        if self.fill is None:
            raise DataError(no_value(self.name))
        if is_list(values.type):  # an empty list, or where the size is fixed, that many fills
            size = getattr(values.type, "list_size", 0)
            return values.fill_null(pa.scalar([self._item_fill(values.type)] * size, values.type))
        return values.fill_null(pa.scalar(self._item_fill(values.type), values.type))

    def _item_fill(self, kind: pa.DataType) -> Any:
        while is_list(kind):
            kind = kind.value_type
        try:
            return pa.scalar(self.fill).cast(kind).as_py()
        except pa.ArrowException:
            raise ConfigError(
                f"{fill_flag(self.name, str(self.fill))}: the field is {kind}, which cannot hold "
                f"that; give another value, or another type with {type_flag(self.name, 'float32')}"
            ) from None


def plan_field(
    key: str, summary: FieldSummary, request: PrepRequest, all_cells: Counter[str]
) -> FieldPlan:
    name = request.spelled(summary.name)
    chosen, fill = request.types.get(key), request.fill.get(key)
    kind, cells, decimal = summary.type, summary.cells, request.reading.decimal
    dtype = None if chosen in (None, "text") or request.is_text(key) else np.dtype(chosen)
    if chosen == "text":
        kind = TEXT
    elif dtype is not None:
        kind = None
    elif cells:
        kind = summary.unified(cells.type(name), summary.first)
    if cells and (kind is None or kind != TEXT):
        decimal = decimal or cells.decimal_mark(name, all_cells)
        if fill is None and (missing := cells.examples.get("missing")):
            raise DataError(f"{missing()[0]}: field {name!r}: {no_value(name)}")
    if isinstance(kind, pa.DataType):
        kind = _without_unknown(kind, fill)
    if key in request.encoded and not (isinstance(kind, pa.DataType) and kind == TEXT):
        raise ConfigError(
            f"{summary.first()}: field {name!r} is {kind}, and only text can be tokenized; "
            f"choose another field, or pass {type_flag(name)}"
        )
    if key in request.classes and isinstance(kind, FieldType):
        raise ConfigError(f"field {name!r} is {kind}, and --classes takes names or numbers")
    return FieldPlan(name, kind, dtype, decimal, fill, key in request.classes)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _parsed_as(dtype: np.dtype[Any]) -> pa.DataType:
    return {"b": pa.bool_(), "i": pa.int64(), "u": pa.uint64(), "f": pa.float64()}[dtype.kind]


def _without_unknown(kind: pa.DataType, fill: Any) -> pa.DataType:
    """A type for a field that had only nulls, or only empty lists."""
    if kind == pa.null():
        return TEXT if isinstance(fill, str) else pa.scalar(fill).type
    return pa.list_(pa.int64()) if is_list(kind) and kind.value_type == pa.null() else kind
