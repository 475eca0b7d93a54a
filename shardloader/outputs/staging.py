"""A run's arrays in a few torch tensors, which are sent whole and then cut into views."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of

Shape = tuple[int, ...]
#: Gives a new tensor on the host, and an array of the same memory through which to fill it.
Empty = Callable[[Shape, np.dtype[Any]], tuple[Any, NDArray[Any]]]
#: Arrays share a block only up to this size, since keeping one of them keeps the block.
SHARED_BYTES = 2 << 20
#: As that limit, it gives each array a block of its own.
UNSHARED = -1


class _Group(NamedTuple):
    """Arrays that follow each other from item `start` of a block, and differ only in `rows`."""

    start: int
    row_shape: Shape
    rows: list[int]

    @property
    def shape(self) -> Shape:
        return sum(self.rows), *self.row_shape


class _Layout(NamedTuple):
    blocks: list[list[_Group]]
    places: Ints  # for each array, its block and its offset in bytes
    order: list[int]  # for each array, its place among the arrays of all blocks


class Staging:
    """Fields never share a block, so that keeping a batch's labels does not keep its images."""

    def __init__(self, empty: Empty, most_bytes: int) -> None:
        self._empty, self._most_bytes = empty, most_bytes
        self._fields: list[tuple[_Layout, list[Any]]] = []
        #: The blocks of all fields, as arrays to be filled.
        self.buffers: list[NDArray[Any]] = []

    def add(self, dtype: np.dtype[Any], shapes: Ints) -> Ints:
        """Make room for a field's arrays, given a line of sizes for each. Returns
        the buffer and the offset of each."""
        layout = _lay_out(shapes.tobytes(), shapes.shape[1], dtype.itemsize, self._most_bytes)
        first = len(self.buffers)
        made = [self._empty(_shape_of(groups), dtype) for groups in layout.blocks]
        self._fields.append((layout, [tensor for tensor, _ in made]))
        self.buffers += [array for _, array in made]
        return np.asarray(layout.places + (first, 0))

    def send(self, copy: Callable[[Any], Any]) -> None:
        """Replace each block with what `copy` makes of it.

        torch keeps a pinned block from being reused during a copy only if it is given that very
        tensor. So the blocks are let go here, and never written again."""
        self._fields = [(layout, list(map(copy, blocks))) for layout, blocks in self._fields]
        self.buffers = []

    def views(self, note: Callable[[tuple[Any, ...]], Any] = tuple) -> list[list[Any]]:
        """Each field's arrays. They pass through `note` as soon as they are made."""
        fields = []
        for layout, blocks in self._fields:
            views: list[Any] = []
            for block, groups in zip(blocks, layout.blocks, strict=True):
                for some in _cut(block, groups):
                    views += note(some)
            fields.append(list(map(views.__getitem__, layout.order)))
        return fields


@lru_cache(maxsize=64)  # the runs of a dense field are mostly alike
def _lay_out(table: bytes, axes: int, item_bytes: int, most_bytes: int) -> _Layout:
    """Arrays with rows of one shape are put side by side, since one call can cut those apart, and
    each call of torch's hands the GIL over. `table` has their shapes."""
    shapes = np.frombuffer(table, np.int64).reshape(-1, axes)
    order = np.lexsort(shapes.T[:0:-1]) if axes > 1 else np.arange(len(shapes))
    shapes = shapes[order]
    starts = offsets_of(shapes.prod(axis=1) * item_bytes)
    changes = (np.flatnonzero((shapes[1:, 1:] != shapes[:-1, 1:]).any(axis=1)) + 1).tolist()
    at, rows = starts.tolist(), shapes[:, 0].tolist()
    blocks: list[list[_Group]] = []
    firsts = [0]  # the first array of each block
    while (first := firsts[-1]) < len(rows):
        firsts.append(last := max(bisect(at, at[first] + most_bytes) - 1, first + 1))
        edges = first, *changes[bisect(changes, first) : bisect(changes, last - 1)], last
        blocks.append(
            [
                _Group((at[a] - at[first]) // item_bytes, tuple(shapes[a, 1:].tolist()), rows[a:b])
                for a, b in pairwise(edges)
            ]
        )
    block = np.repeat(np.arange(len(blocks)), np.diff(firsts))
    places = np.column_stack([block, starts[:-1] - starts[firsts][block]])
    back = np.argsort(order)
    return _Layout(blocks, places[back], back.tolist())


def _shape_of(groups: list[_Group]) -> Shape:
    last = groups[-1]
    return last.shape if len(groups) == 1 else (last.start + math.prod(last.shape),)


def _cut(block: Any, groups: list[_Group]) -> Iterator[tuple[Any, ...]]:
    """Ordinary views would share a version counter, so that writing to one batch would break the
    `backward` of another. Those of the unsafe split have their own."""
    if len(groups) == 1:
        rows = groups[0].rows
        yield block.unsafe_split_with_sizes(rows) if len(rows) > 1 else (block,)
        return
    for group in groups:
        part = block.as_strided(group.shape, _strides(group.row_shape), group.start)
        yield part.unsafe_split_with_sizes(group.rows)


@lru_cache(maxsize=1024)
def _strides(row_shape: Shape) -> Shape:
    return tuple(math.prod(row_shape[axis:]) or 1 for axis in range(len(row_shape) + 1))
