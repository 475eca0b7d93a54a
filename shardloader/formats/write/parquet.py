"""Write one shard as Parquet, with row groups the size of blocks."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardloader.columns.column import Column, DenseColumn, RaggedColumn, TextColumn
from shardloader.errors import DataError
from shardloader.formats.arrow.types import members_of
from shardloader.formats.info import MAX_NESTING, ShardInfo, even_blocks
from shardloader.formats.row_lengths import LengthsWriter
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.write.flat import flatten
from shardloader.formats.write.npz import check_columns, describe_written


def write_parquet(
    path: str | os.PathLike[str],
    columns: Mapping[str, Column],
    lengths: LengthsWriter | None = None,
) -> ShardInfo:
    """Write a zstd Parquet shard atomically. With one pyarrow, the bytes are always the same."""
    check_columns(columns)
    arrays = {}
    for name, column in columns.items():
        try:
            arrays[name] = _array(flatten([column]))
            if (depth := _depth(arrays[name].type)) > MAX_NESTING:
                raise DataError(
                    f"field {name!r} nests lists or structs {depth} levels deep, and the limit is "
                    f"{MAX_NESTING}; flatten it, store it as JSON text, or leave it out"
                )
            arrays[name].validate(full=True)
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(
                f"field {name!r} of type {column.type} cannot be stored as Parquet ({error})"
            ) from error
    table = pa.Table.from_arrays(list(arrays.values()), names=list(arrays))
    group_rows = max(even_blocks(table.num_rows, table.nbytes), default=1)
    with atomic_file(path) as file:
        try:
            pq.write_table(table, file, row_group_size=group_rows, compression="zstd")
        except pa.ArrowNotImplementedError as error:
            raise DataError(f"{path}: a field cannot be stored as Parquet ({error})") from error
    return describe_written(path, lengths)


def _depth(type_: Any) -> int:
    depth, level = 0, members_of(type_)
    while level:
        depth, level = depth + 1, [inner for field in level for inner in members_of(field.type)]
    return depth


def _array(column: Column) -> Any:
    if isinstance(column, DenseColumn):
        return _nested(column.array)
    if not isinstance(column, RaggedColumn | TextColumn):
        return pa.array(list(column))
    # Most readers expect 32-bit offsets, so those are used while they fit.
    large = column.offsets[-1] >= 1 << 31
    offsets = pa.py_buffer(column.offsets if large else column.offsets.astype(np.int32))
    if isinstance(column, TextColumn):
        type_ = pa.type_for_alias("large_" * int(large) + ("binary" if column.binary else "string"))
        return pa.Array.from_buffers(type_, len(column), [None, offsets, pa.py_buffer(column.utf8)])
    items = _nested(column.values)
    type_ = pa.large_list(items.type) if large else pa.list_(items.type)
    return pa.Array.from_buffers(type_, len(column), [None, offsets], children=[items])


def _nested(values: NDArray[Any]) -> Any:
    array = pa.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        type_ = pa.list_(array.type, values.shape[axis])
        count = math.prod(values.shape[:axis])
        array = pa.Array.from_buffers(type_, count, [None], children=[array])
    return array
