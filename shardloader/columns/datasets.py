"""Datasets as GluonNLP knows them: a length, indexing, and transforms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from shardloader.columns.column import Column, ObjectColumn, as_column
from shardloader.errors import DataError


class Dataset(ABC):
    """`columns` hold its rows, if it is an `ArrayDataset`. See `plain_columns`."""

    columns: tuple[Column, ...] | None = None
    names: tuple[str, ...] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, row: Any) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def transform(self, fn: Callable[..., Any], lazy: bool = True) -> "Dataset":
        """Apply a function to each row.

        Args:
            fn: A function of a row. A tuple row is passed as several arguments.
            lazy: Whether `fn` runs each time a row is read. Otherwise it runs now, once a row.

        Returns:
            A dataset of the results.

        Example:
            >>> list(sl.ArrayDataset([1, 2], [10, 20]).transform(lambda x, y: int(x + y)))
            [11, 22]
        """
        transformed = _Transformed(self, fn)
        return transformed if lazy else SimpleDataset(list(transformed))

    def transform_first(self, fn: Callable[[Any], Any], lazy: bool = True) -> "Dataset":
        """Apply a function to the first field of each row, and keep the other fields.

        Args:
            fn: A function of the first field.
            lazy: Whether `fn` runs each time a row is read. Otherwise it runs now, once a row.

        Returns:
            A dataset of the changed rows.

        Example:
            >>> sl.SimpleDataset([("cat", 0), ("dog", 1)]).transform_first(str.upper)[1]
            ('DOG', 1)
        """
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
        source = self._source
        tuples = len(plain_columns(source)) > 1
        return starmap(self._fn, source) if tuples else map(self._apply, source)

    def _apply(self, item: Any) -> Any:
        return self._fn(*item) if isinstance(item, tuple) else self._fn(item)


class SimpleDataset(Dataset):
    """A list or an array as a dataset, with the methods `transform` and `transform_first`.

    Args:
        items: Anything with `__len__` and `__getitem__`. It is not copied.

    Example:
        >>> list(sl.SimpleDataset(["a", "bc"]).transform(len))
        [1, 2]
    """

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: Any) -> Any:
        return self._items[row]


class ArrayDataset(Dataset):
    """Columns of equal length as a dataset. A row is a tuple, unless there is only one column.

    Args:
        *columns: Arrays or lists, each with one item for each row.

    Raises:
        DataError: There is no column, or their lengths differ.

    Example:
        >>> dataset = sl.ArrayDataset(np.eye(2), ["cat", "dog"])
        >>> dataset[1]
        (array([0., 1.]), 'dog')
    """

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
        if not plain_columns(self):
            return super().__iter__()
        return iter(self.columns[0]) if len(self.columns) == 1 else zip(*self.columns, strict=True)


def plain_columns(dataset: Any) -> tuple[Column, ...]:
    """The columns whose rows are the dataset's, if there are any. A subclass may give others."""
    kind = type(dataset)
    if not issubclass(kind, ArrayDataset) or kind.__getitem__ is not ArrayDataset.__getitem__:
        return ()
    return dataset.columns if kind.__len__ is ArrayDataset.__len__ else ()


def _column(data: Any) -> Column:
    column = as_column(data)
    # A list keeps its own objects unless the kernel can serve them.
    if not isinstance(data, np.ndarray | Column) and column.type.kind == "object":
        return ObjectColumn(data)
    return column


def batch_getter(dataset: Any) -> Any:
    """The dataset's `__getitems__`, unless that would pass over its `__getitem__`: one that a
    subclass overrides, or that of a wrapper which hands on unknown attributes."""
    for own in (getattr(dataset, "__dict__", {}), *map(vars, type(dataset).__mro__)):
        if "__getitems__" in own:
            return dataset.__getitems__
        if "__getitem__" in own:
            break
    return None
