"""A case of the topic `gaps`: our call beside a user's own code, checked and timed."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np

from benchmarks.settings import scaled
from benchmarks.timing import interleaved

_SECONDS = scaled(0.15, 0)
#: What each loop goes over: a loader or a pipe, or a function that returns an iterable.
Side = Iterable | Callable[[], Iterable]


@dataclass(frozen=True)
class Case:
    """Decorates a function that returns our side and theirs. A loop should take under 0.2 s."""

    title: str
    beside: str
    read: Callable[[Iterable], Iterable] = iter
    """Turns what a side gives into batches that can be compared. It is not timed."""
    fresh: bool = False
    """Each loop starts from nothing, so none is run to warm up."""
    repeats: bool = False
    """A side may give a row more than once. The rows that it gives are counted."""

    def __call__(self, make_sides: Callable[[], tuple[Side, Side]]):
        make_sides.case = self
        return make_sides

    def ratios(self, sides: tuple[Side, Side]) -> list[float]:
        """Our rows a second over theirs, in each round."""
        with ExitStack() as stack:
            for side in sides:
                if isinstance(side, AbstractContextManager):
                    stack.enter_context(side)
            loops = [side if callable(side) else side.__iter__ for side in sides]
            ours, theirs = (row_hashes(self.read(loop())) for loop in loops)
            order = np.unique if self.repeats else np.sort
            if not len(ours) or not np.array_equal(order(ours), order(theirs)):
                raise ValueError(f"our {len(ours):,} rows differ from their {len(theirs):,}")
            times = interleaved({n: partial(self._seconds, loop) for n, loop in enumerate(loops)})
        return (np.divide(times[1], times[0]) * len(ours) / len(theirs)).tolist()

    def _seconds(self, loop: Callable[[], Iterable]) -> float:
        if not self.fresh:
            deque(loop(), 0)  # uses up what was made ahead during the other side's turn
        start, loops = perf_counter(), 0
        while not loops or perf_counter() - start < _SECONDS:
            deque(loop(), 0)
            loops += 1
        return (perf_counter() - start) / loops


def row_hashes(batches: Iterable) -> np.ndarray:
    """A number for each row, from its values in all fields. Zeros at a field's end do not count."""
    return np.concatenate([sum(map(_hashes, _fields(batch))) for batch in batches])


def _fields(batch) -> Iterator[tuple[str, object]]:
    if isinstance(batch, Mapping):
        return iter(batch.items())
    parts = batch if isinstance(batch, tuple | list) else [batch]
    return ((str(number), part) for number, part in enumerate(parts))


def _hashes(field: tuple[str, object]) -> np.ndarray:
    name, values = field
    if isinstance(values, list) and isinstance(values[0], str | bytes):
        values = list(map(hash, values))
    values = np.asarray(values).astype(np.float64).reshape(len(values), -1).view(np.uint64)
    places = np.arange(values.shape[1], dtype=np.uint64) + zlib.crc32(name.encode())
    mixed = (values ^ values >> 32) * (places * 0x9E3779B97F4A7C16 + 1)
    return (mixed ^ mixed >> 29).sum(axis=1)
