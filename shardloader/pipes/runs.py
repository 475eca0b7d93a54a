"""A function applied to runs of elements, in processes or threads, with results in order."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, NamedTuple

from shardloader.arguments import whole_number
from shardloader.errors import ConfigError
from shardloader.execution.dispatch import OrderedDispatcher, RunSizer
from shardloader.execution.executor import Executor, InlineExecutor, ThreadExecutor, closed_error
from shardloader.execution.generators import call_seeded, generators_kept, holding, made_generators
from shardloader.execution.held import held_by
from shardloader.execution.processes.executor import ProcessExecutor, can_start_workers
from shardloader.execution.task import Future, freeze
from shardloader.execution.tracebacks import fold
from shardloader.memory.host import available_cores
from shardloader.ordering import derive_seed, kept_apart
from shardloader.pipes.cursor import Work
from shardloader.pipes.errors import BufferFullError, Raised, stray_stop
from shardloader.pipes.spec import stand_in

_TIER = "map"
_MOST_ITEMS = 1024  # in one run; elements in flight are part of a checkpoint, so keep them few
_MOST_THREADS = 32  # threads mostly wait, so cores do not bound them

_GATHER_SECONDS = 0.02  # a slow input sends short runs rather than keep workers and reader waiting
_INTERVAL = 0.25  # seconds between decisions: many runs, and about one worker's start
_WAITING_MUCH, _WAITING_LITTLE = 0.1, 0.02  # shares of the reader's time
_BUSY = 0.5  # share of a worker's time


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


@dataclass(frozen=True)
class ElementFunction:
    fn: Callable[[Any], Any]
    seed: int | None  # of the global generators, together with each element's position
    #: As in `legacy.pipes.Revised`. If so, the seed is `kept_apart`, and also sets the generators
    #: that `fn` holds.
    current: bool = True


def apply(function: ElementFunction, entries: list[tuple[int, Any]]) -> list[Any]:
    """The result or the error of each (position, element). This is what a worker runs."""
    results = []
    seeded = function.seed is not None
    held = held_by(function, fn=function.fn) if seeded and function.current else None
    with holding(held), generators_kept() if seeded else nullcontext():
        for position, item in entries:
            try:
                if function.seed is None:
                    result = function.fn(item)
                else:
                    seed = kept_apart(derive_seed(function.seed, position), function.current)
                    spare = stand_in(item) if held and not held.settled else None
                    result = call_seeded(seed, function.fn, item)
                    if made_generators():
                        result = call_seeded(seed, function.fn, spare)
                results.append(freeze(result))
            except Exception as error:
                fold(error)
                raised = stray_stop(error) if isinstance(error, StopIteration) else error
                results.append(Raised(raised))
    return results


class _SubmittedRun(NamedTuple):
    first: int
    items: list[Any]
    future: Future[list[Any]] | Exception  # the error of elements that could not be sent


class ParallelMap:
    """Maps what `pull` gives, from position `first` on, a run at a time and ahead of the reader.
    An element that is a `Raised` keeps its place and is its own result."""

    def __init__(
        self,
        function: ElementFunction,
        how: Parallelism,
        pull: Callable[[], Any],
        first: int,
        lock_memory: bool = False,
        most_items: int = _MOST_ITEMS,
    ) -> None:
        self._pull, self._sent, self._threads = pull, first, how.in_threads
        self._sizer = RunSizer(most_items)
        self._seconds, self._nbytes = 0.0, 0
        self._scaler: Autoscaler | None = None
        self._stopped: Exception | None = None  # why `pull` last gave nothing
        if how.workers != "auto":
            self.workers = how.workers
        elif how.threads or can_start_workers():
            self._scaler = Autoscaler(_MOST_THREADS if how.threads else max(2, available_cores()))
            self.workers = self._scaler.workers
        else:
            self.workers = 0
        self.executor: Executor = InlineExecutor(function)
        if self._threads:
            self.executor = ThreadExecutor(function, {_TIER: self.workers})
        elif self.workers:
            self.executor = ProcessExecutor(
                function, {_TIER: self.workers}, timeout=how.timeout, lock_memory=lock_memory
            )
        self._runs = OrderedDispatcher(iter(self._next_run, self), self._depth)

    @property
    def _depth(self) -> int:
        """How many runs are in flight: two for each worker. A thread pool never shrinks, so with
        `workers="auto"` it gets one run a worker, which limits the threads that are busy."""
        return self.workers if self._threads and self._scaler else 2 * self.workers

    def take(self, results: deque[Any]) -> None:
        """Wait for the oldest run, and add one result or `Raised` for each of its elements."""
        if self._runs.first() is None:
            stopped, self._stopped = self._stopped, None
            raise stopped or StopIteration
        self._take(results)

    def fill(self) -> None:
        self._runs.fill(self._depth)

    @property
    def in_flight(self) -> int:
        return len(self._runs.started)

    def take_all(self, results: deque[Any]) -> None:
        while self._runs.started:
            self._take(results)

    def inputs(self) -> list[Any]:
        return [item for run in self._runs.started for item in run.items]

    def work(self) -> Work | None:
        done = Work(self.workers, self._seconds, self._nbytes, self.executor.restarts)
        return done if self.workers else None

    def close(self) -> None:
        self._runs.close()
        self.executor.close()

    def _next_run(self) -> _SubmittedRun | None:
        items: list[Any] = []
        size, deadline = self._sizer.size if self.workers else 1, perf_counter() + _GATHER_SECONDS
        try:
            while not items or (len(items) < size and perf_counter() < deadline):
                items.append(self._pull())
        except (StopIteration, BufferFullError) as stopped:  # only the reading ahead has to wait
            self._stopped = stopped.with_traceback(None)
        self._sent += len(items)
        return self._start(self._sent - len(items), items) if items else None

    def _start(self, first: int, items: list[Any]) -> _SubmittedRun:
        entries = [entry for entry in enumerate(items, first) if type(entry[1]) is not Raised]
        try:
            future = self.executor.submit(_TIER, apply, entries, label=f"element {first}")
        except Exception as error:  # an element cannot be pickled: it fails at its own place
            return _SubmittedRun(first, items, error)
        return _SubmittedRun(first, items, future)

    def _take(self, results: deque[Any]) -> None:
        began, busy_before = perf_counter(), self._seconds
        results.extend(self._collect(self._runs.started[0]))
        self._runs.started.popleft()
        if self._scaler:
            now = perf_counter()
            self.workers = self._scaler.record(now, now - began, self._seconds - busy_before)
            self.executor.resize(_TIER, self.workers)
            self._runs.depth = self._depth

    def _collect(self, run: _SubmittedRun) -> list[Any]:
        first, items, future = run
        try:
            if isinstance(future, Exception):
                raise future
            if self.executor.closed and not future.done:  # this is a fork
                raise closed_error()
            results = future.result()
        except Exception as error:
            if len(items) == 1:
                return [Raised(error)]
            # A crash or a timeout fails a whole run. One by one, only the culprit fails.
            return [self._collect(self._start(at, [x]))[0] for at, x in enumerate(items, first)]
        nbytes = future.nbytes + future.sent_bytes
        self._sizer.record(len(results), future.seconds, nbytes)
        self._seconds += future.seconds
        self._nbytes += nbytes
        made = iter(results)
        return [item if type(item) is Raised else next(made) for item in items]


class Autoscaler:
    """Grows while the reader waits for busy workers; shrinks when fewer would easily do."""

    def __init__(self, most: int) -> None:
        self.workers = 1
        self._most = most
        self._since: float | None = None
        self._waited = self._busy = 0.0

    def record(self, now: float, waited: float, busy: float) -> int:
        """Count one run: how long the reader waited for it, and how long a worker worked on it."""
        if self._since is None:  # the first wait is mostly a worker's start
            self._since = now
            return self.workers
        self._waited += waited
        self._busy += busy
        elapsed = now - self._since
        if elapsed >= _INTERVAL:
            waiting, working = self._waited / elapsed, self._busy / elapsed
            if waiting > _WAITING_MUCH and working > _BUSY * self.workers:
                self.workers = min(self._most, self.workers + max(1, self.workers // 2))
            elif waiting < _WAITING_LITTLE and working < _BUSY * (self.workers - 1):
                self.workers -= 1
            self._since, self._waited, self._busy = now, 0.0, 0.0
        return self.workers
