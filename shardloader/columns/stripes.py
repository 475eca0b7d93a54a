"""A stripe: one field of a run of batches, in a few buffers rather than an array a batch."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import chain, pairwise, repeat
from operator import itemgetter, mul, sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.kernel import kernel

Empty = Callable[..., NDArray[Any]]
# Below this, copying an array out of shared memory costs less than leasing it.
LARGE_BYTES = 256 << 10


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
        # Lists, which travel faster than small arrays do.
        self._leading: list[list[int]] = [sizes.tolist() for sizes in leading]
        self._trailing, self._dtype = trailing, dtype
        sizes = reduce(mul, leading) * (math.prod(trailing) * dtype.itemsize)
        self._offsets: list[int] = offsets_of(sizes).tolist()
        large = (sizes >= LARGE_BYTES).nonzero()[0].tolist()
        # A part is one large array, or the small ones between two such.
        self._cuts = sorted({0, len(sizes), *large, *(b + 1 for b in large)})
        self._parts: list[NDArray[np.uint8]] = []
        for first, last in pairwise(self._cuts):
            self._parts.append(empty(self._offsets[last] - self._offsets[first], np.uint8))
            fill(first, last, self._parts[-1])

    @classmethod
    def split(cls, values: NDArray[Any], leading: list[Ints], empty: Empty) -> "Stripe":
        """A flat array cut into batches."""
        bounds = offsets_of(reduce(mul, leading))

        def fill(first: int, last: int, out: NDArray[np.uint8]) -> None:
            out.view(values.dtype)[:] = values[bounds[first] : bounds[last]]

        return cls(leading, (), values.dtype, empty, fill)

    def shaped(self, rows: list[Ints]) -> "Stripe":
        """Unfold each array's first axis, in place: that of batch b into `(rows[0][b], ...)`."""
        if len(rows) > 1:
            self._leading[:1] = [sizes.tolist() for sizes in rows]
        return self

    def __len__(self) -> int:
        return self._cuts[-1]

    @property
    def nbytes(self) -> int:
        return self._offsets[-1]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        # All is set up at once, so that no Python frame runs for a batch.
        return chain.from_iterable(list(map(self._arrays, self._parts, self._cuts, self._cuts[1:])))

    def _arrays(self, part: NDArray[np.uint8], first: int, last: int) -> Iterable[NDArray[Any]]:
        if last - first == 1 and len(part) >= LARGE_BYTES:
            shape = *map(itemgetter(first), self._leading), *self._trailing
            return [np.ndarray(shape, self._dtype, part)]
        leading = [sizes[first:last] for sizes in self._leading]
        shapes = zip(*leading, *map(repeat, self._trailing), strict=False)
        offsets: Iterable[int] = self._offsets
        if first:
            offsets = map(sub, self._offsets[first:last], repeat(self._offsets[first]))
        blanks = map(np.empty, shapes, repeat(self._dtype))
        return map(kernel.filled, blanks, repeat(part.data), offsets)
