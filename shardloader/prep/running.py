"""Threads and progress bars. Arrow, NumPy and the tokenizers release the GIL, so threads scale."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self, TypeVar

from tqdm import tqdm

from shardloader.errors import ConfigError
from shardloader.execution import ThreadExecutor, ordered_map
from shardloader.memory import available_cores

T = TypeVar("T")
_TIER = "prep"


class Threads:
    def __init__(self, count: int | None = None) -> None:
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise ConfigError(f"--workers must be a whole number of 1 or more, not {count!r}")
        self._count = count or available_cores()
        self._executor = ThreadExecutor(None, {_TIER: self._count})

    def map(self, fn: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        """Results in order. Items are taken only a little ahead, which bounds the memory."""
        start = partial(self._executor.submit, _TIER, lambda _, item: fn(item))
        return ordered_map(start, items, 2 * self._count)

    def run(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        return self.map(operator.call, calls)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.close(None)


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
