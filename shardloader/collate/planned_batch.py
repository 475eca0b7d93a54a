"""What the stored rows and the items of `load` share on the row path: a plan, and the gather."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.parts import Context
from shardloader.collate.rows import BatchResult, RowBatch
from shardloader.collate.spans import SpanTable, Truncation
from shardloader.collate.spec import BatchSpec, Field
from shardloader.columns.allocator import UNPOOLED, Pool
from shardloader.columns.column import Column, DenseColumn, FieldType, Ints
from shardloader.columns.dtypes import pad_value
from shardloader.columns.layout import CUT_ITEMS, CUT_ROWS
from shardloader.errors import ConfigError
from shardloader.formats.info import some_of
from shardloader.plan.recipes.base import Batches
from shardloader.plan.recipes.lines import Lines
from shardloader.sources.problems import Problem


class WindowRows(NamedTuple):
    """What a batch needs to know of its window's rows."""

    context: Context
    locate: Callable[[Ints], str]
    table: SpanTable
    truncation: Truncation | None


class PlannedBatch(RowBatch):
    """`plan` is this batch as the recipe laid it out, and `seed` decides the draws of decoders.
    A `repeated` batch only fills up a rank's steps, so its rows have no `_index`."""

    def __init__(
        self,
        window: WindowRows,
        plan: Batches,
        number: int,
        problems: list[Problem],
        seed: int,
        repeated: bool,
    ) -> None:
        super().__init__(plan.rows, number, window.locate, window.context.skip, problems)
        self.window, self.context, self.plan = window, window.context, plan
        self.spec, self.seed, self.repeated = window.context.batch_spec, seed, repeated
        #: The items that each row loses, to the plan and then to decoders.
        self.cut = window.truncation.of(plan.rows) if window.truncation else 0 * plan.rows

    @abstractmethod
    def assemble(self, places: Sequence[int], plan: Batches) -> tuple[Any, Ints]:
        """The batch of these rows, of which there is at least one. `plan` has only them."""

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
        if self.spec.collate_fn is None:
            batch, batch_stats = self.assemble(places, plan)
        else:
            from shardloader.collate.collate_fn import collated

            if (made := collated(self, places)) is None:
                return None
            batch, batch_stats = made
        if cut.any():
            batch_stats[[CUT_ROWS, CUT_ITEMS]] = np.count_nonzero(cut), cut.sum()
        return batch, batch_stats

    def room(self) -> dict[str, int]:
        """The most items that a row may have in each field that the recipe limits."""
        spec, widths = self.spec, self.plan.widths
        fields = max(spec.by.values(), default=-1) + 1
        limit = spec.recipe._limit(fields) if widths is None else widths[0]
        return {} if limit is None else {name: limit[place] for name, place in spec.by.items()}

    def gather(
        self, spec: BatchSpec, columns: Mapping[str, Column], plan: Batches, pool: Pool = UNPOOLED
    ) -> tuple[Any, Ints]:
        """Pad or pack `columns`, which hold the rows of `plan` in order."""
        window, places = self.window, np.arange(len(plan.rows))
        spans = places, places if self.repeated else window.table.numbers(plan.rows) - places
        sources = DenseColumn(window.table.sources(plan.rows)) if spec.source else None
        selection = spec.select(replace(plan, rows=places), self.repeated)

        def gather(spec: BatchSpec, columns: Mapping[str, Column]) -> tuple[Any, Ints]:
            own = spec.gather(columns, spans, one_batch=True, sources=sources)
            (batch,), (batch_stats,), _ = own(selection, pool)
            return batch, batch_stats

        if not self.context.decoders:
            return gather(spec, columns)
        from shardloader.collate.decoders.on_device import defer
        from shardloader.collate.decoders.padded_batch import gather_padded

        batch, batch_stats = gather_padded(gather, spec, columns, plan, pool)
        defer(batch, batch_stats, self.context.decoders, columns, plan.rows, self.locate)
        return batch, batch_stats


def spec_after(
    spec: BatchSpec,
    columns: Mapping[str, Column],
    stored: Mapping[str, FieldType],
    renamed: Mapping[str, str],
) -> BatchSpec:
    """The spec for the columns that a transform gave.

    A new ragged field is shaped like one in `by` if it is as long, row for row, if it takes the
    place of that one, or if `fields` declares it and it is not flat."""
    made = spec.made or {}
    if missing := [name for name in made if name not in columns]:
        raise ConfigError(
            f"there is no field {missing[0]!r}, which `fields` names: it is not stored, and the "
            f"transform gave {some_of(columns)}"
        )
    ragged = {name: c.lengths() for name, c in columns.items() if c.type.kind == "ragged"}
    by = {name: place for name, place in spec.by.items() if name in ragged}
    new, replaced = ragged.keys() - stored.keys(), {*by.values()} != {*spec.by.values()}
    by |= {name: spec.by[old] for name, old in renamed.items() if old in spec.by and name in new}
    known, replaced = dict(by), replaced and not isinstance(spec.recipe, Lines)
    for name in new - known.keys():
        if name in made and made[name].flat and not replaced:
            continue
        if twins := [other for other in known if np.array_equal(ragged[other], ragged[name])]:
            by[name] = known[twins[0]]
        elif spec.by and (name in made or replaced):
            by[name] = min({*spec.by.values()} - {*known.values()}, default=0)
    if spec.by and not by and len(ragged) == 1:  # renamed
        by = dict.fromkeys(ragged, 0)
    if isinstance(spec.recipe, Lines) and not by:
        raise ConfigError(f"the transform must keep {some_of(spec.by)}, which is to be packed")
    had = [name for name, field in stored.items() if field.kind == "ragged"]
    if len(had) == len(ragged) == len(new) == 1:
        renamed = {**renamed, **dict.fromkeys(new, had[0])}
    padded = {}
    for name, old in renamed.items():
        if name not in stored and (dtype := columns[name].type.dtype) is not None:
            with suppress(ConfigError):  # the transform has given it a type that cannot hold that
                pad_value(spec.field(old)._pad, dtype, name)
                padded[name] = Field(name, pad=spec.field(old).pad)
                if name in ragged:
                    was = spec.field(old)
                    padded[name] = replace(padded[name], flat=was.flat, pad_side=was.pad_side)
    texts = {name for name, field in stored.items() if field.dtype is None}
    coded = {  # the transform was given their codes
        name: replace(spec.field(name), classes=None)
        for name, column in columns.items()
        if name in texts and spec.field(name).classes and column.type.dtype is not None
    }
    after = replace(spec, by=by, fields={**spec.fields, **coded, **padded, **made})
    after.check({name: column.type for name, column in columns.items()})
    return after
