"""A task: its future, results that stay for later tasks, and what it may ask while it runs."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Generic, TypeVar, cast

from shardloader.errors import WorkerError, ran_out
from shardloader.execution.pickling import Bytes, dump, known_shared, thaw

T = TypeVar("T")


class Future(Generic[T]):
    """A call of `fn(context, *args)` that an executor has been asked for.

    Once it is done, `pid`, `thread`, `started` and `seconds` say where and when it ran, and
    `nbytes` how much of its result travelled. If its worker crashed or timed out, `crash` and
    `progress` say how and where. Unlike the standard library's, it takes no lock that a Ctrl-C in
    the waiting thread could leave held against the worker.
    """

    def __init__(
        self,
        number: int,
        tier: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        label: str,
        then: Callable[["Future[Any]"], Any] | None,
    ) -> None:
        self.number, self.tier, self.fn, self.args, self.label = number, tier, fn, args, label
        #: Set for a task that runs inline, on the thread that first waits for it.
        self.run_inline: Callable[[Future[T]], None] | None = None
        self.done = self.cancelled = self.inline = False
        self.pid = self.thread = self.nbytes = self.sent_bytes = 0
        self.started = self.seconds = 0.0
        self.cpu_seconds = 0.0  # the part of `seconds` in which it ran on a core
        self.sections: dict[str, float] = {}
        self.crash: str | None = None
        self.progress = (-1, -1)
        self._then = then
        self._value: Any = None
        self._error: BaseException | None = None
        self._unfinished = [None]
        self._latch = threading.Lock()
        self._latch.acquire()

    @classmethod
    def of(cls, value: T) -> "Future[T]":
        """One that is done already."""
        future: Future[T] = cls(0, "", bool, (), "", None)
        future.finish(value, None)
        return future

    def result(self) -> T:
        """Wait for the task, and return what it returned or raise what it raised."""
        if not (self.done or self.run_inline):
            with self._latch:
                pass
        if not self.done and self.run_inline:
            self.run_inline(self)
        return self.outcome()

    def outcome(self) -> T:
        """The same without waiting, for `then`."""
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value

    def defer(self, finish: Callable[["Future[T]"], None]) -> None:
        """Leave the last step of the task to the thread that waits for it."""
        self.run_inline = finish
        self._latch.release()

    def cancel(self) -> None:
        """Nobody wants the result. A task that a worker has begun runs to its end."""
        self.cancelled = True

    def finish(self, value: Any, error: BaseException | None) -> None:
        """Only the first call counts."""
        try:
            self._unfinished.pop()
        except IndexError:
            return
        self._value, self._error, awaited = value, error, self.run_inline is None
        try:
            if self._then and not self.cancelled:
                self._value, self._error = self._then(self), None
        except Exception as raised:
            self._value, self._error = None, raised
        finally:
            self.done, self.args, self._then, self.run_inline = True, (), None, None
            self.fn = bool  # a closure may hold much
            if awaited:
                self._latch.release()


@dataclass(frozen=True)
class Keep(Generic[T]):
    """Returned by a task: the caller gets a `SharedValue` of `value`, and reads only `summary`."""

    value: T
    summary: Any = None


@dataclass(eq=False)
class SharedValue(Generic[T]):
    """A handle to pass to tasks. Each process opens the value once, and forgets it when the
    trainer drops the handle. `store` gives its place in shared memory."""

    number: int
    open: Callable[[], T]
    store: Callable[[], Any] | None = None
    summary: Any = None
    keeps: object = None
    _opened: list[T] = field(default_factory=list)
    _stored: Any = None

    def get(self) -> T:
        if not self._opened:
            self._opened.append(self.open())
        return self._opened[0]

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.store
        self._stored = self._stored or self.store()
        return known_shared, (self.number, self._stored)


@dataclass
class TaskContext:
    #: Only in a worker process: gives bytes of its arena, which travel without another copy.
    empty: Callable[[int], Bytes] | None = None
    sections: dict[str, float] = field(default_factory=dict)
    #: Only in a worker process: the numbers in shared memory by which a crash is traced.
    progress: memoryview | None = None
    #: The classes that the trainer knows by number.
    known: list[type] = field(default_factory=list)
    #: Not empty if the result holds objects that only the thread that reads it may unpickle.
    foreign: list[type] = field(default_factory=list)
    #: Whether an array is all of the bytes that a call of `empty` gave.
    is_placed: Callable[[Any], bool] = lambda array: False

    @property
    def remote(self) -> bool:
        return self.progress is not None


running: ContextVar[TaskContext] = ContextVar("task", default=TaskContext())  # noqa: B039
current_task = running.get


def report_progress(first: int, second: int = -1) -> None:
    """Record how far the task is. If it crashes or times out, this is its `progress`."""
    if (progress := current_task().progress) is not None:
        progress[1], progress[2] = first, second


class section:
    """Count the time in the block under a name, or that of a function, in the task's `sections`.
    Time in a section within it counts only there. Each batch has some, so it is not a generator."""

    def __init__(self, fn: object) -> None:
        self._name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)

    def __enter__(self) -> None:
        self._sections = sections = current_task().sections
        self._start = perf_counter() - sum(sections.values())

    def __exit__(self, *error: object) -> None:
        sections = self._sections
        own = perf_counter() - sum(sections.values()) - self._start
        sections[self._name] = sections.get(self._name, 0.0) + own


class _Frozen:
    def __init__(self, data: bytes, buffers: list[Bytes]) -> None:
        self._parts = data, buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return thaw, self._parts


def freeze(value: T) -> T:
    """A stand-in that arrives as `value` is now, whatever is done to it later in the task."""
    task = current_task()
    if task.empty is None:
        return value
    try:
        data, buffers = dump(value, known=task.known, foreign=task.foreign)
    except Exception as error:
        raise unsendable(error) from error
    copies = [task.empty(len(buffer)) for buffer in buffers]
    for copy, buffer in zip(copies, buffers, strict=True):
        copy[:] = buffer
    return cast(T, _Frozen(data, copies))


def unsendable(error: Exception) -> WorkerError:
    if isinstance(error, WorkerError) or ran_out(error):
        return WorkerError(f"a result cannot leave its worker: {str(error) or 'out of memory'}")
    return WorkerError(
        f"a result cannot be pickled, so it cannot leave its worker: {error}; "
        "return arrays and plain values, or use no workers"
    )
