"""Stored rows on the row path: decoded, given to a transform as dicts, and made columns again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from shardloader.collate.planned_batch import PlannedBatch, spec_after
from shardloader.collate.spec import BatchSpec, Field
from shardloader.collate.structures import padded, stacked, unlike_shapes
from shardloader.columns.allocator import UNPOOLED, Pool
from shardloader.columns.classes import Classes
from shardloader.columns.column import Column, FieldType, Ints, ObjectColumn, as_column
from shardloader.columns.dtypes import as_array, cast
from shardloader.columns.fetched import READING, fetch, is_fetched
from shardloader.columns.gather import Compact, Gather
from shardloader.errors import ConfigError, DataError
from shardloader.execution.task import section
from shardloader.formats.info import some_of
from shardloader.plan.recipes.base import Batches

if TYPE_CHECKING:
    from shardloader.collate.decoders.batch import BatchDecoder, Decoded

Row = dict[str, Any]


class StoredBatch(PlannedBatch):
    """`stored` has the window's columns, and `pool` the memory for decoded rows."""

    def __init__(self, stored: "StoredRows", pool: Pool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stored, self._pool = stored, pool
        self._decoded: Decoded | None = None
        self._renamed: dict[str, str] | None = None  # as the batch's first row shows it

    def fetch(self) -> None:
        if decoder := self._stored.decoder:
            pool = None if self.context.calls_user else self._pool
            decoded = self._decoded = decoder(self.rows, self.number, self.seed, pool)
            self.cut += decoded.cut
            self._check_planned(decoded)
            for place, error in sorted(decoded.errors.items()):
                self.fail(error, [place])
        if (reader := self.context.transform or self.spec.collate_fn) and self.kept:
            columns = self._decoded.columns if self._decoded else {}
            with section(reader):  # reading rows is a part of its cost
                self._read = self._stored.reader(self.rows, self.room(), columns, self.plan.cuts)

    def transformed(self, transform: Callable[[Any], Any], place: int) -> Row:
        given = self._read(place)
        result = transform(dict(given) if self._renamed is None else given)
        if not isinstance(result, (dict, Mapping)):
            raise TypeError(f"a transform must return a dict, not {type(result).__name__}")
        if self._renamed is None:
            self._renamed = renamings(given, result)
        return dict(result)

    def row(self, place: int) -> Row:
        """The collators of transformers take a label for a float unless it is Python's `int`."""
        row = super().row(place) if self.context.transform else self._read(place)
        return {name: int(v) if isinstance(v, np.integer) else v for name, v in row.items()}

    def assemble(self, places: Sequence[int], plan: Batches) -> tuple[Any, Ints]:
        stored, decoded = self._stored, self._decoded
        pool = self._pool if decoded else UNPOOLED  # fresh pages cost more than padding a sound
        if self.context.transform:
            rows = [self.values[place] for place in places]
            padded = stored.decoder.padded(rows) if stored.decoder else {}
            columns = columns_of(rows, stored.types, self.spec.made or {}, padded)
            spec = spec_after(self.spec, columns, stored.types, self._renamed or {})
            spec.check_room(columns, plan)
            return self.gather(spec, columns, plan.already_cut(), pool)
        if decoded and stored.decoder:
            columns = stored.decoder.columns(decoded, plan.rows, np.array(places))
            return self.gather(self.spec, columns, plan, pool)
        (batch,), (batch_stats,), _ = stored.gather(self.spec.select(plan, self.repeated))
        return batch, batch_stats

    def _check_planned(self, decoded: "Decoded") -> None:
        """Fail each file that is longer than was planned, which would be cut unnoticed, or
        that differs in length from the file that it follows."""
        spec, columns = self.spec, decoded.columns
        for name, tokens in (spec.follows or {}).items():
            if name in columns and tokens in columns:
                own, wanted = columns[name].lengths(), columns[tokens].lengths()
                for place in np.flatnonzero(own != wanted).tolist():
                    message = f"field {name!r} has {own[place]:,} items where {tokens!r} has"
                    decoded.errors.setdefault(place, DataError(f"{message} {wanted[place]:,}"))
        if self.plan.cuts is not None or spec.recipe.too_long == "truncate":
            return
        for name in decoded.columns.keys() & spec.by.keys():
            if (room := spec.recipe._room(self.plan, spec.by[name])) is not None:
                for place in np.flatnonzero(decoded.columns[name].lengths() > room[0]).tolist():
                    decoded.errors[place] = DataError(
                        f"field {name!r}: the file is longer than when its header was read; "
                        "make the loader again"
                    )


class StoredRows:
    """A window's columns under their output names. `gather` takes rows straight from them."""

    def __init__(
        self,
        spec: BatchSpec,
        columns: Mapping[str, Column],
        gather: Gather,
        decoder: "BatchDecoder | None",
    ) -> None:
        self._spec, self._columns, self.gather, self.decoder = spec, columns, gather, decoder
        self.types = {name: column.type for name, column in columns.items()}
        self.types |= {n: each._type for n, each in decoder.decoders.items()} if decoder else {}

    @cached_property
    def _compacts(self) -> dict[str, Compact]:
        return {n: Compact(c) for n, c in self._columns.items() if c.type.dtype is not None}

    def reader(
        self, rows: Ints, room: Mapping[str, int], decoded: Mapping[str, Column], cuts: Ints | None
    ) -> Callable[[int], Row]:
        """A function from a place in a batch to its row, cast and cut to its `room`, or to its
        `cuts` if there are any. `decoded` has the batch's rows of the fields that are files."""
        fields: list[tuple[str, Callable[[int], Any], Any]] = []
        for name, column in self._columns.items():
            read: Callable[[int], Any] = partial(_stored_row, column, rows)
            compact, picks = self._compacts.get(name), rows
            if self.decoder and (own := self.decoder.padded_row(name, decoded, room)):
                compact, read = None, own
            elif name in decoded:
                compact, picks = Compact(decoded[name]), np.arange(len(rows))
            elif is_fetched(column):  # remote rows are requested together
                # After an error the rows are read one by one, to find the one at fault.
                with suppress(DataError), section(READING):
                    read = fetch(column, rows.tolist()).__getitem__
            if compact:  # one copy, of which rows are views
                values, *offsets = compact(picks, cuts if name in room else None).buffers()
                views: Any = values
                if offsets:
                    most = room.get(name, len(values))
                    views = [values[a:b][:most] for a, b in pairwise(offsets[0].tolist())]
                read = views.__getitem__
            elif classes := self._spec.field(name)._lookup:
                read = partial(_code, classes, read, name)
            dtype = self._spec.field(name).dtype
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


def columns_of(
    rows: Sequence[Row],
    stored: Mapping[str, FieldType],
    made: Mapping[str, Field],
    ready: Mapping[str, Column],
) -> dict[str, Column]:
    """`ready` has those of the columns that are made already."""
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
        name: ready.get(name)
        or _column(name, [row[name] for row in rows], stored.get(name), made.get(name), varies)
        for name in rows[0]
    }


def _column(
    name: str, values: list[Any], stored: FieldType | None, made: Field | None, varies: bool
) -> Column:
    """A transform's values as a column. Its kind follows from the stored field, from the Field that
    declares it, or from whether any stored field `varies` in length, so that it is the same in
    every batch."""
    first = values[0]
    if isinstance(first, str | bytes):
        return as_column(values)
    if not isinstance(first, list | int | float | complex) and not hasattr(first, "__array__"):
        return ObjectColumn(values)
    if isinstance(first, list) and stored and stored.kind == "object":
        return ObjectColumn(values)
    if isinstance(first, list):
        return as_column(values)
    arrays = [as_array(value) for value in values]
    if any(array.dtype.hasobject for array in arrays):
        return ObjectColumn(values)
    if stored is not None and stored.dtype is not None:
        ragged = stored.kind == "ragged" and arrays[0].ndim > 0
    else:  # made by the transform: a sequence if the source has any, but an image is none
        declared = made is not None and (made.pad is not None or made._needs_ragged)
        ragged = arrays[0].ndim > 0 if declared else varies and arrays[0].ndim in (1, 2)
    if ragged:
        return padded(name, arrays)
    if len(shapes := {array.shape for array in arrays}) == 1:
        return stacked(name, arrays)
    first_only = all(shapes) and len({shape[1:] for shape in shapes}) == 1
    if stored is not None and stored.dtype is not None:
        remedy = "return a list to have it padded" if first_only else "another name"
        raise DataError(
            f"the transform gave field {name!r} the shapes {min(shapes)} and {max(shapes)}, but "
            f"it is stored as {stored}; give it one shape, or {remedy}"
        )
    raise unlike_shapes(name, shapes)


def renamings(given: Row, result: Mapping[str, Any]) -> dict[str, str]:
    """The old name of each value that a transform has only moved to a new one."""
    gone = {id(value): name for name, value in given.items() if name not in result}
    return {name: gone[id(value)] for name, value in result.items() if id(value) in gone}
