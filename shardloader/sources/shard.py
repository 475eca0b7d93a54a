"""The interface of a shard, its two plain kinds (a file, and paired files), and tasks on shards."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np

from shardloader.columns.column import Column, FieldType, Ints
from shardloader.errors import ConfigError, DataError
from shardloader.execution.task import Future
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks, some_of
from shardloader.formats.reader import chained
from shardloader.formats.shards import describe, take
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.storage.doubts import check_pairs
from shardloader.formats.storage.folders import (
    Sighting,
    is_store_name,
    is_tar_name,
    is_zarr,
    partitions_of,
)
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.tar.reader import tar_schema
from shardloader.memory.mapping import FileStamp, guarded
from shardloader.sources.conversions import partition_column

_NO_VALUES = FieldType("dense", np.dtype(np.int64))  # The other shards tell the real type.
_SHARDS_A_TASK = 256
T = TypeVar("T")
TypeOfField = Callable[[str], FieldType | None]


@dataclass(frozen=True)
class Shard:
    """Rows that are stored together. `info` has their schema and blocks, and is None until the
    shard is described. That schema may hold more than the chosen fields."""

    path: str
    name: str
    info: ShardInfo | None

    #: Whether it lies in the trainer's process, and so is read there.
    in_memory: ClassVar[bool] = False
    #: What labels call its rows. Without a noun, they count shards and not rows.
    row_noun: ClassVar[str | None] = None
    #: Whether its rows are made of adjacent stored rows, which must therefore stay in their order.
    is_series: ClassVar[bool] = False
    #: Whether its source says that a part of it may go unread.
    as_is: bool = field(default=False, kw_only=True)

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        """This shard with its `info`: its schema and blocks, and with `lengths` its histograms.
        A shard that has its `info` from the start need not define this."""
        return self

    def read(self, start: int, stop: int, options: ReadOptions) -> dict[str, Column]:
        """Rows `start` to `stop` of the fields that the options choose. A subclass defines either
        this or `take`."""
        return self.take(np.array([[start, stop]]), options)

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        """The same for rising `[start, stop]` ranges, end to end. There may be several only if the
        shard is sliceable, and then an error may name the wrong row."""
        return chained([self.read(start, stop, options) for start, stop in ranges.tolist()])

    def missing_field(self, name: str, names: Collection[str]) -> ConfigError:
        """The error for a column function that asks for a field which is not among `names`."""
        return ConfigError(f"there is no field {name!r}; the fields are {some_of(names)}")

    def partitions(self, fields: Iterable[str] | None) -> Mapping[str, str | None]:
        """The values that its path gives to those of `fields` that it does not store."""
        return {}

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        """A shard that gives these fields and types in place of those that it stores."""
        return self

    def with_fields(self, names: Sequence[str], elsewhere: TypeOfField) -> Self:
        """A described shard that has in its schema those of `names` that it can give though it
        stores no such field. `elsewhere` tells their types in other shards."""
        return self

    def with_index(self) -> Self:
        """A shard that also has its source's `index_fields` when no fields are named."""
        return self

    def arrays(self) -> list[Any]:
        """The user's own arrays that it reads in place, and that may therefore change."""
        return []

    def without_chunks(self) -> Self:
        """This shard, or a copy whose blocks ignore the chunks of open arrays. See `Rules`."""
        return self

    def identity(self) -> list[object]:
        """What decides its rows besides its files, for a checkpoint to compare."""
        return []

    @property
    def remote(self) -> bool:
        return "://" in self.path

    def stamps(self) -> list[FileStamp]:
        if self.remote or self.in_memory or not self.info:
            return []
        return [FileStamp(self.path, self.info.file_bytes, checksum=self.info.checksum or "")]

    def light(self) -> Self:
        """A copy without its histograms, which a worker does not need."""
        if self.info and self.info.lengths:
            return replace(self, info=replace(self.info, lengths={}))
        return self


@dataclass(frozen=True)
class FileShard(Shard):
    partitioned: bool = False
    types: Mapping[str, FieldType] | None = None
    """The corpus's schema, if it is not the file's."""
    logged: Mapping[str, str | None] | None = None
    """In a Delta table, the partition values that only its log has."""
    nullable: tuple[str, ...] = ()
    """The table's columns that are null if the file lacks them. Once described, those it lacks."""
    since: Sighting | None = field(default=None, compare=False)
    """For a Zarr store, which must not change once it is listed or unpickled."""

    def __post_init__(self) -> None:
        if not self.since and is_zarr(self.path):
            object.__setattr__(self, "since", Sighting.of(self.path))

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        if self.info:
            return self
        optional = (*partitions_of(self.path), *(self.logged or ()), *self.nullable)
        if optional or self.as_is != options.as_is:
            options = replace(options, optional=(*options.optional, *optional), as_is=self.as_is)
        info = describe(self.path, options, lengths)
        chosen = self.nullable if options.fields is None else options.fields
        absent = tuple(name for name in self.nullable if name in chosen and name not in info.schema)
        if absent:
            schema = info.schema | dict.fromkeys(absent, _NO_VALUES)
            info = replace(info, schema=schema, valueless=info.valueless.union(absent))
        return replace(self, info=info, nullable=absent, types=info.schema if absent else None)

    def partitions(self, fields: Iterable[str] | None) -> Mapping[str, str | None]:
        found = partitions_of(self.path)
        if self.logged:
            found = {**found, **self.logged}
        if not found:
            return found
        if fields is None:
            above = partitions_of(self.path).keys() - partitions_of(self.name).keys()
            fields = [name for name in found if self.partitioned and name not in above]
        stored = self.info.schema if self.info else ()
        return {name: found[name] for name in fields if name in found and name not in stored}

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        return replace(self, types=schema)

    def with_fields(self, names: Sequence[str], elsewhere: TypeOfField) -> Self:
        if self.info and self.info.rows and is_tar_name(self.path):
            schema = tar_schema(self.path, self.info.schema, names, elsewhere)
            return replace(self, info=replace(self.info, schema=schema))
        return self

    def stamps(self) -> list[FileStamp]:
        return [] if self.since else super().stamps()

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        if not (self.types and self.info):
            return take(self.path, ranges, options, self.info, self.since)
        wanted = {name: self.types[name] for name in options.choose(self.types)}
        constants = {**self.partitions(wanted), **{n: None for n in self.nullable if n in wanted}}
        stored = tuple(name for name in wanted if name not in constants)
        changed = {name: wanted[name] for name in stored if wanted[name] != self.info.schema[name]}
        own = replace(options, fields=stored, types=changed)
        columns = take(self.path, ranges, own, self.info, self.since)
        rows = int(np.diff(ranges).sum())
        with errors_with_path(self.path):
            for name, text in constants.items():
                fill = options.fill.get(name)
                if fill is None and name in self.nullable:
                    raise DataError(
                        f"field {name!r} is null, since the table gained it later; say what "
                        "replaces nulls with sl.Field(fill=...), or leave it out with fields=[...]"
                    )
                columns[name] = partition_column(name, text, wanted[name], fill, rows)
        return {name: columns[name] for name in wanted}


@dataclass(frozen=True)
class PairedShard(Shard):
    """Each field comes from a file of its own: its only field, or the one of that name."""

    members: Mapping[str, FileShard]

    def described(self, options: ReadOptions, lengths: bool = False) -> Self:
        members = {name: _described_member(name, m, options) for name, m in self.members.items()}
        infos = {name: member.info for name, member in members.items() if member.info}
        if len({info.rows for info in infos.values()}) > 1:
            counts = ", ".join(f"{members[n].path} has {info.rows:,}" for n, info in infos.items())
            raise DataError(f"paired files must have the same number of rows, but {counts}")
        rows = next(iter(infos.values())).rows
        nbytes = sum(info.data_bytes for info in infos.values())
        fixed = [info.blocks for info in infos.values() if not info.sliceable]
        if fixed and all(is_store_name(m.path) or m.since for m in members.values()):
            decoded = (info for info in infos.values() if not info.sliceable)
            fixed = [max(decoded, key=lambda info: info.data_bytes).blocks]  # as within a store
        info = ShardInfo(
            rows,
            sum(info.file_bytes for info in infos.values()),
            nbytes,
            {name: next(iter(info.schema.values())) for name, info in infos.items()},
            min(fixed, key=len, default=even_blocks(rows, nbytes)),
            not fixed,
            valueless=frozenset(
                n for n, info in infos.items() if info.schema.keys() & info.valueless
            ),
            unread=next((info.unread for info in infos.values() if info.unread), None),
        )
        as_is = all(member.as_is for member in members.values())
        return replace(self, info=info, members=members, as_is=as_is)

    def read_as(self, schema: Mapping[str, FieldType]) -> Self:
        members = {
            name: member.read_as(dict.fromkeys(member.info.schema, schema[name]))
            for name, member in self.members.items()
            if name in schema and member.info
        }
        return replace(self, members={**self.members, **members})

    def take(self, ranges: Ints, options: ReadOptions) -> dict[str, Column]:
        columns = {}
        for name in options.choose(self.members):
            member = self.members[name]
            assert member.info
            (stored,) = member.info.schema
            fill = {stored: options.fill[name]} if name in options.fill else {}
            own = replace(options, fields=(stored,), fill=fill)
            columns[name] = member.take(ranges, own)[stored]
        return columns

    def stamps(self) -> list[FileStamp]:
        return [stamp for member in self.members.values() for stamp in member.stamps()]


def _described_member(name: str, member: FileShard, options: ReadOptions) -> FileShard:
    """A paired file with its header read, and with its one field as its whole schema."""
    try:
        info = member.info or describe(member.path, replace(options, fields=(name,), optional=()))
    except ConfigError:
        info = describe(member.path, replace(options, fields=None))
    schema = info.schema
    if name not in schema and len(schema) != 1:
        raise ConfigError(
            f"{member.path}: a paired file needs one field, or one called {name!r}, "
            f"but it has {some_of(schema)}"
        )
    stored = name if name in schema else next(iter(schema))
    return replace(member, info=replace(info, schema={stored: schema[stored]}, lengths={}))


def file_shards(source: object, selected: bool = False) -> list[Shard]:
    """The shards of paths, or of a dict of them. `selected` is as for `list_shards`."""
    if not isinstance(source, Mapping):
        return list(_files(source, selected))
    if not source or not all(isinstance(name, str) for name in source):
        raise ConfigError(f"paired files are given as {{field name: files}}, not {source!r:.80}")
    lists = {name: _files(files, selected) for name, files in source.items()}
    if len(set(map(len, lists.values()))) > 1:
        counts = ", ".join(f"{source[name]} matches {len(files)}" for name, files in lists.items())
        raise ConfigError(f"paired fields need the same number of files, but {counts}")
    check_pairs(source, {name: [file.path for file in files] for name, files in lists.items()})
    return [
        PairedShard(
            " + ".join(member.path for member in members),
            " + ".join(sorted(member.name for member in members)),
            None,
            dict(zip(lists, members, strict=True)),
        )
        for members in zip(*lists.values(), strict=True)
    ]


def _files(source: object, selected: bool) -> list[FileShard]:
    return [
        FileShard(
            file.path,
            file.name,
            file.info,
            file.partitioned,
            logged=file.logged,
            nullable=() if file.info else file.table_columns,
            as_is=file.as_is,
        )
        for file in list_shards(source, selected=selected)  # type: ignore[arg-type]
    ]


class Tasks(Protocol):
    """The dataset workers of a loader."""

    @property
    def depth(self) -> int:
        """How many small tasks keep them busy."""

    @property
    def alone(self) -> bool:
        """Whether no other rank must take the same steps."""

    def submit(self, fn: Callable[..., Any], *args: Any, label: str) -> Future[Any]: ...

    def map(self, start: Callable[[Any], Future[T]], items: Iterable[Any]) -> Iterator[T]: ...


def guarded_task(context: object, read: Callable[..., T], *args: Any) -> T:
    return guarded(read, context, *args)


def label(shards: Sequence[Shard]) -> str:
    """What errors call a task on these shards."""
    paths = list(dict.fromkeys(shard.path for shard in shards))
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8:,} more" if len(paths) > 8 else "")


def task_size(shards: int, workers: Tasks) -> int:
    """How many of these shards one task takes."""
    return min(max(shards // (4 * workers.depth + 4), 1), _SHARDS_A_TASK)
