"""A task: one call, made in a worker or in this process."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from shardloader.execution.parcels import Parcel

T = TypeVar("T")


class Task(Generic[T]):
    """After it is done: `pid`, `started` and `seconds` say where and when it ran, and `nbytes` how
    large its result was. If it crashed or timed out, `accident` and `marks` say how and where."""

    def __init__(
        self,
        number: int,
        tier: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        label: str,
        wait: Callable[["Task[T]"], None],
    ) -> None:
        self.number, self.tier, self.fn, self.args, self.label = number, tier, fn, args, label
        self.call: Parcel | None = None
        self.done = self.cancelled = False
        self.pid = self.nbytes = 0
        self.started = self.seconds = 0.0
        self.sections: dict[str, float] = {}
        self.deaths: list[str] = []
        self.accident: str | None = None
        self.marks = (-1, -1)
        self._wait = wait
        self._value: Any = None
        self._error: BaseException | None = None

    def wait(self) -> None:
        if not self.done:
            self._wait(self)

    def result(self) -> T:
        """Wait for the task, and return what it returned or raise what it raised."""
        self.wait()
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value

    def cancel(self) -> None:
        """Nobody wants the result. A task that a worker has still runs, but is never run again."""
        self.cancelled = True
        self._value = None

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value, self._error = (None if self.cancelled else value), error
        self.done, self.args = True, ()
