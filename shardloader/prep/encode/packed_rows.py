"""Encoded rows as bytes, so that splitting, shuffling and sharding need not know their types."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardloader.columns.column import (
    Column,
    DenseColumn,
    FieldType,
    Ints,
    RaggedColumn,
    TextColumn,
)


def pack(columns: dict[str, Column]) -> pa.Table:
    """A table with one binary value for each field of each row."""
    return pa.table({name: _pack(column) for name, column in columns.items()})


def unpack(table: pa.Table, schema: dict[str, FieldType]) -> dict[str, Column]:
    return {name: _unpack(table[name].chunks, kind) for name, kind in schema.items()}


def row_bytes(table: pa.Table, schema: dict[str, FieldType]) -> Ints:
    """What each row will take in a shard, offsets included."""
    sizes = np.full(table.num_rows, sum(8 for kind in schema.values() if kind.kind != "dense"))
    for name in schema:
        sizes += pc.binary_length(table[name]).to_numpy()
    return sizes


def _item_bytes(kind: FieldType) -> int:
    return 1 if kind.dtype is None else kind.dtype.itemsize * math.prod(kind.shape)


def _pack(column: Column) -> pa.Array:
    values, *rest = column.buffers()
    offsets = rest[0] if rest else np.arange(len(column) + 1)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    buffers = [None, pa.py_buffer(offsets * _item_bytes(column.type)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(column), buffers)


def _unpack(chunks: list[pa.Array], kind: FieldType) -> Column:
    array = pa.concat_arrays(chunks)  # a copy, so its offsets start at 0
    _, ends, buffer = array.buffers()
    offsets = np.frombuffer(ends, np.int64, len(array) + 1)
    data: NDArray[Any] = np.frombuffer(buffer or b"", np.uint8)[: offsets[-1]]
    if kind.dtype is None:
        return TextColumn(data, offsets, binary=kind.kind == "binary")
    if kind.kind == "dense":
        return DenseColumn(data.view(kind.dtype).reshape(len(array), *kind.shape))
    offsets = offsets // max(_item_bytes(kind), 1)
    return RaggedColumn(data.view(kind.dtype).reshape(offsets[-1], *kind.shape), offsets)
