"""The kernel's path: built-in batchify functions run on whole columns, a run of batches a call.

Whatever might come out otherwise than on the slow path, errors included, is left to the slow path.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.batchify.arrays import Pad, Stack
from shardloader.batchify.base import ONLY_FIELD, is_built_in
from shardloader.batchify.structures import List, Tuple, default_batchify
from shardloader.columns import Column, Dataset, Gather
from shardloader.samplers.arguments import Ints

__all__ = ["default_batchify", "vectorise"]

#: (rows, bounds, empty) -> batches, where batch b is made of rows[bounds[b]:bounds[b + 1]].
Vectorised = Callable[..., Iterable[Any]]


def vectorise(batchify_fn: Any, dataset: Any) -> Vectorised | None:
    """`batchify_fn` over the dataset's columns, or None if it has to see the rows."""
    columns = dataset.columns if isinstance(dataset, Dataset) else None
    if not columns:
        return None
    fn = default_batchify if batchify_fn is None else batchify_fn
    names = dataset.names
    if len(columns) == 1:
        return _on_column(fn, columns[0], names[0] if names else ONLY_FIELD)

    container: type
    fns: Sequence[Any]
    if fn is default_batchify:
        container, fns = list, (fn,) * len(columns)
    elif is_built_in(fn) and isinstance(fn, Tuple) and len(fn.fns) == len(columns):
        container, fns = tuple, fn.fns
    else:
        return None
    names = names or tuple(map(str, range(len(columns))))
    parts = [part for args in zip(fns, columns, names, strict=True) if (part := _on_column(*args))]
    return _Fields(container, parts) if len(parts) == len(columns) else None


def _on_column(fn: Any, column: Column, name: str) -> Vectorised | None:
    if not is_built_in(fn):
        return None
    if isinstance(fn, List):
        return _Listed(fn, column)
    field = column.type
    if fn is default_batchify:
        fn = Stack()
    if not isinstance(fn, Stack | Pad):
        return None
    if field.kind in ("text", "binary"):
        return _Listed(fn, column) if isinstance(fn, Stack) and fn.dtype is None else None
    if any(dtype is not None and dtype.kind not in "biufc" for dtype in (field.dtype, fn.dtype)):
        return None

    if isinstance(fn, Stack):
        return Gather(column, name=name, dtype=fn.dtype) if field.kind == "dense" else None
    step = fn.round_to or 1
    if field.kind == "ragged":
        fits = fn.axis in (0, -len(field.shape) - 1)
    else:  # dense rows need no padding, unless it is to round them up
        has_axis = field.kind == "dense" and -len(field.shape) <= fn.axis < len(field.shape)
        fits, step = has_axis and field.shape[fn.axis] % step == 0, 1
    return Gather(column, name=name, pad=fn.val, dtype=fn.dtype, round_to=step) if fits else None


@dataclass(frozen=True)
class _Listed:
    """A field that stays Python objects."""

    fn: Callable[[list[Any]], Any]
    column: Column

    def __call__(self, rows: Ints, bounds: Ints, empty: Any = np.empty) -> list[Any]:
        return [self.fn(self.column.take(rows[a:b])) for a, b in pairwise(bounds.tolist())]


@dataclass(frozen=True)
class _Fields:
    """Several fields, each made its own way."""

    container: type
    parts: Sequence[Vectorised]

    def __call__(self, rows: Ints, bounds: Ints, empty: Any = np.empty) -> "_Zipped":
        return _Zipped(self.container, [part(rows, bounds, empty) for part in self.parts])


@dataclass(frozen=True)
class _Zipped:
    """A run of batches, kept field by field until it is delivered."""

    container: type
    stripes: Sequence[Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.container, zip(*self.stripes, strict=True))
