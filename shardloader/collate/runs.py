"""A run of batches: what a batch worker is asked for, and what it sends back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from shardloader.columns import Ints
from shardloader.errors import DataError
from shardloader.execution import Failure, Held, call_seeded, freeze, generators_kept, mark
from shardloader.memory import FileStamp
from shardloader.samplers.randomness import derive_seed
from shardloader.sources.problems import Problem

# Columns of a tally, which has one line a batch.
ROWS, ITEMS, CELLS = range(3)


class Stretch(NamedTuple):
    """Batches that follow each other, then `gap` that were skipped whole."""

    batches: Iterable[Any]
    tally: Ints
    gap: int = 0


def skipped(batches: int) -> Stretch:
    return Stretch((), np.empty((0, 3), np.int64), batches)


@dataclass
class Run:
    """A `failure` belongs to the batch after the stretches."""

    stretches: list[Stretch] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    failure: Failure | None = None
    on_kernel: bool = False
    nbytes: int = 0


class Window(ABC):
    """A loaded window and its plan, shared by the batch workers."""

    seed: int

    @abstractmethod
    def make(self, context: Any, first: int, last: int, repeat: int | None) -> Run:
        """Those batches. `repeat` is the rank, if it takes them only to fill up its steps."""

    @abstractmethod
    def describe(self, batch: int, row: int = -1) -> str:
        """The shard and row, or with -1 all of the batch's, for an error."""

    def one_by_one(
        self,
        make: Callable[[int, list[Problem]], tuple[Any, Ints] | None],
        numbers: range,
        repeat: int | None,
    ) -> Run:
        """The slow path. `make` gives a batch and its tally, or None if it was skipped."""
        run = Run()
        made: list[tuple[Any, Ints]] = []

        def close_stretch(gap: int) -> None:
            tally = np.array([line for _, line in made], np.int64).reshape(-1, 3)
            run.stretches.append(Stretch([batch for batch, _ in made], tally, gap))
            made.clear()

        with generators_kept():
            for number in numbers:
                mark(number)
                seed = derive_seed(self.seed, number, "batch" if repeat is None else repeat)
                try:
                    if (result := call_seeded(seed, make, number, run.problems)) is None:
                        close_stretch(1)
                    else:
                        made.append((freeze(result[0]), result[1]))
                except (Exception, SystemExit) as error:
                    run.failure = Failure.capture(error)
                    break
        if made:
            close_stretch(0)
        return run


def make_run(context: Any, window: Held[Window], first: int, last: int, repeat: int | None) -> Run:
    return window.get().make(context, first, last, repeat)


class FileWatch:
    """Checks mapped files before each run, since reading one that has shrunk kills the process."""

    # With more files than this, checks are spaced to take a tenth of the time at most.
    _FEW = 128

    def __init__(self, files: Iterable[FileStamp]) -> None:
        self._files, self._due = set(files), 0.0

    def changed(self) -> dict[str, DataError]:
        errors: dict[str, DataError] = {}
        start = perf_counter()
        if len(self._files) <= self._FEW or start >= self._due:
            for file in sorted(self._files):
                try:
                    file.check()
                except DataError as error:
                    errors[file.path] = error
            self._due = 0.0 if errors else start + 10 * (perf_counter() - start)
        return errors


def some_rows(rows: list[int], limit: int = 8) -> str:
    shown = ", ".join(map(str, rows[:limit]))
    more = f" and {len(rows) - limit:,} more" if len(rows) > limit else ""
    return f"row{'s' * (len(rows) != 1)} {shown}{more}"
