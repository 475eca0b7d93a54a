"""A run of batches: what a batch worker is asked for, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns import Allocator, Ints
from shardloader.columns.allocator import Packer, Widening
from shardloader.columns.layout import TALLY_COLUMNS
from shardloader.errors import WorkerError
from shardloader.execution import (
    Failure,
    SharedValue,
    call_seeded,
    current_task,
    freeze,
    generators_kept,
    mark,
)
from shardloader.ordering import derive_seed
from shardloader.sources.problems import Problem

NO_TALLY = np.empty((0, TALLY_COLUMNS), np.int64)


class Stretch(NamedTuple):
    """Batches that follow each other, then `gap` that were skipped whole. Each of `problems`
    counts once that many of the batches have been delivered."""

    batches: Any = ()  # as `Gather` gives them
    tally: Ints = NO_TALLY
    gap: int = 0
    problems: tuple[tuple[int, Problem], ...] = ()


@dataclass
class Run:
    """A `failure` belongs to the batch after the stretches."""

    stretches: list[Stretch] = field(default_factory=list)
    failure: Failure | None = None
    on_kernel: bool = False

    @classmethod
    def skipped(cls, batches: int, *problems: Problem) -> "Run":
        return cls([Stretch(gap=batches, problems=tuple((0, problem) for problem in problems))])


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
    def make(self, context: Any, wanted: RunRequest, allocator: Allocator) -> Run:
        """Those batches, in the allocator's memory."""

    @abstractmethod
    def describe(self, batch: int, row: int = -1) -> str:
        """The shard and row, or with -1 all of the batch's, for an error."""

    def batch_seed(self, number: int, repeat: int | None) -> int:
        """The seed of the random draws that are made for a batch."""
        return derive_seed(self.seed, number, "batch" if repeat is None else repeat)

    def one_by_one(
        self,
        make: Callable[[int, list[Problem]], tuple[Any, Ints] | None],
        numbers: range,
        repeat: int | None,
        seeded: bool = True,
    ) -> Run:
        """The slow path. `make` gives a batch and its tally, or None if it was skipped. Only for
        users' functions are the global generators `seeded`, since threads share them."""
        run = Run()
        made: list[tuple[Any, Ints]] = []
        problems: list[tuple[int, Problem]] = []

        def close_stretch(gap: int) -> None:
            tally = np.array([line for _, line in made], np.int64).reshape(-1, TALLY_COLUMNS)
            run.stretches.append(Stretch([batch for batch, _ in made], tally, gap, tuple(problems)))
            made.clear()
            problems.clear()

        with generators_kept() if seeded else nullcontext():
            for number in numbers:
                mark(number)
                seed = self.batch_seed(number, repeat)
                met: list[Problem] = []
                try:
                    result = call_seeded(seed, make, number, met) if seeded else make(number, met)
                    if result is not None:
                        # Only a user's function could change the batch later in the task.
                        made.append((freeze(result[0]), result[1]) if seeded else result)
                except (Exception, SystemExit) as error:
                    if isinstance(error, WorkerError):  # it cannot be pickled
                        error.add_note(f"in the batch of {self.describe(number)}")
                    run.failure = Failure.capture(error)
                    break
                problems += [(len(made), problem) for problem in met]
                if result is None:
                    close_stretch(1)
        if made:
            close_stretch(0)
        return run


def make_run(
    context: Any, window: SharedValue[Window], wanted: RunRequest, allocator: Allocator
) -> Run:
    return window.get().make(context, wanted, allocator)


def make_packed_run(
    context: Any, window: SharedValue[Window], wanted: RunRequest, widening: Widening
) -> Run:
    """For a worker process, which writes to its arena."""
    empty = current_task().empty
    assert empty
    return make_run(context, window, wanted, Packer(empty, widening))


def some_rows(rows: list[int], limit: int = 8) -> str:
    shown = ", ".join(map(str, rows[:limit]))
    more = f" and {len(rows) - limit:,} more" if len(rows) > limit else ""
    return f"row{'s' * (len(rows) != 1)} {shown}{more}"
