"""A window of the full form: a dataset from `dataset_fn`, and the batches of its sampler."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardloader.batchify.structures import default_batchify
from shardloader.batchify.vectorised import vectorise
from shardloader.collate.runs import Run, RunRequest, Stretch, Window, some_rows
from shardloader.columns import Allocator, ArrayDataset, Gather, Ints, Selection
from shardloader.columns.layout import ROWS, TALLY_COLUMNS
from shardloader.errors import ConfigError, DataError
from shardloader.execution import SharedValue, current_task, mark, section
from shardloader.memory import FileStamp, FileWatch, guard, stamps
from shardloader.memory.mapping import watched_mappings
from shardloader.plan.recipes import Batches
from shardloader.sources.problems import Problem, skippable, summary_of


@dataclass(frozen=True)
class Context:
    dataset_fn: Callable[..., Any]
    dataset_params: Mapping[str, Any]
    batch_sampler_fn: Callable[..., Iterable[Any]]
    batch_sampler_params: Mapping[str, Any]
    batchify_fn: Callable[[list[Any]], Any] | None
    skip: bool


class Loaded(NamedTuple):
    dataset: Any
    mapped: set[FileStamp]
    problems: tuple[Problem, ...]
    guarded: bool  # whether the guard watches all that is mapped


class FileWindow(Window):
    def __init__(
        self,
        source: Loaded | SharedValue["FileWindow"],
        label: str,
        batches: Batches,
        devices: Ints | None,
        seed: int,
    ) -> None:
        self._source, self._label, self.seed = source, label, seed
        self._batches, self._devices = batches, devices
        self._vectorised: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FileWindow, (self._source, self._label, self._batches, self._devices, self.seed)

    @property
    def loaded(self) -> Loaded:
        return self._source if isinstance(self._source, Loaded) else self._source.get().loaded

    @cached_property
    def _dataset(self) -> Any:
        """A bare array takes the kernel's path too, and its rows become copies."""
        rows = self.loaded.dataset
        bare = type(rows) in (np.ndarray, np.memmap) and not rows.dtype.hasobject
        return ArrayDataset(rows) if bare else rows

    @cached_property
    def _watch(self) -> FileWatch:
        versions = {file[:3] for file in self.loaded.mapped}
        own = [m for m in watched_mappings() if m.file and m.file[:3] in versions]
        return FileWatch(self.loaded.mapped, own)

    def describe(self, batch: int, row: int = -1) -> str:
        rows = self._step(batch).rows.tolist() if row < 0 else [row]
        return f"{self._label}, {some_rows(rows)}"

    def make(self, context: Context, wanted: RunRequest, allocator: Allocator) -> Run:
        """Files are checked as `ShardWindow.make` checks them."""
        if not self.loaded.mapped:
            return self._make(context, wanted, allocator)
        guard.arm()
        watch = self._watch
        look, guarded = watch.due(), self.loaded.guarded and not current_task().remote
        errors = watch.changed(look and not guarded)
        while not errors:
            replaced = stamps.replaced
            run = self._make(context, wanted, allocator)
            if not (errors := watch.changed(look)) and replaced == stamps.replaced:
                return run
        path, error = next(iter(errors.items()))
        if not context.skip:
            raise error
        steps = range(wanted.first, wanted.last)
        rows = sum(len(self._step(step).rows) for step in steps)
        return Run.skipped(len(steps), Problem(str(error), rows, path))

    def _make(self, context: Context, wanted: RunRequest, allocator: Allocator) -> Run:
        first, last, repeat, _ = wanted
        if not self._vectorised:
            self._vectorised.append(vectorise(context.batchify_fn, self._dataset))
        if (gather := self._vectorised[0]) is not None:
            try:
                return self._on_kernel(gather, wanted, allocator)
            except (DataError, ConfigError):
                pass  # the slow path finds the batch at fault
        return self.one_by_one(
            lambda step, problems: self._slowly(context, step, problems), range(first, last), repeat
        )

    def _step(self, step: int) -> Batches:
        first, last = (step, step + 1) if self._devices is None else self._devices[step : step + 2]
        return self._batches.run(first, last)

    def _on_kernel(self, gather: Gather, wanted: RunRequest, allocator: Allocator) -> Run:
        first, last, _, most_bytes = wanted
        every = Selection(self._batches.rows, self._batches.starts, self._batches.sizes)
        if self._devices is None:
            made, tally, _ = gather(every.part(first, last, False, most_bytes), allocator)
        else:  # each step is a list of batches
            bounds = self._devices[first : last + 1]
            batches, tally, _ = gather(every.part(bounds[0], bounds[-1]))
            steps = [slice(*step) for step in pairwise((bounds - bounds[0]).tolist())]
            made = list(map(list(batches).__getitem__, steps))
            tally = np.array([tally[step].sum(axis=0) for step in steps])
        return Run([Stretch(made, tally)], on_kernel=True)

    def _slowly(
        self, context: Context, step: int, problems: list[Problem]
    ) -> tuple[Any, Ints] | None:
        batches, dataset, made, count = self._step(step), self._dataset, [], 0

        def fail(error: Exception, stage: str, row: int, rows: int) -> None:
            error.add_note(f"in {stage}, on {self.describe(step, row)}")
            if not skippable(error, context.skip):
                raise error
            problems.append(Problem(summary_of(error), rows))

        for start, stop in pairwise(batches.bounds.tolist()):
            rows = []
            with section("dataset[row]"):
                for row in batches.rows[start:stop].tolist():
                    mark(step, row)
                    try:
                        rows.append(dataset[row])
                    except Exception as error:
                        fail(error, "the dataset", row, 1)
            mark(step)
            count += len(rows)
            if not rows and stop > start:
                return None
            try:
                with section("batchify_fn"):
                    made.append((context.batchify_fn or default_batchify)(rows))
            except Exception as error:
                fail(error, "batchify_fn", -1, count + len(batches.rows) - stop)
                return None
        tally = np.zeros(TALLY_COLUMNS, np.int64)
        tally[ROWS] = count
        return (made[0] if self._devices is None else made), tally
