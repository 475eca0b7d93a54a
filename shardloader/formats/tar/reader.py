"""A tar as a shard: a key a row, and a field for each extension."""

import hashlib
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from shardloader.columns.casts import cast, cast_column
from shardloader.columns.column import (
    Column,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    as_column,
    offsets_of,
)
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.reader import Reader
from shardloader.formats.storage.cache import DownloadCache
from shardloader.formats.storage.content import SMALL_BYTES, Content
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.formats.storage.saved_arrays import INDEX_FOLDER, MAX_SAVED_BYTES, VERSION
from shardloader.formats.tar import compression
from shardloader.formats.tar.index import FIELD, KEY, OFFSET, ROW, SIZE, TarIndex, scan
from shardloader.formats.tar.members import MemberColumn
from shardloader.memory.mapping import version_of


class TarReader(Reader):
    """`held` keeps open whatever else the reader has to open."""

    def __init__(
        self,
        path: str,
        content: Content,
        options: ReadOptions,
        expected: ShardInfo | None,
        held: ExitStack,
    ) -> None:
        self._path, self._content, self._options, self._held = path, content, options, held
        self._download = Download(path, expected) if is_url(path) else None
        self._checksum = expected.checksum if expected else None
        self._compressed = compression.is_compressed(content)
        if self._download:
            self.index = self._cached_index(self._download.name)
        elif content.size >= SMALL_BYTES:
            self.index = self._cached_index((path, version_of(os.stat(path)), self._checksum))
        else:
            self.index = self._find_index()
        self.rows = len(self.index.keys)
        stored = {KEY: FieldType("text"), **dict(sorted(self.index.fields.items()))}
        self._schema = {name: stored[name] for name in options.choose(stored)} if self.rows else {}
        if self._compressed:
            compression.check_budget(self.index.size, options)

    def describe(self) -> ShardInfo:
        index, plain = self.index, not self._compressed
        nbytes = int(index.members[:, SIZE].sum()) + index.keys.nbytes
        blocks = even_blocks(self.rows, nbytes) if plain or not self.rows else (self.rows,)
        size = self._content.size
        return ShardInfo(self.rows, size, nbytes, self._schema, blocks, plain, unread=index.unread)

    def read(self, start: int, stop: int) -> dict[str, Column]:
        return {name: self._column(name, start, stop) for name in self._schema}

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[Ints]:
        # A key that lacks the member counts as empty, whether or not it will be filled.
        self._options = replace(self._options, fill=dict.fromkeys(names, 0))
        return [self._column(name, start, stop).lengths() for name in names]

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        names = (name for name in self._schema if name != KEY)
        return {name: stop - start - len(self._members(name, start, stop)) for name in names}

    def _members(self, name: str, start: int, stop: int) -> Ints:
        members = self.index.members
        first, last = (bisect_left(members[:, ROW], row) for row in (start, stop))
        own = members[first:last, FIELD] == list(self.index.fields).index(name)
        return members[first:last].compress(own, axis=0)

    def _column(self, name: str, start: int, stop: int) -> Column:
        keys, field = self.index.keys.slice(start, stop), self._schema[name]
        if name == KEY:
            return keys
        members = self._members(name, start, stop)
        places = np.full((stop - start, 3), -1, np.int64)
        places[members[:, ROW] - start] = members[:, OFFSET:]
        wanted = (self._options.types or {}).get(name, field)
        fill = _checked_fill(name, wanted, self._options.fill.get(name))
        column = MemberColumn(self._path, self._download, name, field, fill, keys, places)
        if wanted.kind in ("binary", "object") and not self._compressed:
            return column
        self._options.check_budget(f"field {name!r}", column.nbytes, "pass a larger memory_budget")
        rows = [self._parsed(column, row, start, wanted) for row in range(len(column))]
        return _column_of(name, rows, wanted)

    def _parsed(self, column: MemberColumn, row: int, start: int, field: FieldType) -> Any:
        """A member may be lacking or bad in a row that the source leaves out."""
        try:
            return column.parsed(row, self._read)
        except DataError:
            if not (taken := self._options.taken) or taken[1][start + row - taken[0]]:
                raise
        if field.dtype is None:
            return b"" if field.kind == "binary" else ""
        return np.zeros((0, *field.shape) if field.kind == "ragged" else field.shape, field.dtype)

    def _read(self, offset: int, count: int) -> bytes:
        return self._plain.read(offset, count, "a member")

    @cached_property
    def _plain(self) -> Content:
        """A remote tar is downloaded if it fits the cache, since its headers lie all over it."""
        whole: AbstractContextManager[Content] = (
            self._download.content(False) if self._download else nullcontext(self._content)
        )
        return compression.decoded(self._held.enter_context(whole), self._options)

    def _find_index(self) -> TarIndex:
        """The index that `shardloader index` saved for this checksum, or else a new one."""
        if self._checksum:
            fs, path = locate(self._path)
            path = fs.join(fs.split(path)[0], saved_index_name(self._checksum))
            if saved := fs.load(path, MAX_SAVED_BYTES):
                return TarIndex.read(path, saved)
        return scan(self._plain)

    def _cached_index(self, version: object) -> TarIndex:
        """The cache's locks let one process of a host scan the tar while the others wait."""
        name = hashlib.sha256(repr((VERSION, version)).encode()).hexdigest()[:40] + ".tar-index"
        slot = _recent_index(name)
        if not slot:
            slot.append(_through_cache(name, self._find_index))
        return slot[0]


def saved_index_name(checksum: str) -> str:
    return f"{INDEX_FOLDER}/tar-{checksum.partition(':')[2][:40]}.npz"


@lru_cache(32)  # A window draws on about 16 shards, and reads each several times.
def _recent_index(name: str) -> list[TarIndex]:
    return []


def _through_cache(name: str, find: Callable[[], TarIndex]) -> TarIndex:
    def write(path: str) -> None:
        with open(path, "wb") as file:
            find().write(file)

    try:
        cache = DownloadCache()
    except ConfigError:  # Local files must load where the home folder is read-only.
        return find()
    with cache.hold(name, None, write) as path:
        return TarIndex.read(path, path)


def _checked_fill(name: str, field: FieldType, fill: Any) -> Any:
    """The row that stands for a lacking member. For an array that is an empty one."""
    if fill is None or field.kind == "object":
        return fill
    if field.kind == "ragged":
        return np.zeros((0, *field.shape), field.dtype)
    text = {"text": str, "binary": bytes}.get(field.kind)
    if not isinstance(fill, text or (int, float, np.number)):
        needed = text.__name__ if text else "a number"
        raise ConfigError(f"the fill of field {name!r} must be {needed}, not {fill!r}")
    return fill if field.dtype is None else cast(np.array([fill]), field.dtype, name)[0]


def _column_of(name: str, rows: list[Any], field: FieldType) -> Column:
    if field.kind == "object":
        return ObjectColumn(rows, copy=True)
    if field.dtype is None:
        return TextColumn.of(rows, field.kind == "binary")
    if not rows:
        none = np.zeros((0, *field.shape), field.dtype)
        return DenseColumn(none) if field.kind == "dense" else RaggedColumn(none, offsets_of([]))
    column = as_column(rows) if field.kind == "ragged" else as_column(np.array(rows))
    if column.type.dtype is None:
        raise ConfigError(f"not all members {name!r} are {field}; leave its dtype out")
    return cast_column(column, field.dtype, name)
