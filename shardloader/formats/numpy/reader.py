"""Named arrays seen as fields: those of an .npy or .npz file, and by a subclass those of stores."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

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
from shardloader.columns.dtypes import is_numeric
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.formats.info import ReadOptions, ShardInfo, check_rows, even_blocks, some_of
from shardloader.formats.numpy.stored_array import (
    MAGIC,
    Header,
    StoredArray,
    read_directory,
    spare_bytes_warning,
)
from shardloader.formats.reader import Reader, slices_of
from shardloader.formats.storage.content import Content, damaged
from shardloader.wording import fields_option, option

SHARD_VERSION = 1
VERSION_MARK = b"shardloader shard "
"""The zip comment of our own shards is this and the version."""
VALUE_SUFFIXES = {"ragged": ".values", "text": ".utf8", "binary": ".bytes"}
OFFSETS_SUFFIX = ".offsets"
_KINDS = {suffix: kind for kind, suffix in VALUE_SUFFIXES.items()}


class NamedArray(Protocol):
    header: Header

    def view(self, start: int, stop: int) -> NDArray[Any]:
        """Rows for use while the file is open."""

    def keep(self, part: NDArray[Any]) -> NDArray[Any]:
        """A part of a view as an array that stays valid after the file is closed."""


A = TypeVar("A", bound=NamedArray)


class _Field(NamedTuple, Generic[A]):
    array: A
    dtype: np.dtype[Any]
    path: tuple[str, ...] = ()
    """The way down to this field in a structured array."""
    offsets: A | None = None
    kind: str = ""

    @property
    def rows(self) -> int:
        return self.offsets.header.shape[0] - 1 if self.offsets else self.array.header.shape[0]

    @property
    def type(self) -> FieldType:
        return _type_of(self.dtype, self.array.header.shape[1:], self.kind)

    def within(self, rows: NDArray[Any]) -> NDArray[Any]:
        for step in self.path:
            rows = rows[step]
        return rows

    def with_offsets(self, values: NDArray[Any], offsets: NDArray[Any]) -> Column:
        if self.kind == "ragged":
            return RaggedColumn(values, offsets)
        return TextColumn(values, offsets, binary=self.kind == "binary")


@lru_cache(256)  # The shards of a corpus then share their types, which makes them quick to compare.
def _type_of(stored: np.dtype[Any], row_shape: tuple[int, ...], kind: str) -> FieldType:
    dtype, shape = stored.base, row_shape + stored.shape
    if kind in ("text", "binary"):
        return FieldType("text" if kind == "text" else "binary")
    if kind == "ragged":
        return FieldType("ragged", dtype.newbyteorder("="), shape)
    if dtype.kind in "US":
        return FieldType("object" if shape else "text" if dtype.kind == "U" else "binary")
    return FieldType("dense", dtype.newbyteorder("="), shape)


class ArraysReader(Reader, Generic[A]):
    """With `split_records`, each field of a structured array is a field of the shard. A `bare`
    array is the only one, and has no name of its own."""

    def __init__(
        self, arrays: Mapping[str, A], options: ReadOptions, bare: bool, split_records: bool = True
    ) -> None:
        self._options, self.bare = options, bare
        self._arrays = {name: a for name, a in arrays.items() if a.header.shape}
        self._all = arrays
        if not self._arrays:
            raise DataError(
                "it holds no array with rows (a 0-d array is one value); save an array of "
                "at least one dimension, such as value.reshape(1)"
            )
        stored = self._stored = self._fields = self._find_fields(split_records)
        if options.fields is not None:
            for name in options.fields:
                if name in arrays and name not in self._arrays:
                    raise ConfigError(
                        f"{name!r} is 0-d metadata and has no rows; "
                        f"the fields are {some_of(stored)}"
                    )
            self._fields = {name: stored[name] for name in options.choose(stored)}
        self.rows = self._common_rows(self._fields or stored)

    def read(self, start: int, stop: int) -> dict[str, Column]:
        return self._converted({n: self._column(n, start, stop) for n in self._fields}, start)

    def take(self, ranges: Ints) -> dict[str, Column]:
        return self._converted({name: self._copied(name, ranges) for name in self._fields}, 0)

    def _converted(self, columns: dict[str, Column], start: int) -> dict[str, Column]:
        for name, wanted in (self._options.types or {}).items():
            columns[name] = converted(name, columns[name], wanted, self._options.bad_rows, start)
        return columns

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[NDArray[np.int64]]:
        return [
            np.diff(self._offsets(name, start, stop))
            if self._fields[name].offsets
            else self._column(name, start, stop).lengths()
            for name in names
        ]

    def _find_fields(self, split_records: bool) -> dict[str, _Field[A]]:
        found: list[tuple[str, _Field[A]]] = []
        used = set()  # the offsets that belong to values
        for name, array in self._arrays.items():
            dtype, (stem, dot, suffix) = array.header.dtype, name.rpartition(".")
            kind = _KINDS.get(dot + suffix)
            if kind and (offsets := self._arrays.get(stem + OFFSETS_SUFFIX)):
                _check_pair(stem, kind, array, offsets)
                found.append((stem, _Field(array, dtype, (), offsets, kind)))
                used.add(offsets)
            elif split_records and dtype.names:
                prefix = () if self.bare else (name,)
                found += [(".".join(prefix + f.path), f) for f in _leaves(_Field(array, dtype))]
            else:
                found.append((name, _Field(array, dtype)))
        if used:
            found = [(name, field) for name, field in found if field.array not in used]
        fields = dict(found)
        if len(fields) < len(found):
            twice = next(name for name, field in found if fields[name] is not field)
            raise DataError(f"two of its fields are both called {twice!r}; rename one")
        return fields

    def _common_rows(self, fields: dict[str, _Field[A]]) -> int:
        counts = {field.rows for field in fields.values()}
        if len(counts) > 1:
            each = ", ".join(f"{n!r} has {f.rows:,}" for n, f in list(fields.items())[:40])
            raise DataError(
                f"its fields differ in their number of rows ({each}); "
                f"pick those that belong together with {fields_option()}"
            )
        return check_rows(counts.pop())

    def _offsets(self, name: str, start: int, stop: int) -> NDArray[np.int64]:
        field = self._fields[name]
        assert field.offsets
        offsets = field.offsets.view(start, stop + 1).astype(np.int64, copy=False)
        count = field.array.header.shape[0]
        if offsets[0] < 0 or offsets[-1] > count or np.count_nonzero(offsets[1:] < offsets[:-1]):
            raise damaged(
                f"the offsets of field {name!r} fall, or point outside its {count:,} values"
            )
        return offsets

    def _column(self, name: str, start: int, stop: int) -> Column:
        field = self._fields[name]
        array = field.array
        if field.offsets:
            offsets = self._offsets(name, start, stop)
            values = array.keep(array.view(int(offsets[0]), int(offsets[-1])))
            # Those of a whole shard stay mapped, so that opening it takes no memory.
            offsets = offsets - offsets[0] if offsets[0] else field.offsets.keep(offsets)
            return field.with_offsets(values, offsets)
        rows = field.within(array.view(start, stop))
        if rows.dtype.kind in "US":
            return string_column(name, rows)
        return DenseColumn(array.keep(rows))

    def _copied(self, name: str, ranges: Ints) -> Column:
        """Ranges of a field that is mapped. No row between them is looked at."""
        field = self._fields[name]
        values = field.array.view(0, field.array.header.shape[0])
        if not field.offsets:
            rows = field.within(slices_of(values, ranges))
            return string_column(name, rows) if rows.dtype.kind in "US" else DenseColumn(rows)
        offsets = field.offsets.view(0, self.rows + 1)
        items = offsets[ranges].astype(np.int64)
        if items.min() < 0 or items.max() > len(values):
            raise damaged(f"the offsets of field {name!r} point outside its values")
        starts, stops = (slices_of(offsets, ranges + n).astype(np.int64) for n in (0, 1))
        return field.with_offsets(slices_of(values, items), offsets_of(stops - starts))


class NumpyReader(ArraysReader[StoredArray]):
    def __init__(self, content: Content, options: ReadOptions, split_records: bool = True) -> None:
        self._size, bare = content.size, content.head(2) == MAGIC[:2]
        arrays, self._others = ({"data": StoredArray(content)}, []) if bare else _members(content)
        super().__init__(arrays, options, bare, split_records)
        self._sliceable = all(array.mappable for array in self._arrays.values())
        if not self._sliceable:
            self._check_decoding()

    def describe(self) -> ShardInfo:
        rows, sliceable = self.rows, self._sliceable
        nbytes = sum([array.nbytes for array in self._arrays.values()])
        blocks = even_blocks(rows, nbytes) if sliceable or not rows else (rows,)
        schema, valueless = {}, []
        for name, field in self._fields.items():
            # Only the objects can tell their type.
            column = self._column(name, 0, rows) if field.dtype.hasobject else None
            schema[name] = field.type if column is None else column.type
            if schema[name].kind == "ragged":
                items = column.values if isinstance(column, RaggedColumn) else field.array.header
                valueless += [] if items.shape[0] else [name]
        layout = rows, self._size, nbytes, schema, blocks, sliceable
        return ShardInfo(*layout, valueless=frozenset(valueless), unread=self.unread())

    def unread(self) -> str | None:
        for array in self._arrays.values():
            if array.spare_bytes:
                return spare_bytes_warning(array.spare_bytes, array.what)
        if self._others:
            return (
                f"its members {some_of(self._others, 5)} are not read, since they are no .npy "
                "files or a later member has their name; save what is data with np.savez"
            )
        return None

    def metadata(self) -> dict[str, NDArray[Any]]:
        """The 0-d members, but for those that may not be unpickled."""
        readable = {
            name: array
            for name, array in self._all.items()
            if name not in self._arrays and (self._options.allow_pickle or not array.pickled)
        }
        nbytes = sum(array.decoded_bytes for array in readable.values())
        self._options.check_budget("its metadata", nbytes, "save the file without it")
        return {name: array.whole().copy() for name, array in readable.items()}

    def _check_decoding(self) -> None:
        arrays = dict.fromkeys(a for f in self._fields.values() for a in (f.array, f.offsets) if a)
        for array in arrays:
            if array.pickled and not self._options.allow_pickle:
                raise RefusedError(
                    f"{array.what} holds pickled Python objects, which can run code when they "
                    "are loaded; if you trust the file, pass "
                    + option("allow_pickle=True", "--allow-pickle")
                )
        if nbytes := sum(array.decoded_bytes for array in arrays):
            self._options.check_budget(
                " and ".join([array.what for array in arrays if array.decoded_bytes][:40]),
                nbytes,
                "save it as smaller files, or uncompressed and unpickled so that it is mapped",
            )

    def _column(self, name: str, start: int, stop: int) -> Column:
        field = self._fields[name]
        if not field.dtype.hasobject:
            return super()._column(name, start, stop)
        # A column of objects is typed by all of its rows, so that every range agrees.
        return as_column(field.within(field.array.whole())).slice(start, stop)


def _members(content: Content) -> tuple[dict[str, StoredArray], list[str]]:
    """An archive's arrays, and the names of its other members."""
    members, comment = read_directory(content)
    if comment.startswith(VERSION_MARK) and comment != b"%b%d" % (VERSION_MARK, SHARD_VERSION):
        version = comment.removeprefix(VERSION_MARK)[:20].decode("latin-1")
        raise DataError(
            f"it has shard format version {version!r}, and this release reads version "
            f"{SHARD_VERSION}; upgrade shardloader"
        )
    arrays, others = {}, []
    for member in members:
        if member.name.startswith("__MACOSX/") or member.name.endswith("/"):
            continue
        name = member.name.removesuffix(".npy")
        if name == member.name or name in arrays:
            others.append(member.name)
        if name != member.name:
            arrays[name] = StoredArray(content, member)
    if not arrays:
        raise DataError("it is a zip archive without .npy members; save arrays with np.savez")
    return arrays, others


def _leaves(field: _Field[A]) -> Iterator[_Field[A]]:
    records = field.dtype.base
    if not records.names:
        yield field
    for name in records.names or ():
        dtype = records[name]
        if field.dtype.shape:
            dtype = np.dtype((dtype.base, field.dtype.shape + dtype.shape))
        yield from _leaves(field._replace(dtype=dtype, path=(*field.path, name)))


def _check_pair(name: str, kind: str, values: NamedArray, offsets: NamedArray) -> None:
    dtype, shape, _, _ = offsets.header
    if dtype.kind not in "iu" or len(shape) != 1 or not shape[0]:
        raise damaged(f"the offsets of field {name!r} are not a 1-D array of integers")
    dtype, shape, _, _ = values.header
    if not is_numeric(dtype) if kind == "ragged" else dtype != np.uint8 or len(shape) != 1:
        raise damaged(f"the values of {kind} field {name!r} cannot be {dtype} of shape {shape}")


def converted(
    name: str, column: Column, wanted: FieldType, bad_rows: BadRows | None = None, start: int = 0
) -> Column:
    if column.type.kind == wanted.kind == "ragged" and not column.lengths().any():
        return RaggedColumn(np.empty((0, *wanted.shape), wanted.dtype), column.buffers()[1])
    if column.type.differs_in_dtype(wanted):
        return cast_column(column, wanted.dtype, name, bad_rows, start)
    raise DataError(f"field {name!r} is {column.type}, and cannot be read as {wanted}")


def string_column(name: str, rows: NDArray[Any]) -> Column:
    binary = rows.dtype.kind == "S"
    if not binary and rows.nbytes:
        points = np.ascontiguousarray(rows).view(f"{rows.dtype.str[0]}u4")
        if points.max() > sys.maxunicode:
            raise damaged(f"field {name!r} holds characters that are not Unicode")
    if rows.ndim == 1:
        return TextColumn.of(rows.tolist(), binary)
    # As lists, the axes of an array without data could fill any memory.
    return ObjectColumn(rows.tolist() if rows.size else rows, copy=True)
