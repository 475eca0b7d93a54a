"""The device that is measured on, and the loop that times every way of feeding it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import perf_counter

import torch

from benchmarks.settings import scaled
from benchmarks.timing import interleaved

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

#: Starts a loader, gives its batches without end, and stops it. Only one runs at a time.
Feed = Callable[[], AbstractContextManager[Iterator[dict]]]


def sized(gpu, cpu, quick):
    """The size for this run."""
    return scaled(gpu if ON_GPU else cpu, quick)


def wait_for_torch(batch: dict) -> None:
    """Waits for every stream, so also for the copies of a loader that has its own."""
    if ON_GPU:
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Loop:
    field: str
    """The field whose rows are counted."""
    turn: int
    """Batches between two looks at the clock. Workers finish at about the same time, so this is
    a task of each."""
    seconds: float = sized(1.5, 0.6, 0.01)
    step: Callable[[dict], None] | None = None
    wait: Callable[[dict], object] = wait_for_torch
    """Given the last batch, returns once the device has done all that was asked of it."""

    def rate(self, feed: Feed) -> float:
        """Rows a second, after a warm-up that starts the workers and fills the memory pools."""
        with feed() as batches:
            self._run(batches, 0)
            self._run(batches, self.seconds / 2)
            start = perf_counter()
            rows = self._run(batches, self.seconds)
            return rows / (perf_counter() - start)

    def rates(self, feeds: Mapping[str, Feed]) -> dict[str, list[float]]:
        return interleaved({name: partial(self.rate, feed) for name, feed in feeds.items()})

    def fastest(self, feeds: Mapping[str, Feed]) -> Feed:
        short = replace(self, seconds=self.seconds / 2)
        return max(feeds.values(), key=short.rate)

    def _run(self, batches: Iterator[dict], seconds: float) -> int:
        field, step, rows, deadline = self.field, self.step, 0, perf_counter() + seconds
        while not rows or perf_counter() < deadline:
            for batch in islice(batches, self.turn):
                if step:
                    step(batch)
                rows += batch[field].shape[0]  # `len` of a tensor runs Python code.
        self.wait(batch)
        return rows
