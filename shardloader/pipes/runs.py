"""A function applied to runs of elements, in processes or threads, with results in order."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

from shardloader.errors import ConfigError
from shardloader.execution import (
    Crew,
    RunSizer,
    call_seeded,
    can_start_workers,
    freeze,
    generators_kept,
)
from shardloader.execution.folding import fold
from shardloader.memory import available_cores
from shardloader.pipes.cursor import Work
from shardloader.pipes.errors import Raised, stray_stop
from shardloader.pipes.scaling import Autoscaler
from shardloader.samplers.arguments import whole_number
from shardloader.samplers.randomness import derive_seed

_TIER = "map"
_MOST_ITEMS = 1024  # in one run; elements in flight are part of a checkpoint, so keep them few
_MOST_THREADS = 32  # threads mostly wait, so cores do not bound them

#: Waits for a run, and gives its results, the seconds they took, and the bytes that travelled.
Outcome = Callable[[], tuple[list[Any], float, int]]


@dataclass(frozen=True)
class Parallelism:
    workers: int | Literal["auto"]
    threads: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.workers != "auto":
            whole_number(self.workers, 'the number of workers, unless it is "auto",', 0)
        if self.timeout is None:
            return
        if not self.in_processes:
            raise ConfigError("timeout needs worker processes, since only those can be stopped")
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise ConfigError(f"timeout must be a positive number of seconds: {self.timeout!r}")

    @property
    def in_threads(self) -> bool:
        return bool(self.workers and self.threads)

    @property
    def in_processes(self) -> bool:
        return bool(self.workers and not self.threads)

    def words(self) -> list[str]:
        return [f"workers={self.workers!r}"] * bool(self.workers) + ["threads"] * self.in_threads


@dataclass(frozen=True)
class Job:
    fn: Callable[[Any], Any]
    seed: int | None  # of the global generators, together with each element's position


def apply(job: Job, entries: list[tuple[int, Any]]) -> list[Any]:
    """The result or the error of each (position, element). This is what a worker runs."""
    results = []
    for position, item in entries:
        try:
            if job.seed is None:
                result = job.fn(item)
            else:
                result = call_seeded(derive_seed(job.seed, position), job.fn, item)
            results.append(freeze(result))
        except Exception as error:
            fold(error)
            results.append(Raised(stray_stop(error) if isinstance(error, StopIteration) else error))
    return results


def _apply_here(job: Job, entries: list[tuple[int, Any]]) -> tuple[list[Any], float, int]:
    began = perf_counter()
    if job.seed is None:
        results = apply(job, entries)
    else:
        with generators_kept():
            results = apply(job, entries)
    return results, perf_counter() - began, 0


class Runs:
    """Runs in flight. An element that is a `Raised` keeps its place and is its own result."""

    def __init__(self, job: Job, how: Parallelism, lock_memory: bool = False) -> None:
        self._job = job
        self._flying: deque[tuple[int, list[Any], Outcome]] = deque()
        self._sizer = RunSizer(_MOST_ITEMS)
        self._seconds, self._nbytes = 0.0, 0
        self._scaler: Autoscaler | None = None
        self._crew: Crew | None = None
        self._threads: ThreadPoolExecutor | None = None
        if how.workers == "auto":
            most = _MOST_THREADS if how.threads else max(2, available_cores())
            self._scaler = Autoscaler(most)
            self.workers = self._scaler.workers
        else:
            self.workers = most = how.workers
        if how.in_threads:
            self._threads = ThreadPoolExecutor(most, thread_name_prefix="shardloader-map")
        elif how.in_processes and (can_start_workers() or not self._scaler):
            self._crew = Crew(job, {_TIER: self.workers}, how.timeout, lock_memory)
        else:
            self.workers, self._scaler = 0, None

    def __len__(self) -> int:
        return len(self._flying)

    @property
    def size(self) -> int:
        """How many elements the next run should have."""
        return self._sizer.size if self.workers else 1

    @property
    def depth(self) -> int:
        """How many runs should be in flight: one at work and one waiting, for each worker."""
        if self._threads and self._scaler:
            return self.workers  # the pool grows with what is in flight
        return 2 * self.workers

    def submit(self, first: int, items: list[Any]) -> None:
        self._flying.append((first, items, self._start(first, items)))

    def take(self) -> list[Any]:
        """Wait for the oldest run, and give one result or `Raised` for each of its elements."""
        began = perf_counter()
        first, items, outcome = self._flying[0]
        busy_before = self._seconds
        results = self._collect(first, items, outcome)
        self._flying.popleft()
        if self._scaler:
            now = perf_counter()
            self.workers = self._scaler.record(now, now - began, self._seconds - busy_before)
            if self._crew:
                self._crew.resize(_TIER, self.workers)
        return results

    def inputs(self) -> list[Any]:
        return [item for _, items, _ in self._flying for item in items]

    def work(self) -> Work:
        restarts = self._crew.restarts if self._crew else 0
        return Work(self.workers, self._seconds, self._nbytes, restarts)

    def close(self) -> None:
        self._flying.clear()
        if self._crew:
            self._crew.close()
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _start(self, first: int, items: list[Any]) -> Outcome:
        entries = [entry for entry in enumerate(items, first) if type(entry[1]) is not Raised]
        if self._threads:
            return self._threads.submit(_apply_here, self._job, entries).result
        if (crew := self._crew) is None:
            job = self._job
            return lambda: _apply_here(job, entries)
        try:
            task = crew.submit(_TIER, apply, entries, label=f"element {first}")
        except Exception as error:  # an element cannot be pickled: it fails at its own place
            return _failing(error)
        sent = task.call.nbytes if task.call else 0

        def outcome() -> tuple[list[Any], float, int]:
            crew.poll()
            return task.result(), task.seconds, task.nbytes + sent

        return outcome

    def _collect(self, first: int, items: list[Any], outcome: Outcome) -> list[Any]:
        try:
            results, seconds, nbytes = outcome()
        except Exception as error:
            if len(items) == 1:
                return [Raised(error)]
            # A crash or a timeout fails a whole run. One by one, only the culprit fails.
            singles = [(at, [item]) for at, item in enumerate(items, first)]
            return [self._collect(*single, self._start(*single))[0] for single in singles]
        self._sizer.record(len(results), seconds, nbytes)
        self._seconds += seconds
        self._nbytes += nbytes
        made = iter(results)
        return [item if type(item) is Raised else next(made) for item in items]


def _failing(error: Exception) -> Outcome:
    def outcome() -> Any:
        raise error

    return outcome
