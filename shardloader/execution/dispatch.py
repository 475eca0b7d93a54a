"""Starts a few tasks ahead of their reader, who gets them in order, and decides how large they
are."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Generic, TypeVar

from shardloader.execution.executor import Executor
from shardloader.execution.task import Future

T = TypeVar("T")


class OrderedDispatcher(Generic[T]):
    """Keeps `depth` items drawn from `items` beyond those that the reader has asked for.

    Drawing an item is what starts its work, so an item is a future or holds one. `items` gives
    None when it has nothing to start yet. What it raises comes to the reader at its place.

    Items are drawn on the reader's thread, which gets None when there is none yet. After
    `draw_on` they are drawn on another, while the reader does other things.
    """

    def __init__(self, items: Iterator[T | None], depth: int) -> None:
        self.depth = depth
        #: The items that have been drawn and not yet read.
        self.started: deque[T] = deque()
        self._items, self._threaded = items, False
        self._end: BaseException | None = None
        self._drawn = self._asked = self._read = 0
        # Both carry only signals. Unlike a condition, they are safe from a Ctrl-C at any moment.
        self._arrived: SimpleQueue[None] = SimpleQueue()
        self._woken: SimpleQueue[None] = SimpleQueue()

    def draw_on(self, executor: Executor, tier: str) -> None:
        """Take a thread of this tier, until `items` end or the dispatcher is closed."""
        self._threaded = True
        executor.submit(tier, self._draw_until_closed, then=self._thread_ended)

    def __iter__(self) -> "OrderedDispatcher[T]":
        return self

    def __next__(self) -> T | None:
        if not self._threaded:
            if (item := self.first()) is not None:
                self.started.popleft()
                self.fill(self.depth)
            return item
        self._asked = self._read + 1
        self.wake()
        self._arrived.get()
        if not self.started:
            self._arrived.put(None)  # for the next call
            self._raise_end()
        self._read += 1
        return self.started.popleft()

    def first(self) -> T | None:
        """Without a thread: the next item, which is left in its place."""
        self.fill(max(self.depth, 1))
        if not self.started and self._end is not None:
            self._raise_end()
        return self.started[0] if self.started else None

    def fill(self, depth: int) -> None:
        while len(self.started) < depth and self._draw():
            pass

    def wake(self) -> None:
        """Tell the thread that `items` may have something again."""
        if self._threaded:
            self._woken.put(None)

    def close(self) -> list[T]:
        """Draw no more. Returns the items that were not read, to be cancelled."""
        self._end, self._items = StopIteration(), iter(())
        unread, self.started = list(self.started), deque()
        self._woken.put(None)
        self._arrived.put(None)
        return unread

    def _raise_end(self) -> None:
        try:
            raise self._end or StopIteration
        finally:
            self._end = StopIteration()  # a kept error would keep the reader's frames alive

    def _draw(self) -> bool:
        started = self.started
        try:
            item = next(self._items) if self._end is None else None
        except Exception as error:
            item, self._end = None, self._end or error
        if item is not None:
            started.append(item)
        return item is not None

    def _draw_until_closed(self, context: object) -> None:
        while self._end is None:
            if self._drawn < self._asked + self.depth and self._draw():
                self._drawn += 1
                self._arrived.put(None)
            elif self._end is None:
                self._woken.get()

    def _thread_ended(self, future: Future[Any]) -> None:
        try:
            future.outcome()
        except BaseException as error:
            self._end = self._end or error
        self._arrived.put(None)


def ordered_map(start: Callable[[Any], Future[T]], items: Iterable[Any], depth: int) -> Iterator[T]:
    """The result of `start(item)` for each item, in order, with `depth` started ahead."""
    futures = OrderedDispatcher(map(start, items), depth)
    try:
        for future in futures:
            assert future
            yield future.result()
    finally:
        for future in futures.close():
            future.cancel()


# With cold caches a task costs each end up to 1 ms, which a run this long makes small.
_SECONDS = 0.04
# Longer runs gain little, and their fresh pages slow the first epoch.
_BYTES = 12 << 20
_FEWEST_LARGE_ITEMS, _LARGE_RUN_BYTES = 8, 48 << 20
_GROWTH = 8
# Fresh pages cost many times the copy into them. So while workers are busy, a run that stays in
# this process starts small, and grows by a share of all that has been made: the first share up to
# `_BYTES`, and the second beyond.
_FIRST_BYTES, _FRESH_SHARES = 2 << 20, (1 / 64, 1 / 4096)
_LOOK_SECONDS, _IDLE_SHARE = 0.1, 0.4


class RunSizer:
    """Starts at one item, so that the first comes soon, and grows to a run's worth."""

    def __init__(
        self, max_items: int = 4096, max_bytes: int = _LARGE_RUN_BYTES, local: bool = False
    ) -> None:
        self.size, self._each = 1, 1.0
        self._max_items, self._max_bytes = max(max_items, 1), min(max_bytes, _LARGE_RUN_BYTES)
        self._affordable: float = _FIRST_BYTES if local else _LARGE_RUN_BYTES
        self._since, self._busy = perf_counter(), 0.0

    def record(self, items: int, seconds: float, nbytes: int) -> None:
        if items <= 0:
            return
        # One small item, such as the last batch of a window, says little about the next.
        each = self._each = max(nbytes / items, self._each * 0.8**items, 1)
        self._afford(seconds, nbytes)
        wanted = max(_BYTES / each, _FEWEST_LARGE_ITEMS)
        by_bytes = min(wanted, min(self._max_bytes, self._affordable) / each)
        by_time = _SECONDS * items / max(seconds, 1e-9)
        self.size = max(int(min(by_time, by_bytes, self.size * _GROWTH, self._max_items)), 1)

    def _afford(self, seconds: float, nbytes: int) -> None:
        self._affordable += nbytes * _FRESH_SHARES[self._affordable >= _BYTES]
        self._busy += seconds
        if (elapsed := perf_counter() - self._since) >= _LOOK_SECONDS:
            if self._busy < _IDLE_SHARE * elapsed:  # so fresh pages delay nobody
                self._affordable = min(max(self._affordable, nbytes) * 1.3, _LARGE_RUN_BYTES)
            self._since, self._busy = perf_counter(), 0.0
