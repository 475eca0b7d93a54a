"""The items of datasets on the row path: fetched, and batched in the shape that they have."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardloader.collate.causal import LABELS, is_usual, labels_unmasked, mask_left_out
from shardloader.collate.followers import with_followers
from shardloader.collate.padding import ATTENTION_MASK
from shardloader.collate.parts import Context
from shardloader.collate.planned_batch import PlannedBatch
from shardloader.collate.spec import (
    INDEX,
    SOURCE,
    VALID,
    BatchSpec,
    Field,
    implied_fields,
    masks_beside_labels,
    stored_names,
)
from shardloader.collate.structures import (
    Leaves,
    column_of,
    column_of_lists,
    is_sequence,
    lists_arrays,
    sequence_lengths,
)
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, FieldType, Ints, as_column
from shardloader.columns.dtypes import as_array, cast, unrounded
from shardloader.columns.layout import COUNT, FIRST
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.execution.task import section
from shardloader.formats.info import some_of
from shardloader.plan.recipes.base import Batches
from shardloader.sources.item_copy import copy_of
from shardloader.sources.items import Probe, lengths_in
from shardloader.sources.tensors import Tensors, tensors_of

_CHANNELS = {1, 3, 4}  # of grey, colour and transparent images
_AS_DICT = 'transform=lambda item: {"x": item[0], "y": item[1]}'


class ItemBatch(PlannedBatch):
    """Items have no schema, so the probed items decide what a field is, and never this batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.context.datasets
        self._datasets = self.context.datasets
        self._given: set[str] = set()  # the keys of the items that the transform was given

    def fetch(self) -> None:
        with section(self._datasets.label):
            if any(decoder._compares_rows for decoder in self.context.decoders.values()):
                self.probe()
            self._fetch(self.window.table.numbers(self.rows).tolist())
            left = any(field.pad_side == "left" for field in self.spec.fields.values())
            if (self.spec.by or self.spec.causal or left) and self.kept:
                self._find_followers()
                self._cut_to_room()

    def transformed(self, transform: Callable[[Any], Any], place: int) -> Any:
        if isinstance(item := self.values[place], Mapping):
            self._given.update(item)
        return transform(copy_of(item))

    def assemble(self, places: Sequence[int], plan: Batches) -> tuple[Any, Ints]:
        spec, items = self.spec, [self.values[place] for place in places]
        if _needs_dicts(spec) and not isinstance(items[0], Mapping):
            raise ConfigError(
                '`fields`, `index`, CausalLM and filler rows (last="pad", or "drop" with '
                'tail="split") need items that are dicts, and these are '
                f"of type {type(items[0]).__name__}; name their parts, as in {_AS_DICT}"
            )
        items = self._with_all_masks(items) if spec.causal else items
        leaves, padded, pool = Leaves(items, self._parts_of), {}, self.final_pool(len(items))
        if self.context.decoders:
            from shardloader.collate.decoders.padded import padded_again

            padded = padded_again(self.context.decoders, items)
        columns = {n: padded.get(n) or self._column(n, leaves, pool) for n in leaves.values}
        new = columns.keys() - self._given if self._given else ()
        kept = {name: column.type for name, column in columns.items() if name not in new}
        spec = self.spec_for(columns, kept, {})
        for name, column in columns.items():
            if column.type.kind == "ragged" and name not in padded:
                self._check_padded(name, column, spec, leaves)
        spec.check_room(columns, plan)
        batch, batch_stats = self.gather(spec, columns, plan.already_cut())
        if spec.causal:
            return batch, batch_stats
        extra = {key: batch[key] for key in (INDEX, SOURCE, VALID) if key in batch}

        def companions(name: str) -> Iterable[str]:
            kind = columns[name].type.kind
            return [f"{name}_shape"] if name in padded else spec.companions(name, kind)

        shaped = leaves.rebuild(batch, companions)
        return (shaped | extra if extra else shaped), batch_stats

    def row(self, place: int) -> Any:
        """A collator may change the items that it is given."""
        item = copy_of(super().row(place))
        for name, field in self.spec.fields.items():
            if not (isinstance(item, MutableMapping) and name in item):
                continue
            if field._lookup and isinstance(item[name], str | bytes | None):
                text = item[name]
                item[name] = field.fill if text is None else field._lookup.code(text, name)
            elif field.dtype is not None:
                value = as_array(item[name])
                item[name] = cast(np.atleast_1d(value), field.dtype, name).reshape(value.shape)[()]
        return item

    def _with_all_masks(self, items: list[Any]) -> list[Any]:
        """In an item that lacks the masks or labels of others, as in a mix, every token counts."""
        if all(isinstance(item, Mapping) and item.keys() == items[0].keys() for item in items):
            return items
        if not (loss := self.spec.loss_fields(_sequences_in(items))):
            return items

        def filled(item: Any) -> Any:
            if not (isinstance(item, Mapping) and loss.tokens in item):
                return item
            tokens = as_array(item[loss.tokens]).astype(np.int64)
            masks = dict.fromkeys(loss.followers, np.ones(len(tokens), bool))
            return {**masks, **({loss.labels: tokens} if loss.labels else {}), **item}

        return list(map(filled, items))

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

        if fetched is not None or datasets.lengths or self.spec.fields or self.spec.by:
            self.each("__getitem__", item_at)
        else:
            self.apply("__getitem__", datasets.item, self.kept, rows)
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
                if name not in (spec.made or ()) and lacking[0] not in self._optional:
                    raise DataError(f"the item has no field {lacking[0]!r}, only {some_of(item)}")
            else:
                chosen[name] = _value_of(item, name, field)
        for name in (name for name in self._implied if is_sequence(item.get(name))):
            if not spec.causal:
                if is_sequence(chosen.get(LABELS)):
                    raise labels_unmasked(name)
            elif not self.context.transform:
                chosen[name] = item[name]
            elif not (is_usual(name, [ATTENTION_MASK]) and as_array(item[name]).all()):
                raise mask_left_out(name)
        if self.context.decoders:
            from shardloader.collate.decoders.batch import decode_fields

            cut = decode_fields(self.context.decoders, chosen, item, seed, place or 0)
            if place is not None:
                self.cut[place] += cut
        return chosen

    @cached_property
    def _implied(self) -> Sequence[str]:
        """The masks and labels that matter although `fields` leaves them out."""
        fields, causal = self.context.batch_spec.fields, self.context.batch_spec.causal
        return implied_fields(fields, causal) if causal else masks_beside_labels(fields)

    @cached_property
    def _optional(self) -> list[str]:
        """The masks and labels that one dataset of a mix may lack."""
        spec, mixed = self.context.batch_spec, len(self._datasets.datasets) > 1
        return spec.causal._heeded(spec.fields) if spec.causal and mixed else []

    def _find_followers(self) -> None:
        """Add the fields that follow the tokens to this batch's spec."""
        if len(types := _sequences_in([self.values[place] for place in self.kept])) < 2:
            return
        self.spec = with_followers(self.spec, types, lambda n: lengths_in(self.probe().before, n))
        for name, tokens in (self.spec.follows or {}).items():
            for place in self.kept:  # cutting would hide a difference
                item = self.values[place]
                if name in item and tokens in item and len(item[name]) != len(item[tokens]):
                    self.fail(_unlike_length(item, name, tokens), [place])

    def _cut_to_room(self) -> None:
        """Leave each row the part of it that the plan has put in this batch."""
        cuts, room = self.plan.cuts, self.room()
        if cuts is None and self.spec.causal and self.cut.any():
            items = [self.values[place] for place in self.kept]
            loss = self.spec.loss_fields(_sequences_in(items))
            if loss and (mask := loss.attention_mask) and mask in room:
                for item in (item for item in items if mask in item):
                    self.cut_row(item, room, mask)
        for name, most in room.items():
            for place in self.kept:
                first, count = (0, most) if cuts is None else cuts[place, [FIRST, COUNT]]
                if name in (item := self.values[place]):
                    item[name] = item[name][int(first) :][: int(count)]

    def _column(self, name: str, leaves: Leaves, pool: Pool | None) -> Column:
        values, is_ragged = leaves.values[name], partial(self._is_ragged, leaves=leaves)
        if lists_arrays(values) and (probed := self.probe().lists.get(name)):
            return column_of_lists(name, values, is_ragged, probed)
        return column_of(name, values, is_ragged, pool)

    def _is_ragged(self, name: str, leaves: Leaves) -> bool:
        """For a field whose rows are equally long in this batch, though they may not be in all."""
        spec, field = self.spec, self.spec.field(name)
        if (decoder := self.context.decoders.get(name)) and not self.context.transform:
            return decoder._type.kind == "ragged"
        if name in spec.by or field._needs_ragged:
            return True
        if field.pad is not None and lists_arrays(leaves.values[name]):
            return True
        if spec.causal and getattr(leaves.values[name][0], "ndim", 1) == 1:
            return True
        return (name in leaves.in_dicts or bool(spec.by)) and self.probe().varies(name)

    def _is_declared(self, name: str) -> bool:
        """Whether the arguments say that the field is padded."""
        field = self.spec.field(name)
        return name in self.spec.by or field.pad is not None or field._needs_ragged

    def _parts_of(self, name: str) -> int:
        stays_whole = self._is_declared(name) or self.probe().varies(name)
        return 0 if stays_whole else self.probe().parts.get(name, 0)

    def _check_padded(self, name: str, column: Column, spec: BatchSpec, leaves: Leaves) -> None:
        """Refuse padding that nothing would tell from data, and the padding of colour channels."""
        lengths = set(column.lengths().tolist())
        if len(column.type.shape) == 2 and lengths <= _CHANNELS and not self._is_declared(name):
            seen = lengths | self.probe().seen(name)
            if len(seen) > 1 and seen <= _CHANNELS:
                raise RefusedError(
                    f"field {name!r} has a first dimension of {min(seen)} and of {max(seen)}, as "
                    'images with other channels have; convert them, as with image.convert("RGB"), '
                    "or to have it padded, return dicts and give it as sl.Field(pad=0)"
                )
        if name in leaves.in_tuples and (len(lengths) > 1 or name in spec.by):
            raise RefusedError(
                f"part {name} of the items differs in length, and a tuple has no place for the "
                "lengths that tell padding from data; return dicts, whose padded fields come with "
                f"<field>_length, as with {_AS_DICT}"
            )

    def probed(self) -> Probe:
        transform, probe = self.context.transform, Probe([], [])
        for row in self._datasets.probed:
            with suppress(Exception):
                item = self._chosen(self._datasets.item(row))
                if isinstance(item, Mapping):
                    probe.before.append(sequence_lengths(item))
                _add_to(probe, Leaves([transform(copy_of(item)) if transform else item]))
        return probe


def _add_to(probe: Probe, item: Leaves) -> None:
    values = {name: value for name, (value,) in item.values.items()} | item.lists
    probe.after.append({n: len(v) if is_sequence(v) else 0 for n, v in values.items()})
    probe.parts.update({name: len(value) for name, value in item.lists.items()})
    for name, value in values.items():
        if isinstance(value, list) and value:
            own = as_column([value]).type
            if probe.lists.setdefault(name, own).shape != own.shape or own.kind == "object":
                probe.lists[name] = FieldType("object")


def tensors_for(context: Context) -> Tensors | None:
    """The tensors of torch's own datasets, if their batches are plain tuples of those."""
    spec = context.batch_spec
    plain = not (context.transform or spec.collate_fn or spec.by or _needs_dicts(spec))
    return tensors_of(context.datasets.datasets) if context.datasets and plain else None


def _needs_dicts(spec: BatchSpec) -> bool:
    return bool(spec.index or spec.fields or spec.causal or spec.marks_filler)


def _sequences_in(items: Sequence[Any]) -> dict[str, FieldType]:
    """The fields that are a sequence in any item. Lists are taken to hold integers."""
    values = {n: v for item in items if isinstance(item, Mapping) for n, v in item.items()}
    types = {}
    for name, value in values.items():
        if is_sequence(value):
            dtype = np.dtype(
                np.float32 if "float" in str(getattr(value, "dtype", "")) else np.int64
            )
            types[name] = FieldType("ragged", dtype, tuple(getattr(value, "shape", ())[1:]))
    return types


def _unlike_length(item: Mapping[str, Any], name: str, tokens: str) -> DataError:
    return DataError(
        f"field {name!r} has {len(item[name]):,} items and {tokens!r} has {len(item[tokens]):,}, "
        "but it follows those tokens; correct the item, or give it as sl.Field(like=False)"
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
    return unrounded(row, values, name)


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
