"""What arrays a batch of `load` has, and how the kernel is asked for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.fields import Field
from shardloader.columns import (
    LARGE_BYTES,
    Arrangement,
    Column,
    FieldType,
    Gather,
    Ints,
    Kind,
    Selection,
    Take,
    offsets_of,
    pad_value,
)
from shardloader.errors import ConfigError, DataError
from shardloader.plan.recipes import Batches, Packed, Recipe

INDEX = "_index"
_PLAIN = Field()


class Outgrown(DataError):
    """A transform's rows are too long for their batch. It has room for those that `fit`."""

    fit: NDArray[np.bool_]


@dataclass(frozen=True)
class Form:
    """What a batch looks like. `by` gives, for each field whose length counts, its place in the
    recipe's table of lengths. `made` are the fields that the transform is to make."""

    fields: Mapping[str, Field]
    by: Mapping[str, int]
    recipe: Recipe
    index: bool
    made: Mapping[str, Field] | None = None

    def field(self, name: str) -> Field:
        return self.fields.get(name, _PLAIN)

    def companions(self, name: str, kind: str) -> list[tuple[str, Kind]]:
        """The arrays that come with a field."""
        if kind != "ragged":
            return []
        field = self.field(name)
        mask = [(field.mask, Kind.MASK)] if field.mask else []
        if self._packs(name):
            return [(f"{name}_segment", Kind.SEGMENTS), (f"{name}_position", Kind.POSITIONS), *mask]
        # One mask speaks for every copy of a stored field, such as a model's inputs and labels.
        masked = any(f.mask and f.stored_name == field.stored_name for f in self.fields.values())
        return mask if masked else [(f"{name}_length", Kind.LENGTHS)]

    def check(self, types: Mapping[str, FieldType]) -> None:
        owners = {INDEX: "index=True"} if self.index else {}
        for name, stored in types.items():
            field = self.field(name)
            for key in (name, *(key for key, _ in self.companions(name, stored.kind))):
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

    def gather(
        self,
        columns: Mapping[str, Column],
        spans: tuple[Ints, Ints],
        paths: tuple[bytes, ...] = (),
        one_batch: bool = False,
    ) -> Gather:
        """`spans` number the rows for `_index`. With `one_batch`, the columns are a batch's own
        rows, in order, and need not outlive it."""
        takes = [self._take(name, column, one_batch) for name, column in columns.items()]
        index = (INDEX, *spans) if self.index else None
        return Gather(takes, self.recipe._full_size() or 0, index, paths)

    def select(self, batches: Batches, repeated: bool = False) -> Selection:
        places = range(max(self.by.values(), default=-1) + 1)
        rooms = [room for n in places if (room := self.recipe._room(batches, n)) is not None]
        table = np.stack(rooms, axis=1) if rooms else None
        return Selection(
            batches.rows, batches.starts, batches.sizes, batches.lines, table, repeated
        )

    def check_room(self, columns: Mapping[str, Column], batch: Batches) -> None:
        """A stored row that has no room is cut, but one that a transform has made is an error."""
        for name, place in self.by.items():
            if (room := self.recipe._room(batch, place)) is None:
                continue
            used = lengths = columns[name].lengths()
            if batch.lines is not None:
                used = np.diff(offsets_of(used)[offsets_of(np.bincount(batch.lines))])
            if used.max() > room[0]:
                error = Outgrown(
                    f"the transform made field {name!r} outgrow its room in {self.recipe!r} "
                    f"({used.max():,} items where {room[0]:,} fit); batches are planned from "
                    "stored lengths, so lengthen rows when the shards are prepared"
                )
                error.fit = self._fitting(lengths, batch, place)
                raise error

    def _fitting(self, lengths: Ints, batch: Batches, place: int) -> NDArray[np.bool_]:
        """The most rows that the batch has room for: its shortest, or those of each line."""
        lines = np.zeros(len(lengths), np.int64) if batch.lines is None else batch.lines
        order = np.lexsort((lengths, lines))
        used = lengths[order]
        if batch.lines is not None:
            ends = offsets_of(used)
            used = ends[1:] - ends[lines.searchsorted(lines)]
        sizes = np.arange(1, len(lengths) + 1)  # a budget has more room for each of fewer rows
        room: Any = self.recipe._room(replace(batch.pick(0 * sizes), sizes=sizes), place)
        fit = np.empty(len(lengths), bool)
        fit[order] = used <= room
        return fit

    def _packs(self, name: str) -> bool:
        return isinstance(self.recipe, Packed) and name in self.by

    def _take(self, name: str, column: Column, one_batch: bool) -> Take:
        field, recipe, kind = self.field(name), self.recipe, column.type.kind
        as_it_is = one_batch and kind == "dense" and field.dtype is None and not recipe._full_size()
        if as_it_is and column.nbytes >= LARGE_BYTES:
            return Take(name, column, lister=lambda _: column.buffers())
        shaped = name in self.by
        has_room = shaped and recipe._limit(1) is not None
        return Take(
            key=name,
            column=column,
            name=name,
            dtype=field.dtype,
            pad=field.pad,
            arrangement=Arrangement.PACKED if self._packs(name) else Arrangement.PADDED,
            round_to=recipe.round_to if shaped else 1,
            room=self.by[name] if has_room else -1,
            fixed=has_room and recipe._fills_room,
            companions=dict(self.companions(name, kind)),
        )
