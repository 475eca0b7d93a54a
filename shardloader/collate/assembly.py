"""What arrays a batch of `load` has, and how the kernel is asked for them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.causal import CausalLM, complete
from shardloader.collate.fields import Field
from shardloader.collate.rows import Outgrown
from shardloader.columns import (
    LARGE_BYTES,
    Arrangement,
    Column,
    DenseColumn,
    FieldType,
    Gather,
    Ints,
    Kind,
    Selection,
    Take,
    offsets_of,
    pad_value,
)
from shardloader.errors import ConfigError
from shardloader.plan.recipes import Batches, Concat, Lines, Recipe
from shardloader.plan.recipes.sampling import LOSS_MASK

INDEX, SOURCE = "_index", "_source"
_PLAIN = Field()


@dataclass(frozen=True)
class Form:
    """What a batch looks like. `by` gives, for each field whose length counts, its place in the
    recipe's table of lengths. `made` are the fields that the transform is to make. `along` has
    the fields that are laid out as another is, and must be as long, each with that other's name."""

    fields: Mapping[str, Field]
    by: Mapping[str, int]
    recipe: Recipe
    index: bool
    made: Mapping[str, Field] | None = None
    source: bool = False
    causal: CausalLM | None = None
    along: Mapping[str, str] | None = None

    def field(self, name: str) -> Field:
        return self.fields.get(name, _PLAIN)

    def with_along(
        self, types: Mapping[str, FieldType], as_long: Callable[[str, str], bool]
    ) -> "Form":
        """This form, with the fields that go along with the tokens: a loss mask, and for `Concat`
        any that is as long. `as_long` tells that from the data, given two stored names."""
        ragged = [name for name, stored in types.items() if stored.kind == "ragged"]
        if not (tokens := next((name for name in ragged if self.by.get(name) == 0), None)):
            return self
        along, concat = {}, isinstance(self.recipe, Concat)
        for name in (name for name in ragged if self.by.get(name) != 0):
            stored, like = str(self.field(name).stored_name), str(self.field(tokens).stored_name)
            is_mask = LOSS_MASK in (name, stored) and (concat or self.recipe.by is None)
            could = concat and not self.field(name).flat
            if is_mask or (could and (name in self.by or as_long(stored, like))):
                along[name] = tokens
        if names := self.going_along(along)._for_causal(types):
            tokens, mask = names
            along |= {mask: tokens} if mask and mask in ragged and tokens in self.by else {}
        return self.going_along(along)

    def going_along(self, along: Mapping[str, str] | None) -> "Form":
        places = {name: self.by.get(other, 0) for name, other in (along or {}).items()}
        return replace(self, by=places | dict(self.by), along=along)

    def companions(self, name: str, kind: str) -> list[tuple[str, Kind]]:
        """The arrays that come with a field."""
        if kind != "ragged":
            return []
        field = self.field(name)
        if field.flat:
            return [(f"{name}_offsets", Kind.OFFSETS)]
        mask = [(field.mask, Kind.MASK)] if field.mask else []
        if self._packs(name):
            return [(f"{name}_segment", Kind.SEGMENTS), (f"{name}_position", Kind.POSITIONS), *mask]
        # One mask speaks for every copy of a stored field, such as a model's inputs and labels.
        copies = (f for f in self.fields.values() if f.stored_name == field.stored_name)
        masked = any(f.mask and f.pad_side == field.pad_side for f in copies)
        return mask if masked else [(f"{name}_length", Kind.LENGTHS)]

    def check(self, types: Mapping[str, FieldType]) -> None:
        owners = {INDEX: "index=True"} if self.index else {}
        owners |= {SOURCE: "index=True"} if self.source else {}
        for name, stored in types.items():
            field = self.field(name)
            for key in (name, *(key for key, _ in self.companions(name, stored.kind))):
                if key in owners:
                    raise ConfigError(
                        f"a batch would have {key!r} twice, for {owners[key]} and for field "
                        f"{name!r}; rename one, or leave it out, with fields={{...}}"
                    )
                owners[key] = f"field {name!r}"
            self._check_field(name, field, stored)
        if self.causal:
            tokens, _ = self._choose(self.causal, types)
            if isinstance(self.recipe, Lines) and tokens not in self.by:
                raise ConfigError(
                    f"CausalLM takes its tokens from field {tokens!r}, which {self.recipe!r} does "
                    f"not lay out in lines; give the recipe by={tokens!r}"
                )

    def _check_field(self, name: str, field: Field, stored: FieldType) -> None:
        if field.mask and stored.kind != "ragged":
            raise ConfigError(f"field {name!r} is {stored}, and only a ragged one has a mask")
        if field.flat or field.pad_side == "left":
            setting = "flat=True" if field.flat else 'pad_side="left"'
            if stored.kind != "ragged":
                raise ConfigError(f"field {name!r} is {stored}, and {setting} needs a ragged one")
            if self._packs(name):
                raise ConfigError(
                    f"field {name!r} is laid out in lines by {self.recipe!r}, so it cannot have "
                    f"{setting}; use Rows, Buckets or Budget"
                )
        dtype = stored.dtype
        if field.classes:
            if stored.kind not in ("text", "binary"):
                raise ConfigError(f"field {name!r} is {stored}, and only text has classes")
            dtype = np.dtype(np.int64)
        if dtype is not None:
            pad_value(field.pad, dtype if field.dtype is None else field.dtype, name)
        elif field.dtype is not None:
            raise ConfigError(f"field {name!r} is {stored}, and cannot be cast to {field.dtype}")

    def gather(
        self,
        columns: Mapping[str, Column],
        spans: tuple[Ints, Ints],
        paths: tuple[bytes, ...] = (),
        one_batch: bool = False,
        sources: Ints | None = None,
    ) -> Gather:
        """`spans` number the rows for `_index`, and `sources` has each row's `_source`. With
        `one_batch`, the columns are a batch's own rows, in order, and need not outlive it."""
        takes = {name: self._take(name, columns, one_batch) for name in columns}
        wanted, finish = list(takes.values()), None
        if self.causal and (names := self._for_causal({n: c.type for n, c in columns.items()})):
            tokens, mask = names
            wanted = [self.causal._take(takes[tokens], takes[mask] if mask else None)]
            finish = complete
        if sources is not None:
            wanted.append(Take(SOURCE, DenseColumn(sources), SOURCE, pad=-1))
        index = (INDEX, *spans) if self.index else None
        segments = self.recipe.max_segments if isinstance(self.recipe, Lines) else None
        return Gather(wanted, self.recipe._full_size() or 0, index, paths, finish, segments or 0)

    def select(self, batches: Batches, repeated: bool = False) -> Selection:
        places = range(max(self.by.values(), default=-1) + 1)
        rooms = [room for n in places if (room := self.recipe._room(batches, n)) is not None]
        table = np.stack(rooms, axis=1) if rooms else None
        rows = batches.rows, batches.starts, batches.sizes, batches.lines
        return Selection(*rows, table, repeated, cuts=batches.cuts)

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
        return isinstance(self.recipe, Lines) and name in self.by

    def _for_causal(self, types: Mapping[str, FieldType]) -> tuple[str, str | None] | None:
        """The fields of its tokens and loss mask, or None if a transform has yet to make them.
        `check` sees the final fields, and raises the error."""
        with suppress(ConfigError):
            return self._choose(self.causal, types) if self.causal else None
        return None

    def _choose(self, causal: CausalLM, types: Mapping[str, FieldType]) -> tuple[str, str | None]:
        renamed = {str(field.stored_name): name for name, field in reversed([*self.fields.items()])}
        # A stored field may be in a batch twice, and the first copy stands for both.
        copies = {name for name in self.fields if name not in renamed.values()}
        by = self.by.keys() - (self.along or {}).keys() - copies
        # A transform may have added fields that are as long, such as labels.
        return causal._choose(types, by & self.fields.keys() or by, renamed)

    def _arrangement(self, name: str) -> Arrangement:
        if self._packs(name):
            return Arrangement.PACKED
        if self.field(name).flat:
            return Arrangement.FLAT
        return Arrangement.LEFT if self.field(name).pad_side == "left" else Arrangement.PADDED

    def _take(self, name: str, columns: Mapping[str, Column], one_batch: bool) -> Take:
        column = columns[name]
        field, recipe, kind = self.field(name), self.recipe, column.type.kind
        filled = not isinstance(recipe, Lines) and (recipe._full_size() or 0) <= len(column)
        as_it_is = one_batch and kind == "dense" and field.dtype is None and filled
        if as_it_is and column.nbytes >= LARGE_BYTES:
            return Take(name, column, lister=lambda _: column.buffers())
        shaped = name in self.by
        has_room = shaped and recipe._limit(1) is not None
        like = (self.along or {}).get(name)
        return Take(
            key=name,
            column=column,
            name=name,
            dtype=field.dtype,
            pad=field.pad,
            arrangement=self._arrangement(name),
            round_to=recipe.round_to if shaped or callable(recipe.by) else 1,
            room=self.by[name] if has_room else -1,
            fixed=has_room and recipe._fills_room,
            companions=dict(self.companions(name, kind)),
            cut=shaped,
            like=like if shaped and like in self.by else None,
            classes=field._lookup if kind in ("text", "binary") else None,
        )
