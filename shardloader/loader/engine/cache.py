"""The cache of loaded shards, least recently used out first."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from shardloader.execution import Gauge

T = TypeVar("T")


class Cache(Generic[T]):
    """One value may be found under several keys. The gauge holds the bytes, and their bound."""

    def __init__(self, gauge: Gauge, max_entries: int | None = None) -> None:
        self._gauge, self._max_entries = gauge, max_entries
        self._first_key: dict[Hashable, Hashable] = {}
        self._entries: OrderedDict[Hashable, tuple[T, Sequence[Hashable], int]] = OrderedDict()
        gauge.set(0)

    def get(self, key: Hashable) -> T | None:
        if key not in self._first_key:
            return None
        self._entries.move_to_end(self._first_key[key])
        return self._entries[self._first_key[key]][0]

    def put(self, keys: Sequence[Hashable], value: T, nbytes: int) -> None:
        for key in keys:
            self.remove(key)
        if nbytes > (self._gauge.capacity or 0):
            return
        self.make_room(nbytes)
        if len(self._entries) == self._max_entries:
            self.remove(next(iter(self._entries)))
        self._entries[keys[0]] = value, keys, nbytes
        self._first_key.update(dict.fromkeys(keys, keys[0]))
        self._gauge.set(self._gauge.size + nbytes)

    def make_room(self, nbytes: int) -> None:
        while self._entries and self._gauge.size + nbytes > (self._gauge.capacity or 0):
            self.remove(next(iter(self._entries)))

    def clear(self) -> None:
        for key in list(self._entries):
            self.remove(key)

    def remove(self, key: Hashable) -> None:
        if key in self._first_key:
            _, keys, nbytes = self._entries.pop(self._first_key[key])
            for other in keys:
                del self._first_key[other]
            self._gauge.set(self._gauge.size - nbytes)
