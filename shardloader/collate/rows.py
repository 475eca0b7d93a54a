"""The row path: how Python makes a batch that the kernel cannot make alone.

Rows are fetched and decoded, transformed, collated, and given to the batch transform. Stored rows,
the items of datasets and the full form differ only in how they fetch and collate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from shardloader.collate.results import Results
from shardloader.collate.runs import Run, RunRequest, Window
from shardloader.columns.column import Ints
from shardloader.errors import DataError, WorkerError
from shardloader.execution.failures import Failure, note_users_code
from shardloader.execution.generators import call_seeded, generators_kept, made_generators
from shardloader.execution.task import current_task, report_progress, section
from shardloader.ordering import kept_apart
from shardloader.sources.problems import Problem, skippable, summary_of

#: A batch and its counts for `stats()`, or None if all its rows were skipped.
BatchResult = tuple[Any, Ints] | None


def one_by_one(
    window: Window,
    make: Callable[[int, list[Problem]], BatchResult],
    wanted: RunRequest,
    apart: bool | None,
    seeded: bool = True,
    on_kernel: bool = False,
) -> list[Run]:
    """The wanted batches, as `make` gives them by number. The generators are `seeded` only for
    users' functions, since threads share them."""
    results = Results(wanted.last - wanted.first, on_kernel)
    with generators_kept() if seeded else nullcontext():
        for number in range(wanted.first, wanted.last):
            report_progress(number)
            seed = kept_apart(window.batch_seed(number, wanted.repeat), apart)
            met: list[Problem] = []
            try:
                made = call_seeded(seed, make, number, met) if seeded else make(number, met)
                if seeded and made_generators():
                    made = call_seeded(seed, make, number, met := [])
                if made is None:
                    results.skip(met)
                else:
                    results.add(*made, met)
            except (Exception, SystemExit) as error:
                if isinstance(error, WorkerError):  # it cannot be pickled
                    error.add_note(f"in the batch of {window.describe(number)}")
                results.end_run(failure=Failure.capture(error))
                break
    results.end_run()
    return results.runs


class RowBatch(ABC):
    """Batch `number` of a window, while it is made from the window's `rows`.

    A place is a row's position in the batch. `locate` says where rows are stored. With `skip`, rows
    that fail are left out and recorded in `problems`."""

    def __init__(
        self,
        rows: Ints,
        number: int,
        locate: Callable[[Ints], str],
        skip: bool,
        problems: list[Problem],
    ) -> None:
        self.rows, self.number, self.locate = rows, number, locate
        self.row_list: list[int] = rows.tolist()
        self._skip, self._problems = skip, problems
        #: The places of the rows that have not failed.
        self.kept: Sequence[int] = range(len(rows))
        #: For each place, its row as the last stage left it.
        self.values: list[Any] = [None] * len(rows)

    @abstractmethod
    def fetch(self) -> None:
        """Read and decode the rows."""

    def transformed(self, transform: Callable[[Any], Any], place: int) -> Any:
        """What the transform makes of one row."""
        return transform(self.values[place])

    @abstractmethod
    def collate(self, places: Sequence[int]) -> BatchResult:
        """The batch of these rows. After a DataError, it is called again with fewer."""

    def make(self, transform: Any, batch_transform: Any, name: str | None = None) -> BatchResult:
        """`name` is what errors and profiles call the batch transform, if not by its own name."""
        self.fetch()
        if transform and self.kept:
            self.transform(transform)
        try:
            made = self.collate(self.kept)
        except DataError:
            made = self._without_faulty_rows()
        if made is None or batch_transform is None:
            return made
        try:
            with section(name or batch_transform):
                return batch_transform(made[0]), made[1]
        except Exception as error:
            self.fail(error, self.kept, name or "batch_transform")
            return None

    def transform(self, transform: Any) -> None:
        with section(transform):
            self.each("transform", partial(self.transformed, transform))

    def each(self, stage: str, step: Callable[[int], Any]) -> None:
        """Set the value of each place that is kept to `step(place)`."""
        self.apply(stage, step, self.kept, self.kept)

    def apply(
        self, stage: str, step: Callable[[int], Any], places: Sequence[int], given: Sequence[int]
    ) -> None:
        """Set the value of each of `places` to what `step` makes of its number in `given`."""
        rows, values, progress = self.row_list, self.values, current_task().progress
        for place, argument in zip(places, given, strict=True):
            if progress is not None:
                progress[2] = rows[place]  # as `report_progress` does, but without a call
            try:
                values[place] = step(argument)
            except Exception as error:
                self.fail(error, [place], stage)
        report_progress(self.number)

    def fail(self, error: Exception, places: Sequence[int], stage: str = "") -> None:
        """Say where the error arose; then raise it, or leave its rows out."""
        where = self.locate(self.rows[list(places)])
        if stage:
            note_users_code(error, f"{stage}, on {where}")
        else:
            error.args, error.__suppress_context__ = (f"{where}: {error}",), True
        if not skippable(error, self._skip):
            raise error
        self._problems.append(Problem(summary_of(error), len(places)))
        failed = set(places)
        self.kept = [place for place in self.kept if place not in failed]

    def _without_faulty_rows(self) -> BatchResult:
        """Collate each row alone to find those at fault. If none is, they do not fit together,
        as with unlike shapes. Only one odd row among several counts as damage."""
        for place in self.kept:
            try:
                self.collate([place])
            except DataError as error:
                self.fail(error, [place])
        try:
            return self.collate(self.kept)
        except DataError as error:
            several = len(self.kept) > 2 and skippable(error, self._skip)
            for place in self.kept if several else ():
                with suppress(DataError):
                    made = self.collate([other for other in self.kept if other != place])
                    self.fail(error, [place])
                    return made
            error.args = (f"{self.locate(self.rows[list(self.kept)])}: {error}",)
            raise error from None
