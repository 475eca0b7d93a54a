"""The kernel's path: built-in batchify functions run on whole columns, a run of batches a call.

Whatever might come out otherwise than on the slow path, errors included, is left to the slow path.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any

from shardloader.arguments import Ints
from shardloader.batchify.arrays import Pad, Stack
from shardloader.batchify.base import ONLY_FIELD, is_built_in
from shardloader.batchify.structures import List, Tuple, default_batchify
from shardloader.columns.allocator import values_as
from shardloader.columns.column import Column
from shardloader.columns.datasets import plain_columns
from shardloader.columns.gather import FieldSpec, Gather


def vectorise(batchify_fn: Any, dataset: Any) -> Gather | None:
    """`batchify_fn` over the dataset's columns, or None if it has to see the rows."""
    if not (columns := plain_columns(dataset)):
        return None
    fn = default_batchify if batchify_fn is None else batchify_fn
    names = dataset.names
    if len(columns) == 1:
        take = _on_column(0, fn, columns[0], names[0] if names else ONLY_FIELD)
        return Gather([take], finish=itemgetter(0)) if take else None

    container: type
    fns: Sequence[Any]
    if fn is default_batchify:
        container, fns = list, (fn,) * len(columns)
    elif is_built_in(fn) and isinstance(fn, Tuple) and len(fn.fns) == len(columns):
        container, fns = tuple, fn.fns
    else:
        return None
    names = names or tuple(map(str, range(len(columns))))
    takes = list(filter(None, map(_on_column, count(), fns, columns, names)))
    finish = partial(values_as, container)
    return Gather(takes, finish=finish) if len(takes) == len(columns) else None


def _on_column(key: int, fn: Any, column: Column, name: str) -> FieldSpec | None:
    if not is_built_in(fn):
        return None
    field, fn = column.type, Stack() if fn is default_batchify else fn
    listed = FieldSpec(key, column, lister=partial(_listed, fn, column))
    if isinstance(fn, List):
        return listed
    if not isinstance(fn, Stack | Pad):
        return None
    if field.kind in ("text", "binary"):
        return listed if isinstance(fn, Stack) and fn.dtype is None else None
    if any(dtype is not None and dtype.kind not in "biufc" for dtype in (field.dtype, fn.dtype)):
        return None

    if isinstance(fn, Stack):
        return FieldSpec(key, column, name, fn.dtype) if field.kind == "dense" else None
    step = fn.round_to or 1
    if field.kind == "ragged":
        fits = fn.axis in (0, -len(field.shape) - 1)
    else:  # dense rows need no padding, unless it is to round them up
        has_axis = field.kind == "dense" and -len(field.shape) <= fn.axis < len(field.shape)
        fits, step = has_axis and field.shape[fn.axis] % step == 0, 1
    return FieldSpec(key, column, name, fn.dtype, fn.val, round_to=step) if fits else None


def _listed(fn: Callable[[list[Any]], Any], column: Column, batches: list[Ints]) -> list[Any]:
    """A field that stays Python objects."""
    return [fn(column.take(rows)) for rows in batches]
