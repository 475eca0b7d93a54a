"""A tar as a shard: a key a row, and a field for each extension."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardloader.columns.column import (
    BadRows,
    Column,
    DenseColumn,
    FieldType,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    as_column,
    cast_column,
    offsets_of,
)
from shardloader.columns.dtypes import cast
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions, ShardInfo, even_blocks
from shardloader.formats.reader import Reader
from shardloader.formats.recent import Recent
from shardloader.formats.storage.cache import DownloadCache
from shardloader.formats.storage.content import Content
from shardloader.formats.storage.download import Download
from shardloader.formats.storage.file_systems import is_url, locate
from shardloader.formats.storage.saved_arrays import INDEX_FOLDER, MAX_SAVED_BYTES, VERSION
from shardloader.formats.tar import compression
from shardloader.formats.tar.index import (
    FIELD,
    KEY,
    ROW,
    SIZE,
    TarIndex,
    extensions_of,
    is_raw,
    scan,
    stands_in,
    type_of_field,
)
from shardloader.formats.tar.members import BadMemberError, MemberColumn, other_format

# A window draws on about 16 shards, and reads each several times.
_recent_indexes: Recent[TarIndex] = Recent(32, lambda _: 1)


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
        self.index = self._index(hidden_folders=options.as_is)
        if expected and len(self.index.keys) < expected.rows:  # it was described `as_is`
            self.index = self._index(hidden_folders=True)
        self.rows = len(self.index.keys)
        stored = {KEY: FieldType("text"), **dict(sorted(self.index.fields.items()))}
        raw = filter(is_raw, options.fields or ())
        stored |= {name: found for name in raw if (found := type_of_field(name, stored))}
        stored |= expected.schema if expected else {}  # which has what `tar_schema` added
        self._schema = {name: stored[name] for name in options.choose(stored)} if self.rows else {}
        if self._compressed:
            compression.check_budget(self.index.size, options)

    def describe(self) -> ShardInfo:
        index, plain = self.index, not self._compressed
        nbytes = int(index.members[:, SIZE].sum()) + index.keys.nbytes
        blocks = even_blocks(self.rows, nbytes) if plain or not self.rows else (self.rows,)
        info = ShardInfo(self.rows, self._content.size, nbytes, self._schema, blocks, plain)
        return replace(info, valueless=frozenset(index.valueless), unread=index.unread)

    def read(self, start: int, stop: int) -> dict[str, Column]:
        return {name: self._column(name, start, stop) for name in self._schema}

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[Ints]:
        # A member that is lacking or bad counts as empty. Its error comes when it is read.
        self._options = replace(self._options, bad_rows=[])
        return [self._column(name, start, stop).lengths() for name in names]

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        names = (name for name in self._schema if name != KEY)
        return {name: int((self._places(name, start, stop)[:, 2] < 0).sum()) for name in names}

    def _places(self, name: str, start: int, stop: int) -> Ints:
        """The `places` of a MemberColumn. Of several extensions, a row gets the first it has."""
        table, stored = self.index.members, list(self.index.fields)
        first, last = (bisect_left(table[:, ROW], row) for row in (start, stop))
        members, places = table[first:last], np.full((stop - start, 4), -1, np.int64)
        numbers = [stored.index(extension) for extension in extensions_of(name, stored)]
        for number in reversed(numbers):
            own = members.compress(members[:, FIELD] == number, axis=0)
            places[own[:, ROW] - start] = own[:, FIELD:]
        for number, other in enumerate(stored) if (places[:, 0] < 0).any() else ():
            if number not in numbers and stands_in(other, name):
                rows = members[members[:, FIELD] == number, ROW] - start
                # One that comes beside the field is something else, such as an image's mask.
                has = table[np.isin(table[:, FIELD], numbers), ROW]
                if not np.isin(table[table[:, FIELD] == number, ROW], has).any():
                    places[rows, 0] = number
        return places

    def _column(self, name: str, start: int, stop: int) -> Column:
        keys, field = self.index.keys.slice(start, stop), self._schema[name]
        if name == KEY:
            return keys
        wanted = (self._options.types or {}).get(name, field)
        fill = _checked_fill(name, wanted, self._options.fill.get(name))
        stored, places = list(self.index.fields), self._places(name, start, stop)
        column = MemberColumn(self._path, self._download, name, stored, field, fill, keys, places)
        if wanted.kind in ("binary", "object") and not self._compressed:
            return column
        self._options.check_budget(f"field {name!r}", column.nbytes, "pass a larger memory_budget")
        rows = [self._parsed(column, row, start, wanted) for row in range(len(column))]
        return _column_of(name, rows, wanted, self._options.bad_rows, start)

    def _parsed(self, column: MemberColumn, row: int, start: int, field: FieldType) -> Any:
        """A member may be lacking or bad in a row that is left out or skipped."""
        taken, bad_rows = self._options.taken, self._options.bad_rows
        if not taken or taken[1][start + row - taken[0]]:
            try:
                return column.parsed(row, self._read)
            except BadMemberError as error:
                if bad_rows is None:
                    raise
                bad_rows.append((np.array([start + row]), str(error)))
        else:  # The length of an array counts all the same.
            with suppress(DataError):
                return column.parsed(row, self._read)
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

    def _index(self, hidden_folders: bool) -> TarIndex:
        """The cache's locks let one process of a host scan the tar while the others wait."""
        find = partial(self._find_index, hidden_folders)
        if not (self._download or self._content.stamp):  # A small file is scanned at once.
            return find()
        version = self._download.name if self._download else (self._content.stamp, self._checksum)
        digest = hashlib.sha256(repr((VERSION, version, hidden_folders)).encode())
        name = digest.hexdigest()[:40] + ".tar-index"
        return _recent_indexes.get(name, partial(_through_cache, name, find))

    def _find_index(self, hidden_folders: bool) -> TarIndex:
        """The index that `shardloader index` saved for this checksum, or else a new one."""
        if self._checksum:
            fs, path = locate(self._path)
            path = fs.join(fs.split(path)[0], saved_index_name(self._checksum))
            if saved := fs.load(path, MAX_SAVED_BYTES):
                return TarIndex.read(path, saved)
        return scan(self._plain, hidden_folders)


def tar_schema(
    path: str,
    stored: dict[str, FieldType],
    names: Sequence[str],
    elsewhere: Callable[[str], FieldType | None],
) -> dict[str, FieldType]:
    """A tar's schema, with those of `names` that mean several of its extensions, and those for
    which it has no member at all, if `elsewhere` gives them a type."""
    schema = dict(stored)
    for name in (name for name in names if name not in stored):
        if not (found := type_of_field(name, stored)) and (found := elsewhere(name)):
            chosen = {each for own in names for each in extensions_of(own, stored)}
            for other in sorted(stored.keys() - chosen):
                if stands_in(other, name):
                    raise other_format(f"{path}: it", name, other)
        schema |= {name: found} if found else {}
    return schema


def saved_index_name(checksum: str) -> str:
    return f"{INDEX_FOLDER}/tar-{checksum.partition(':')[2][:40]}.npz"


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


def _column_of(
    name: str, rows: list[Any], field: FieldType, bad_rows: BadRows | None, start: int
) -> Column:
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
    return cast_column(column, field.dtype, name, bad_rows, start)
