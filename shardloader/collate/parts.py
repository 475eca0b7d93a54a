"""The dataset workers' part: reading parts of shards, and planning a window's batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.assembly import Form
from shardloader.collate.fields import casts
from shardloader.columns import (
    Column,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    cast_column,
    chain,
)
from shardloader.errors import DataError
from shardloader.execution import Held, Keep
from shardloader.formats import ReadOptions
from shardloader.memory import FileStamp, file_origin, read_ahead
from shardloader.memory.mapping import extent
from shardloader.sources.shard import Shard


@dataclass(frozen=True)
class Context:
    """What every worker of `load` is given. `by` and `schema` have stored names."""

    form: Form
    by: tuple[str, ...]
    schema: Mapping[str, FieldType]
    options: ReadOptions
    skip: bool
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None
    batch_transform: Callable[[dict[str, Any]], Any] | None


class Part(NamedTuple):
    columns: dict[str, Column]
    files: list[FileStamp]  # all that it was read from
    mapped: set[FileStamp]  # those that it still needs


Bundle = list[Part]


class Span(NamedTuple):
    """Rows of a window. They begin at row `first` of their shard, at `source_row` of the source,
    and at `offset` of part `place` of `bundle`. If they were not read, `problem` says why."""

    path: str
    rows: int
    first: int
    source_row: int
    bundle: Held[Bundle] | None
    place: int
    offset: int
    problem: str | None = None

    def part(self) -> Part:
        if self.bundle is None:
            raise DataError(self.problem)
        return self.bundle.get()[self.place]

    def column(self, name: str) -> Column:
        whole = self.part().columns[name]
        return (
            whole if len(whole) == self.rows else whole.slice(self.offset, self.offset + self.rows)
        )


def read_parts(context: Context, parts: list[tuple[Shard, int, int]]) -> Keep[Bundle]:
    """The summary is the bytes read and the number of mappings."""
    bundle, nbytes, mappings, castable = [], 0, 0, casts(context.form.fields)
    for shard, start, stop in parts:
        columns, mapped = shard.read(start, stop, context.options), set()
        for name, column in columns.items():
            if name in castable and column.type.differs_in_dtype(context.schema[name]):
                column = columns[name] = _cast(column, context.schema[name], name, shard)
            if column.type != context.schema[name]:
                raise DataError(
                    f"{shard.path}: field {name!r} is {column.type} where {context.schema[name]} "
                    "was expected; run `shardloader index` if the file was changed on purpose"
                )
            nbytes += sum(map(extent, column.buffers())) or column.nbytes
            for buffer in column.buffers():
                if origin := file_origin(buffer):
                    read_ahead(buffer)
                    mapped.add(origin[0])
                    mappings += 1
        bundle.append(Part(columns, shard.stamps(), mapped))
    return Keep(bundle, (nbytes, mappings))


def _cast(column: Column, field: FieldType, name: str, shard: Shard) -> Column:
    """Shards of several dtypes must be of one before they can be gathered together."""
    try:
        return chain([cast_column(part, field.dtype, name) for part in column.segments])
    except DataError as error:
        raise DataError(f"{shard.path}: {error}") from None


def blank(field: FieldType, rows: int) -> Column:
    """Stands in for rows that were lost, and are never gathered."""
    offsets: Ints = np.zeros(rows + 1, np.int64)
    if field.kind == "dense":
        zero = np.zeros(field.shape, field.dtype)
        return DenseColumn(np.broadcast_to(zero, (rows, *field.shape)))
    if field.kind == "ragged":
        return RaggedColumn(np.zeros((0, *field.shape), field.dtype), offsets)
    if field.kind == "object":
        return ObjectColumn(range(rows))
    return TextColumn(np.zeros(0, np.uint8), offsets, field.kind == "binary")
