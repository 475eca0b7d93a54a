"""Turns planned rows of named columns into batches: gathered, cast, padded or packed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from shardloader.collate.fields import Field
from shardloader.collate.runs import CELLS, ITEMS, ROWS
from shardloader.columns import (
    Column,
    Empty,
    FieldType,
    Gather,
    Ints,
    Stripe,
    TextGather,
    longest,
    numbering,
    offsets_of,
    pad_value,
)
from shardloader.columns.kernel import kernel
from shardloader.errors import ConfigError, DataError
from shardloader.plan.recipes import Batches, Packed, Recipe

INDEX = "_index"
_PLAIN = Field()


@dataclass(frozen=True)
class Form:
    """What a batch looks like. `by` gives, for each field whose length counts, its place in the
    recipe's table of lengths."""

    fields: Mapping[str, Field]
    by: Mapping[str, int]
    recipe: Recipe
    index: bool

    def field(self, name: str) -> Field:
        return self.fields.get(name, _PLAIN)

    def companions(self, name: str, kind: str) -> list[str]:
        """The arrays that come with a field."""
        if kind != "ragged":
            return []
        mask = self.field(name).mask
        if isinstance(self.recipe, Packed) and name in self.by:
            return [f"{name}_segment", f"{name}_position", *([mask] if mask else [])]
        # One mask speaks for every copy of a stored field, such as a model's inputs and labels.
        stored = self.field(name).stored_name
        masked = any(other.mask and other.stored_name == stored for other in self.fields.values())
        return [mask] if mask else [] if masked else [f"{name}_length"]

    def check(self, types: Mapping[str, FieldType]) -> None:
        owners = {INDEX: "index=True"} if self.index else {}
        for name, stored in types.items():
            field = self.field(name)
            for key in (name, *self.companions(name, stored.kind)):
                if key in owners:
                    raise ConfigError(
                        f"a batch would have {key!r} twice, for {owners[key]} and for field "
                        f"{name!r}; rename one, or leave it out, with fields={{...}}"
                    )
                owners[key] = f"field {name!r}"
            if field.mask and stored.kind != "ragged":
                raise ConfigError(f"field {name!r} is {stored}, and only a ragged one has a mask")
            if stored.dtype is not None:
                pad_value(field.pad, stored.dtype if field.dtype is None else field.dtype, name)
            elif field.dtype is not None:
                raise ConfigError(
                    f"field {name!r} is {stored}, and cannot be cast to {field.dtype}"
                )


@dataclass(frozen=True)
class Assembled:
    """A run of batches, kept field by field until it is delivered."""

    fields: dict[str, Iterable[Any]]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.fields.values() if isinstance(part, Stripe))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        values = zip(*self.fields.values(), strict=True)
        return map(kernel.named, repeat(tuple(self.fields)), values)


@dataclass(frozen=True)
class _Slots:
    """Rows with filler (-1) among them, and how batches are shaped of them."""

    rows: Ints
    bounds: Ints
    leading: list[Ints]
    places: Ints | None = None  # where the planned rows went, if there is filler

    def spread(self, values: Ints, filler: int) -> Ints:
        if self.places is None:
            return values
        spread = np.full(len(self.rows), filler, np.int64)
        spread[self.places] = values
        return spread


class Assembler:
    def __init__(self, form: Form, columns: Mapping[str, Column]) -> None:
        self._form, self._names = form, list(columns)
        self.gathers: dict[str, Gather] = {}
        self._listers: dict[str, Callable[[Ints], list[Any]]] = {}
        for name, column in columns.items():
            field = form.field(name)
            if column.type.dtype is not None:
                self.gathers[name] = Gather(column, name=name, pad=field.pad, dtype=field.dtype)
            elif column.type.kind == "object":
                self._listers[name] = partial(_objects, column)
            else:
                self._listers[name] = TextGather(column)

    def __call__(
        self, batches: Batches, index: Ints | None, empty: Empty, transformed: bool = False
    ) -> tuple[Assembled, Ints]:
        """Consecutive batches and their tally. `transformed` columns are one batch's own rows, in
        order; one of those that has no room is an error, where a stored one is cut."""
        form, slots = self._form, self._slots(batches)
        tally = np.zeros((len(batches), 3), np.int64)
        tally[:, ROWS] = batches.sizes
        parts: dict[str, Iterable[Any]] = {}
        for name in self._names:
            if name in self._listers:
                parts[name] = _listed(self._listers[name](slots.rows), slots)
            elif (
                transformed
                and slots.places is None
                and form.field(name).dtype is None
                and not self.gathers[name].ragged
            ):
                parts[name] = self.gathers[name].column.buffers()
            elif not self.gathers[name].ragged:
                parts[name] = self.gathers[name](slots.rows, slots.bounds, empty).shaped(
                    slots.leading
                )
            else:
                make = (
                    self._packed if batches.lines is not None and name in form.by else self._padded
                )
                stripes, items, cells = make(name, batches, slots, empty, not transformed)
                parts.update(zip([name, *form.companions(name, "ragged")], stripes, strict=False))
                tally[:, ITEMS] += items
                tally[:, CELLS] += cells
        if index is not None:
            parts[INDEX] = Stripe.split(slots.spread(index, -1), slots.leading, empty)
        return Assembled(parts), tally

    def _slots(self, batches: Batches) -> _Slots:
        size, count = self._form.recipe._full_size(), len(batches)
        if size is None:
            return _Slots(batches.rows, batches.bounds, [batches.sizes])
        leading = [np.full(count, size)]
        if batches.lines is None:
            filled, room = batches.sizes, leading[0]
        else:  # one value a segment, and as many segments as the batch's fullest line has
            filled = _line_sizes(batches, size)
            leading.append(filled.reshape(count, size).max(axis=1))
            room = np.repeat(leading[1], size)
        places = np.repeat(offsets_of(room - filled)[:-1], filled) + np.arange(len(batches.rows))
        rows = np.full(room.sum(), -1, np.int64)
        rows[places] = batches.rows
        return _Slots(rows, offsets_of(np.prod(leading, axis=0)), leading, places)

    def _padded(
        self, name: str, batches: Batches, slots: _Slots, empty: Empty, cut: bool
    ) -> tuple[list[Stripe], Ints, Ints]:
        gather, recipe, place = self.gathers[name], self._form.recipe, self._form.by.get(name)
        lengths, sizes = gather.lengths(slots.rows), np.diff(slots.bounds)
        widths = longest(lengths, slots.bounds)
        if place is not None:
            room = recipe._room(batches, place)
            if room is not None and (widths > room).any():
                if not cut:
                    raise _outgrown(name, widths.max(), room.min(), recipe)
                lengths = np.minimum(lengths, np.repeat(room, sizes))
                widths = np.minimum(widths, room)
            widths = recipe._widths(widths, batches, place)
        padded = gather(slots.rows, slots.bounds, empty, widths).shaped(slots.leading)
        if self._form.field(name).mask:
            companion = numbering(lengths, slots.bounds, widths, empty).shaped(slots.leading)
        else:
            companion = Stripe.split(lengths, slots.leading, empty)
        return [padded, companion], np.add.reduceat(lengths, slots.bounds[:-1]), sizes * widths

    def _packed(
        self, name: str, batches: Batches, slots: _Slots, empty: Empty, cut: bool
    ) -> tuple[list[Stripe], Ints, Ints]:
        gather, recipe = self.gathers[name], self._form.recipe
        assert isinstance(recipe, Packed)
        lengths, lines = gather.lengths(batches.rows), slots.leading[0]
        lengths = np.minimum(lengths, recipe.length) if cut else lengths
        bounds = offsets_of(_line_sizes(batches, recipe.rows))
        used = np.diff(offsets_of(lengths)[bounds])
        if used.max() > recipe.length:
            raise _outgrown(name, used.max(), recipe.length, recipe)
        widths = np.full(len(used), recipe.length)
        stripes = [
            gather.packed(batches.rows, bounds, lines, recipe.length, empty),
            numbering(lengths, bounds, widths, empty, lines),
            numbering(lengths, bounds, widths, empty, lines, positions=True),
        ]
        if self._form.field(name).mask:
            stripes.append(numbering(used, offsets_of(lines), widths[: len(lines)], empty))
        return stripes, used.reshape(-1, recipe.rows).sum(axis=1), lines * recipe.length


def _line_sizes(batches: Batches, lines: int) -> Ints:
    """The rows in each line of each packed batch."""
    assert batches.lines is not None
    line = np.repeat(np.arange(len(batches)) * lines, batches.sizes) + batches.lines
    return np.bincount(line, minlength=len(batches) * lines)


def _outgrown(name: str, length: int, room: int, recipe: Recipe) -> DataError:
    return DataError(
        f"the transform made field {name!r} outgrow its room in {recipe!r} ({length:,} items "
        f"where {room:,} fit); batches are planned from stored lengths, so lengthen rows when "
        "the shards are prepared"
    )


def _objects(column: Column, rows: Ints) -> list[Any]:
    return [None if row < 0 else column[row] for row in rows.tolist()]


def _listed(values: list[Any], slots: _Slots) -> list[list[Any]]:
    lists = [values[start:stop] for start, stop in pairwise(slots.bounds.tolist())]
    if len(slots.leading) == 1:
        return lists
    return [
        [items[at : at + width] for at in range(0, len(items), width)]
        for items, width in zip(lists, slots.leading[1].tolist(), strict=True)
    ]
