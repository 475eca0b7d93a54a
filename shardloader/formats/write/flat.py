"""Copy the segments of a column into one."""

from collections.abc import Sequence

import numpy as np

from shardloader.columns.column import (
    Column,
    DenseColumn,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    chain,
    offsets_of,
)


def flatten(columns: Sequence[Column]) -> Column:
    """The columns end to end, in one buffer. A single segment is not copied."""
    whole = chain(columns)
    parts, kind = whole.segments, whole.type.kind
    if len(parts) == 1:
        return parts[0]
    if kind == "object":
        return ObjectColumn([row for part in parts for row in part], copy=True)
    values = np.concatenate([part.buffers()[0] for part in parts])
    if kind == "dense":
        return DenseColumn(values)
    offsets = offsets_of(whole.lengths())
    if kind == "ragged":
        return RaggedColumn(values, offsets)
    return TextColumn(values, offsets, binary=kind == "binary")
