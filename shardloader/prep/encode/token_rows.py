"""Joins, extends and truncates ragged rows of tokens."""

from typing import Any

import numpy as np

from shardloader.columns.column import Ints, RaggedColumn, offsets_of, ranges_of


def concatenate(first: RaggedColumn, second: RaggedColumn) -> RaggedColumn:
    """Each row of `first`, followed by that of `second`."""
    values = np.insert(first.values, np.repeat(first.offsets[1:], second.lengths()), second.values)
    return RaggedColumn(values, first.offsets + second.offsets)


def shared_lengths(columns: list[RaggedColumn]) -> Ints:
    """For each row, how many items all the columns have in common at its start."""
    lengths = np.min([column.lengths() for column in columns], axis=0)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    places = np.arange(len(rows)) - offsets_of(lengths)[rows]
    heads = np.stack([column.values[column.offsets[rows] + places] for column in columns])
    unlike = (heads != heads[0]).any(axis=0)
    np.minimum.at(lengths, rows[unlike], places[unlike])
    return np.asarray(lengths)


def mask_from(column: RaggedColumn, starts: Ints) -> RaggedColumn:
    """A mask that is 1 for the items of each row from its place in `starts` on."""
    firsts = np.repeat(column.offsets[:-1] + starts, column.lengths())
    return RaggedColumn((np.arange(len(firsts)) >= firsts).astype(np.uint8), column.offsets)


def append(column: RaggedColumn, value: Any, rows: Any = slice(None)) -> RaggedColumn:
    """Append `value` to each row, or to the rows that a mask picks."""
    added = np.zeros(len(column), np.int64)
    added[rows] = 1
    values = np.insert(column.values, column.offsets[1:][rows], value)
    return RaggedColumn(values, column.offsets + offsets_of(added))


def truncate(column: RaggedColumn, limit: int, closing: int) -> RaggedColumn:
    """Keep the start of each long row, and its last `closing` items."""
    lengths = np.minimum(column.lengths(), limit)
    offsets = offsets_of(lengths)
    picks = ranges_of(column.offsets[:-1], lengths)
    cut = np.flatnonzero(lengths < column.lengths()) + 1
    for back in range(1, min(closing, limit) + 1):
        picks[offsets[cut] - back] = column.offsets[cut] - back
    return RaggedColumn(column.values[picks], offsets)


def trim(column: RaggedColumn, last: int) -> RaggedColumn:
    """Each row without its `last` last items."""
    dropped = column.offsets[1:, None] - 1 - np.arange(last)
    return RaggedColumn(np.delete(column.values, dropped), offsets_of(column.lengths() - last))


def without_repeated_opening(column: RaggedColumn, opening: int, closing: int) -> RaggedColumn:
    """Remove the first `opening` items of the rows in which the same ones come next."""
    rows = np.flatnonzero(column.lengths() >= 2 * opening + closing)
    heads = column.offsets[rows, None] + np.arange(opening)
    is_twice = (column.values[heads] == column.values[heads + opening]).all(axis=1)
    if not is_twice.any():
        return column
    lengths = np.diff(column.offsets)
    lengths[rows[is_twice]] -= opening
    return RaggedColumn(np.delete(column.values, heads[is_twice]), offsets_of(lengths))
