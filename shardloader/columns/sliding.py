"""Rows that are overlapping spans of a column: views of it where possible, and copies elsewhere."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from shardloader.columns.column import (
    Column,
    DenseColumn,
    Ints,
    ObjectColumn,
    RaggedColumn,
    TextColumn,
    chain,
    offsets_of,
    ranges_of,
)
from shardloader.ordering import distinct

# To keep track of a view costs about as much as to copy this much.
_LEAST_VIEW_BYTES = 16 << 10


class Stretches(NamedTuple):
    """Stretch i has `counts[i]` rows, which stand at `first[i]` and every `stride` items after it.
    Their series has the items from `low[i]` up to `high[i]`."""

    first: Ints
    counts: Ints
    low: Ints
    high: Ints
    stride: int

    def shifted(self, by: Ints | int) -> "Stretches":
        return self._replace(first=self.first + by, low=self.low + by, high=self.high + by)

    def items(self, offsets: Sequence[int], rows: Ints | None = None) -> tuple[Ints, Ints]:
        """[rows, offsets]: the items that some or all rows ask for, and those that they get."""
        ends = offsets_of(self.counts)
        rows = np.arange(ends[-1]) if rows is None else rows
        own = ends.searchsorted(rows, "right") - 1
        asked = (self.first[own] + (rows - ends[own]) * self.stride)[:, None] + np.array(offsets)
        return asked, asked.clip(self.low[own, None], self.high[own, None] - 1)


def slide(arrays: Sequence[NDArray[Any]], rows: Stretches, offsets: Sequence[int] | None) -> Column:
    """The spans of arrays that lie end to end. Without `offsets`, each row's own item."""
    bounds, ends, span = (
        offsets_of(list(map(len, arrays))),
        offsets_of(rows.counts),
        offsets or (0,),
    )
    axis = slice(None) if offsets else 0
    viewed = _viewable(bounds, rows, span, _LEAST_VIEW_BYTES // max(arrays[0][:1].nbytes, 1))
    between = np.concatenate([[0], viewed[:, :2].ravel(), ends[-1:]]).reshape(-1, 2)
    items = rows.items(span, ranges_of(between[:, 0], sizes := np.diff(between)[:, 0]))[1]
    copies, parts = _taken(arrays, bounds, items)[:, axis], []
    for number, (start, stop) in enumerate(pairwise(offsets_of(sizes).tolist())):
        parts += [copies[start:stop]] * (start < stop)
        for first, last, place, item in viewed[number : number + 1].tolist():
            own = arrays[place][item:]
            strides = (own.strides[0] * rows.stride, *own.strides)
            view = as_strided(own, (last - first, len(span), *own.shape[1:]), strides)
            parts.append(view[:, axis])
    return chain(list(map(DenseColumn, parts or [copies])))


def _viewable(bounds: Ints, rows: Stretches, span: Sequence[int], least_items: int) -> Ints:
    """Ranges of rows whose spans lie within their series and one array: for each its start, its
    stop, the array, and the item there at which its first span begins."""
    if list(span) != list(range(span[0], span[-1] + 1)):
        return np.empty((0, 4), np.int64)
    first, last = (bounds.searchsorted(n, "right") - 1 for n in (rows.low, rows.high - 1))
    first, last = first.clip(0), last.clip(0, len(bounds) - 2)
    place = ranges_of(first, last - first + 1)
    own = np.repeat(np.arange(len(first)), last - first + 1)
    low = np.maximum(rows.low[own], bounds[place]) - span[0] - rows.first[own]
    high = np.minimum(rows.high[own], bounds[place + 1]) - span[-1] - rows.first[own]
    start, stop = ((-(-edge // rows.stride)).clip(0, rows.counts[own]) for edge in (low, high))
    item = rows.first[own] + start * rows.stride + span[0] - bounds[place]
    before = offsets_of(rows.counts)[own]
    found = np.stack([before + start, before + stop, place, item], axis=1)
    return np.asarray(found[(stop - start) * len(span) > least_items])


def _taken(arrays: Sequence[NDArray[Any]], bounds: Ints, items: Ints) -> NDArray[Any]:
    if len(arrays) == 1:
        return np.asarray(arrays[0][items])
    out = np.empty(items.shape + arrays[0].shape[1:], arrays[0].dtype)
    places = bounds.searchsorted(items, "right") - 1
    for place in distinct(places.ravel()).tolist():
        here = places == place
        out[here] = arrays[place][items[here] - bounds[place]]
    return out


def picked(column: Column, rows: Ints) -> Column:
    """A copy of these rows of a column that is one segment."""
    if isinstance(column, DenseColumn):
        return DenseColumn(column.array[rows])
    if isinstance(column, ObjectColumn):
        return ObjectColumn([column.items[row] for row in rows.tolist()], copy=True)
    values, offsets = column.buffers()
    lengths = offsets[rows + 1] - offsets[rows]
    values, offsets = values[ranges_of(offsets[rows], lengths)], offsets_of(lengths)
    if isinstance(column, TextColumn):
        return TextColumn(values, offsets, column.binary)
    return RaggedColumn(values, offsets)
