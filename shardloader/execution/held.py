"""Results that stay in shared memory, for later tasks to use without another copy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardloader.execution.parcels import Stored
from shardloader.execution.pickling import known_held

T = TypeVar("T")


@dataclass(frozen=True)
class Keep(Generic[T]):
    """Returned by a task: the caller gets a `Held` of `value`, and reads only `summary`."""

    value: T
    summary: Any = None


class Held(Generic[T]):
    """A handle to pass to tasks. Each process opens the value once, and forgets it when the
    trainer drops the handle."""

    def __init__(
        self,
        number: int,
        opener: Callable[[], T],
        storer: Callable[[], Stored],
        summary: Any = None,
        keeps: object = None,
    ) -> None:
        self.number, self.summary = number, summary
        self._opener, self._storer, self._keeps = opener, storer, keeps
        self._opened: list[T] = []
        self._stored: Stored | None = None

    def get(self) -> T:
        if not self._opened:
            self._opened.append(self._opener())
        return self._opened[0]

    def __reduce__(self) -> tuple[Any, ...]:
        self._stored = self._stored or self._storer()
        return known_held, (self.number, self._stored)
