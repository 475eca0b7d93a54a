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
    varying = [name for name, kind in schema.items() if kind.kind != "dense"]
    fixed = sum(_item_bytes(kind) if kind.kind == "dense" else 8 for kind in schema.values())
    sizes = np.full(table.num_rows, fixed)
    for name in varying:
        sizes += pc.binary_length(table[name]).to_numpy()
    return sizes


def _item_bytes(kind: FieldType) -> int:
    return 1 if kind.dtype is None else kind.dtype.itemsize * math.prod(kind.shape)


def _pack(column: Column) -> pa.Array:
    values, *offsets = column.buffers()
    size = _item_bytes(column.type)
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    buffers = [None, *(pa.py_buffer(own * size) for own in offsets), pa.py_buffer(data)]
    kind = pa.large_binary() if offsets else pa.binary(size)
    return pa.Array.from_buffers(kind, len(column), buffers)


def _unpack(chunks: list[pa.Array], kind: FieldType) -> Column:
    array = pa.concat_arrays(chunks)  # a copy, so its offsets start at 0
    rows, size, buffers = len(array), _item_bytes(kind), array.buffers()
    data: NDArray[Any] = np.frombuffer(buffers[-1] or b"", np.uint8)
    if kind.kind == "dense" and kind.dtype is not None:
        return DenseColumn(data[: rows * size].view(kind.dtype).reshape(rows, *kind.shape))
    offsets = np.frombuffer(buffers[1], np.int64, rows + 1)
    data = data[: offsets[-1]]
    if kind.dtype is None:
        return TextColumn(data, offsets, binary=kind.kind == "binary")
    offsets = offsets // max(size, 1)
    return RaggedColumn(data.view(kind.dtype).reshape(offsets[-1], *kind.shape), offsets)
