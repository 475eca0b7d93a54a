"""Reads parts of shards into the columns that batches are gathered from."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import Decoder
from shardloader.collate.spec import BatchSpec, Field, casts, column_key, column_type, stored_names
from shardloader.columns.column import (
    BadRows,
    Column,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    cast_column,
    chain,
    offsets_of,
)
from shardloader.columns.kernel import kernel
from shardloader.errors import DataError
from shardloader.execution.task import Keep, SharedValue
from shardloader.formats.info import ReadOptions
from shardloader.formats.storage.content import preloading
from shardloader.memory.mapping import (
    FileStamp,
    extent,
    file_origin,
    guard_faults,
    guarded,
    read_ahead,
)
from shardloader.memory.stamps import FileWatch, with_unchanged_files
from shardloader.plan.choices import Subset
from shardloader.plan.recipes.base import LOSS_MASK
from shardloader.sources.items import Datasets
from shardloader.sources.shard import Shard


@dataclass(frozen=True)
class Context:
    """What every worker of `load` is given. `schema` is by stored name, and `by` has the stored
    fields whose lengths the recipe plans from."""

    batch_spec: BatchSpec
    by: tuple[str, ...]
    schema: Mapping[str, FieldType]
    options: ReadOptions
    skip: bool
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None
    batch_transform: Callable[[dict[str, Any]], Any] | None
    decoders: Mapping[str, Decoder] = dataclasses.field(default_factory=dict)
    #: Set if the rows are the items of datasets, which the batch workers fetch.
    datasets: Datasets | None = None
    #: Whether `random` and `np.random` get different seeds. None leaves it to `calls_user`.
    apart: bool | None = None

    @property
    def calls_user(self) -> bool:
        """Whether a batch runs the user's code, which may draw from the global generators."""
        functions = self.transform or self.batch_transform or self.batch_spec.collate_fn
        return bool(functions or (self.datasets and self.datasets.calls_user))

    @property
    def has_user_objects(self) -> bool:
        return bool(self.datasets or self.calls_user)

    @property
    def tokens(self) -> str | None:
        """The stored field whose items count as tokens, if the recipe goes by no length."""
        batch, types = self.batch_spec, self.column_types
        if batch.recipe._by_length:
            return None
        # Masks that only CausalLM asks for do not count.
        masks = {LOSS_MASK, *(batch.fields.keys() - batch.named if batch.named else ())}
        ragged = [name for name, own in types.items() if own.kind == "ragged" and name not in masks]
        if "tokens" in ragged or ("tokens" in types and types["tokens"].shape):
            return "tokens"
        return ragged[0] if len(ragged) == 1 else None

    @property
    def stored_fields(self) -> Mapping[str, Field]:
        """The fields that are read from shards: none for `Items`."""
        return {} if self.datasets else self.batch_spec.fields

    @cached_property
    def column_types(self) -> dict[str, FieldType]:
        """The columns that a part keeps."""
        fields = self.stored_fields.items()
        types = {column_key(n, field): column_type(n, field, self.schema) for n, field in fields}
        decoded = [name for each in self.decoders.values() for name in each._fills(self.schema)]
        beside = [name for name in decoded if name in self.schema]
        return types | {name: self.schema[name] for name in map(str, [*self.by, *beside])}


class Part(NamedTuple):
    """The columns of some rows of one shard, as they are cached."""

    columns: dict[str, Column]
    files: list[FileStamp]  # the files that it was read from
    mapped: set[FileStamp]  # the files that its columns are views of
    bad_rows: BadRows  # with `skip`, by their numbers in the shard

    def slice(self, start: int, stop: int) -> "Part":
        return self._replace(columns={k: _rows(c, start, stop) for k, c in self.columns.items()})


Bundle = list[Part]


class Span(NamedTuple):
    """Rows that a window draws on. They begin at row `first` of their shard, at `source_row` of the
    source, and at `offset` of part `place` of `bundle`. If they were not read, `problem` says why.

    `source` is its place in a mix. With `ranges`, they are those rows of the shard, end to end."""

    path: str
    rows: int
    first: int
    source_row: int
    bundle: SharedValue[Bundle] | None
    place: int
    offset: int
    problem: str | None = None
    source: int = 0
    ranges: Ints | None = None

    def part(self) -> Part:
        if self.bundle is None:
            raise DataError(self.problem)
        return self.bundle.get()[self.place]

    def damage(self) -> dict[str, DataError]:
        """The errors of files that were cut short under a read."""
        if not guard_faults():
            return {}
        return FileWatch(
            (), [b for c in self.part().columns.values() for b in c.buffers()]
        ).changed()

    def column(self, name: str) -> Column:
        return _rows(self.part().columns[name], self.offset, self.offset + self.rows)


def _rows(column: Column, start: int, stop: int) -> Column:
    return column if len(column) == stop - start else column.slice(start, stop)


class BundleSize(NamedTuple):
    nbytes: int
    mapped_bytes: int  # of those
    mappings: int


class Wanted(NamedTuple):
    """`[start, stop]` ranges of a shard, which are read end to end and then cut into parts at
    `bounds`. Of a single range, `subset` may mark the rows that can be taken."""

    shard: Shard
    files: list[FileStamp]
    ranges: Ints
    bounds: list[int]
    subset: Subset | None


def read_parts(context: Context, wanted: list[Wanted], ahead: bool) -> Keep[Bundle]:
    """What is mapped is read from its file only with `ahead`. The summary is a `BundleSize`."""

    def read(*_: object) -> tuple[Bundle, None]:
        with preloading({file.path for file in files}):
            return [part for own in wanted for part in _read_wanted(context, own, ahead)], None

    files = [file for own in wanted for file in own.files]
    bundle = with_unchanged_files(read, FileWatch(files), {}, skip=False, check_first=False)
    columns = [column for part in bundle for column in part.columns.values()]
    nbytes = sum([sum(map(extent, column.buffers())) or column.nbytes for column in columns])
    mapped = list(filter(file_origin, _buffers(part for part in bundle if part.mapped)))
    return Keep(bundle, BundleSize(nbytes, sum(map(extent, mapped)), len(mapped)))


def _read_wanted(context: Context, wanted: Wanted, ahead: bool) -> Iterable[Part]:
    shard, files, ranges, bounds, subset = wanted
    taken = subset and (int(ranges[0, 0]), subset.most(0, subset.stored))
    options = replace(context.options, taken=taken) if taken else context.options
    whole = guarded(_read_part, context, options, shard, ranges, files)
    for buffer in _buffers([whole]) if ahead and whole.mapped else ():
        read_ahead(buffer)
    return [whole] if len(bounds) == 2 else starmap(whole.slice, pairwise(bounds))


def cost_of_reading(
    context: Context, shard: Shard, files: list[FileStamp], shares_memory: bool
) -> tuple[float, float, int]:
    """The bytes that reading a row copies, those of its offsets that are checked in place, and the
    mappings that reading a shard makes, as its first block shows. With `shares_memory`, views of
    data in memory are no copies."""
    assert shard.info
    rows = shard.info.blocks[0]
    options = replace(context.options, taken=(0, np.zeros(rows, bool)))
    arguments = context, options, shard, np.array([[0, rows]])
    part = guarded(_read_part, *arguments, files)
    again = guarded(_read_part, *arguments, files) if shares_memory else None
    viewed = {buffer.ctypes.data for buffer in _buffers([again] if again else [])}
    copied = checked = mappings = 0
    for segment in (segment for column in part.columns.values() for segment in column.segments):
        copied += 0 if segment.buffers() else segment.nbytes
        for place, buffer in enumerate(segment.buffers()):
            mappings += (mapped := file_origin(buffer) is not None)
            if not (mapped or buffer.ctypes.data in viewed):
                copied += buffer.nbytes
            elif place:
                checked += buffer.nbytes
    return copied / rows, checked / rows, mappings


def _buffers(parts: Iterable[Part]) -> list[NDArray[Any]]:
    return [own for part in parts for column in part.columns.values() for own in column.buffers()]


def _read_part(
    context: Context, options: ReadOptions, shard: Shard, ranges: Ints, files: list[FileStamp]
) -> Part:
    if context.skip and len(ranges) == 1:  # Several that fail are read again one by one.
        options = replace(options, bad_rows=[])
    columns = shard.take(ranges, options)
    for name, tokens in (context.batch_spec.optional or {}).items():
        if name not in columns:
            from shardloader.collate.followers import counting_all

            columns[name] = counting_all(name, context.schema[name], columns[tokens])

    def cast(name: str, dtype: Any) -> Column:
        return cast_whole(columns[name], dtype, name, shard.path, options.bad_rows, ranges.item(0))

    for name, column in columns.items():
        if (found := column.type) == (expected := context.schema[name]):
            continue
        castable = casts(context.stored_fields)
        if name not in castable or not found.differs_in_dtype(expected):
            raise DataError(
                f"{shard.path}: field {name!r} is {found} where {expected} was expected; "
                "run `shardloader index` if the file was changed on purpose"
            )
        columns[name] = cast(name, castable[name])
    for name, field in context.stored_fields.items():
        if (key := column_key(name, field)) not in columns:
            dtype = context.column_types[key].dtype
            columns[key] = _side_by_side([cast(own, dtype) for own in stored_names(field)], dtype)
    kept = {key: columns[key] for key in context.column_types}
    part = Part(kept, files, set(), options.bad_rows or [])
    for mapped, _ in filter(None, map(file_origin, _buffers([part]))):
        part.mapped.add(next((file for file in files if file.path == mapped.path), mapped))
    return part


def _side_by_side(scalars: list[Column], dtype: Any) -> Column:
    parts = [column.buffers() for column in scalars]
    arrays = [np.ascontiguousarray(p[0]) if len(p) == 1 else np.concatenate(p) for p in parts]
    matrix = np.empty((len(arrays[0]), len(arrays)), dtype)
    kernel.stack(tuple(arrays), matrix)
    return DenseColumn(matrix)


def cast_whole(
    column: Column,
    dtype: Any,
    name: str,
    path: str,
    bad_rows: BadRows | None = None,
    first_row: int = 0,
) -> Column:
    """Columns of several dtypes must be of one before they can be gathered together."""
    if column.type.dtype == dtype:
        return column
    firsts = first_row + offsets_of([len(part) for part in column.segments])
    parts = zip(column.segments, firsts.tolist(), strict=False)
    try:
        return chain([cast_column(part, dtype, name, bad_rows, first) for part, first in parts])
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def blank(field: FieldType, rows: int) -> Column:
    """An empty column in the place of rows that could not be read. They are never gathered."""
    offsets: Ints = np.zeros(rows + 1, np.int64)
    if field.kind == "dense":
        zero = np.zeros(field.shape, field.dtype)
        return DenseColumn(np.broadcast_to(zero, (rows, *field.shape)))
    if field.kind == "ragged":
        return RaggedColumn(np.zeros((0, *field.shape), field.dtype), offsets)
    if field.kind == "object":
        return ObjectColumn(range(rows))
    return TextColumn(np.zeros(0, np.uint8), offsets, field.kind == "binary")
