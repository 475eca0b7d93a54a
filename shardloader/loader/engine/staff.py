"""The two tiers of workers of one loader, started when the first task needs them."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from shardloader.errors import DataError
from shardloader.execution import Crew, Task
from shardloader.loader.engine.job import Job
from shardloader.loader.engine.stats import Ledger
from shardloader.memory import default_budget
from shardloader.plan.ranks import Place, find_place
from shardloader.sources.problems import Problem

DATASET, BATCH = "dataset", "batch"
# Of the memory budget, for runs, and as much again for plans and for memory that waits to be
# reused. The rest is for windows and the cache.
_RUN_SHARE = 8
_REPORT_SECONDS = 0.05


class Staff:
    def __init__(self, job: Job, ledger: Ledger) -> None:
        self.options, self.ledger = job.options, ledger
        self.dataset_workers, self.batch_workers = job.options.workers
        self._context = job.context
        self._crew: Crew | None = None
        self._restarts_counted, self._report_at = 0, 0.0

    @cached_property
    def place(self) -> Place:
        return find_place(self.options.ranks)

    @cached_property
    def budget(self) -> int:
        return self.options.memory_budget or default_budget()

    @property
    def run_budget(self) -> int:
        return self.budget // _RUN_SHARE

    @property
    def window_budget(self) -> int:
        return self.budget - 2 * self.run_budget

    @property
    def crew(self) -> Crew:
        if self._crew is None:
            tiers = {DATASET: self.dataset_workers, BATCH: self.batch_workers}
            lock = self.options.converter.locks_arena
            idle_bytes = self.run_budget // (2 * max(sum(tiers.values()), 1))
            self._crew = Crew(self._context, tiers, self.options.timeout, lock, idle_bytes)
            self._crew.observers = self.ledger.observers
        return self._crew

    @property
    def closed(self) -> bool:
        return self._crew is not None and self._crew.closed

    @property
    def depth(self) -> int:
        """How many small tasks keep the dataset workers busy."""
        return 2 * self.dataset_workers + 1

    def submit(self, fn: Callable[..., Any], *args: Any, label: str) -> Task[Any]:
        return self.crew.submit(DATASET, fn, *args, label=label)

    def in_this_process(self, task: Task[Any]) -> bool:
        return not (self.dataset_workers if task.tier == DATASET else self.batch_workers)

    def lost_step(self, problems: Sequence[Problem]) -> DataError | None:
        """The error for a skip that would leave the other ranks waiting for this one."""
        if self.place.world_size == 1:
            return None
        return DataError(
            f'{problems[-1].message}; on_error="skip" cannot pass over this, as it could cost '
            f"rank {self.place.rank} a step that the other ranks take"
        )

    def report_if_due(self) -> None:
        if self.options.converter.locks_arena or self.ledger.latest >= self._report_at:
            self._report_at = self.ledger.latest + _REPORT_SECONDS
            self.report()

    def report(self) -> None:
        """Bring the ledger up to date with the crew."""
        crew, ledger = self._crew, self.ledger
        if crew is None:
            return
        ledger.totals["restarts"] += crew.restarts - self._restarts_counted
        self._restarts_counted = crew.restarts
        ledger.arena.set(crew.leased_bytes)
        if self.options.converter.locks_arena and not ledger.lock_refused and crew.lock_refused:
            ledger.lock_refused = True
            warnings.warn(
                "pin_memory=True cannot lock all its memory, so batches come unpinned; "
                "raise the limit with `ulimit -l`",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        if self._crew is not None:
            self._crew.close()
            self.report()
