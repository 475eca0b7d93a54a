"""The two tiers of one loader on their executor, and the memory that they may use."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from shardloader.columns.allocator import Pool
from shardloader.errors import DataError
from shardloader.execution.dispatch import ordered_map
from shardloader.execution.executor import Executor, InlineExecutor, ThreadExecutor
from shardloader.execution.processes.executor import ProcessExecutor
from shardloader.execution.task import Future
from shardloader.loader.spec import Options
from shardloader.loader.stats import Counters
from shardloader.memory.host import default_budget
from shardloader.outputs.accelerator import RUNS_ON_DEVICE
from shardloader.plan.ranks import RankInfo
from shardloader.sources.problems import Problem

T = TypeVar("T")
DATASET, BATCH = "dataset", "batch"
#: A tier of no workers, whose tasks run on the thread that waits for them.
HERE = "here"
OPEN, SEND = "open", "send"
# Of the memory budget, for runs, and as much again for plans and for memory that waits to be
# reused. The rest is for windows and the cache.
_RUN_SHARE = 8
_MOST_IDLE_BYTES = 512 << 20


class Workers:
    """A loader's executor, helper threads, pool and shares of memory. No worker starts before the
    first task."""

    def __init__(self, options: Options, context: Any, counters: Counters, rank: RankInfo) -> None:
        self.options, self.counters, self._context = options, counters, context
        self.rank = rank
        self._latest_start = threading.Event()
        self._latest_start.set()
        self._starting = threading.Lock()
        self.dataset_workers, self.batch_workers = options.fitted_workers
        budget = options.memory_budget or default_budget()
        self.run_budget = budget // _RUN_SHARE
        self.window_budget = budget - 2 * self.run_budget
        self._locks = options.converter.locks_arena
        # Worker processes lock their own arenas, from which large arrays are not copied.
        self._pool_locks = self._locks and (options.threads or not self.batch_workers)
        self.pool = Pool(min(self.run_budget // 2, _MOST_IDLE_BYTES), self._pool_locks)
        #: A thread for each tier, which hands out its tasks while the trainer computes; those that
        #: wait for the reads of a window; and those that send runs to the device.
        threads = {OPEN: options.dataset_prefetch + 1, SEND: RUNS_ON_DEVICE}
        self.dispatchers = ThreadExecutor(None, {"windows": 1, "runs": 1, **threads})
        self._executor: Executor | None = None
        self._earlier_restarts = counters.restarts

    @property
    def alone(self) -> bool:
        """Whether no other rank, now or after a resume, must take the same steps."""
        return self.rank.world_size == 1 and self.options.steps is None

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            tiers = {DATASET: self.dataset_workers, BATCH: self.batch_workers}
            if self.options.executor == "processes":
                idle_bytes = self.run_budget // (2 * sum(tiers.values()))
                self._executor = ProcessExecutor(
                    self._context, tiers, self.options.timeout, self._locks, idle_bytes
                )
            else:
                kind = ThreadExecutor if self.options.executor == "threads" else InlineExecutor
                self._executor = kind(self._context, tiers)
            self._executor.observers = self.counters.observers
        return self._executor

    @property
    def closed(self) -> bool:
        """Also true in a fork, to which they do not belong."""
        return self.dispatchers.closed or (self._executor is not None and self._executor.closed)

    @property
    def depth(self) -> int:
        """How many small tasks keep the dataset workers busy."""
        return 2 * self.dataset_workers

    def submit(self, fn: Callable[..., Any], *args: Any, **how: Any) -> Future[Any]:
        """A task for the dataset tier."""
        return self.executor.submit(DATASET, fn, *args, **how)

    def later(self, start: Callable[[], Any], finish: Callable[[Any], T]) -> Future[T]:
        """Leave `finish(start())`, which waits for the dataset workers, to another thread. Calls
        of `start` follow each other in order, and those of `finish` run side by side."""
        if not self.dataset_workers:
            return self.dispatchers.submit(HERE, lambda _: finish(start()))

        def run(context: object, before: threading.Event, own: threading.Event) -> T:
            before.wait()
            try:
                started = start()
            finally:
                own.set()
            return finish(started)

        with self._starting:
            future = self.dispatchers.submit(
                OPEN, run, self._latest_start, own := threading.Event()
            )
            self._latest_start = own
        return future

    def map(self, start: Callable[[Any], Future[T]], items: Iterable[Any]) -> Iterator[T]:
        return ordered_map(start, items, self.depth)

    def lost_step(self, problems: Sequence[Problem]) -> DataError | None:
        """The error for a skip that would leave the other ranks waiting for this one."""
        if self.alone:
            return None
        return DataError(
            f'{problems[-1].message}; on_error="skip" cannot pass over this, as it could cost '
            f"rank {self.rank.rank} a step that the other ranks take"
        )

    def report(self) -> None:
        """Bring the counters up to date."""
        executor, counters = self._executor, self.counters
        used, refused = self.pool.used_bytes, self._pool_locks and self.pool.lock_refused
        if isinstance(executor, ProcessExecutor):
            counters.restarts = self._earlier_restarts + executor.restarts
            used, refused = used + executor.leased_bytes, refused or executor.lock_refused
        counters.arena.set(used)
        if refused and not counters.lock_refused:
            counters.lock_refused = True
            warnings.warn(
                "pin_memory=True cannot lock all its memory, so batches come unpinned; "
                "raise the limit with `ulimit -l`",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        if self._executor is not None:
            self._executor.close()
        self.dispatchers.close()
        self.pool.close()
