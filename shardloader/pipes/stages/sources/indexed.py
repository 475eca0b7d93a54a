"""The stages that are read by index."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from shardloader.columns.datasets import batch_getter
from shardloader.errors import ConfigError, DataError
from shardloader.pipes.kinds import IterPipe, MapPipe
from shardloader.pipes.pipe import function, function_name
from shardloader.pipes.scope import current_scope
from shardloader.pipes.stages.batcher import Batching

T = TypeVar("T")


def sequence(data: Any) -> MapPipe[Any]:
    """Make a pipe of data that is read by index.

    Args:
        data: Anything with `__getitem__` and `__len__`, such as a list, array, dict or dataset.

    Returns:
        A `MapPipe` with the same indices.

    Raises:
        ConfigError: `data` lacks one of those methods.

    Example:
        >>> words = pipes.sequence(["a", "bb", "ccc"])
        >>> words[1], list(words.to_iter([2, 0]))
        ('bb', ['ccc', 'a'])
    """
    return data if isinstance(data, MapPipe) else Source(data)


class Source(MapPipe[Any]):
    _is_source = True

    def __init__(self, data: Any) -> None:
        if not (hasattr(type(data), "__getitem__") and hasattr(type(data), "__len__")):
            raise ConfigError(
                f"{type(data).__name__} lacks __getitem__ or __len__; try pipes.iterable()"
            )
        self.data = data

    def extra_repr(self) -> str:
        return repr(self.data) if isinstance(self.data, range) else type(self.data).__name__

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]

    def __getitems__(self, indices: Sequence[Any]) -> Sequence[Any]:
        read = batch_getter(self.data)
        return read(list(indices)) if read else [self.data[index] for index in indices]

    def indices(self) -> Sequence[Any]:
        return list(self.data) if isinstance(self.data, Mapping) else super().indices()


class Mapper(MapPipe[T]):
    def __init__(self, source: MapPipe[Any], fn: Callable[[Any], T]) -> None:
        self.source, self.fn = source, function(fn, "map's fn")

    def extra_repr(self) -> str:
        return function_name(self.fn)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: Any) -> T:
        return self.fn(self.source[index])  # type: ignore[no-any-return]

    def __getitems__(self, indices: Sequence[Any]) -> Sequence[T]:
        return [self.fn(item) for item in self.source.__getitems__(indices)]

    def indices(self) -> Sequence[Any]:
        return self.source.indices()


class Batcher(Batching, MapPipe[Any]):
    def __len__(self) -> int:
        return self.batches_in(len(self.source))

    def __getitem__(self, index: Any) -> Any:
        count = len(self)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"there is no batch {index} among {count}")
        if "indices" not in self._cache:
            self._cache["indices"] = self.source.indices()
        start = index % count * self.size
        rows = self.source.__getitems__(list(self._cache["indices"][start : start + self.size]))
        return self.batchify_fn(rows)


class Table(MapPipe[T]):
    def __init__(self, source: IterPipe[T], key_fn: Callable[[T], Any] | None) -> None:
        self.source = source
        self.key_fn = None if key_fn is None else function(key_fn, "to_map's key_fn")

    def extra_repr(self) -> str:
        return "" if self.key_fn is None else function_name(self.key_fn)

    def __len__(self) -> int:
        return len(self._table())

    def __getitem__(self, index: Any) -> T:
        return self._table()[index]  # type: ignore[no-any-return]

    def indices(self) -> Sequence[Any]:
        return super().indices() if self.key_fn is None else list(self._table())

    def _table(self) -> Any:
        if "table" not in self._cache:
            with self.source._open(0, current_scope()) as items:
                self._cache["table"] = list(items) if self.key_fn is None else self._keyed(items)
        return self._cache["table"]

    def _keyed(self, items: Any) -> dict[Any, T]:
        assert self.key_fn
        table: dict[Any, T] = {}
        for item in items:
            if (key := self.key_fn(item)) in table:
                raise DataError(
                    f"element {len(table)} has the key {key!r:.80}, as an earlier one has; "
                    "key_fn must tell all elements apart"
                )
            table[key] = item
        return table
