"""A window of `load`: planned by a dataset worker, and made into batches by the batch workers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.item_batch import ItemBatch, tensors_for
from shardloader.collate.parts import Context
from shardloader.collate.planned_batch import PlannedBatch, WindowRows, transformed_run
from shardloader.collate.rows import BatchResult, one_by_one
from shardloader.collate.runs import Epoch, Run, RunRequest, Window, some_rows
from shardloader.collate.spans import SpanTable, TableColumns, TakenRows, Truncation
from shardloader.collate.stored_batch import StoredBatch, StoredRows
from shardloader.columns.allocator import Allocator
from shardloader.columns.column import Ints, offsets_of
from shardloader.columns.gather import Gather
from shardloader.columns.layout import BEGINS, CUT_ITEMS, CUT_ROWS, Selection
from shardloader.columns.scattered import read_ahead
from shardloader.errors import DataError
from shardloader.execution.task import Keep, current_task
from shardloader.memory.mapping import arm_guard, guard_faults, native_guard
from shardloader.memory.stamps import with_unchanged_files
from shardloader.plan.recipes.base import Batches, Recipe
from shardloader.plan.requests import Cutting
from shardloader.plan.steps.balance import costs_of
from shardloader.plan.steps.source_counts import rows_by_source
from shardloader.plan.steps.supply import cut_lane
from shardloader.sources.problems import Problem


class LengthsNeededError(Exception):
    """A window has rows that cannot be read, and was given no `expected` lengths to plan them.
    Its arguments are the paths of their shards."""


def plan_window(context: Context, cutting: Cutting, taken: TakenRows) -> Keep["ShardWindow"]:
    """The summary is the number of batches, the problems, and what else `cutting` asks for."""
    recipe, members, in_table = cutting.recipe, cutting.members, taken.in_table
    table, lengths, batches = cut_window(context, cutting, taken)
    if recipe.group is not None:  # those were the numbers of groups, which are no tokens
        table, lengths = _planned_lengths(
            context, cutting.tokens, taken._replace(lengths=None, unread=False, table=table)
        )
    truncation = None
    if (cut := recipe._truncated(lengths)) is not None:
        truncation = Truncation(in_table(np.flatnonzero(cut)), cut[cut > 0])
    problems, by_source = [], None
    if cutting.sources:
        sources = table.sources(taken.starts).astype(np.min_scalar_type(cutting.sources))
        sources = np.repeat(sources, taken.counts)
        by_source = rows_by_source(recipe, batches, lengths, sources)
    costs = costs_of(recipe, batches, lengths) if cutting.costs else None
    batches = replace(batches, rows=in_table(batches.rows))
    earlier = recipe if repr(recipe) != repr(context.batch_spec.recipe) else None
    if earlier:  # a table that windows share is prepared for the loader's own recipe
        table = SpanTable(table.spans)
    window = ShardWindow(table, batches, cutting.seed, truncation, earlier)
    over = recipe._exceeds(lengths) if context.skip and recipe.too_long == "error" else None
    if over is not None and over.any():
        long = in_table(members.rows[over[members.rows]] if members else np.flatnonzero(over))
        if long.size:
            problems.append(Problem(f"{window.locate(long)}: too long for {recipe!r}", len(long)))
    if not (cutting.joined or current_task().remote):  # batch workers will use this very object
        window.prepared(context)
    return Keep(window, (len(batches), tuple(problems), by_source, costs))


def cut_window(
    context: Context, cutting: Cutting, taken: TakenRows
) -> tuple[SpanTable, Ints, Batches]:
    """The table with its lost spans marked, the lengths of the taken rows, and their batches."""
    tokens = cutting.tokens if cutting.recipe.group is None else None
    table, lengths = _planned_lengths(context, tokens, taken)
    if cutting.in_lane:
        return table, lengths, cut_lane(cutting.recipe, lengths, cutting.shuffle, cutting.members)
    return table, lengths, cutting.recipe._cut(lengths, cutting.shuffle)


def _planned_lengths(
    context: Context, name: str | None, taken: TakenRows
) -> tuple[SpanTable, Ints]:
    """The checked table, and each taken row's length in the field `name`, or with None in the
    fields that the recipe goes by."""
    ragged = name is not None and context.schema[name].kind == "ragged"
    table, lengths = _lengths(context, (str(name),) if ragged else context.by, taken)
    if name is not None and not ragged:
        lengths = np.broadcast_to(context.schema[name].shape[0], (len(lengths), 1))
    return table, lengths


def _lengths(context: Context, by: tuple[str, ...], taken: TakenRows) -> tuple[SpanTable, Ints]:
    """The rows of a span that is lost keep their places, with the lengths that were expected."""
    arm_guard()
    table = taken.table.checked(context)
    if taken.unread:
        read_ahead(
            [table.finder(context, n) for n in context.column_types], taken.starts, taken.stops
        )
    if not by:
        none = np.empty((int(taken.counts.sum()), 0), np.int64)
        return table, none if taken.lengths is None else taken.lengths
    rows = (taken.starts, taken.counts) if taken.picks is None else (taken.in_table(),)
    fields = [table.finder(context, name).lengths(*rows) for name in by]
    lengths = fields[0][:, None] if len(by) == 1 else np.stack(fields, axis=1)
    if guard_faults():  # a file may have been cut short under that read
        table = table.checked(context)
    if table.has_lost:
        if taken.expected is None:
            raise LengthsNeededError(*{span.path for span in table.spans if not span.bundle})
        lost = np.array([span.bundle is None for span in table.spans])
        lost = np.repeat(lost[table.span_of(taken.starts)], taken.counts)
        lengths[lost] = taken.expected[lost]
    return table, lengths


class ShardWindow(Window):
    """Batches of the rows of a table. It has a `recipe` if that is not the loader's, as in the
    steps before a change."""

    def __init__(
        self,
        table: SpanTable,
        batches: Batches,
        seed: int,
        truncation: Truncation | None,
        recipe: Recipe | None,
    ) -> None:
        self.recipe = recipe
        self.table, self.batches, self.seed, self.truncation = table, batches, seed, truncation
        self._selection: Selection | None = None
        #: For each batch, its rows that are cut and the items that they lose.
        self._truncated: Ints | None = None
        self._readable: Ints | None = None
        self._gather: Gather | None = None  # if the kernel can make its batches
        self._rows: WindowRows | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardWindow, (self.table, self.batches, self.seed, self.truncation, self.recipe)

    def describe(self, batch: int, row: int = -1) -> str:
        return self.locate(self.batches.run(batch, batch + 1).rows if row < 0 else np.array([row]))

    def locate(self, rows: Ints) -> str:
        by_path: dict[str, list[int]] = {}
        table = self.table
        for row, number in np.column_stack([table.in_shards(rows), table.span_of(rows)]).tolist():
            by_path.setdefault(table.spans[number].path, []).append(row)
        shown = [f"{path}, {some_rows(sorted(own))}" for path, own in list(by_path.items())[:4]]
        return "; ".join(shown) + ("; and more shards" if len(by_path) > 4 else "")

    def prepare_users_code(self, context: Context, epoch: Epoch) -> Any:
        if not context.calls_user:
            return None
        from shardloader.collate.user_objects import generators_of, tell_datasets

        if epoch:
            tell_datasets(context, *epoch)
        return generators_of(context)

    def make(self, context: Context, wanted: RunRequest, allocator: Allocator) -> list[Run]:
        context = self._with_recipe(context)
        prepared = self.prepared(context)

        def make(
            changed: Mapping[str, DataError], look: bool
        ) -> tuple[list[Run], list[int] | None]:
            faulty = prepared.lost or changed or (context.skip and self._bad_rows[2])
            if self._gather and not (faulty or context.calls_user):
                # After an error the row path makes the batches before it, and names its row.
                with suppress(DataError):
                    return self._by_kernel(wanted, allocator, look)
            lost = self.table.mapping(changed) | prepared.lost
            return self._by_rows(context, wanted, allocator, lost, bool(faulty)), None

        first = current_task().remote or context.calls_user or not native_guard
        return with_unchanged_files(
            make, prepared.watch, prepared.changed, skip=context.skip, check_first=first
        )

    def prepared(self, context: Context) -> TableColumns:
        context = self._with_recipe(context)
        prepared, spec = self.table.prepared(context), context.batch_spec
        if self._selection is None:
            if self.truncation is not None:
                batches = self.batches.run(0, len(self.batches))
                cut = self.truncation.of(batches.rows)
                sums = [np.diff(offsets_of(each)[batches.bounds]) for each in (cut > 0, cut)]
                self._truncated = np.column_stack(sums)
            selection = spec.select(self.batches)
            if not (context.transform or spec.collate_fn or context.decoders or context.datasets):
                self._gather = prepared.gather
            elif context.datasets and (tensors := tensors_for(context)):
                rows = tensors.rows_of(self.table.numbers(selection.rows))
                self._gather, selection = tensors.gather(), selection._replace(rows=rows)
            self._selection = selection
        return prepared

    def _with_recipe(self, context: Context) -> Context:
        if self.recipe is None:
            return context
        return replace(context, batch_spec=replace(context.batch_spec, recipe=self.recipe))

    def _by_kernel(
        self, wanted: RunRequest, allocator: Allocator, look: bool = False
    ) -> tuple[list[Run], list[int] | None]:
        """With `look`, the kernel also reads the versions of the files."""
        first, last, repeat, most_bytes = wanted
        assert self._selection and self._gather
        selection = self._selection.part(first, last, repeat is not None, most_bytes)
        batches, batch_stats, versions = self._gather(selection, allocator, look)
        if self._truncated is not None:
            batch_stats[:, CUT_ROWS : CUT_ITEMS + 1] = self._truncated[first:][: len(batch_stats)]
        return [Run(batches, batch_stats, on_kernel=True)], versions

    def _by_rows(
        self,
        context: Context,
        wanted: RunRequest,
        allocator: Allocator,
        lost: dict[int, str],
        faulty: bool,
    ) -> list[Run]:
        kind, shared = (ItemBatch, WindowRows) if context.datasets else (StoredBatch, StoredRows)
        rows = self._rows = self._rows or shared(context, self.table, self.truncation)
        repeated, pool = wanted.repeat is not None, allocator.pool

        def start(number: int, problems: list[Problem]) -> PlannedBatch:
            plan = _one_of(self.batches, number)
            plan = self._without(lost, plan, problems) if context.skip else plan
            seed = self.batch_seed(number, wanted.repeat) if context.decoders else 0
            return kind(rows, self.locate, pool, repeated, plan, number, problems, seed)

        def make(number: int, problems: list[Problem]) -> BatchResult:
            return start(number, problems).make(context.transform, context.batch_transform)

        how: Callable[[int, list[Problem]], BatchResult] = make
        if self._gather and context.batch_transform and not faulty:
            how = transformed_run(context.batch_transform, self._by_kernel, start, wanted, pool)
        by_row = context.transform or context.datasets or context.batch_spec.collate_fn
        on_kernel = bool(self._gather or not by_row)
        return one_by_one(self, how, wanted, context.apart, context.calls_user, on_kernel)

    def readable(self, context: Context) -> Ints:
        """The batches that have a row which is not known to be lost or bad."""
        if self._readable is None:
            batches, lost = self.batches.run(0, len(self.batches)), [*self.prepared(context).lost]
            bad = self._reasons(batches.rows) >= 0
            bad |= np.isin(self.table.span_of(batches.rows), lost)
            self._readable = np.flatnonzero(batches.keeping(~bad).sizes)
        return self._readable

    @cached_property
    def _bad_rows(self) -> tuple[Ints, Ints, list[str]]:
        """The table's rows that have a bad value, rising; the number of each one's reason; and the
        reasons. A last line stands for all rows after those."""
        rows, numbers, reasons = [self.table.starts[-1:]], [[-1]], list[str]()
        for start, span in zip(self.table.starts, self.table.spans, strict=False):
            for own, reason in span.part().bad_rows if span.bundle else ():
                if (own := own[(own >= span.first) & (own < span.first + span.rows)]).size:
                    rows.append(start + own - span.first)
                    numbers.append([len(reasons)] * len(own))
                    reasons.append(reason)
        every, first = np.unique(np.concatenate(rows), return_index=True)
        return every, np.concatenate(numbers)[first], reasons

    def _reasons(self, rows: Ints) -> Ints:
        """For each of these rows, the number of the reason why it is bad, or else -1."""
        bad, numbers, _ = self._bad_rows
        place = bad.searchsorted(rows)
        return np.where(bad[place] == rows, numbers[place], -1)

    def _without(self, lost: dict[int, str], batch: Batches, problems: list[Problem]) -> Batches:
        """Leave out the rows of `lost` spans, and those with a bad value."""
        if not (lost or self._bad_rows[2]):
            return batch

        def count(rows: NDArray[np.bool_]) -> int:  # a document that is cut counts where it begins
            return int(rows.sum() if batch.cuts is None else batch.cuts[rows, BEGINS].sum())

        spans, reasons = self.table.span_of(batch.rows), self._reasons(batch.rows)
        keep = reasons < 0
        for number in sorted(lost.keys() & spans.tolist()):
            rows = spans == number
            problems.append(Problem(lost[number], count(rows), self.table.spans[number].path))
            keep[rows], reasons[rows] = False, -1
        for number in np.unique(reasons[reasons >= 0]).tolist():
            where, reason = self.locate(batch.rows[reasons == number]), self._bad_rows[2][number]
            problems.append(Problem(f"{where}: {reason}", count(reasons == number)))
        return batch if keep.all() else batch.keeping(keep)


def _one_of(batches: Batches, number: int) -> Batches:
    """As `batches.run` gives it, but with views of its rows."""
    own = slice(start := int(batches.starts[number]), start + int(batches.sizes[number]))
    lines, cuts = (None if each is None else each[own] for each in (batches.lines, batches.cuts))
    widths = None if batches.widths is None else batches.widths[number : number + 1]
    sizes = batches.sizes[number : number + 1]
    return Batches(batches.rows[own], 0 * sizes, sizes, widths, lines, cuts)
