"""Parquet files: a row group at a time, and only the chosen columns."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardloader.columns.column import Column, Ints, chain
from shardloader.errors import DataError
from shardloader.formats.arrow.columns import (
    arrow_errors,
    check_dictionaries,
    columns_of,
    lengths_of,
    null_rows,
)
from shardloader.formats.arrow.types import choose_fields, valueless
from shardloader.formats.info import ReadOptions, ShardInfo, check_rows
from shardloader.formats.reader import Reader, overlaps
from shardloader.formats.storage.content import Content, ContentFile, damaged, refuse_joined
from shardloader.wording import fields_option

# What a decoded value takes at least. For a string, that is its offset.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "FIXED_LEN_BYTE_ARRAY": 2}
_OTHER_VALUE_BYTES = 8
_USUAL_DICTIONARY_BYTES = 2 << 20


class ParquetReader(Reader):
    def __init__(self, content: Content, options: ReadOptions) -> None:
        self._content = content
        self._options = options
        if content.size < 12 or content.read(content.size - 4, 4, "the footer") != b"PAR1":
            raise damaged(
                f"the file is cut short: its {content.size:,} bytes do not end in a Parquet footer"
            )
        with arrow_errors("the Parquet footer"):
            self._file = _open(content)
            self._schema = self._file.schema_arrow
            self._fields = choose_fields(self._schema, options)
            metadata = self._file.metadata
            self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
            self._columns = [metadata.schema.column(i) for i in range(metadata.num_columns)]
            self._paths = [column.path for column in self._columns]
            self._dry = pq.ParquetFile(
                _NoData(content), metadata=metadata, buffer_size=1, pre_buffer=False
            )
        self._bounds = [0, *itertools.accumulate(check_rows(g.num_rows) for g in self._groups)]
        self.rows = check_rows(self._bounds[-1])

    def describe(self) -> ShardInfo:
        chosen = self._leaves(self._fields)
        data_bytes = packed_bytes = 0
        with arrow_errors("the Parquet footer"):
            for index in range(len(self._groups)):
                chunks = self._chunks(index, range(len(self._paths)))
                sizes = list(map(_decoded_bytes, chunks))
                self._check_budget(index, sum(sizes[leaf] for leaf in chosen))
                data_bytes += sum(sizes)
                packed_bytes += sum(chunk.total_compressed_size for chunk in chunks)
            empty = valueless(self._fields, [(self._paths[n], self._filled(n)) for n in chosen])
        size = self._content.size
        footer_bytes = self._file.metadata.serialized_size + 12
        refuse_joined(self._content, b"PAR1PAR1", size - packed_bytes - footer_bytes)
        schema = {name: field.type for name, field in self._fields.items()}
        blocks = tuple(group.num_rows for group in self._groups if group.num_rows)
        return ShardInfo(self.rows, size, data_bytes, schema, blocks, False, valueless=empty)

    def read(self, start: int, stop: int) -> dict[str, Column]:
        parts: dict[str, list[Column]] = {name: [] for name in self._fields}
        with arrow_errors("the Parquet data"):
            for first, table in self._tables(list(self._fields), start, stop):
                for name, field in self._fields.items():
                    parts[name] += columns_of(table, name, field, self._options, first)
        return {name: chain(columns) for name, columns in parts.items()}

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[Ints]:
        with arrow_errors("the Parquet data"):
            tables = [table for _, table in self._tables(names, start, stop)]
            return [np.concatenate([lengths_of(t, self._fields[n]) for t in tables]) for n in names]

    def nulls(self, start: int, stop: int) -> dict[str, int]:
        with arrow_errors("the Parquet data"):
            tables = [table for _, table in self._tables(list(self._fields), start, stop)]
            return {
                n: sum(null_rows(t, field) for t in tables) for n, field in self._fields.items()
            }

    def _tables(self, names: Sequence[str], start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """Each row group's part of the range, with the number of its first row."""
        if start == stop or not names:
            yield start, pa.Table.from_batches([], self._schema)
            return
        for index, skip, count in overlaps(self._bounds, start, stop):
            table = self._group(index, list(names))
            if table.num_rows != self._groups[index].num_rows:
                raise damaged(f"row group {index} does not have the rows that the footer claims")
            table = table.slice(skip, count)
            check_dictionaries(table, f"row group {index}", self._options)
            yield self._bounds[index] + skip, table

    def _group(self, index: int, names: list[str]) -> Any:
        leaves = self._leaves(names)
        chunks = dict(zip(leaves, self._chunks(index, leaves), strict=True))
        self._check_budget(index, sum(map(_decoded_bytes, chunks.values())))
        # These stay encoded until their decoded size is known.
        coded = [leaf for leaf, chunk in chunks.items() if _is_dictionary_of_strings(chunk)]
        file = self._reopened(read_dictionary=coded) if coded else self._file
        table = file.read_row_group(index, names, use_threads=False)
        if old := [leaf for leaf in leaves if self._columns[leaf].physical_type == "INT96"]:
            for name in names:
                if set(self._leaves([name])).intersection(old):
                    table = self._without_overflow(index, name, names, table)
        return table

    def _without_overflow(self, index: int, name: str, names: list[str], table: Any) -> Any:
        """The table with this INT96 field in microseconds, if nanoseconds cannot hold it."""
        top = self._fields[name].path[0]
        file = self._reopened(coerce_int96_timestamp_unit="us")
        if (row := first_int96_overflow(self._file, file, name, [index])) is None:
            return table
        if self._fields[name].type.dtype not in (None, np.dtype("M8[ns]")):
            members = [other for other in names if self._fields[other].path[0] == top]
            column = file.read_row_group(index, members, use_threads=False)[top]
            return table.set_column(table.schema.get_field_index(top), top, column)
        row += self._bounds[index]
        raise DataError(
            f"field {name!r} has a time in row {row:,} that datetime64[ns] cannot hold; read it "
            f'with sl.Field(dtype="datetime64[us]"), or leave it out with {fields_option()}'
        )

    def _reopened(self, **options: Any) -> Any:
        return _open(self._content, metadata=self._file.metadata, **options)

    def _filled(self, leaf: int) -> bool:
        """Whether a physical column may hold a value."""
        if str(self._columns[leaf].logical_type) == "Null":
            return False
        # The footer's statistics would tell, but pyarrow aborts the process on damaged ones.
        # Nulls take next to no room, so only such columns need to be read.
        chunks = (group.column(leaf) for group in self._groups)
        if any(chunk.total_compressed_size > 100 + chunk.num_values // 32 for chunk in chunks):
            return True
        with suppress(pa.ArrowException, OSError):  # Damage is reported when the rows are read.
            groups = list(range(len(self._groups)))
            batches = self._file.reader.iter_batches(256, groups, [leaf], use_threads=False)
            return any(_has_value(batch.column(0)) for batch in batches)
        return True

    def _chunks(self, index: int, leaves: Sequence[int]) -> list[Any]:
        """What the footer says of these physical columns in a row group."""
        # Where a column's entry in the footer is damaged, `column()` aborts the process, but a
        # reader raises. It looks at every entry before it asks for data, and is stopped there.
        with suppress(_AskedForData):
            next(self._dry.reader.iter_batches(1, [index], list(leaves), use_threads=False), None)
        return [self._groups[index].column(leaf) for leaf in leaves]

    def _leaves(self, names: Iterable[str]) -> list[int]:
        """The physical columns that hold these fields."""
        prefixes = tuple(f"{name}." for name in names)
        return [leaf for leaf, path in enumerate(self._paths) if f"{path}.".startswith(prefixes)]

    def _check_budget(self, index: int, nbytes: int) -> None:
        self._options.check_budget(
            f"row group {index}",
            nbytes,
            "pick fewer fields, or write the file again with a smaller row_group_size",
        )


def first_int96_overflow(
    nanos: Any, micros: Any, column: str, groups: list[int] | None = None
) -> int | None:
    """The first row of these row groups with a time before 1677 or after 2262.

    pyarrow reads INT96 times as nanoseconds, and such a time wraps around without an error.
    `nanos` and `micros` are the same ParquetFile, opened with each unit.
    """
    first = next(nanos.iter_batches(1, groups, [column], use_threads=False), None)
    type_, row = first and first.column(0).type, 0

    def overflows(batch: Any, rows: int) -> bool:
        try:
            batch.column(0).take(np.arange(rows)).cast(type_)
        except pa.ArrowInvalid:
            return True
        return False

    for batch in micros.iter_batches(row_groups=groups, columns=[column], use_threads=False):
        if overflows(batch, len(batch)):
            return row + bisect_left(range(1, len(batch)), True, key=partial(overflows, batch))
        row += len(batch)
    return None


def _open(content: Content, **options: Any) -> Any:
    return pq.ParquetFile(
        ContentFile(content), pre_buffer=False, page_checksum_verification=True, **options
    )


def _has_value(array: Any) -> bool:
    array = getattr(array, "storage", array)
    if not array.type.num_fields:
        return bool(array.null_count < len(array))
    return _has_value(array.field(0) if isinstance(array, pa.StructArray) else array.values)


def _is_dictionary_of_strings(chunk: Any) -> bool:
    """Whether a chunk is mostly dictionary indices. Writers store strings once that is full."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.num_values:
        return False
    kinds = " ".join(chunk.encodings)
    dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    indices_only = (
        chunk.total_uncompressed_size <= 4 * chunk.num_values + _USUAL_DICTIONARY_BYTES
        or 2 * dictionary >= chunk.total_compressed_size
    )
    return "DICTIONARY" in kinds and "DELTA" not in kinds and indices_only


def _decoded_bytes(chunk: Any) -> int:
    width = _VALUE_BYTES.get(chunk.physical_type, _OTHER_VALUE_BYTES)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width, 0))


class _AskedForData(Exception):
    pass


class _NoData(ContentFile):
    def read(self, size: int = -1) -> bytes:
        raise _AskedForData
