"""A window of `load`: planned by a dataset worker, and made into batches by the batch workers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.decoders.batch import BatchDecoder
from shardloader.collate.item_batch import ItemBatch
from shardloader.collate.parts import Context, Span, blank, cast_whole
from shardloader.collate.planned_batch import PlannedBatch, WindowRows
from shardloader.collate.rows import BatchResult
from shardloader.collate.runs import Run, RunRequest, Window, some_rows
from shardloader.collate.spec import casts, column_key
from shardloader.collate.stored_batch import StoredBatch, StoredRows
from shardloader.columns.allocator import Allocator
from shardloader.columns.column import Column, Ints, chain, offsets_of
from shardloader.columns.gather import Gather
from shardloader.columns.layout import CUT_ITEMS, CUT_ROWS, Selection
from shardloader.errors import DataError
from shardloader.execution.context import current_task
from shardloader.execution.future import Keep
from shardloader.memory import guard, stamps
from shardloader.memory.mapping import FileStamp
from shardloader.memory.stamps import FileWatch, with_unchanged_files
from shardloader.plan.recipes.batches import Batches
from shardloader.plan.requests import Cutting
from shardloader.plan.steps.costs import costs_of, cut_lane, rows_by_source
from shardloader.sources.problems import Problem


def plan_window(
    context: Context, cutting: Cutting, spans: list[Span], expected: Mapping[int, Ints]
) -> Keep["ShardWindow"]:
    """The summary is the number of batches, the problems, and what else `cutting` asks for."""
    recipe, members = cutting.recipe, cutting.members
    lengths, batches = cut_window(context, cutting, spans, expected)
    window = ShardWindow(
        *as_stored(spans, batches, recipe._truncated(lengths, batches), cutting.seed)
    )
    problems, by_source = [], None
    over = recipe._exceeds(lengths) if context.skip and recipe.too_long == "error" else None
    if over is not None and over.any():
        rows = members.rows[over[members.rows]] if members else np.flatnonzero(over)
        rows = rows if (stored := stored_rows(spans)) is None else stored[rows]
        if rows.size:
            problems.append(Problem(f"{window.locate(rows)}: too long for {recipe!r}", len(rows)))
    if cutting.sources:
        sources = np.array([span.source for span in spans], np.min_scalar_type(cutting.sources))
        sources = np.repeat(sources, [span.taken for span in spans])
        by_source = rows_by_source(recipe, batches, lengths, sources, cutting.sources)
    costs = costs_of(recipe, batches, lengths) if cutting.costs else None
    if not (cutting.joined or current_task().remote):  # batch workers will use this very object
        window.prepared(context)
    return Keep(window, (len(batches), tuple(problems), by_source, costs))


def cut_window(
    context: Context, cutting: Cutting, spans: list[Span], expected: Mapping[int, Ints]
) -> tuple[Ints, Batches]:
    """The lengths of the rows that spans take, and their batches."""
    name = cutting.tokens
    if ragged := name is not None and context.schema[name].kind == "ragged":
        context = replace(context, by=(str(name),))
        expected = {number: np.array([[0, span.taken]]) for number, span in enumerate(spans)}
    lengths = window_lengths(context, spans, expected)
    if name is not None and not ragged:
        lengths = np.broadcast_to(context.schema[name].shape[0], (len(lengths), 1))
    if cutting.in_lane:
        return lengths, cut_lane(cutting.recipe, lengths, cutting.order, cutting.members)
    return lengths, cutting.recipe._cut(lengths, cutting.order)


def window_lengths(context: Context, spans: list[Span], expected: Mapping[int, Ints]) -> Ints:
    """The lengths of the rows that spans take. A span that is lost is marked so in `spans`. It
    keeps its place, with the lengths of its `expected` histogram, so that steps stay as counted."""
    guard.arm()
    given = spans[0].lengths if spans else None
    fields = len(context.by) if given is None else given.shape[1]
    lengths = np.empty((sum(span.taken for span in spans), fields), np.int64)
    checked: set[FileStamp] = set()
    start = 0
    for number, span in enumerate(spans):
        own = lengths[start : start + span.taken]
        start += span.taken
        if span.lengths is not None:
            own[:] = span.lengths
        try:
            for file in set(span.part().files) - checked:
                stamps.verify(file)
                checked.add(file)
            for place, name in enumerate(context.by):
                stored = span.column(name).lengths()
                own[:, place] = stored if span.picks is None else stored.take(span.picks)
            for error in span.damage().values():
                raise error
        except DataError as error:
            if not context.skip:
                raise
            spans[number] = span._replace(bundle=None, problem=str(error))
            if context.by:
                own[:] = np.repeat(expected[number][:, :-1], expected[number][:, -1], axis=0)
    return lengths


def stored_rows(spans: list[Span]) -> Ints | None:
    """For each row that spans take, its place among all their rows; None if they take all."""
    if all(span.picks is None for span in spans):
        return None
    starts = offsets_of([span.rows for span in spans]).tolist()
    picks = (np.arange(span.rows) if span.picks is None else span.picks for span in spans)
    return np.concatenate([own + start for own, start in zip(picks, starts, strict=False)])


def as_stored(
    spans: list[Span], batches: Batches, cut: Ints | None, seed: int
) -> tuple[list[Span], Batches, int, Ints | None]:
    """The arguments of a ShardWindow, from a plan that counts only the rows that spans take."""
    if (stored := stored_rows(spans)) is not None:
        batches = replace(batches, rows=stored.take(batches.rows))
        if cut is not None:
            taken, cut = cut, np.zeros(sum(span.rows for span in spans), np.int64)
            np.maximum.at(cut, stored, taken)
    return [span._replace(picks=None, lengths=None) for span in spans], batches, seed, cut


class _Prepared(NamedTuple):
    """What one process makes of a window's spans. `lost` has the error of each that it lacks,
    and `changed` that of each file that has changed since."""

    columns: dict[str, Column]
    gather: Gather
    selection: Selection
    watch: FileWatch
    lost: dict[int, str]
    changed: dict[str, DataError]
    truncated: Ints | None  # for each batch, its rows that are cut and the items that they lose
    decoder: BatchDecoder | None


class ShardWindow(Window):
    """Rows of shards and their batches. `cut` has the items that each row loses to truncation,
    if any row does."""

    def __init__(self, spans: list[Span], batches: Batches, seed: int, cut: Ints | None) -> None:
        self.spans, self.batches, self.seed, self._cut = spans, batches, seed, cut
        self._starts = offsets_of([span.rows for span in spans])
        self._shifts = np.array([span.source_row for span in spans], np.int64) - self._starts[:-1]
        self._prepared: _Prepared | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardWindow, (self.spans, self.batches, self.seed, self._cut)

    def describe(self, batch: int, row: int = -1) -> str:
        return self.locate(self.batches.run(batch, batch + 1).rows if row < 0 else np.array([row]))

    def locate(self, rows: Ints) -> str:
        by_path: dict[str, list[int]] = {}
        for row, number in zip(rows.tolist(), self._span_of(rows).tolist(), strict=True):
            span = self.spans[number]
            by_path.setdefault(span.path, []).append(span.first + row - int(self._starts[number]))
        shown = [f"{path}, {some_rows(sorted(own))}" for path, own in list(by_path.items())[:4]]
        return "; ".join(shown) + ("; and more shards" if len(by_path) > 4 else "")

    def make(self, context: Context, wanted: RunRequest, allocator: Allocator) -> list[Run]:
        prepared = self.prepared(context)

        def make(
            changed: Mapping[str, DataError], look: bool
        ) -> tuple[list[Run], list[int] | None]:
            if not (context.calls_user or prepared.decoder or prepared.lost or changed):
                # After an error the row path makes the batches before it, and names its row.
                with suppress(DataError):
                    return self._by_kernel(prepared, wanted, allocator, look)
            lost = self._spans_of(changed) | prepared.lost
            return self._by_rows(context, wanted, allocator, lost), None

        first = current_task().remote or context.calls_user or not guard.native
        return with_unchanged_files(
            make, prepared.watch, prepared.changed, skip=context.skip, check_first=first
        )

    def prepared(self, context: Context) -> _Prepared:
        if self._prepared is None:
            self._prepared = self._prepare(context)
        return self._prepared

    def _by_kernel(
        self, prepared: _Prepared, wanted: RunRequest, allocator: Allocator, look: bool
    ) -> tuple[list[Run], list[int] | None]:
        """With `look`, the kernel also reads the versions of the files."""
        first, last, repeat, most_bytes = wanted
        selection = prepared.selection.part(first, last, repeat is not None, most_bytes)
        batches, batch_stats, versions = prepared.gather(selection, allocator, look)
        if prepared.truncated is not None:
            batch_stats[:, CUT_ROWS : CUT_ITEMS + 1] = prepared.truncated[first:][
                : len(batch_stats)
            ]
        return [Run(batches, batch_stats, on_kernel=True)], versions

    def _by_rows(
        self, context: Context, wanted: RunRequest, allocator: Allocator, lost: dict[int, str]
    ) -> list[Run]:
        prepared, repeat = self.prepared(context), wanted.repeat
        sources = self._sources if context.batch_spec.source else None
        window = WindowRows(context, self.locate, self._numbers, sources, self._cut)
        start: Callable[..., PlannedBatch]
        if context.datasets:
            start = partial(ItemBatch, context.datasets)
        else:
            stored = StoredRows(
                context.batch_spec, prepared.columns, prepared.gather, prepared.decoder
            )
            start = partial(StoredBatch, stored, allocator.pool)

        def make(number: int, problems: list[Problem]) -> BatchResult:
            plan = self._without(lost, self.batches.run(number, number + 1), problems)
            seed = self.batch_seed(number, repeat)
            batch = start(window, plan, number, problems, seed, repeat is not None)
            return batch.make(context.transform, context.batch_transform)

        numbers = range(wanted.first, wanted.last)
        on_kernel = not (context.transform or context.datasets)
        return self.one_by_one(make, numbers, repeat, context.calls_user, on_kernel)

    def _numbers(self, rows: Ints) -> Ints:
        """Each row's number in the source."""
        return np.asarray(rows + self._shifts[self._span_of(rows)])

    @cached_property
    def _sources(self) -> Ints:
        """Each row's place in a mix."""
        return np.repeat(np.array([s.source for s in self.spans], np.int64), np.diff(self._starts))

    def _span_of(self, rows: Ints) -> Ints:
        return self._starts.searchsorted(rows, "right") - 1

    def _spans_of(self, changed: Mapping[str, DataError]) -> dict[int, str]:
        """The error of each span that maps one of these files."""
        return {
            number: str(changed[file.path])
            for number, span in enumerate(self.spans if changed else ())
            for file in (span.part().mapped if span.bundle else ())
            if file.path in changed
        }

    def _prepare(self, context: Context) -> _Prepared:
        tables, lost, types = [], {}, context.column_types
        mapped: set[FileStamp] = set()
        for number, span in enumerate(self.spans):
            try:
                for file in span.part().mapped - mapped:
                    stamps.verify(file)  # slicing reads the offsets
                tables.append({key: span.column(key) for key in types})
                mapped |= span.part().mapped
            except DataError as error:
                if not context.skip:
                    raise
                lost[number] = str(error)
                tables.append({key: blank(field, span.rows) for key, field in types.items()})
        views = [view for table in tables for column in table.values() for view in column.buffers()]
        for name, dtype in casts(context.batch_spec.fields).items():
            if name in types and len({table[name].type for table in tables}) > 1:
                for table, span in zip(tables, self.spans, strict=True):
                    table[name] = cast_whole(table[name], dtype, name, span.path)
        stored = {key: chain([table[key] for table in tables]) for key in types}
        spec, watch = context.batch_spec, FileWatch(mapped, views)
        columns = {n: stored[column_key(n, field)] for n, field in context.stored_fields.items()}
        spans, sources = (self._starts[:-1], self._shifts), self._sources if spec.source else None
        gather = spec.gather(columns, spans, watch.paths, False, sources)
        decodes = context.decoders and columns
        decoder = BatchDecoder(context.decoders, columns, stored) if decodes else None
        return _Prepared(
            columns, gather, spec.select(self.batches), watch, lost, {}, self._truncated(), decoder
        )

    def _truncated(self) -> Ints | None:
        if self._cut is None:
            return None
        batches = self.batches.run(0, len(self.batches))
        cut = self._cut[batches.rows]
        return np.column_stack([np.diff(offsets_of(n)[batches.bounds]) for n in (cut > 0, cut)])

    def _without(self, lost: dict[int, str], batch: Batches, problems: list[Problem]) -> Batches:
        if not lost:
            return batch
        spans = self._span_of(batch.rows)
        for number in sorted(lost.keys() & spans.tolist()):
            rows = int((spans == number).sum())
            problems.append(Problem(lost[number], rows, self.spans[number].path))
        return batch.keeping(~np.isin(spans, list(lost)))
