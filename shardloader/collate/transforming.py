"""Rows as dicts for a user's transform, and columns again of what it returns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.collate.assembly import Form
from shardloader.collate.fields import Field
from shardloader.columns import (
    Classes,
    Column,
    Compact,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    as_column,
    cast,
    pad_value,
)
from shardloader.columns.dtypes import as_array
from shardloader.columns.fetched import READING, fetch, is_fetched
from shardloader.errors import ConfigError, DataError
from shardloader.execution import section
from shardloader.formats.info import some_of
from shardloader.plan.recipes import Budget, Lines

Row = dict[str, Any]


class RowReader:
    """Gives a batch's rows under their output names: cast, and cut to their `room`."""

    def __init__(self, form: Form, columns: Mapping[str, Column]) -> None:
        self._form, self._columns = form, columns
        self._compacts = {n: Compact(c) for n, c in columns.items() if c.type.dtype is not None}

    def __call__(
        self, rows: Ints, room: Mapping[str, int], decoded: Mapping[str, Column], cuts: Ints | None
    ) -> Callable[[int], Row]:
        """A function from a place in the batch to its row. `decoded` has the batch's own rows of
        the fields that are stored as files. Rows that have a `room` are given as their `cuts`."""
        fields: list[tuple[str, Callable[[int], Any], Any]] = []
        for name, column in self._columns.items():
            read: Callable[[int], Any] = partial(_stored_row, column, rows)
            compact, picks = self._compacts.get(name), rows
            if name in decoded:
                compact, picks = Compact(decoded[name]), np.arange(len(rows))
            elif is_fetched(column):  # remote rows are requested together
                # Alone, each row shows whether it can be read.
                with suppress(DataError), section(READING):
                    read = fetch(column, rows.tolist()).__getitem__
            if compact:  # one copy, of which rows are views
                values, *offsets = compact(picks, cuts if name in room else None).buffers()
                views: Any = values
                if offsets:
                    most = room.get(name, len(values))
                    views = [values[a:b][:most] for a, b in pairwise(offsets[0].tolist())]
                read = views.__getitem__
            elif classes := self._form.field(name)._lookup:
                read = partial(_code, classes, read, name)
            dtype = self._form.field(name).dtype
            fields.append(
                (name, read, None if dtype is None or dtype == column.type.dtype else dtype)
            )
        return lambda place: {
            name: read(place) if dtype is None else _cast(read(place), dtype, name)
            for name, read, dtype in fields
        }


def _stored_row(column: Column, rows: Ints, place: int) -> Any:
    return column[rows[place]]


def _code(classes: Classes, read: Callable[[int], Any], name: str, place: int) -> np.int64:
    if not isinstance(text := read(place), str | bytes):
        raise ConfigError(f"field {name!r} holds {text!r:.80}, and only text has classes")
    return np.int64(classes.code(text, name))


def _cast(value: Any, dtype: Any, name: str) -> Any:
    return cast(np.atleast_1d(value), dtype, name).reshape(value.shape)[()]


def columns_of(rows: Sequence[Row], stored: Mapping[str, FieldType]) -> dict[str, Column]:
    if not rows[0]:
        raise DataError("the transform gave a row with no fields")
    for row in rows:
        if row.keys() != rows[0].keys():
            raise DataError(
                f"the transform gave one row the fields {some_of(rows[0])} and another "
                f"{some_of(row)}; give all rows the same"
            )
    varies = any(field.kind != "dense" for field in stored.values())
    return {
        name: _column(name, [row[name] for row in rows], stored.get(name), varies)
        for name in rows[0]
    }


def _column(name: str, values: list[Any], stored: FieldType | None, varies: bool) -> Column:
    """Whether a field is ragged must not depend on the rows that happen to share a batch."""
    first = values[0]
    if isinstance(first, str | bytes):
        return as_column(values)
    if not isinstance(first, list | int | float | complex) and not hasattr(first, "__array__"):
        return ObjectColumn(values)
    if isinstance(first, list) and stored and stored.kind == "object":
        return ObjectColumn(values)
    if isinstance(first, list):
        return _ragged(name, values)
    arrays = [as_array(value) for value in values]
    if any(array.dtype.hasobject for array in arrays):
        return ObjectColumn(values)
    if stored is not None and stored.dtype is not None:
        ragged = stored.kind == "ragged" and arrays[0].ndim > 0
    else:  # made by the transform: a sequence if the source has any, but an image is none
        ragged = varies and arrays[0].ndim in (1, 2)
    if ragged:
        return _ragged(name, arrays)
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DataError(
            f"the transform gave field {name!r} the shapes {min(shapes)} and {max(shapes)}; "
            "give it one shape, or return a list to have it padded"
        )
    return DenseColumn(np.array(arrays, order="C"))


def _ragged(name: str, values: list[Any]) -> Column:
    column = as_column(values)
    if column.type.kind == "object" and not isinstance(values[0], list):
        shapes = sorted({np.shape(value) for value in values})
        raise DataError(
            f"the transform gave field {name!r} the shapes {shapes[0]} and {shapes[-1]}, "
            "and only a first dimension of numbers can be padded"
        )
    return column


def renamings(given: Row, result: Row) -> dict[str, str]:
    """The old name of each value that a transform has only moved to a new one."""
    gone = {id(value): name for name, value in given.items() if name not in result}
    return {name: gone[id(value)] for name, value in result.items() if id(value) in gone}


def form_after(
    form: Form,
    columns: Mapping[str, Column],
    stored: Mapping[str, FieldType],
    renamed: Mapping[str, str],
) -> Form:
    """A new ragged field is shaped like one in `by` if it is as long, row for row, if it takes the
    place of that one, or if `fields` declares it."""
    made = form.made or {}
    if missing := [name for name in made if name not in columns]:
        raise ConfigError(
            f"there is no field {missing[0]!r}, which `fields` names: it is not stored, and the "
            f"transform gave {some_of(columns)}"
        )
    ragged = {name: c.lengths() for name, c in columns.items() if c.type.kind == "ragged"}
    by = {name: place for name, place in form.by.items() if name in ragged}
    new, replaced = ragged.keys() - stored.keys(), {*by.values()} != {*form.by.values()}
    for name in new:
        twins = [other for other in form.by if np.array_equal(ragged.get(other, ()), ragged[name])]
        if twins:
            by[name] = form.by[twins[0]]
        elif form.by and (name in made or (replaced and isinstance(form.recipe, Budget))):
            by[name] = form.by.get(renamed.get(name, ""), 0)
    if form.by and not by and len(ragged) == 1:  # renamed
        by = dict.fromkeys(ragged, 0)
    if isinstance(form.recipe, Lines) and not by:
        raise ConfigError(f"the transform must keep {some_of(form.by)}, which is to be packed")
    had = [name for name, field in stored.items() if field.kind == "ragged"]
    if len(had) == len(ragged) == len(new) == 1:
        renamed = {**renamed, **dict.fromkeys(new, had[0])}
    padded = {}
    for name, old in renamed.items():
        if name not in stored and (dtype := columns[name].type.dtype) is not None:
            with suppress(ConfigError):  # the transform has given it a type that cannot hold that
                pad_value(form.field(old).pad, dtype, name)
                padded[name] = Field(name, pad=form.field(old).pad)
                if name in ragged:
                    was = form.field(old)
                    padded[name] = replace(padded[name], flat=was.flat, pad_side=was.pad_side)
    texts = {name for name, field in stored.items() if field.dtype is None}
    coded = {  # the transform was given their codes
        name: replace(form.field(name), classes=None)
        for name, column in columns.items()
        if name in texts and form.field(name).classes and column.type.dtype is not None
    }
    after = replace(form, by=by, fields={**form.fields, **coded, **padded, **made})
    after.check({name: column.type for name, column in columns.items()})
    return after
