"""The items of datasets on the row path: fetched, and batched in the shape that they have."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shardloader.collate.causal import mask_left_out
from shardloader.collate.decoders.batch import decode_item
from shardloader.collate.planned_batch import PlannedBatch, spec_after
from shardloader.collate.spec import INDEX, SOURCE, Field, implies_mask, stored_names
from shardloader.collate.structures import Leaves, column_of, copy_of, is_sequence
from shardloader.columns.casts import cast
from shardloader.columns.column import FieldType, Ints
from shardloader.columns.layout import COUNT, FIRST
from shardloader.errors import ConfigError, DataError
from shardloader.execution.context import section
from shardloader.execution.generators import call_seeded, generators_put_back
from shardloader.formats.info import some_of
from shardloader.plan.recipes.batches import Batches
from shardloader.plan.recipes.sampler import LOSS_MASK
from shardloader.sources.items import Datasets, Probe

_ANY_RAGGED = FieldType("ragged", np.dtype(np.int64))


class ItemBatch(PlannedBatch):
    """Items have no schema, so the probed items decide what a field is, and never this batch."""

    def __init__(self, datasets: Datasets, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._datasets = datasets

    def fetch(self) -> None:
        with section(self._datasets.label):
            if any(decoder._compares_rows for decoder in self.context.decoders.values()):
                self._probe()
            self._fetch(self.window.table.numbers(self.rows).tolist())
            if self.spec.by and self.kept:
                self._find_followers()
                self._cut_to_room()

    def transformed(self, transform: Callable[[Any], Any], place: int) -> Any:
        return transform(copy_of(self.values[place]))

    def assemble(self, places: Sequence[int], plan: Batches) -> tuple[Any, Ints]:
        spec, items = self.spec, [self.values[place] for place in places]
        if not isinstance(items[0], Mapping) and (spec.index or spec.fields or spec.causal):
            raise ConfigError(
                f"`fields`, `index` and CausalLM need items that are dicts, and these are of type "
                f"{type(items[0]).__name__}; name their parts, as in "
                'transform=lambda item: {"x": item[0], "y": item[1]}'
            )
        leaves = Leaves(items)
        columns = {
            name: column_of(name, values, lambda name: self._is_ragged(name, leaves))
            for name, values in leaves.values.items()
        }
        spec = spec_after(spec, columns, {name: c.type for name, c in columns.items()}, {})
        spec.check_room(columns, plan)
        batch, batch_stats = self.gather(spec, columns, plan.already_cut())
        if spec.causal:
            return batch, batch_stats
        extra = {key: batch[key] for key in (INDEX, SOURCE) if key in batch}
        shaped = leaves.rebuild(
            batch, lambda n: [key for key, _ in spec.companions(n, columns[n].type.kind)]
        )
        return (shaped | extra if extra else shaped), batch_stats

    def _fetch(self, rows: list[int]) -> None:
        datasets = self._datasets
        try:
            fetched, failure = datasets.items(rows), None
        except ConfigError:
            raise
        except Exception as error:  # fetching the rows one by one shows which is at fault
            fetched, failure = None, error

        def item_at(place: int) -> Any:
            item = datasets.item(rows[place]) if fetched is None else fetched[place]
            for name, lengths in datasets.lengths.items():
                _check_length(item, name, lengths[rows[place]])
            return self._chosen(item, self.seed, place)

        self.each("__getitem__", item_at)
        if failure and len(self.kept) == len(rows):
            self.fail(failure, self.kept, "__getitems__")

    def _chosen(self, item: Any, seed: int = 0, place: int | None = None) -> Any:
        """An item's `fields`, decoded and under their new names. It may lack those that the
        transform is to make. A probed item has no `place`."""
        spec = self.context.batch_spec
        if not ((spec.fields or spec.by) and isinstance(item, Mapping)):
            return item
        chosen = {} if spec.fields else dict(item)
        for name, field in spec.fields.items():
            if lacking := [stored for stored in stored_names(field) if stored not in item]:
                if name not in (spec.made or ()):
                    raise DataError(f"the item has no field {lacking[0]!r}, only {some_of(item)}")
            else:
                chosen[name] = _value_of(item, name, field)
        if LOSS_MASK in item and self._implies_mask:
            if self.context.transform:
                raise mask_left_out()
            chosen[LOSS_MASK] = item[LOSS_MASK]
        for name, decoder in self.context.decoders.items():
            with section(decoder._label):
                chosen[name], cut = decode_item(decoder, name, chosen[name], seed, place or 0)
            if place is not None:
                self.cut[place] += cut
        return chosen

    @cached_property
    def _implies_mask(self) -> bool:
        spec = self.context.batch_spec
        return implies_mask(spec.fields, spec.causal)

    def _find_followers(self) -> None:
        """Add the fields that follow the tokens to this batch's spec."""

        def as_long(name: str, tokens: str) -> bool:
            probed = self._probe().lengths
            if not (probed and all(each.get(name) == each.get(tokens) for each in probed)):
                return False
            for place in self.kept:  # cutting would hide a difference
                item = self.values[place]
                if name in item and len(item[name]) != len(item[tokens]):
                    self.fail(_unlike_length(item, name, tokens), [place])
            return True

        spec, first = self.spec, self.values[self.kept[0]]
        types = {name: _ANY_RAGGED for name, value in first.items() if is_sequence(value)}
        named = replace(spec, fields={n: replace(spec.field(n), stored_name=n) for n in types})
        self.spec = spec.following(named.with_followers(types, as_long).follows)

    def _cut_to_room(self) -> None:
        """Leave each row the part of it that the plan has put in this batch."""
        cuts = self.plan.cuts
        for name, most in self.room().items():
            for place in self.kept:
                first, count = (0, most) if cuts is None else cuts[place, [FIRST, COUNT]]
                if name in (item := self.values[place]):
                    item[name] = item[name][int(first) :][: int(count)]

    def _is_ragged(self, name: str, leaves: Leaves) -> bool:
        """For a field whose rows are equally long in this batch, though they may not be in all."""
        spec, field = self.spec, self.spec.field(name)
        if (decoder := self.context.decoders.get(name)) and not self.context.transform:
            return decoder._type.kind == "ragged"
        if name in spec.by or field.mask or field.flat or field.pad_side == "left" or spec.causal:
            return True
        return name in leaves.in_dicts and name in self._probe().varying

    def _probe(self) -> Probe:
        """Every worker fetches the same items with the same seed, and so decides alike."""
        if self._datasets.probe is None:
            with generators_put_back():
                self._datasets.probe = call_seeded(0, self._fetch_probed)
        return self._datasets.probe

    def _fetch_probed(self) -> Probe:
        transform, before, after = self.context.transform, [], dict[str, set[int]]()
        for row in self._datasets.probed:
            with suppress(Exception):  # it is reported when its own batch is made
                item = self._chosen(self._datasets.item(row))
                if isinstance(item, Mapping):
                    before.append({n: len(v) for n, v in item.items() if is_sequence(v)})
                leaves = Leaves([transform(copy_of(item)) if transform else item])
                for name, (value,) in leaves.values.items():
                    after.setdefault(name, set()).add(len(value) if is_sequence(value) else 0)
        return Probe(before, {name for name, lengths in after.items() if len(lengths) > 1})


def _unlike_length(item: Mapping[str, Any], name: str, tokens: str) -> DataError:
    return DataError(
        f"field {name!r} has {len(item[name]):,} items and {tokens!r} has {len(item[tokens]):,}, "
        "but they are cut together, since they are equally long in the items that were probed; "
        f"correct the item, or leave {name!r} out of `fields`"
    )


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
