"""Datasets as GluonNLP knows them: a length, indexing, and transforms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from shardloader.columns.build import as_column
from shardloader.columns.column import Column, ObjectColumn
from shardloader.errors import DataError


class Dataset(ABC):
    """With `columns`, row i is their rows i (a tuple, if several), and the kernel applies."""

    columns: tuple[Column, ...] | None = None
    names: tuple[str, ...] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: Any) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> "Dataset":
        """A dataset of `fn(row)`, a tuple row being unpacked into arguments."""
        transformed = _Transformed(self, fn)
        return transformed if lazy else SimpleDataset(list(transformed))

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> "Dataset":
        """Like `transform`, for each row's first field only."""
        return self.transform(partial(_on_first, fn), lazy)


def _on_first(fn: Callable[[Any], Any], first: Any, *rest: Any) -> Any:
    return (fn(first), *rest) if rest else fn(first)


class _Transformed(Dataset):
    def __init__(self, source: Dataset, fn: Callable[..., Any]) -> None:
        self._source, self._fn = source, fn

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, row: Any) -> Any:
        return self._apply(self._source[row])

    def __iter__(self) -> Iterator[Any]:
        return map(self._apply, self._source)

    def _apply(self, item: Any) -> Any:
        return self._fn(*item) if isinstance(item, tuple) else self._fn(item)


class SimpleDataset(Dataset):
    """Any list or array as a dataset."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: Any) -> Any:
        return self._items[row]


class ArrayDataset(Dataset):
    """Columns of equal length, side by side."""

    columns: tuple[Column, ...]

    def __init__(self, *columns: Any) -> None:
        if not columns:
            raise DataError("an ArrayDataset needs at least one column")
        self.columns = tuple(map(_column, columns))
        lengths = [len(column) for column in self.columns]
        if len(set(lengths)) > 1:
            raise DataError(f"the columns of an ArrayDataset differ in length: {lengths}")

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: Any) -> Any:
        if len(self.columns) == 1:
            return self.columns[0][row]
        return tuple([column[row] for column in self.columns])

    def __iter__(self) -> Iterator[Any]:
        if type(self).__getitem__ is not ArrayDataset.__getitem__:
            return super().__iter__()
        return iter(self.columns[0]) if len(self.columns) == 1 else zip(*self.columns, strict=True)


def _column(data: Any) -> Column:
    column = as_column(data)
    # A list keeps its own objects unless the kernel can serve them.
    if not isinstance(data, np.ndarray | Column) and column.type.kind == "object":
        return ObjectColumn(data)
    return column
