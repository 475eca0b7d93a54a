"""The tensors of torch's `TensorDataset`, as columns whose rows the kernel can copy."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns.allocator import values_as
from shardloader.columns.column import Column, DenseColumn, Ints, chain, offsets_of
from shardloader.columns.dtypes import as_array
from shardloader.columns.gather import FieldSpec, Gather
from shardloader.errors import DataError


class Tensors(NamedTuple):
    """Item i is the tuple of row `rows[i]` of each column, or without `rows`, of row i."""

    columns: Sequence[Column]
    rows: Ints | None = None

    def rows_of(self, items: Ints) -> Ints:
        return items if self.rows is None else self.rows[items]

    @property
    def all_rows(self) -> Ints:
        return np.arange(len(self.columns[0])) if self.rows is None else self.rows

    def gather(self) -> Gather:
        takes = [FieldSpec(n, column, str(n)) for n, column in enumerate(self.columns)]
        return Gather(takes, finish=partial(values_as, tuple))


def tensors_of(datasets: Sequence[Any]) -> Tensors | None:
    """Of these datasets, one after another. It is None unless each is a `TensorDataset`, or a
    `Subset` or `ConcatDataset` of such. A subclass may give other items, so it does not count."""
    parts = [part for part in map(_tensors_of_one, datasets) if part]
    if len(parts) < len(datasets) or len({tuple(c.type for c in p.columns) for p in parts}) != 1:
        return None
    columns = list(map(chain, zip(*(part.columns for part in parts), strict=True)))
    if all(part.rows is None for part in parts):
        return Tensors(columns)
    starts = offsets_of([len(part.columns[0]) for part in parts])
    return Tensors(columns, np.concatenate([p.all_rows + starts[n] for n, p in enumerate(parts)]))


def _tensors_of_one(dataset: Any) -> Tensors | None:
    if (data := sys.modules.get("torch.utils.data")) is None:
        return None
    if type(dataset) is data.ConcatDataset:
        return tensors_of(dataset.datasets)
    try:
        if type(dataset) is data.Subset and (whole := _tensors_of_one(dataset.dataset)):
            indices = np.asarray(dataset.indices)
            if indices.ndim == 1 and indices.dtype.kind in "iu":
                return Tensors(whole.columns, whole.all_rows[indices])
        if type(dataset) is data.TensorDataset:
            plain = all(type(each) is sys.modules["torch"].Tensor for each in dataset.tensors)
            arrays = [as_array(tensor.detach()) for tensor in dataset.tensors if plain]
            # A column would be a copy of other rows, and miss later changes to the tensor.
            if arrays and all(array[:1].flags.c_contiguous for array in arrays):
                return Tensors(list(map(DenseColumn, arrays)))
    except (IndexError, TypeError, RuntimeError, DataError):
        pass  # fetching the items reports what is wrong
    return None
