"""What the stored rows and the items of `load` share on the row path: a plan, and the gather."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from shardloader.collate.causal import check_labels, check_unpacked
from shardloader.collate.followers import after_transform, check_lost, masks_lost
from shardloader.collate.padding import PADDED_BY
from shardloader.collate.parts import Context
from shardloader.collate.rows import BatchResult, RowBatch
from shardloader.collate.runs import Run, RunRequest
from shardloader.collate.spans import SpanTable, Truncation
from shardloader.collate.spec import INDEX, SOURCE, BatchSpec, Field
from shardloader.columns.allocator import UNPOOLED, Pool
from shardloader.columns.column import Column, DenseColumn, FieldType, Ints, TextColumn
from shardloader.columns.kernel import kernel
from shardloader.columns.layout import BYTES, CUT_ITEMS, CUT_ROWS, ROWS, STAT_COLUMNS
from shardloader.errors import ConfigError, DataError
from shardloader.execution.generators import call_seeded, generators_put_back
from shardloader.execution.task import section
from shardloader.outputs.trees import array_bytes
from shardloader.plan.recipes.base import Batches
from shardloader.sources.items import Datasets, Probe, lengths_in
from shardloader.sources.problems import Problem

# So much of a run is gathered ahead of its batch transform, which then finds it in the CPU's cache.
_GATHERED_BYTES = 512 << 10


class WindowRows:
    """What the batches of a window share on the row path."""

    def __init__(self, context: Context, table: SpanTable, truncation: Truncation | None) -> None:
        self.context, self.table, self.truncation = context, table, truncation
        #: For each set of fields that the user's code has given, the spec of such a batch.
        self.specs: dict[Any, BatchSpec] = {}
        #: For the names that a transform was given and has returned, the masks that it has lost.
        self.lost: dict[Any, list[str]] = {}


def transformed_run(
    batch_transform: Callable[[Any], Any],
    gather: Callable[[RunRequest, Pool], tuple[list[Run], object]],
    start: Callable[[int, list[Problem]], "PlannedBatch"],
    wanted: RunRequest,
    pool: Pool,
) -> Callable[[int, list[Problem]], BatchResult]:
    """A function that makes the wanted batches by number, where the only code of the user's is a
    batch transform. `gather` has the kernel make a run, and `start` begins a batch on the row path,
    which is needed only to name the rows at fault."""
    ready: Iterator[tuple[Any, Ints]] = iter(())
    following = wanted.first
    fields = cache(lambda: start(wanted.first, []).spec.fields)

    def make(number: int, problems: list[Problem]) -> BatchResult:
        nonlocal ready, following
        if number != following or (made := next(ready, None)) is None:
            try:
                (run,), _ = gather(wanted._replace(first=number, most_bytes=_GATHERED_BYTES), pool)
            except DataError:
                ready = iter(())
                return start(number, problems).make(None, batch_transform)
            made = next(ready := zip(run.batches, run.batch_stats, strict=True))
        following = number + 1
        token = PADDED_BY.set(fields)
        try:
            with section(batch_transform):
                return batch_transform(made[0]), made[1]
        except Exception as error:
            batch = start(number, problems)
            batch.fail(error, batch.kept, "batch_transform")
            return None
        finally:
            PADDED_BY.reset(token)

    return make


class PlannedBatch(RowBatch):
    """`plan` is this batch as the recipe laid it out, and `seed` decides the draws of decoders.
    A `repeated` batch only fills up a rank's steps, so its rows have no `_index`. `pool` has the
    memory for decoded rows."""

    window: WindowRows
    spec: BatchSpec
    _gathered_by: BatchSpec | None = None  # it also has the fields that a transform made

    def __init__(
        self,
        window: WindowRows,
        locate: Callable[[Ints], str],
        pool: Pool,
        repeated: bool,
        plan: Batches,
        number: int,
        problems: list[Problem],
        seed: int,
    ) -> None:
        super().__init__(plan.rows, number, locate, window.context.skip, problems)
        self.window, self.context, self.plan, self.pool = window, window.context, plan, pool
        self.spec, self.seed, self.repeated = self.context.batch_spec, seed, repeated
        #: The items that each row loses, to the plan and then to decoders.
        self.cut = window.truncation.of(plan.rows) if window.truncation else 0 * plan.rows

    @abstractmethod
    def assemble(self, places: Sequence[int], plan: Batches) -> tuple[Any, Ints]:
        """The batch of these rows, of which there is at least one. `plan` has only them."""

    @abstractmethod
    def probed(self) -> Probe:
        """Try the user's code on some rows. One that fails is reported in its own batch."""

    def make(self, transform: Any, batch_transform: Any, name: str | None = None) -> BatchResult:
        token = PADDED_BY.set(lambda: (self._gathered_by or self.spec).fields)
        try:
            return super().make(transform, batch_transform, name)
        finally:
            PADDED_BY.reset(token)

    def transform(self, transform: Any) -> None:
        """CausalLM sees only what the transform returns, so that must include the masks."""
        if not (causal := self.spec.causal):
            super().transform(transform)
            return
        rows = [dict(row) if isinstance(row, (dict, Mapping)) else {} for row in self.values]
        super().transform(transform)
        for place in self.kept:
            given, made, lost = rows[place], self.values[place], self.window.lost
            if isinstance(made, (dict, Mapping)) and not given.keys() <= made.keys():
                if (names := (tuple(given), tuple(made))) not in lost:
                    lost[names] = masks_lost(self.spec, causal, *names)
                for name in lost[names]:
                    check_lost(name, given, made)

    def probe(self) -> Probe:
        """Every worker tries the same rows with the same seed, and so decides alike."""
        owner: Datasets = self.context.datasets or self.spec.trial
        if owner.probe is None:
            with generators_put_back():
                owner.probe = call_seeded(0, self.probed)
        return owner.probe

    def row(self, place: int) -> Any:
        """What a `collate_fn` is given of a row."""
        return self.values[place]

    def collate(self, places: Sequence[int]) -> BatchResult:
        if not places:
            return None
        plan, cut = self.plan, self.cut
        if len(places) < len(self.rows):
            keep = np.isin(np.arange(len(self.rows)), places)
            plan, cut = plan.keeping(keep), cut[keep]
        collate_fn = self.spec.collate_fn
        made = self._collated(collate_fn, places) if collate_fn else self.assemble(places, plan)
        if made and np.count_nonzero(cut):
            made[1][[CUT_ROWS, CUT_ITEMS]] = np.count_nonzero(cut), cut.sum()
        return made

    def _collated(self, collate_fn: Callable[[Any], Any], places: Sequence[int]) -> BatchResult:
        rows = list(map(self.row, places))
        try:
            with section(collate_fn):
                made = collate_fn(rows)
        except Exception as error:
            self.fail(error, places, "collate_fn")
            return None
        if self.spec.index:
            if not isinstance(made, MutableMapping):
                raise ConfigError(
                    f"index=True adds {INDEX!r} to each batch, so collate_fn must return a dict, "
                    f"not a {type(made).__name__}"
                )
            table, numbers = self.window.table, self.rows[list(places)]
            made[INDEX] = np.full(len(rows), -1) if self.repeated else table.numbers(numbers)
            made.update({SOURCE: table.sources(numbers)} if self.spec.source else {})
        return made, _stats_of(
            len(rows), array_bytes(dict(made) if isinstance(made, Mapping) else made)
        )

    def spec_for(
        self,
        columns: Mapping[str, Column],
        stored: Mapping[str, FieldType],
        renamed: Mapping[str, str],
    ) -> BatchSpec:
        """The spec for the columns that the user's code gave, in place of the `stored` fields."""
        types, specs = {name: column.type for name, column in columns.items()}, self.window.specs
        key = *types.items(), *stored, *renamed.items(), *self.spec.by, *(self.spec.follows or ())
        if key not in specs:
            specs[key] = after_transform(self.spec, types, stored, renamed, self._lengths_made)
        return specs[key]

    def _lengths_made(self, name: str) -> Ints:
        return lengths_in(self.probe().after, name)

    def final_pool(self, rows: int) -> Pool | None:
        """What to give `batch_array` for a batch of so many rows. Its memory lasts for the task, so
        it is neither for a batch transform, which may keep it, nor for trials with fewer rows."""
        return None if self.context.batch_transform or rows < len(self.rows) else self.pool

    def room(self) -> dict[str, int]:
        """The most items that a row may have in each field that the recipe limits."""
        limit = self.limit()
        return {} if limit is None else {name: limit[n] for name, n in self.spec.by.items()}

    def cut_row(self, row: dict[str, Any], room: Mapping[str, int], mask: str) -> dict[str, Any]:
        """Cut a whole row to its room. As in the kernel, the stored padding that this attention
        mask marks is lost before any token."""
        by, flags = self.spec.by, np.asarray(row[mask]) != 0
        first = min(flags.argmax(), len(flags) - room[mask]) if len(flags) > room[mask] else 0
        for name in room.keys() & row.keys():
            row[name] = row[name][first if by[name] == by[mask] else 0 :][: room[name]]
        return row

    def limit(self) -> Ints | None:
        """The same for each column of the recipe's table of lengths."""
        fields, widths = max(self.spec.by.values(), default=-1) + 1, self.plan.widths
        return self.spec.recipe._limit(fields) if widths is None else widths[0]

    def gather(
        self, spec: BatchSpec, columns: Mapping[str, Column], plan: Batches, pool: Pool = UNPOOLED
    ) -> tuple[Any, Ints]:
        """Pad or pack `columns`, which hold the rows of `plan` in order."""
        gather, self._gathered_by = partial(self._gather, plan=plan, pool=pool), spec
        if not self.context.decoders:
            return gather(spec, columns)
        from shardloader.collate.decoders.on_device import defer
        from shardloader.collate.decoders.padded_batch import gather_padded

        final = self.final_pool(len(plan.rows))
        batch, batch_stats = gather_padded(gather, spec, columns, plan, final)
        defer(batch, batch_stats, self.context.decoders, columns, plan.rows, self.locate)
        return batch, batch_stats

    def _gather(
        self, spec: BatchSpec, columns: Mapping[str, Column], plan: Batches, pool: Pool
    ) -> tuple[Any, Ints]:
        """Columns that need no cast, padding or filler are in the batch as they are."""
        count, ready = len(plan.rows), dict[str, Any]()
        loss = spec.loss_fields({n: c.type for n, c in columns.items()}) if spec.causal else None
        if loss:  # `bind` could not see these
            check_unpacked(columns)
        if loss and loss.labels:
            check_labels(columns[loss.tokens], columns[loss.labels], loss.labels)
        if not (spec.causal or plan.lines is not None or (spec.recipe._full_size() or 0) > count):
            ready = {n: c for n, c in columns.items() if _is_ready(c, spec.field(n))}
        batch: dict[str, Any] = {}
        batch_stats = _stats_of(count)
        if len(ready) < len(columns) or spec.index or spec.marks_filler:
            table, places = self.window.table, np.arange(count)
            spans = places, places if self.repeated else table.numbers(plan.rows) - places
            sources = DenseColumn(table.sources(plan.rows)) if spec.source else None
            gather = spec.gather(columns, spans, sources=sources, without=ready)
            selection = spec.select(replace(plan, rows=places), self.repeated)
            (gathered,), (batch_stats,), _ = gather(selection, pool)
            for name, column in columns.items() if ready else ():  # the keys keep their order
                batch |= dict.fromkeys([name, *spec.companions(name, column.type.kind)])
            batch |= gathered
        for name, column in ready.items():
            if type(column) is DenseColumn:
                batch[name] = np.ascontiguousarray(column.array)
            else:
                batch[name] = kernel.strings(column.utf8, column.offsets, column.binary)
            batch_stats[BYTES] += column.nbytes
        return batch, batch_stats


def _is_ready(column: Column, field: Field) -> bool:
    return type(column) in (DenseColumn, TextColumn) and field.dtype is None and not field.classes


def _stats_of(rows: int, nbytes: int = 0) -> Ints:
    batch_stats = np.zeros(STAT_COLUMNS, np.int64)
    batch_stats[ROWS], batch_stats[BYTES] = rows, nbytes
    return batch_stats
