"""A stream over Python data."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import EllipsisType
from typing import Any, TypeVar

import numpy as np

from shardloader.errors import CheckpointError, ConfigError
from shardloader.execution.epochs import division_of, epoch_taker, knows_of_parts, tell_pass
from shardloader.legacy.pipes import Revised, upgraded_source
from shardloader.ordering import derive_seed
from shardloader.pipes import cursor
from shardloader.pipes.cloudpickled import unsaveable
from shardloader.pipes.errors import deliver, pull
from shardloader.pipes.kinds import IterPipe, as_iter
from shardloader.pipes.pipe import Pipe, function_name
from shardloader.pipes.spec import stand_in
from shardloader.pipes.stages.sources import replay
from shardloader.samplers.foreign import lacks_seed, lending_seed

T = TypeVar("T")
SLICEABLE = (list, tuple, range, str, bytes, np.ndarray)
# Elements whose checksum a state holds, to tell that a pass which is read again is the same.
_CHECKED = 16


def iterable(
    data: Iterable[T] | Callable[[], Iterable[T]], *, ranks: EllipsisType | None = ...
) -> IterPipe[T]:
    """Make a pipe of anything that can be iterated. It may be endless.

    A running generator can be read only once and cannot be saved, so pass its function instead.

    Args:
        data: An iterable, or a function that returns a new one for each pass. A set is read in
            sorted order.
        ranks: None says that each process is to read all of `data`, as when it has its own. A job
            of several processes must pass that, or divide the pipe with `shard`.

    Returns:
        An `IterPipe` of its elements.

    Raises:
        ConfigError: `data` is neither iterable nor callable, or `ranks` is not None.

    Example:
        >>> def lines():
        ...     yield from ["first", "second"]
        >>> list(pipes.iterable(lines).map(len))
        [5, 6]
    """
    if ranks is not None and ranks is not ...:
        raise ConfigError(f"ranks must be None, not {ranks!r}; divide the pipe with shard()")
    if isinstance(data, Pipe) or isinstance(getattr(data, "pipe", None), Pipe):
        return as_iter(data)
    source: Source[T] = Source(data)
    # Copies that go to workers are not marked, though those may inherit a launcher's variables.
    source._cache["undivided"] = ranks is ... and not knows_of_parts(data)
    return source


def spans(length: int, count: int, multiple: int) -> list[slice]:
    """At most `count` even slices of `length` elements, cut at multiples of `multiple`."""
    step = max(1, -(-length // (count * multiple))) * multiple
    return [slice(start, start + step) for start in range(0, max(length, 1), step)]


def in_fixed_order(data: Any) -> Any:
    """`data`, with a set sorted, since its own order differs from process to process."""
    if not isinstance(data, (set, frozenset)):
        return data
    by_text = sorted(data, key=repr)
    try:
        return tuple(sorted(by_text))
    except TypeError:
        return tuple(by_text)


def differs_by_epoch(data: Any) -> bool:
    """Whether a dataset or a sampler may give another order in each pass."""
    shuffles = getattr(data, "shuffle", True)
    return bool(shuffles) and (hasattr(data, "for_epoch") or epoch_taker(data) is not None)


class Source(Revised, IterPipe[T]):
    _is_source = True

    def __init__(self, data: Any) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__") or callable(data)):
            raise ConfigError(f"expected an iterable or a function that gives one, got {data!r}")
        if isinstance(data, type):
            _check_class(data)
        self.data: Any = in_fixed_order(data)
        self.current = True

    def extra_repr(self) -> str:
        return repr(self.data) if isinstance(self.data, range) else function_name(self.data)

    def __len__(self) -> int:
        return len(self.data) if hasattr(type(self.data), "__len__") else super().__len__()

    def split(self, count: int, epoch: int = 0, multiple: int = 1) -> Sequence[IterPipe[T]]:
        if not isinstance(self.data, SLICEABLE):
            return [self]
        cuts = enumerate(spans(len(self.data), count, multiple))
        return [self._with(data=self.data[cut], _split=(*self._split, n)) for n, cut in cuts]

    @property
    def _shuffles(self) -> bool:  # type: ignore[override]
        return differs_by_epoch(self.data) or lacks_seed(self.data)

    def _division(self) -> tuple[int, int]:
        return division_of(self.data)

    class Cursor(cursor.Cursor[Any]):
        pipe: "Source[Any]"

        def start(self) -> None:
            self.items: Iterator[Any] | None = None
            self.failed: list[int] = []
            self.drawn: dict[str, Any] = {}  # the generators that the first element drew from
            self.checksum = 0
            self.told: int | None = None  # the epoch that the data is given for this pass
            self.resumed = False
            self.to_check = 0 if isinstance(self.pipe.data, SLICEABLE) else _CHECKED

        def _failed(self, error: Exception) -> None:
            self.failed.append(self._delivered)
            super()._failed(error)

        def next(self) -> Any:
            if self.to_check:
                return self._checked()
            if self.items is None:
                self.items = self._read()
            return next(self.items)

        def _checked(self) -> Any:
            if self.items is None:
                before = replay.generator_states()
                with cursor.adopting(self):  # a generator may loop over a pipe
                    self.items = self._read()
                    item = next(self.items)
                after = replay.generator_states()
                self.drawn = {name: old for name, old in before.items() if old != after[name]}
            else:
                item = next(self.items)
            return self._check(item)

        def _check(self, item: Any) -> Any:
            if self.to_check:
                self.checksum = replay.checksum(item, self.checksum)
                # Later draws would take turns with the trainer's, so any element may differ.
                self.to_check -= not self.drawn
            return item

        def _read(self) -> Iterator[Any]:
            data = self.pipe.data
            probing = self._scope.probe is not None
            if isinstance(data, Iterator):
                once = self.pipe._cache.setdefault("once", _ReadOnce(data))
                items = once.peek() if probing else once.read()
            elif hasattr(data, "for_epoch"):  # iterating a sampler would move it to its next pass
                items = iter(data.for_epoch(self.epoch, 0))
            else:
                if self.pipe.current and not (probing or self.resumed):
                    self._tell_epoch()
                data = stand_in(data) if probing and _has_state(data) else data
                is_data = isinstance(data, Iterable) or hasattr(data, "__getitem__")
                data = data() if isinstance(data, type) or not is_data else data
                items = self._iterate(data)
                if hasattr(items, "close"):
                    self.on_close(items.close)
            return map(stand_in, items) if probing else items

        def _iterate(self, data: Iterable[Any]) -> Iterator[Any]:
            shared = self._scope.sharded and self.pipe.current and not _has_state(data)
            if not (shared and lacks_seed(data)):
                return iter(data)
            with lending_seed(data, derive_seed(self.epoch)):
                first = pull(items := iter(data))
            return chain(map(deliver, [first]), items)

        def _tell_epoch(self) -> None:
            if (taker := epoch_taker(self.pipe.data)) is not None:
                self.told = tell_pass(taker, self.epoch, self.pipe._cache, self.told)

        def get_state(self) -> dict[str, Any]:
            data = self.pipe.data
            if isinstance(data, Iterator):
                kind = type(data).__name__
                raise unsaveable(self.pipe, "data", f"a live {kind} can be read only once")
            owners = {"dataset": data, "iterator": self.items}
            if own := {name: one.state_dict() for name, one in owners.items() if _has_state(one)}:
                return {**own, "told": self.told}
            state = {"failed": self.failed, "drawn": self.drawn, "checksum": self.checksum}
            generators = replay.generators_checksum(self.drawn)
            return {**state, "told": self.told, "generators": generators}

        def set_state(self, state: dict[str, Any]) -> None:
            data, done, state = self.pipe.data, self.delivered, upgraded_source(state)
            self.told = state["told"]
            if "dataset" in state:
                if self.told is not None:  # first, since `set_epoch` may move the data to its start
                    self._tell_epoch()
                data.load_state_dict(state["dataset"])
                self.resumed = self.told is not None
            if isinstance(data, SLICEABLE) and done <= len(data):
                self.items = iter(data[done:])
            elif "iterator" in state:
                self.items = self._read()
                self.items.load_state_dict(state["iterator"])  # type: ignore[attr-defined]
            elif done and "dataset" not in state:
                self._read_again(state)

        def _read_again(self, state: dict[str, Any]) -> None:
            self.failed, self.drawn = state["failed"], state["drawn"]
            with replay.drawing_again(self.drawn, state["generators"]), cursor.adopting(self):
                items = self._read()
                self.items = replay.skip(items, self.delivered, self.failed, self.pipe, self._check)
            if state["checksum"] not in (None, self.checksum):
                raise CheckpointError(
                    f"{self.pipe!r} gave other elements than before the state was saved, so going "
                    "on would lose and repeat some; make it give the same each time, as from a "
                    "generator that it seeds anew, or give it state_dict() and load_state_dict()"
                )


def _check_class(kind: type) -> None:
    try:
        with suppress(ValueError):  # a built-in class may show no signature
            inspect.signature(kind).bind()
    except TypeError as error:
        name = kind.__name__
        raise ConfigError(f"pass {name}(...), and not the class, which is {error}") from None


def _has_state(value: Any) -> bool:
    """Whether it can save its own position, and go back to exactly that."""
    # Our samplers are read without moving. Hugging Face's datasets would lose their shuffle buffer,
    # and begin every later pass at the loaded position.
    if hasattr(value, "for_epoch") or type(value).__module__.startswith("datasets."):
        return False
    methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return methods and not isinstance(value, type)


class _ReadOnce:
    """A live iterator, and the elements that inference took from it ahead of the reader."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items
        self.peeked: deque[Any] = deque()
        self.taken = False
        self._lock = threading.Lock()  # the reader may be a prefetch thread

    def peek(self) -> Iterator[Any]:
        yield from map(deliver, self.peeked.copy())
        while True:
            with self._lock:
                try:
                    item = pull(self.items)  # an error is kept too, or the reader would miss it
                except StopIteration:
                    return
                self.peeked.append(item)
            yield deliver(item)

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
        with self._lock:
            return deliver(self.peeked.popleft()) if self.peeked else next(self.items)
