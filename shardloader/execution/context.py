"""What a running task may ask of its surroundings, be they a worker process or this one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar, cast

from shardloader.errors import WorkerError, ran_out
from shardloader.execution.pickling import Bytes, dump, thaw

T = TypeVar("T")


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

    @property
    def remote(self) -> bool:
        return self.progress is not None


running: ContextVar[TaskContext] = ContextVar("task", default=TaskContext())  # noqa: B039
current_task = running.get


def report_progress(first: int, second: int = -1) -> None:
    """Record how far the task is. If it crashes or times out, this is its `progress`."""
    if (progress := current_task().progress) is not None:
        progress[1], progress[2] = first, second


@contextmanager
def section(fn: object) -> Iterator[None]:
    """Count the time in the block under a name, or that of a function, in the task's `sections`.
    Time in a section within it counts only there."""
    sections = current_task().sections
    start = perf_counter() - sum(sections.values())
    try:
        yield
    finally:
        name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
        own = perf_counter() - sum(sections.values()) - start
        sections[name] = sections.get(name, 0.0) + own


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
