"""Work of several tasks, written as a generator that yields each task it must wait for."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any, Generic, TypeVar

from shardloader.execution import Task

T = TypeVar("T")
Steps = Generator[Task[Any], None, T]


class Errand(Generic[T]):
    """Steps that go on whenever they are asked to, without blocking."""

    def __init__(self, steps: Steps[T]) -> None:
        self._steps = steps
        self.awaited: Task[Any] | None = None
        self.done = False
        self.error: Exception | None = None
        self._value: T

    def advance(self) -> bool:
        while not self.done and (self.awaited is None or self.awaited.done):
            try:
                self.awaited = next(self._steps)
            except StopIteration as stop:
                self._value, self.done, self.awaited = stop.value, True, None
            except Exception as error:
                self.error, self.done, self.awaited = error, True, None
        return self.done

    def follow(self) -> Steps[T]:
        """Its result, as a step of other work. Several may follow one errand."""
        while not self.advance():
            assert self.awaited
            yield self.awaited
        return self.result()

    def result(self) -> T:
        while not self.advance():
            assert self.awaited
            self.awaited.wait()
        if self.error:
            raise self.error
        return self._value


def result_of(task: Task[T]) -> Steps[T]:
    yield task
    return task.result()


def in_turn(jobs: Iterable[Steps[T]], limit: int) -> Steps[list[T]]:
    """The results in order, with at most `limit` under way."""
    results: list[T] = []
    started: deque[Errand[T]] = deque()
    for job in jobs:
        started.append(Errand(job))
        started[-1].advance()
        if len(started) >= limit:
            results.append((yield from started.popleft().follow()))
    while started:
        results.append((yield from started.popleft().follow()))
    return results
