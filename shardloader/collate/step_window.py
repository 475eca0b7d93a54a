"""The dataset workers' tasks for steps: joining windows, and asking about their batches."""

from typing import Any

import numpy as np

from shardloader.collate.parts import Context
from shardloader.collate.shard_window import ShardWindow, cut_window
from shardloader.collate.spans import SpanTable, TakenRows, Truncation
from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import redacted
from shardloader.execution.task import Keep, SharedValue, current_task
from shardloader.ordering import derive_seed
from shardloader.plan.recipes.base import Batches
from shardloader.plan.requests import Cutting
from shardloader.plan.steps.supply import Returned, undelivered


def find_undelivered(
    context: Context, cutting: Cutting, taken: TakenRows, delivered: Ints
) -> Returned:
    _, lengths, batches = cut_window(context, cutting, taken._replace(unread=False))
    return undelivered(batches, delivered, lengths, cutting.members)


class StepWindow(ShardWindow):
    """A rank's batches in some steps. Each draws from its place among those of all ranks."""

    def __init__(self, places: Ints, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._places = places

    def __reduce__(self) -> tuple[Any, ...]:
        return StepWindow, (self._places, *super().__reduce__()[1])

    def batch_seed(self, number: int, repeat: int | None) -> int:
        return derive_seed(self.seed, int(self._places[number]))


def join_windows(
    context: Context,
    shared: list[SharedValue[ShardWindow]],
    which: Ints,
    batch: Ints,
    numbers: Ints,
    seed: int,
) -> Keep[StepWindow]:
    """Batch b of the result is `batch[b]` of window `which[b]`."""
    windows = [each.get() for each in shared]
    if len(windows) == 1:
        table, batches, cut = (
            windows[0].table,
            windows[0].batches.pick(batch),
            windows[0].truncation,
        )
    else:
        table, batches, cut = _joined(windows, which, batch)
    window = StepWindow(numbers, table, batches, seed, cut, windows[0].recipe)
    if not current_task().remote:  # its batch workers will use this very object
        window.prepared(context)
    return Keep(window)


def _joined(
    windows: list[ShardWindow], which: Ints, batch: Ints
) -> tuple[SpanTable, Batches, Truncation | None]:
    tables = list(dict.fromkeys(window.table for window in windows))
    starts = dict(zip(tables, offsets_of([own.starts[-1] for own in tables]), strict=False))
    places = [np.flatnonzero(which == number) for number in range(len(windows))]
    parts, cuts = [], []
    for window, own in zip(windows, places, strict=True):
        part, start = window.batches.pick(batch[own]).run(0, len(own)), starts[window.table]
        parts.append((part.rows + start, part.sizes, part.widths, part.lines, part.cuts))
        if window.truncation:
            cuts.append((window.truncation.rows + start, window.truncation.items))
    columns: Any = (None if c[0] is None else np.concatenate(c) for c in zip(*parts, strict=True))
    return (
        tables[0] if len(tables) == 1 else SpanTable([s for own in tables for s in own.spans]),
        Batches.consecutive(*columns).pick(np.argsort(np.concatenate(places))),
        Truncation(*map(np.concatenate, zip(*cuts, strict=True))) if cuts else None,
    )


def trace_batches(context: Context, shared: SharedValue[ShardWindow]) -> list[Any]:
    """For each row of a window: its batch's number, and its source, file, row in
    the file and `_index`."""
    window = shared.get()
    batches, table = window.batches.run(0, len(window.batches)), window.table
    rows, paths = batches.rows, np.array([redacted(span.path) for span in table.spans])
    place = np.repeat(np.arange(len(batches)), batches.sizes)
    return [
        place,
        table.sources(rows),
        paths[table.span_of(rows)],
        table.in_shards(rows),
        table.numbers(rows),
    ]
