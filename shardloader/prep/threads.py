"""A thread pool and progress bars. Arrow, NumPy and the tokenizers release the GIL."""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

from tqdm import tqdm

from shardloader.arguments import MOST_WORKERS, whole_number
from shardloader.memory.host import available_cores

T = TypeVar("T")


class Threads:
    """A `ThreadPoolExecutor` whose `map` reads only a few items ahead, which bounds the memory."""

    def __init__(self, count: int | None = None) -> None:
        self._count = whole_number(count or available_cores(), "workers", most=MOST_WORKERS)
        self._pool = ThreadPoolExecutor(self._count, "shardloader-prep")

    def map(self, fn: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """The results in order. Of several errors, the one for the earliest item is raised."""
        futures = self._submit(fn, items)
        pending = deque(islice(futures, 2 * self._count))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()

    def run(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        return self.map(operator.call, calls)

    def start(self, call: Callable[[], T]) -> Future[T]:
        return self._pool.submit(copy_context().run, call)

    def _submit(self, fn: Callable[[Any], T], items: Iterable[Any]) -> Iterator[Future[T]]:
        try:
            for item in items:
                yield self.start(partial(fn, item))
        except Exception as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            yield failed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)


def map_with_progress(
    label: str,
    fn: Callable[[Any], T],
    items: Sequence[Any],
    unit: str = "shards",
    count: int | None = None,
) -> list[T]:
    """`fn` of each item, on `count` threads. Of many items, a task takes several."""
    step = min(len(items) // 128 + 1, 256)
    results: list[T] = []
    groups = (items[at : at + step] for at in range(0, len(items), step))
    with Threads(count) as threads, progress_bar(label, len(items), f" {unit}", None) as bar:
        for done in threads.map(lambda group: list(map(fn, group)), groups):
            results += done
            bar.update(len(done))
    return results


def progress_bar(label: str, total: int, unit: str, show: bool | None) -> Any:
    """A bar on stderr. `show=None` means on a terminal only; a log gets a line now and then."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        leave=False,
        disable=not (terminal if show is None else show),
        delay=0 if terminal else 2,
        mininterval=0.1 if terminal else 2,
    )
