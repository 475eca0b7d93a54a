"""A chunk: the rows that one thread parses and encodes at a time."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardloader.columns.column import Column, Ints
from shardloader.errors import DataError
from shardloader.formats.arrow.columns import columns_from_arrow
from shardloader.prep.advice import fill_flag
from shardloader.prep.read.chat_fields import chat_column
from shardloader.prep.settings import ReadSettings, fold

T = TypeVar("T")
TEXT = pa.large_string()
CHUNK_BYTES = 1 << 20  # makes Python's cost for each call negligible, and is far below a shard
LIST_DEPTH = 31  # one more dimension, for the rows, makes the 32 that every NumPy allows


@dataclass(frozen=True)
class Chunk:
    columns: dict[str, Any]  # Arrow arrays, or columns where Arrow cannot hold NumPy's type
    rows: int
    locate: Callable[[int], str]  # a row's place, for messages: "a.csv: line 7"
    names: tuple[str, ...]  # every field that the file offers, chosen or not
    delimiter: str | None = None  # set where the values are CSV cells, whose types are still open
    key_counts: Mapping[str, int] | None = None  # for JSON: how many records have each folded name
    records: list[Any] | None = None  # in place of columns, for JSON that goes to a transform
    dropped: int = 0  # rows of a table that were left out, since all their cells are empty

    def values_of(self, key: str) -> Any:
        """The values of the field whose folded name is `key`, or nulls if the chunk has none."""
        return self._by_key[key] if key in self._by_key else pa.nulls(self.rows)

    @cached_property
    def _by_key(self) -> dict[str, Any]:
        return {fold(name): values for name, values in reversed(self.columns.items())}


Parse = Callable[[], Chunk]
Advance = Callable[[int], object]  # told how many more bytes of the file have been read


class InputRows(Protocol):
    """Input that can be read more than once."""

    @property
    def names(self) -> list[str]:
        """The names of the input, for messages."""

    @property
    def nbytes(self) -> int: ...

    @property
    def formats(self) -> frozenset[str]:
        """The formats of the data files that are parsed on each reading."""

    def read(self, reading: ReadSettings, advance: Advance) -> Iterator[Parse]: ...


def chunk_of(table: pa.Table, locate: Callable[[int], str], reading: ReadSettings) -> Chunk:
    """The chosen fields of a table, with structs as dotted names and dictionaries decoded."""
    while not reading.as_records:
        table = _with_chats_as_json(table, reading)
        if not any(map(pa.types.is_struct, table.schema.types)):
            break
        table = table.flatten()
    columns: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if not reading.wants(name := field.name):
            continue
        if not name:
            raise DataError(f"{locate(0)}: a field has no name; choose the others with --fields")
        if _list_depth(field.type) > LIST_DEPTH and fold(name) not in map(fold, reading.as_text):
            raise DataError(
                f"{locate(0)} onwards: field {name!r} has lists nested more than {LIST_DEPTH} "
                "deep; flatten it, or choose other fields with --fields"
            )
        array = one_array(column)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if str(array.type) in ("string", "string_view"):
            array = array.cast(TEXT)
        if b"ARROW:extension:name" in (field.metadata or {}) or isinstance(
            field.type, pa.BaseExtensionType
        ):
            columns[name] = _tensor(pa.table([column], schema=pa.schema([field])), locate)
            continue
        first = spelling.setdefault(fold(name), name)
        if first in columns:
            array = _merge(columns[first], array, (first, name), locate)
        columns[first] = array
    return Chunk(columns, table.num_rows, locate, tuple(table.column_names))


def _with_chats_as_json(table: pa.Table, reading: ReadSettings) -> pa.Table:
    for at, name in enumerate(table.column_names):
        if fold(name) in reading.chat_keys:
            texts = chat_column(fold(name), table.column(at))
            table = table if texts is None else table.set_column(at, name, texts)
    return table


def _list_depth(kind: pa.DataType) -> int:
    depth = 0
    while (kind := getattr(kind, "value_type", None)) is not None:
        depth += 1
    return depth


def _tensor(table: pa.Table, locate: Callable[[int], str]) -> Column:
    """Convert a field of an extension type, whose shape a cast would lose."""
    try:
        return next(iter(columns_from_arrow(table).values()))
    except DataError as error:
        raise DataError(f"{locate(0)} onwards: {error}") from None


def _merge(a: pa.Array, b: pa.Array, names: Iterable[str], locate: Callable[[int], str]) -> Any:
    """One field out of two spellings, as when some records say `Text` and others `text`."""
    both = first_true(pc.and_(a.is_valid(), b.is_valid()))
    if both is None:
        try:
            return pc.coalesce(a, b)
        except pa.ArrowNotImplementedError:
            both = 0
    raise case_clash(locate(both), names)


def case_clash(place: str, names: Iterable[str]) -> DataError:
    return DataError(
        f"{place}: the fields {listing(names)} differ only in letter case or spaces; "
        "rename one, or choose others with --fields"
    )


def no_value(name: str) -> str:
    return (
        f"the value is missing; mend it, give one with {fill_flag(name)} or choose other "
        "fields with --fields"
    )


def first_true(mask: pa.Array) -> int | None:
    return int(pc.index(mask, True).as_py()) if mask.true_count else None


def one_array(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` would copy a single chunk too."""
    is_whole = column.num_chunks == 1 and not column.chunk(0).offset
    return column.chunk(0) if is_whole else column.combine_chunks()


def string_buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """The bytes of large strings, end to end, and the offsets of the strings in them."""
    _, ends, data = texts.buffers()
    offsets = np.frombuffer(ends, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def strings(data: NDArray[np.uint8], offsets: Ints) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)


def converted(chunk: Chunk, name: str, values: Any, convert: Callable[[Any], T]) -> T:
    """Convert values that stand for one field of a chunk. An error names the first row at fault."""
    try:
        return convert(values)
    except DataError as error:
        row, cause = first_failure(convert, values, DataError)
        raise DataError(f"{chunk.locate(row)}: field {name!r}: {cause or error}") from None


def first_failure(
    convert: Callable[[Any], object],
    values: Any,
    errors: type[Exception] | tuple[type[Exception], ...],
) -> tuple[int, Exception | None]:
    """The first row for which `convert`, which takes a whole column, raises one of `errors`.

    Returns that row and the error. It bisects over the first rows of `values`.
    """

    def failure(count: int) -> Exception | None:
        try:
            convert(part(values, 0, count))
        except errors as error:
            return error
        return None

    row = bisect_left(range(1, len(values)), True, key=lambda count: bool(failure(count)))
    return row, failure(row + 1)


def is_blank(texts: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(pc.binary_length(texts), 0), pc.utf8_is_space(texts))


def shown(value: object) -> str:
    """A value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def listing(names: Iterable[str]) -> str:
    listed = [shown(name) for name in names]
    return ", ".join(listed[:30]) + (", ..." if len(listed) > 30 else "")


def part(column: Any, start: int, stop: int) -> Any:
    """Rows `start` to `stop` of an Arrow array, a `Column` or a list."""
    return column.slice(start, stop) if isinstance(column, Column) else column[start:stop]
