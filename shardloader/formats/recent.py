"""A small cache for what readers work out, since a shard is opened anew for each read."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The values that were last asked for, up to a total weight. The key None is never kept."""

    def __init__(self, capacity: int, weigh: Callable[[T], int]) -> None:
        self._capacity, self._weigh = capacity, weigh
        self.clear()
        if hasattr(os, "register_at_fork"):  # Another thread may hold a lock.
            os.register_at_fork(after_in_child=self.clear)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that ask for one key at the same time make its value once."""
        if key is None:
            return make()
        with self._making[hash(key) % len(self._making)]:
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return self._values[key]
            value = make()
            with self._lock:
                self._values[key] = value
                self._weight += self._weigh(value)
                while self._weight > self._capacity:
                    self._weight -= self._weigh(self._values.popitem(last=False)[1])
        return value

    def clear(self) -> None:
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._weight, self._lock = 0, threading.Lock()
        self._making = [threading.Lock() for _ in range(64)]
