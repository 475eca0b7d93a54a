"""Fetches a batch's rows from the datasets of `Items`, and makes a batch of their shape."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader import pickles
from shardloader.collate.assembly import INDEX, SOURCE, Form
from shardloader.collate.causal import mask_left_out
from shardloader.collate.decoders.batch import decode_item
from shardloader.collate.decoders.on_device import defer
from shardloader.collate.fields import Field, stored_names
from shardloader.collate.one_batch import BatchMaker, Made, Mask
from shardloader.collate.structures import Leaves, column_of, copy_of, is_sequence
from shardloader.collate.transforming import form_after
from shardloader.columns import FieldType, Ints, cast
from shardloader.columns.layout import COUNT, FIRST
from shardloader.errors import ConfigError, DataError
from shardloader.execution import call_seeded, mark, section
from shardloader.execution.pickling import dump
from shardloader.execution.seeding import generators_put_back
from shardloader.formats.info import some_of
from shardloader.plan.recipes import Batches
from shardloader.plan.recipes.sampling import LOSS_MASK
from shardloader.sources.problems import Problem

_ANY_RAGGED = FieldType("ragged", np.dtype(np.int64))


class Fetcher:
    """Stands where a loader's transform does, as the user's code that makes each row.

    Rows are numbered through all `datasets`. `lengths` are those that were declared, by field, and
    `probed` some rows that show which fields vary in length."""

    def __init__(
        self,
        datasets: Sequence[Any],
        transform: Callable[[Any], Any] | None,
        lengths: Mapping[str, NDArray[Any]],
        probed: Sequence[int],
    ) -> None:
        self.datasets, self.transform = datasets, transform
        self.lengths, self.probed = lengths, probed
        self.__name__ = f"{type(datasets[0]).__name__}.__getitem__"
        self.varying: set[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("Fetcher", self.datasets, self.transform, self.lengths, self.probed)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.datasets))]

    def __call__(self, row: Any) -> Any:
        source = bisect.bisect_right(self._starts, row) - 1
        return self.datasets[source][row - self._starts[source]]

    def together(self, rows: list[int]) -> list[Any] | None:
        """The items in one call, where a lone dataset offers that."""
        fetch = len(self.datasets) == 1 and getattr(self.datasets[0], "__getitems__", None)
        if not fetch:
            return None
        if not isinstance(items := fetch(rows), list | tuple) or len(items) != len(rows):
            raise ConfigError(
                f"the dataset's __getitems__ must give a list with an item for each of the "
                f"{len(rows)} row numbers, not {items!r:.80}"
            )
        return list(items)

    def check_pickles(self) -> None:
        for dataset in self.datasets:
            try:
                dump(dataset, shared=True)
            except Exception as error:
                raise ConfigError(
                    f"the {type(dataset).__name__} cannot be pickled, so it cannot go to a worker "
                    f"({error}); open files and connections in __getitem__, at their first use, "
                    "and not in __init__, or pass workers=0"
                ) from error


class ItemMaker(BatchMaker):
    """`numbers` gives the datasets' row for each row of the window."""

    numbers: Callable[[Ints], Ints]

    @property
    def _fetcher(self) -> Fetcher:
        assert isinstance(self._context.transform, Fetcher)
        return self._context.transform

    def _transformed(
        self, batch: Batches, decoded: object, number: int, keep: Mask, problems: list[Problem]
    ) -> list[Any]:
        fetcher, rows = self._fetcher, self.numbers(batch.rows).tolist()
        try:
            fetched, failure = fetcher.together(rows), None
        except ConfigError:
            raise
        except Exception as error:  # alone, each row shows whether it is at fault
            fetched, failure = None, error
        items: list[Any] = [None] * len(rows)

        def each(stage: str, step: Callable[[int], Any]) -> None:
            for place, row in compress(enumerate(batch.rows.tolist()), keep.tolist()):
                mark(number, row)
                try:
                    items[place] = step(place)
                except Exception as error:
                    self._fail(error, batch.rows[place : place + 1], problems, stage)
                    keep[place] = False

        def fetch(place: int) -> Any:
            item = fetcher(rows[place]) if fetched is None else fetched[place]
            for name, lengths in fetcher.lengths.items():
                _check_length(item, name, lengths[rows[place]])
            return self._chosen(item, self._seed, place)

        each("__getitem__", fetch)
        if failure and keep.all():
            self._fail(failure, batch.rows, problems, "__getitems__")
            keep[:] = False
        self._form = self._context.form
        if self._form.by and keep.any():
            self._cut_to_room(list(compress(enumerate(items), keep.tolist())), batch)
        if transform := fetcher.transform:
            with section(transform):
                each("transform", lambda place: transform(copy_of(items[place])))
        mark(number)
        return items

    def _chosen(self, item: Any, seed: int = 0, place: int | None = None) -> Any:
        """An item's `fields`, decoded and under their new names. A transform may yet make those
        it lacks."""
        form = self._context.form
        if not (isinstance(item, Mapping) and (form.fields or form.by)):
            return item
        chosen = {} if form.fields else dict(item)
        for name, field in form.fields.items():
            if lacking := [stored for stored in stored_names(field) if stored not in item]:
                if name not in (form.made or ()):
                    raise DataError(f"the item has no field {lacking[0]!r}, only {some_of(item)}")
            else:
                chosen[name] = _value_of(item, name, field)
        if LOSS_MASK in item and LOSS_MASK not in chosen and self._implies_mask:
            if self._fetcher.transform:
                raise mask_left_out()
            chosen[LOSS_MASK] = item[LOSS_MASK]
        for name, decoder in self._context.decoders.items():
            with section(decoder._label):
                chosen[name], cut = decode_item(decoder, name, chosen[name], seed, place or 0)
            if place is not None:
                self._decoding_cut[place] += cut
        return chosen

    @cached_property
    def _implies_mask(self) -> bool:
        """Without the loss mask, a `fields` that names only the tokens would train on prompts."""
        form = self._context.form
        named = any(field.stored_name == LOSS_MASK for field in form.fields.values())
        wanted = form.causal is not None and form.causal.loss_mask is None
        return wanted and not named

    def _cut_to_room(self, items: list[tuple[int, dict[str, Any]]], batch: Batches) -> None:
        """Leave each row the part of it that the plan has put in this batch."""
        types = {name: _ANY_RAGGED for name, value in items[0][1].items() if is_sequence(value)}
        named = replace(
            self._form, fields={n: replace(self._form.field(n), stored_name=n) for n in types}
        )

        def as_long(one: str, other: str) -> bool:
            return all(len(item.get(one, ())) == len(item[other]) for _, item in items)

        form = self._form = self._form.going_along(named.with_along(types, as_long).along)
        fields = max(form.by.values()) + 1
        limit = form.recipe._limit(fields) if batch.widths is None else batch.widths[0]
        for name, field in form.by.items() if limit is not None else ():
            for place, item in items:
                cut = (0, limit[field]) if batch.cuts is None else batch.cuts[place, [FIRST, COUNT]]  # type: ignore[index]
                if name in item:
                    item[name] = item[name][int(cut[0]) :][: int(cut[1])]

    def _assemble(
        self, batch: Batches, index: Ints | None, decoded: object, rows: Any, keep: Mask
    ) -> Made:
        if not keep.any():
            return None
        if not keep.all():
            batch, index = batch.keeping(keep), None if index is None else index[keep]
        form, items = self._form, list(compress(rows, keep.tolist()))
        if not isinstance(items[0], Mapping) and (form.index or form.fields or form.causal):
            raise ConfigError(
                f"`fields`, `index` and CausalLM need items that are dicts, and these are of type "
                f"{type(items[0]).__name__}; name their parts, as in "
                'transform=lambda item: {"x": item[0], "y": item[1]}'
            )
        leaves = Leaves(items)
        columns = {
            name: column_of(name, values, lambda name: self._is_ragged(name, form, leaves))
            for name, values in leaves.values.items()
        }
        form = form_after(form, columns, {name: c.type for name, c in columns.items()}, {})
        form.check_room(columns, batch)
        places = np.arange(len(items))
        spans = places, places if index is None else index - places
        gather = form.gather(columns, spans, (), True, self._sources_of(batch.rows))
        stored, batch = batch.rows, replace(batch.already_cut(), rows=places)
        (made,), (tally,), _ = gather(form.select(batch, repeated=index is None))
        defer(made, tally, self._context.decoders, columns, stored, self._locate)
        if form.causal:
            return made, tally
        extra = {key: made[key] for key in (INDEX, SOURCE) if key in made}
        shaped = leaves.rebuild(
            made, lambda n: [k for k, _ in form.companions(n, columns[n].type.kind)]
        )
        return (shaped | extra if extra else shaped), tally

    def _sources_of(self, rows: Ints) -> Ints | None:
        if not self._form.source:
            return None
        return np.searchsorted(self._fetcher._starts, self.numbers(rows), "right") - 1

    def _is_ragged(self, name: str, form: Form, leaves: Leaves) -> bool:
        """For a field whose rows are equally long in this batch. Other batches may have its
        lengths, and the keys of a batch must not depend on the rows that happen to share it."""
        field: Field = form.field(name)
        if (decoder := self._context.decoders.get(name)) and not self._fetcher.transform:
            return decoder._type.kind == "ragged"
        if name in form.by or field.mask or field.flat or field.pad_side == "left" or form.causal:
            return True
        if name not in leaves.in_dicts:
            return False
        if self._fetcher.varying is None:
            with generators_put_back():
                self._fetcher.varying = call_seeded(0, self._probe)
        return name in self._fetcher.varying

    def _probe(self) -> set[str]:
        fetcher, lengths = self._fetcher, dict[str, set[int]]()
        for row in fetcher.probed:
            with suppress(Exception):  # it is reported when its own batch is made
                item = self._chosen(fetcher(row))
                leaves = Leaves([fetcher.transform(copy_of(item)) if fetcher.transform else item])
                for name, (value,) in leaves.values.items():
                    lengths.setdefault(name, set()).add(len(value) if is_sequence(value) else 0)
        return {name for name, own in lengths.items() if len(own) > 1}


def _value_of(item: Mapping[str, Any], name: str, field: Field) -> Any:
    fill = None if field.classes else field.fill
    values = [fill if item[stored] is None else item[stored] for stored in stored_names(field)]
    if isinstance(field.stored_name, str):
        return values[0]
    row = np.array(values)
    if row.dtype.kind == "f" and field.dtype is not None and np.dtype(field.dtype).kind in "iu":
        # Beside a float, a large integer has been rounded.
        return np.concatenate([cast(np.array([value]), field.dtype, name) for value in values])
    return row


def _check_length(item: Any, name: str, declared: int) -> None:
    if not isinstance(item, Mapping) or name not in item:
        raise DataError(
            f"the column {name}_length gives the lengths of a field that the item lacks; "
            f"return a dict with {name!r}, or give the column another name, such as 'size'"
        )
    if len(item[name]) != declared:
        raise DataError(
            f"field {name!r} has {len(item[name]):,} items, but its {name}_length is {declared:,}; "
            "correct that column, or give it another name, such as 'size', if it is an estimate"
        )
