"""Write one shard: a plain, uncompressed .npz whose arrays are aligned for mapping."""

import dataclasses
import os
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Column, DenseColumn, RaggedColumn, TextColumn
from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions, ShardInfo
from shardloader.formats.manifest import checksum
from shardloader.formats.numpy.reader import (
    OFFSETS_SUFFIX,
    SHARD_VERSION,
    VALUE_SUFFIXES,
    VERSION_MARK,
)
from shardloader.formats.numpy.stored_array import check_dimensions
from shardloader.formats.row_lengths import LengthsWriter, RowLengths
from shardloader.formats.shards import describe
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.write.flat import flatten

_ALIGNMENT = 64
_WRITE_BYTES = 2 << 20
# A local zip header without its name: the fixed part, the zip64 record, and our record's own head.
_HEADER_BYTES = 30 + 20 + 4
_PADDING_RECORD = 0xD935


def write_npz(
    path: str | os.PathLike[str],
    columns: Mapping[str, Column],
    lengths: LengthsWriter | None = None,
) -> ShardInfo:
    """Write a shard atomically. The same columns give the same bytes."""
    check_columns(columns)
    for name, column in columns.items():
        check_dimensions(name, len(column.type.shape) + 1)
    with atomic_file(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = b"%b%d" % (VERSION_MARK, SHARD_VERSION)
            for name, column in columns.items():
                for suffix, array in _arrays(name, flatten([column])):
                    _write_member(file, archive, f"{name}{suffix}.npy", array)
        file.flush()
        digest = checksum(file.name)  # while the disk is still busy
    return describe_written(path, lengths, digest)


def _write_member(file: BinaryIO, archive: zipfile.ZipFile, name: str, array: NDArray[Any]) -> None:
    entry = zipfile.ZipInfo(name)  # Dated 1980, not now.
    entry.external_attr = 0o644 << 16
    padding = -(file.tell() + _HEADER_BYTES + len(name.encode())) % _ALIGNMENT
    entry.extra = struct.pack("<HH", _PADDING_RECORD, padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=True) as member:
        header = np.lib.format.header_data_from_array_1_0(array) | {"fortran_order": False}
        np.lib.format.write_array_header_1_0(member, header)
        data = bytes_of(array)
        for start in range(0, len(data), _WRITE_BYTES):
            position = file.tell()
            member.write(data[start : start + _WRITE_BYTES])
            if len(data) > _WRITE_BYTES // 4 and hasattr(os, "posix_fadvise"):
                # This starts the writing to disk, which shortens the wait in `fsync`. Pages that
                # are not yet written stay in the cache.
                os.posix_fadvise(file.fileno(), position, _WRITE_BYTES, os.POSIX_FADV_DONTNEED)


def bytes_of(array: NDArray[Any]) -> memoryview:
    """The values in C order. Dates and bfloat16 have no buffer of their own."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def describe_written(
    path: str | os.PathLike[str], lengths: LengthsWriter | None = None, digest: str | None = None
) -> ShardInfo:
    """The manifest entry of a new file, read back so that it cannot differ from a scan's.

    The lengths of its rows are added to `lengths`.
    """
    by_row: RowLengths = {}
    info = describe(os.fspath(path), ReadOptions(max_bytes=1 << 62), lengths=True, by_row=by_row)
    info = dataclasses.replace(info, checksum=digest or checksum(path))
    if lengths:
        lengths.add(info, by_row)
    return info


def check_columns(columns: Mapping[str, Column]) -> None:
    check_names(columns)
    check_equal_rows({name: len(column) for name, column in columns.items()})


def check_equal_rows(rows: Mapping[str, int]) -> None:
    if len(set(rows.values())) > 1:
        each = ", ".join(f"{name!r} has {count:,}" for name, count in rows.items())
        raise DataError(f"the fields differ in their number of rows ({each})")


def check_names(names: Iterable[str]) -> None:
    names = dict.fromkeys(names)
    if not names:
        raise DataError("a shard needs at least one field")
    for name in names:
        if not isinstance(name, str) or not name or "\0" in name:
            raise DataError(f"a field's name must be a non-empty string, not {name!r}")
        stem = name.removesuffix(OFFSETS_SUFFIX)
        for other in (stem, *(stem + suffix for suffix in VALUE_SUFFIXES.values())):
            if stem != name and other in names:
                raise DataError(
                    f"the fields {name!r} and {other!r} would be read back as one; rename {name!r}"
                )
        stem, dot, suffix = name.rpartition(".")
        if dot + suffix in VALUE_SUFFIXES.values() and stem in names:
            raise DataError(f"the name {name!r} is kept for the values of {stem!r}; rename it")


def _arrays(name: str, column: Column) -> Iterator[tuple[str, NDArray[Any]]]:
    if isinstance(column, DenseColumn):
        yield "", column.array
    elif isinstance(column, RaggedColumn | TextColumn):
        values = column.values if isinstance(column, RaggedColumn) else column.utf8
        yield VALUE_SUFFIXES[column.type.kind], values
        yield OFFSETS_SUFFIX, column.offsets
    else:
        raise DataError(
            f"field {name!r} holds Python objects, and a shard stores numbers, arrays, text and "
            "bytes; convert the field, or write Parquet"
        )
