"""Gathers a batch that has decoded fields, of which the kernel cannot lay out every kind."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardloader.collate.decoders.padded import SHAPE, PaddedColumn
from shardloader.collate.spec import BatchSpec, Field
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, DenseColumn, Ints
from shardloader.columns.layout import CELLS, ITEMS
from shardloader.plan.recipes.base import Batches

Gathering = Callable[[BatchSpec, Mapping[str, Column]], tuple[Any, Ints]]


def gather_padded(
    gather: Gathering,
    spec: BatchSpec,
    columns: Mapping[str, Column],
    plan: Batches,
    pool: Pool | None,
) -> tuple[Any, Ints]:
    """Make each padded field as wide as the recipe wants it, and give it to `gather` as a dense
    one, followed by its shapes."""
    recipe, fields, by = spec.recipe, dict(spec.fields), dict(spec.by)
    dense: dict[str, Column] = {}
    items = cells = 0
    for name, column in columns.items():
        if not isinstance(column, PaddedColumn):
            dense[name] = column
            continue
        if (place := by.pop(name, None)) is not None or callable(recipe.by):
            width = column.width + -column.width % recipe.round_to
            if place is not None and (room := recipe._room(plan, place)) is not None:
                width = int(room[0]) if recipe._fills_room else min(width, int(room[0]))
            column = column.with_width(width, pool)
        items += int(column.lengths().sum())
        cells += column.width * (recipe._full_size() or len(column))
        dense |= {name: DenseColumn(column.array), name + SHAPE: DenseColumn(column.shapes)}
        fields[name] = Field(name, pad=column.pad[()] if column.pad.tobytes().strip(b"\0") else 0)
    batch, batch_stats = gather(replace(spec, fields=fields, by=by), dense)
    batch_stats[[ITEMS, CELLS]] += items, cells
    return batch, batch_stats
