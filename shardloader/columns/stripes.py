"""A stripe: one field of a run of batches, in a few buffers rather than an array a batch."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of

Empty = Callable[..., NDArray[Any]]
# Below this, copying an array out of shared memory costs less than leasing it.
LARGE_BYTES = 256 << 10


class _Part(NamedTuple):
    """Arrays of these shapes lie end to end in `data`, from these offsets."""

    data: NDArray[np.uint8]
    shapes: list[tuple[int, ...]]
    offsets: list[int]


class Stripe:
    """Iterating gives each batch's array, which shares memory with no other."""

    def __init__(
        self,
        leading: list[Ints],
        trailing: tuple[int, ...],
        dtype: np.dtype[Any],
        empty: Empty,
        fill: Callable[[int, int, NDArray[np.uint8]], object],
    ) -> None:
        """Batch b has the shape `(leading[0][b], ..., *trailing)`. `fill(first, last, out)` writes
        the batches from `first` up to `last`, end to end."""
        self._dtype = dtype
        self._parts: list[_Part] = []
        sizes = np.prod(leading, axis=0) * (math.prod(trailing) * dtype.itemsize)
        offsets = offsets_of(sizes)
        shapes = list(zip(*(d.tolist() for d in leading), *map(repeat, trailing), strict=False))
        large = np.flatnonzero(sizes >= LARGE_BYTES).tolist()
        for first, last in pairwise(sorted({0, len(sizes), *large, *(b + 1 for b in large)})):
            data = empty(int(offsets[last] - offsets[first]), np.uint8)
            fill(first, last, data)
            starts = (offsets[first:last] - offsets[first]).tolist()
            self._parts.append(_Part(data, shapes[first:last], starts))

    @classmethod
    def split(cls, values: NDArray[Any], leading: list[Ints], empty: Empty) -> "Stripe":
        """A flat array cut into batches."""
        bounds = offsets_of(np.prod(leading, axis=0))

        def fill(first: int, last: int, out: NDArray[np.uint8]) -> None:
            out.view(values.dtype)[:] = values[bounds[first] : bounds[last]]

        return cls(leading, (), values.dtype, empty, fill)

    def shaped(self, rows: list[Ints]) -> "Stripe":
        """Unfold each array's first axis, in place: that of batch b into `(rows[0][b], ...)`."""
        if len(rows) > 1:
            heads = zip(*(sizes.tolist() for sizes in rows), strict=True)
            for part in self._parts:
                part.shapes[:] = [next(heads) + shape[1:] for shape in part.shapes]
        return self

    def __len__(self) -> int:
        return sum(len(part.shapes) for part in self._parts)

    @property
    def nbytes(self) -> int:
        return sum(part.data.nbytes for part in self._parts)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return chain.from_iterable(map(self._arrays, self._parts))

    def _arrays(self, part: _Part) -> Iterator[NDArray[Any]]:
        # No Python frame runs for a batch: this is all the trainer pays for it.
        view: Callable[..., NDArray[Any]] = np.ndarray
        views = map(view, part.shapes, repeat(self._dtype), repeat(part.data), part.offsets)
        alone = len(part.shapes) == 1 and part.data.nbytes >= LARGE_BYTES
        return views if alone else map(np.ndarray.copy, views)
