"""A stream over Python data."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from shardloader.errors import CheckpointError, ConfigError
from shardloader.pipes import cursor
from shardloader.pipes.blame import pull
from shardloader.pipes.kinds import IterPipe, as_iter
from shardloader.pipes.packing import unsaveable
from shardloader.pipes.pipe import Pipe, function_name
from shardloader.pipes.spec import stand_in

T = TypeVar("T")
SLICEABLE = (list, tuple, range, str, bytes, np.ndarray)


def iterable(data: Iterable[T] | Callable[[], Iterable[T]]) -> IterPipe[T]:
    """A pipe over anything iterable, or over what a function returns anew for each pass."""
    if isinstance(data, Pipe) or isinstance(getattr(data, "pipe", None), Pipe):
        return as_iter(data)
    return Source(data)


def spans(length: int, count: int, multiple: int) -> list[slice]:
    """At most `count` even slices of `length` elements, cut at multiples of `multiple`."""
    step = max(1, -(-length // (count * multiple))) * multiple
    return [slice(start, start + step) for start in range(0, max(length, 1), step)]


def skip(items: Iterator[Any], count: int, pipe: Pipe) -> None:
    """Read up to a saved position."""
    for found in range(count):
        try:
            pull(items)  # an error among these has been raised once already
        except StopIteration:
            raise CheckpointError(
                f"{pipe!r} has {found} elements, but the state was saved after {count}; "
                "its data must be the same each time it is read"
            ) from None


class Source(IterPipe[T]):
    def __init__(self, data: Any) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__") or callable(data)):
            raise ConfigError(f"expected an iterable or a function that gives one, got {data!r}")
        # A set's order differs from process to process.
        self.data: Any = tuple(data) if isinstance(data, Set) else data

    def inputs(self) -> Sequence[Pipe]:
        return ()

    def extra_repr(self) -> str:
        return repr(self.data) if isinstance(self.data, range) else function_name(self.data)

    def __len__(self) -> int:
        return len(self.data) if hasattr(type(self.data), "__len__") else super().__len__()

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[T]]:
        if not isinstance(self.data, SLICEABLE):
            return [self]
        return [Source(self.data[span]) for span in spans(len(self.data), count, multiple)]

    class Cursor(cursor.Cursor[Any]):
        pipe: "Source[Any]"

        def start(self) -> None:
            self.items: Iterator[Any] | None = None

        def next(self) -> Any:
            if self.items is None:
                self.items = self._read()
            return next(self.items)

        def _read(self) -> Iterator[Any]:
            data = self.pipe.data
            probing = self._scope.probe is not None
            if isinstance(data, Iterator):
                once = self.pipe._cache.setdefault("once", _ReadOnce(data))
                items = once.peek() if probing else once.read()
            elif hasattr(data, "for_epoch"):  # iterating a sampler would move it to its next pass
                items = iter(data.for_epoch(self.epoch, 0))
            else:
                is_data = isinstance(data, Iterable) or hasattr(data, "__getitem__")
                items = iter(data() if isinstance(data, type) or not is_data else data)
                if hasattr(items, "close"):
                    self.on_close(items.close)
            return map(stand_in, items) if probing else items

        def get_state(self) -> dict[str, Any]:
            if isinstance(self.pipe.data, Iterator):
                kind = type(self.pipe.data).__name__
                raise unsaveable(self.pipe, "data", f"a live {kind} can be read only once")
            if hasattr(self.items, "state_dict") and hasattr(self.items, "load_state_dict"):
                return {"iterator": self.items.state_dict()}  # type: ignore[union-attr]
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            data, done = self.pipe.data, self.delivered
            if isinstance(data, SLICEABLE) and done <= len(data):
                self.items = iter(data[done:])
            elif "iterator" in state:
                self.items = self._read()
                self.items.load_state_dict(state["iterator"])  # type: ignore[attr-defined]
            elif done:
                self.items = self._read()
                skip(self.items, done, self.pipe)


class _ReadOnce:
    """A live iterator, and the elements that inference took from it ahead of the reader."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items
        self.peeked: deque[Any] = deque()
        self.taken = False

    def peek(self) -> Iterator[Any]:
        yield from list(self.peeked)
        for item in self.items:
            self.peeked.append(item)
            yield item

    def read(self) -> Iterator[Any]:
        if self.taken:
            raise ConfigError(
                f"a live {type(self.items).__name__} can be read only once; "
                "give pipes.iterable a function that makes it, and each pass gets its own"
            )
        self.taken = True
        return self

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.peeked.popleft() if self.peeked else next(self.items)
