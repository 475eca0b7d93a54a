"""A window of the full form: a dataset from `dataset_fn`, and the batches of its sampler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from shardloader.batchify.structures import default_batchify
from shardloader.batchify.vectorised import vectorise
from shardloader.collate.rows import BatchResult, RowBatch, one_by_one
from shardloader.collate.runs import Run, RunRequest, Window, skipped, some_rows
from shardloader.columns.allocator import Allocator
from shardloader.columns.column import Ints, ObjectColumn
from shardloader.columns.datasets import ArrayDataset, plain_columns
from shardloader.columns.gather import Gather
from shardloader.columns.layout import ROWS, STAT_COLUMNS, Selection
from shardloader.errors import ConfigError, DataError
from shardloader.execution.task import SharedValue, current_task, section
from shardloader.memory.mapping import FileStamp, watched_mappings
from shardloader.memory.stamps import FileWatch, with_unchanged_files
from shardloader.plan.recipes.base import Batches
from shardloader.sources.problems import Problem


@dataclass(frozen=True)
class FileContext:
    dataset_fn: Callable[..., Any]
    dataset_params: Mapping[str, Any]
    batch_sampler_fn: Callable[..., Iterable[Any]]
    batch_sampler_params: Mapping[str, Any]
    batchify_fn: Callable[[list[Any]], Any] | None
    skip: bool
    apart: bool = True  # as `kept_apart` takes it

    calls_user = True


class LoadedDataset(NamedTuple):
    dataset: Any
    mapped: set[FileStamp]
    problems: tuple[Problem, ...]
    guarded: bool  # whether the guard watches all that is mapped


class FileWindow(Window):
    def __init__(
        self,
        source: LoadedDataset | SharedValue["FileWindow"],
        label: str,
        batches: Batches,
        devices: Ints | None,
        seed: int,
    ) -> None:
        self._source, self._label, self.seed = source, label, seed
        self._batches, self._devices = batches, devices
        self._vectorised: list[Gather | None] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FileWindow, (self._source, self._label, self._batches, self._devices, self.seed)

    @property
    def loaded(self) -> LoadedDataset:
        return (
            self._source if isinstance(self._source, LoadedDataset) else self._source.get().loaded
        )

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
        return self._locate(self._step(batch).rows if row < 0 else np.array([row]))

    def _locate(self, rows: Ints) -> str:
        return f"{self._label}, {some_rows(rows.tolist())}"

    def make(self, context: FileContext, wanted: RunRequest, allocator: Allocator) -> list[Run]:
        if not self.loaded.mapped:
            return self._make(context, wanted, allocator)

        def make(changed: Mapping[str, DataError], look: bool) -> tuple[list[Run], None]:
            if not changed:
                return self._make(context, wanted, allocator), None
            # A dataset does not tell which rows come from which file, so all are lost.
            path, error = next(iter(changed.items()))
            steps = range(wanted.first, wanted.last)
            rows = sum(len(self._step(step).rows) for step in steps)
            return skipped(len(steps), Problem(str(error), rows, path)), None

        first = current_task().remote or not self.loaded.guarded
        return with_unchanged_files(make, self._watch, {}, skip=context.skip, check_first=first)

    def prepare_users_code(self, context: FileContext, epoch: object) -> Any:
        from shardloader.execution.held import held_by

        if self._gather(context):
            return None
        return held_by(self, dataset=self.loaded.dataset, batchify_fn=context.batchify_fn)

    def _gather(self, context: FileContext) -> Gather | None:
        """If the kernel can do the work of `batchify_fn`."""
        if not self._vectorised:
            self._vectorised.append(vectorise(context.batchify_fn, self._dataset))
        return self._vectorised[0]

    def _make(self, context: FileContext, wanted: RunRequest, allocator: Allocator) -> list[Run]:
        if gather := self._gather(context):
            with suppress(DataError, ConfigError):  # the row path finds the batch at fault
                return self._by_kernel(gather, wanted, allocator)
        make = partial(self._by_rows, context)
        return one_by_one(self, make, wanted, apart=context.apart)

    def _step(self, step: int) -> Batches:
        first, last = (step, step + 1) if self._devices is None else self._devices[step : step + 2]
        return self._batches.run(first, last)

    def _by_kernel(self, gather: Gather, wanted: RunRequest, allocator: Allocator) -> list[Run]:
        first, last, _, most_bytes = wanted
        every = Selection(self._batches.rows, self._batches.starts, self._batches.sizes)
        if self._devices is None:
            made, batch_stats, _ = gather(every.part(first, last, False, most_bytes), allocator)
        else:  # each step is a list of batches
            bounds = self._devices[first : last + 1]
            batches, batch_stats, _ = gather(every.part(bounds[0], bounds[-1]))
            steps = [slice(*step) for step in pairwise((bounds - bounds[0]).tolist())]
            made = list(map(list(batches).__getitem__, steps))
            batch_stats = np.array([batch_stats[step].sum(axis=0) for step in steps])
        return [Run(made, batch_stats, on_kernel=True)]

    def _by_rows(self, context: FileContext, step: int, problems: list[Problem]) -> BatchResult:
        plan, made = self._step(step), []
        batch = _DatasetBatch(self._dataset, plan.rows, step, self._locate, context.skip, problems)
        for start, stop in pairwise(plan.bounds.tolist()):
            batch.part = range(start, stop)
            part = batch.make(None, context.batchify_fn or default_batchify, "batchify_fn")
            if part is None:
                return None
            made.append(part[0])
        return (made[0] if self._devices is None else made), batch.batch_stats


class _DatasetBatch(RowBatch):
    """The rows of a step. It is made one `part` at a time, with a part for each device. Its rows
    are collated as a list, and `batchify_fn` is the batch transform."""

    part: range

    def __init__(self, dataset: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dataset, self.batch_stats = dataset, np.zeros(STAT_COLUMNS, np.int64)

    def fetch(self) -> None:
        rows = self.row_list[self.part.start : self.part.stop]
        with section("dataset[row]"):
            columns = plain_columns(self._dataset)
            if columns and not any(isinstance(column, ObjectColumn) for column in columns):
                with suppress(DataError):  # one by one, the row at fault is found
                    each = [column.take(rows) for column in columns]
                    found = zip(*each, strict=True) if len(each) > 1 else each[0]
                    self.values[self.part.start : self.part.stop] = found
                    return
            self.apply("the dataset", partial(getitem, self._dataset), self.part, rows)

    def collate(self, places: Sequence[int]) -> BatchResult:
        if len(places) == len(self.rows):
            rows = self.values[self.part.start : self.part.stop]
        else:
            rows = [self.values[place] for place in places if place in self.part]
        self.batch_stats[ROWS] = len(places)
        return (rows, self.batch_stats) if rows or not self.part else None
