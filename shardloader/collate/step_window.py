"""Windows whose batches are measured, and windows that are joined from several for some steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.parts import Context, Span
from shardloader.collate.shard_window import ShardWindow, as_stored, stored_rows, window_lengths
from shardloader.columns import Ints, offsets_of
from shardloader.execution import Keep, SharedValue, current_task
from shardloader.ordering import derive_seed
from shardloader.plan.recipes import Batches, Order, Recipe
from shardloader.plan.steps import cutting
from shardloader.plan.steps.cutting import Costs, Members
from shardloader.plan.steps.supply import Returned
from shardloader.sources.problems import Problem


class Request(NamedTuple):
    """A window to plan, and what to find out about it."""

    spans: list[Span]
    expected: Mapping[int, Ints]
    recipe: Recipe
    order: Order
    seed: int
    #: With `Rows`, the field whose items count as tokens.
    measured: str | None = None
    #: Whether to find the cost of each batch, and for how many sources to count its rows.
    costs: bool = False
    sources: int = 0
    #: For a lane of a run with a total, whose window may leave out rows or parts of them.
    endless: bool = False
    members: Members | None = None


class Summary(NamedTuple):
    batches: int
    problems: tuple[Problem, ...]
    costs: Costs | None
    by_source: Ints | None


def measure_window(context: Context, request: Request, prepare: bool = False) -> Keep[ShardWindow]:
    """Like `plan_window`, with a `Summary`. Only a window that is used as it is needs `prepare`."""
    spans, recipe = request.spans, request.recipe
    lengths, batches = _cut(context, request)
    cut = recipe._truncated(lengths, batches)
    window = ShardWindow(*as_stored(spans, batches, cut, request.seed))
    problems, by_source = [], None
    over = recipe._exceeds(lengths) if context.skip and recipe.too_long == "error" else None
    if over is not None:
        rows = request.members.rows[over[request.members.rows]] if request.members else over
        if (rows := np.arange(len(over))[rows]).size:
            rows = rows if (stored := stored_rows(spans)) is None else stored[rows]
            problems.append(Problem(f"{window.locate(rows)}: too long for {recipe!r}", len(rows)))
    if request.sources:
        sources = np.array([span.source for span in spans], np.min_scalar_type(request.sources))
        sources = np.repeat(sources, [span.taken for span in spans])
        by_source = cutting.by_source(recipe, batches, lengths, sources, request.sources)
    costs = cutting.costs_of(recipe, batches, lengths) if request.costs else None
    if prepare and not current_task().remote:
        window.prepared(context)
    return Keep(window, Summary(len(batches), tuple(problems), costs, by_source))


def find_undelivered(context: Context, request: Request, delivered: Ints) -> Returned:
    lengths, batches = _cut(context, request)
    return cutting.undelivered(batches, delivered, lengths, request.members)


def _cut(context: Context, request: Request) -> tuple[Ints, Batches]:
    spans, expected, name = request.spans, request.expected, request.measured
    if ragged := name is not None and context.schema[name].kind == "ragged":
        context = replace(context, by=(str(name),))
        expected = {number: np.array([[0, span.taken]]) for number, span in enumerate(spans)}
    lengths = window_lengths(context, spans, expected)
    if name is not None and not ragged:
        lengths = np.broadcast_to(context.schema[name].shape[0], (len(lengths), 1))
    if request.endless:
        return lengths, cutting.cut(request.recipe, lengths, request.order, request.members)
    return lengths, request.recipe._cut(lengths, request.order)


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
        batches, cut = windows[0].batches.pick(batch), windows[0]._cut
    else:
        batches, cut = _joined(windows, which, batch)
    window = StepWindow(numbers, [s for each in windows for s in each.spans], batches, seed, cut)
    if not current_task().remote:  # its batch workers will use this very object
        window.prepared(context)
    return Keep(window)


def _joined(windows: list[ShardWindow], which: Ints, batch: Ints) -> tuple[Batches, Ints | None]:
    starts = offsets_of([sum(span.rows for span in window.spans) for window in windows])
    places = [np.flatnonzero(which == number) for number in range(len(windows))]
    parts, cut = [], None
    for number, (window, own) in enumerate(zip(windows, places, strict=True)):
        part = window.batches.pick(batch[own]).run(0, len(own))
        parts.append((part.rows + starts[number], part.sizes, part.widths, part.lines, part.cuts))
        if window._cut is not None:
            cut = np.zeros(starts[-1], np.int64) if cut is None else cut
            cut[parts[-1][0]] = window._cut[part.rows]
    columns: Any = (None if c[0] is None else np.concatenate(c) for c in zip(*parts, strict=True))
    return Batches.consecutive(*columns).pick(np.argsort(np.concatenate(places))), cut


def trace_batches(context: Context, shared: SharedValue[ShardWindow], batch: Ints) -> list[Any]:
    """For each row of these batches: its batch's place among them, and its source, file, row in
    the file and `_index`."""
    window = shared.get()
    batches, spans = window.batches.pick(batch).run(0, len(batch)), window.spans
    starts = offsets_of([span.rows for span in spans])
    span = starts.searchsorted(batches.rows, "right") - 1
    within = batches.rows - starts[span]
    described = ((s.source, s.path, s.first, s.source_row) for s in spans)
    source, path, first, index = (np.array(column)[span] for column in zip(*described, strict=True))
    place = np.repeat(np.arange(len(batch)), batches.sizes)
    return [place, source, path, first + within, index + within]
