"""Parquet files: a row group at a time, and only the chosen columns."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardloader.columns import Column, Ints, chain
from shardloader.formats.arrow.columns import arrow_errors, columns_of, lengths_of
from shardloader.formats.arrow.types import fields_of
from shardloader.formats.info import ReadOptions, ShardInfo, check_rows
from shardloader.formats.reader import Reader, overlaps
from shardloader.formats.storage.content import Content, ContentFile, damaged

# What a decoded value takes at least. For a string, that is its offset.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "FIXED_LEN_BYTE_ARRAY": 2}
_OTHER_VALUE_BYTES = 8


class ParquetReader(Reader):
    def __init__(self, content: Content, options: ReadOptions) -> None:
        self._size = content.size
        self._options = options
        if content.size < 12 or content.read(content.size - 4, 4, "the footer") != b"PAR1":
            raise damaged(
                f"the file is cut short: its {content.size:,} bytes do not end in a Parquet footer"
            )
        with arrow_errors("the Parquet footer"):
            self._file = pq.ParquetFile(
                ContentFile(content), pre_buffer=False, page_checksum_verification=True
            )
            self._schema = self._file.schema_arrow
            stored = fields_of(self._schema)
            metadata = self._file.metadata
            self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
            self._paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
            self._dry = pq.ParquetFile(
                _NoData(content), metadata=metadata, buffer_size=1, pre_buffer=False
            )
        self._fields = {name: stored[name] for name in options.choose(stored)}
        self._bounds = [0, *itertools.accumulate(check_rows(g.num_rows) for g in self._groups)]
        self.rows = check_rows(self._bounds[-1])

    def describe(self) -> ShardInfo:
        chosen = self._leaves(self._fields)
        data_bytes = 0
        with arrow_errors("the Parquet footer"):
            for index in range(len(self._groups)):
                sizes = self._sizes(index, range(len(self._paths)))
                self._check_budget(index, sum(sizes[leaf] for leaf in chosen))
                data_bytes += sum(sizes)
        schema = {name: field.type for name, field in self._fields.items()}
        blocks = tuple(group.num_rows for group in self._groups if group.num_rows)
        return ShardInfo(self.rows, self._size, data_bytes, schema, blocks, sliceable=False)

    def read(self, start: int, stop: int) -> dict[str, Column]:
        parts: dict[str, list[Column]] = {name: [] for name in self._fields}
        with arrow_errors("the Parquet data"):
            for first, table in self._tables(list(self._fields), start, stop):
                for name, field in self._fields.items():
                    parts[name] += columns_of(table, name, field, self._options.fill, first)
        return {name: chain(columns) for name, columns in parts.items()}

    def lengths(self, names: Sequence[str], start: int, stop: int) -> list[Ints]:
        with arrow_errors("the Parquet data"):
            tables = [table for _, table in self._tables(names, start, stop)]
            return [np.concatenate([lengths_of(t, self._fields[n]) for t in tables]) for n in names]

    def _tables(self, names: Sequence[str], start: int, stop: int) -> Iterator[tuple[int, Any]]:
        """Each row group's part of the range, with the number of its first row."""
        if start == stop or not names:
            yield start, pa.Table.from_batches([], self._schema)
            return
        leaves = self._leaves(names)
        for index, skip, count in overlaps(self._bounds, start, stop):
            group = self._groups[index]
            self._check_budget(index, sum(self._sizes(index, leaves)))
            table = self._file.read_row_group(index, list(names), use_threads=False)
            if table.num_rows != group.num_rows:
                raise damaged(f"row group {index} does not have the rows that the footer claims")
            yield self._bounds[index] + skip, table.slice(skip, count)

    def _sizes(self, index: int, leaves: Sequence[int]) -> list[int]:
        """The decoded bytes of these physical columns in a row group."""
        # Where a column's entry in the footer is damaged, `column()` aborts the process, but a
        # reader raises. It looks at every entry before it asks for data, and is stopped there.
        with suppress(_AskedForData):
            next(self._dry.reader.iter_batches(1, [index], list(leaves), use_threads=False), None)
        return [_decoded_bytes(self._groups[index].column(leaf)) for leaf in leaves]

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


def _decoded_bytes(chunk: Any) -> int:
    width = _VALUE_BYTES.get(chunk.physical_type, _OTHER_VALUE_BYTES)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width, 0))


class _AskedForData(Exception):
    pass


class _NoData(ContentFile):
    def read(self, size: int = -1) -> bytes:
        raise _AskedForData
