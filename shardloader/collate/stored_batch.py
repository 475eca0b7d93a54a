"""Stored rows on the row path: decoded, given to a transform as dicts, and made columns again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from shardloader.collate.parts import Context
from shardloader.collate.planned_batch import PlannedBatch, WindowRows
from shardloader.collate.spans import SpanTable, Truncation
from shardloader.collate.spec import BatchSpec, Field
from shardloader.collate.structures import (
    as_arrays,
    padded,
    sequence_lengths,
    stack_rows,
    stacked,
    unlike_shapes,
)
from shardloader.columns.allocator import UNPOOLED, Pool
from shardloader.columns.classes import Classes
from shardloader.columns.column import Column, DenseColumn, FieldType, Ints, ObjectColumn, as_column
from shardloader.columns.fetched import READING, is_fetched
from shardloader.columns.gather import FieldSpec, Gather
from shardloader.columns.layout import Arrangement, Kind, Selection
from shardloader.errors import ConfigError, DataError
from shardloader.execution.task import section
from shardloader.formats.info import some_of
from shardloader.plan.recipes.base import Batches
from shardloader.sources.items import Probe

if TYPE_CHECKING:
    from shardloader.collate.decoders.batch import Decoded

Row = dict[str, Any]
_OFFSETS = "\0offsets of "
_PLAIN = np.integer, np.bool_, np.float64
_UNCUT = 1 << 48  # room for any row


class StoredRows(WindowRows):
    """A window's columns, under their names in a batch."""

    def __init__(self, context: Context, table: SpanTable, truncation: Truncation | None) -> None:
        super().__init__(context, table, truncation)
        self.columns, self.gather, *_, self.decoder = table.prepared(context)
        self.types = {name: column.type for name, column in self.columns.items()}
        self.types |= {name: each._type for name, each in context.decoders.items()}
        self._plain = {n: c for n, c in self.columns.items() if n not in context.decoders}
        self.reads_files = any(map(is_fetched, self._plain.values()))
        loss = context.batch_spec.loss_fields(self.types)
        by, mask = context.batch_spec.by.keys(), loss.attention_mask if loss else None
        #: The attention mask by which rows are truncated, unless decoders cut them.
        self.padding = mask if mask in by and not by & context.decoders.keys() else None

    @cached_property
    def unpadded(self) -> Gather:
        return _unpadded(self.context.batch_spec, self._plain)


class StoredBatch(PlannedBatch):
    window: StoredRows
    _decoded: "Decoded | None" = None
    _renamed: dict[str, str] | None = None  # as the batch's first row shows it

    def fetch(self) -> None:
        if decoder := self.window.decoder:
            pool = None if self.context.calls_user else self.pool
            decoded = self._decoded = decoder(self.rows, self.number, self.seed, pool)
            self.cut += decoded.cut
            self._check_planned(decoded)
            for place, error in sorted(decoded.errors.items()):
                self.fail(error, [place])
        if (reader := self.context.transform or self.spec.collate_fn) and self.kept:
            with section(reader):  # reading rows is a part of its cost
                try:
                    rows = self._read(self.kept)
                except DataError:
                    self.each("", lambda place: self._read([place])[0])
                else:
                    for place, row in zip(self.kept, rows, strict=True):
                        self.values[place] = row

    def transformed(self, transform: Callable[[Any], Any], place: int) -> Row:
        given = self.values[place]
        result = transform(dict(given) if self._renamed is None else given)
        if not isinstance(result, (dict, Mapping)):
            raise TypeError(f"a transform must return a dict, not {type(result).__name__}")
        if self._renamed is None:
            self._renamed = renamings(given, result)
        return dict(result)

    def row(self, place: int) -> Row:
        """The collators of transformers choose a label's dtype by its Python type. A narrow float
        stays as it is, since torch's collator would make float64 of a Python one."""
        return {n: v.item() if isinstance(v, _PLAIN) else v for n, v in self.values[place].items()}

    def assemble(self, places: Sequence[int], plan: Batches) -> tuple[Any, Ints]:
        stored, decoded = self.window, self._decoded
        pool = self.pool if decoded else UNPOOLED  # fresh pages cost more than padding a sound
        if self.context.transform:
            rows = [self.values[place] for place in places]
            padded = stored.decoder.padded(rows) if stored.decoder else {}
            made, final = self.spec.made or {}, self.final_pool(len(rows))
            columns = columns_of(rows, stored.types, made, padded, final)
            spec = self.spec_for(columns, stored.types, self._renamed or {})
            spec.check_room(columns, plan)
            return self.gather(spec, columns, plan.already_cut(), pool)
        if decoded and stored.decoder:
            columns = stored.decoder.columns(decoded, plan.rows, np.array(places))
            return self.gather(self.spec, columns, plan, pool)
        (batch,), (batch_stats,), _ = stored.gather(self.spec.select(plan, self.repeated))
        return batch, batch_stats

    def probed(self) -> Probe:
        context = replace(self.context, skip=True)
        if not (table := self.spec.trial.table()):
            return Probe([], [])
        # With a size of 1, each row has the room that it would have alone.
        plan = Batches.consecutive(np.arange(table.starts[-1]), np.ones(1, np.int64))
        rows = StoredRows(context, table, None)
        batch = StoredBatch(rows, str, UNPOOLED, False, plan, self.number, [], 0)
        batch.row_list = [-1] * len(plan.rows)  # a crash cannot be traced to the window's rows
        batch.fetch()
        batch.transform(context.transform)
        made = (batch.values[place] for place in batch.kept)
        return Probe([], list(map(sequence_lengths, made)))

    def _read(self, places: Sequence[int]) -> list[Row]:
        """These rows, cast and cut to their room. Their arrays are views of one copy."""
        stored, picks, limit = self.window, np.array(places), self.limit()
        cuts = None if self.plan.cuts is None else self.plan.cuts[picks]
        truncates = stored.padding and limit is not None and cuts is None and self.cut.any()
        mask = stored.padding if truncates else None
        rooms = None if limit is None else np.array([limit]) + (_UNCUT if mask else 0)
        chosen = Selection(picks, np.array([0]), np.array([len(picks)]), rooms=rooms, cuts=cuts)
        with section(READING) if stored.reads_files else nullcontext():
            batch = dict(*stored.unpadded(chosen._replace(rows=self.rows[picks])).batches)
        if self._decoded and stored.decoder:
            decoded, room = self._decoded.columns, self.room()
            own = {name: stored.decoder.padded_row(name, decoded, room) for name in decoded}
            batch |= {name: list(map(read, places)) for name, read in own.items() if read}
            others = {name: decoded[name] for name, read in own.items() if not read}
            batch |= dict(*_unpadded(self.spec, others)(chosen).batches)
        for name, field in stored.types.items():
            if (offsets := batch.get(_OFFSETS + name)) is not None:
                batch[name] = [batch[name][a:b] for a, b in pairwise(offsets.tolist())]
            elif field.kind == "object" and (classes := self.spec.field(name)._lookup):
                batch[name] = [_code(classes, text, name) for text in batch[name]]
        values = zip(*(batch[name] for name in stored.columns), strict=True)
        rows = list(map(dict, map(zip, repeat(list(stored.columns)), values)))
        return list(map(self.cut_row, rows, repeat(self.room()), repeat(mask))) if mask else rows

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


def _unpadded(spec: BatchSpec, columns: Mapping[str, Column]) -> Gather:
    """Gives each field's rows end to end, with the offsets of ragged ones."""
    takes, limited = [], spec.recipe._limit(1) is not None
    for name, column in columns.items():
        field, ragged = spec.field(name), column.type.kind == "ragged"
        take = FieldSpec(
            key=name,
            column=column,
            name=name,
            dtype=field.dtype,
            arrangement=Arrangement.FLAT,
            room=spec.by[name] if limited and ragged and name in spec.by else -1,
            companions={_OFFSETS + name: Kind.OFFSETS} if ragged else {},
            cut=name in spec.by,
            classes=field._lookup if column.type.kind in ("text", "binary") else None,
        )
        takes.append(take)
    return Gather(takes)


def _code(classes: Classes, text: Any, name: str) -> np.int64:
    if not isinstance(text, str | bytes):
        raise ConfigError(f"field {name!r} holds {text!r:.80}, and only text has classes")
    return np.int64(classes.code(text, name))


def columns_of(
    rows: Sequence[Row],
    stored: Mapping[str, FieldType],
    made: Mapping[str, Field],
    ready: Mapping[str, Column],
    pool: Pool | None,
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
        n: ready.get(n)
        or _column(n, [row[n] for row in rows], stored.get(n), made.get(n), varies, pool)
        for n in rows[0]
    }


def _column(
    name: str,
    values: list[Any],
    stored: FieldType | None,
    made: Field | None,
    varies: bool,
    pool: Pool | None,
) -> Column:
    """A transform's values as a column. Its kind follows from the stored field, from the Field that
    declares it, or from whether any stored field `varies` in length, so that it is the same in
    every batch."""
    first, numbers = values[0], stored is not None and stored.dtype is not None
    if isinstance(first, list) and stored and stored.kind == "object":
        return ObjectColumn(values)
    if isinstance(first, str | bytes | list):
        return as_column(values)
    if not isinstance(first, int | float | complex) and not hasattr(first, "__array__"):
        return ObjectColumn(values)
    axes = as_arrays([first])[0].ndim
    if stored and numbers:
        ragged = stored.kind == "ragged" and axes > 0
    else:  # made by the transform: a sequence if the source has any, but an image is none
        declared = made is not None and (made.pad is not None or made._needs_ragged)
        ragged = axes > 0 if declared else varies and axes in (1, 2)
    if not ragged and (whole := stack_rows(values, pool)) is not None:
        return DenseColumn(whole)
    arrays = as_arrays(values)
    if any(dtype.hasobject for dtype in {array.dtype for array in arrays}):
        return ObjectColumn(values)
    if column := padded(name, arrays) if ragged else stacked(name, arrays):
        return column
    shapes = {array.shape for array in arrays}
    first_only = all(shapes) and len({shape[1:] for shape in shapes}) == 1
    if numbers:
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
