"""A run of batches: what a batch worker is asked for, and what it gives back."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardloader.columns.allocator import Allocator, Packer, Widening
from shardloader.columns.column import Ints
from shardloader.columns.layout import STAT_COLUMNS
from shardloader.execution.failures import Failure
from shardloader.execution.generators import holding
from shardloader.execution.task import SharedValue, current_task
from shardloader.ordering import derive_seed
from shardloader.plan.schedule import Ending
from shardloader.sources.problems import Problem

if TYPE_CHECKING:
    from shardloader.execution.held import HeldGenerators

#: The loader's seed and the epoch's number, for datasets that have `set_epoch`.
Epoch = tuple[int, int] | None
NO_STATS = np.empty((0, STAT_COLUMNS), np.int64)


class Run(NamedTuple):
    """Batches that follow each other, or a `gap` of some that were skipped whole, and then perhaps
    one that failed. Each of `problems` counts once that many batches have been delivered."""

    batches: Any = ()  # as the allocator gives them, or a list
    batch_stats: Ints = NO_STATS
    gap: int = 0
    problems: tuple[tuple[int, Problem], ...] = ()
    failure: Failure | None = None
    on_kernel: bool = False
    # The prefetcher fills in the rest.
    repeated: bool = False
    #: Where windows are not counted, the (window, batch) at its start and after its end.
    at: tuple[int, int] | None = None
    then: tuple[int, int] | None = None
    dropped_rows: int = 0
    ending: Ending | None = None
    by_source: Any = None  # as in `Opened`


def skipped(batches: int, *problems: Problem) -> list[Run]:
    return [Run(gap=batches, problems=tuple((0, problem) for problem in problems))]


class RunRequest(NamedTuple):
    """Batches `first` to `last` of a window. The run may stop once it has passed `most_bytes`.
    `repeat` is the rank, if it takes them only to fill up its steps."""

    first: int
    last: int
    repeat: int | None
    most_bytes: int


class Window(ABC):
    """A loaded window and its plan, shared by the batch workers."""

    seed: int

    @abstractmethod
    def make(self, context: Any, wanted: RunRequest, allocator: Allocator) -> list[Run]:
        """Those batches, in the allocator's memory. A batch that is skipped ends a run."""

    @abstractmethod
    def describe(self, batch: int, row: int = -1) -> str:
        """The shard and row, or with -1 all of the batch's, for an error."""

    @abstractmethod
    def prepare_users_code(self, context: Any, epoch: Epoch) -> "HeldGenerators | None":
        """Returns the random generators that it holds, or None if batches run no such code."""

    def batch_seed(self, number: int, repeat: int | None) -> int:
        """The seed of the random draws that are made for a batch."""
        return derive_seed(self.seed, number, "batch" if repeat is None else repeat)


def make_run(
    context: Any,
    window: SharedValue[Window],
    wanted: RunRequest,
    allocator: Allocator,
    epoch: Epoch = None,
) -> list[Run]:
    opened = window.get()
    if (held := opened.prepare_users_code(context, epoch)) is None:
        return opened.make(context, wanted, allocator)
    if not current_task().remote:  # the user's code runs here only when its batch is asked for
        wanted = wanted._replace(last=wanted.first + 1)
    with holding(held):
        return opened.make(context, wanted, allocator)


def make_packed_run(
    context: Any,
    window: SharedValue[Window],
    wanted: RunRequest,
    widening: Widening,
    epoch: Epoch = None,
) -> list[Run]:
    """For a worker process, which writes to its arena."""
    empty = current_task().empty
    assert empty
    return make_run(context, window, wanted, Packer(empty, widening), epoch)


def some_rows(rows: list[int], limit: int = 8) -> str:
    shown = ", ".join(map(str, rows[:limit]))
    more = f" and {len(rows) - limit:,} more" if len(rows) > limit else ""
    return f"row{'s' * (len(rows) != 1)} {shown}{more}"
