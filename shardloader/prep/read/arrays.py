"""Parquet, Arrow and NumPy files, a part at a time."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from shardloader.columns.column import Column, DenseColumn, RaggedColumn, TextColumn
from shardloader.errors import DataError, ShardloaderError
from shardloader.formats.arrow.parquet import first_int96_overflow
from shardloader.formats.info import ReadOptions, check_unread
from shardloader.formats.shards import describe, read
from shardloader.prep.read import chunk
from shardloader.prep.read.chunk import Advance, Chunk, Parse, chunk_of, strings
from shardloader.prep.read.text import InputFile
from shardloader.prep.settings import ReadSettings


def read_table(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
    """A Parquet or an Arrow file."""
    first = 0
    with open(source.path, "rb") as file:
        try:
            for batch in (
                _parquet_batches(source.name, file, reading, advance)
                if source.format == "parquet"
                else _arrow_batches(file, advance)
            ):
                batch.validate(full=True)  # Neither reader checks that text is UTF-8.
                _decode_names(batch.schema)
                step = _rows_a_chunk(batch.num_rows, batch.nbytes)
                for start in range(0, batch.num_rows, step):
                    table = pa.Table.from_batches([batch.slice(start, step)])
                    yield partial(chunk_of, table, partial(_row, source, first + start), reading)
                first += batch.num_rows
        except (pa.ArrowException, OSError, OverflowError, UnicodeDecodeError) as error:
            raise DataError(
                f"{source.name}: cannot be read as {source.format} ({error}); copy the file again"
            ) from None
        except MemoryError:
            raise DataError(
                f"{source.name}: a part of it is damaged, or larger than memory; copy the file "
                "again, or write it in smaller record batches"
            ) from None


def _parquet_batches(
    name: str, file: BinaryIO, reading: ReadSettings, advance: Advance
) -> Iterator[Any]:
    # With a buffer, pages are read as they are needed and a huge row group is never whole.
    parquet = pyarrow.parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    meta, size = parquet.metadata, os.fstat(file.fileno()).st_size
    # With no match, the other columns are read so that the error can list them.
    columns = list(filter(reading.wants, parquet.schema_arrow.names)) or None
    _check_int96(name, file, parquet, reading)
    # A row group's size is that of its encoded values, which may be far smaller than its rows.
    kinds = parquet.schema_arrow.types
    least = _rows_a_chunk(1, 2 * len(kinds)) if all(map(pa.types.is_primitive, kinds)) else 1
    for index in range(meta.num_row_groups):
        group = meta.row_group(index)
        step = max(min(_rows_a_chunk(group.num_rows, group.total_byte_size), 8192), least)
        left = group.num_rows
        for batch in parquet.iter_batches(step, [index], columns, use_threads=False):
            advance(size * batch.num_rows // max(meta.num_rows, 1))
            left -= batch.num_rows
            yield batch
        if left:
            raise pa.ArrowInvalid(
                f"row group {index} does not have the rows that the footer claims"
            )


def _check_int96(name: str, file: BinaryIO, parquet: Any, reading: ReadSettings) -> None:
    paths = [column.path for column in parquet.schema if column.physical_type == "INT96"]
    for path in filter(reading.wants, paths):
        micros = pyarrow.parquet.ParquetFile(file, coerce_int96_timestamp_unit="us")
        if first_int96_overflow(parquet, micros, path) is not None:
            raise DataError(
                f"{name}: field {path!r} has a time that datetime64[ns] cannot hold; "
                "leave it out with --fields, or write it again as a timestamp in microseconds"
            )


def _arrow_batches(file: BinaryIO, advance: Advance) -> Iterator[Any]:
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    batches, position = _streams(file), 0
    if is_file:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        advance(max(file.tell() - position, 0))
        position = file.tell()
        yield batch


def _streams(file: BinaryIO) -> Iterator[Any]:
    """The batches of every stream, as several may have been written to one file."""
    while True:
        yield from pyarrow.ipc.open_stream(file)
        if file.tell() >= os.fstat(file.fileno()).st_size:
            return


def _decode_names(fields: Any) -> None:
    """pyarrow decodes a name only when it is asked for, so a damaged one would fail later."""
    for field in fields:
        _ = field.name
        if pa.types.is_struct(field.type):
            _decode_names(field.type)


def read_numpy(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
    options = ReadOptions(allow_pickle=reading.allow_pickle)
    try:
        names = tuple(describe(source.path, options).schema)
    except ShardloaderError:
        if not reading.fields:
            raise
        names = reading.fields  # the members that were not chosen may be at fault
    options = replace(options, fields=tuple(filter(reading.wants, names)))
    info = describe(source.path, options)
    check_unread(source.name, info.unread)
    step = _rows_a_chunk(info.rows, info.data_bytes)
    for first, last in pairwise([0, *accumulate(info.blocks)]):
        block = read(source.path, first, last, options)
        advance(info.file_bytes * (last - first) // max(info.rows, 1))
        for start in range(0, last - first, step):
            stop = min(start + step, last - first)
            columns = {name: as_arrow(column.slice(start, stop)) for name, column in block.items()}
            yield partial(Chunk, columns, stop - start, partial(_row, source, first + start), names)


def as_arrow(column: Column) -> Any:
    """Numbers, lists of numbers and text as Arrow arrays; any other column as it is."""
    kind = column.type
    plain = kind.dtype is not None and kind.dtype.kind in "biuf" and kind.dtype.itemsize <= 8
    if isinstance(column, DenseColumn) and plain and not kind.shape:
        return pa.array(column.array)
    if isinstance(column, RaggedColumn) and plain and not kind.shape:
        return pa.LargeListArray.from_arrays(column.offsets, column.values)
    if isinstance(column, TextColumn) and not column.binary:
        with suppress(pa.ArrowInvalid):  # lone surrogates, which NumPy allows
            (texts := strings(column.utf8, column.offsets)).validate(full=True)
            return texts
    return column


def _rows_a_chunk(rows: int, nbytes: int) -> int:
    return max(rows * chunk.CHUNK_BYTES // max(nbytes, 1), 1)


def _row(source: InputFile, first: int, row: int) -> str:
    return f"{source.name}: row {first + row}"
