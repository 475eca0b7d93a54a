"""Which fields follow the tokens: they have a value for each token, and are laid out alike.

It is decided once, from names and from some probed rows, so that no batch's shape depends on the
rows that it happens to hold. A later row that differs is an error.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shardloader.collate.causal import LABELS, CausalLM, is_usual, prefix_of
from shardloader.collate.padding import ATTENTION_MASK
from shardloader.collate.spec import BatchSpec, Field
from shardloader.collate.structures import sequence_lengths
from shardloader.columns.column import Column, DenseColumn, FieldType, Ints, RaggedColumn, chain
from shardloader.columns.dtypes import as_array, cast, pad_value
from shardloader.columns.layout import IGNORED
from shardloader.errors import ConfigError
from shardloader.formats.info import some_of
from shardloader.plan.recipes.base import LOSS_MASK
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.recipes.lines import Lines

#: Gives a field's length in each probed row, and -1 for a row that lacks it.
Lengths = Callable[[str], Ints]
# A transform that takes off a row's padding may put so many special tokens in its place.
_SPECIAL_TOKENS = 2


def with_followers(spec: BatchSpec, types: Mapping[str, FieldType], lengths: Lengths) -> BatchSpec:
    """The spec, with the fields that follow the tokens. Rows are probed only if it matters."""
    concat, loss = isinstance(spec.recipe, Concat), spec.loss_fields(types)
    ragged = [name for name, own in types.items() if own.kind == "ragged"]
    planned = [name for name in ragged if name in spec.by and not (concat and spec.by[name])]
    left = [name for name in ragged if spec.field(name).pad_side == "left"]
    leaders = [*([loss.tokens] if loss else []), *(planned if shapes_rows(spec) else []), *left]
    # For CausalLM, the tokens may be rows of one length.
    names = [name for name, own in types.items() if name in ragged or (loss and own.shape)]
    follows = {}
    for name in (name for name in names if name not in planned):
        field = spec.field(name)
        is_mask = LOSS_MASK in (name, field.stored_name) and (concat or spec.recipe.by is None)
        if loss and name in loss.followers:
            follows[name] = loss.tokens
        elif field.like is not None:
            follows |= {name: _declared(name, field.like, names)} if field.like else {}
        elif planned and (is_mask or (concat and name in spec.by)):
            follows[name] = planned[0]
        elif not field.flat and name not in leaders and (name in spec.named or not loss):
            follows |= _probed(spec, name, leaders, lengths, lenient=concat or bool(loss))
    return spec.following(follows)


def after_transform(
    spec: BatchSpec,
    types: Mapping[str, FieldType],
    stored: Mapping[str, FieldType],
    renamed: Mapping[str, str],
    lengths: Lengths,
) -> BatchSpec:
    """The spec for fields of these `types`, which a transform has made of the `stored` ones.
    `renamed` has the old name of each value that it has only moved."""
    made = spec.made or {}
    if missing := [name for name in made if name not in types]:
        raise ConfigError(
            f"there is no field {missing[0]!r}, which `fields` names: it is not stored, and the "
            f"transform gave {some_of(types)}"
        )
    ragged = [name for name, own in types.items() if own.kind == "ragged"]
    new = [name for name in ragged if name not in stored]
    after = _with_places(spec, ragged, new, renamed, lengths)
    had = [name for name, own in stored.items() if own.kind == "ragged"]
    if len(had) == len(ragged) == len(new) == 1:
        renamed = {**renamed, new[0]: had[0]}
    fields = dict(spec.fields)
    for name, own in types.items():
        field, was = spec.field(name), spec.field(renamed.get(name, name))
        if own.dtype is not None and name in stored and stored[name].dtype is None:
            fields[name] = replace(field, classes=None)  # the transform was given their codes
        elif own.dtype is not None and name in renamed and name not in stored:
            with suppress(ConfigError):  # the transform has given it a type that cannot hold that
                pad_value(was._pad, own.dtype, name)
                fields[name] = Field(name, pad=was.pad)
                if name in ragged:
                    fields[name] = replace(fields[name], flat=was.flat, pad_side=was.pad_side)
    after = replace(after, fields={**fields, **made})
    after.check(types)
    return after


def masks_lost(
    spec: BatchSpec, causal: CausalLM, given: tuple[str, ...], made: tuple[str, ...]
) -> list[str]:
    """Those of the `given` masks and labels that a transform neither returns nor replaces."""

    def heeded(names: tuple[str, ...], tokens: tuple[str, ...]) -> list[str]:
        stored = {name: str(spec.field(name).stored_name) for name in (*names, *tokens)}
        usual = {*causal._heeded([*tokens, *map(stored.__getitem__, tokens)]), causal.loss_mask}
        return [name for name in names if usual & {name, stored[name]}]

    def pads(name: str) -> bool:
        return is_usual(str(spec.field(name).stored_name or name), [ATTENTION_MASK])

    lost, kept = [], heeded(made, made)
    for name in (name for name in heeded(given, given) if name not in made):
        others = {other for other in kept if pads(other) == pads(name)}
        # `rejected_loss_mask` may go with `rejected_ids`, if the tokens that stay have a mask.
        if not others or (others <= {*given} and heeded((name,), made)):
            lost.append(name)
    return lost


def check_lost(name: str, given: Mapping[str, Any], made: Mapping[str, Any]) -> None:
    """Refuse a row that a transform has `made` without this mask, unless that changes nothing."""
    lengths = sequence_lengths(given)
    tokens = [n for n, own in lengths.items() if own == lengths.get(name) and not is_usual(n)]
    if not tokens:
        return
    mask = as_array(given[name])
    left_out = mask == (IGNORED if is_usual(name, [LABELS]) else 0)
    if not left_out.any():
        return
    effect, other = "prompts", ", or pass sl.CausalLM(loss_mask=False)"
    if is_usual(name, [ATTENTION_MASK]):
        ids, kept = as_array(given[tokens[0]]), sequence_lengths(made)
        pad = ids[left_out].flat[0]
        most = np.count_nonzero(ids[~left_out] == pad) + _SPECIAL_TOKENS
        pads = (np.count_nonzero(as_array(made[n]) == pad) for n in kept if not is_usual(n))
        if any(is_usual(n, [LABELS]) for n in kept) or max(pads, default=0) <= most:
            return
        effect, other = "padding", ""
    raise ConfigError(
        f"the transform does not return the source's {name!r}, so {effect} would count in the "
        f"loss; return it too, with a value for each token{other}"
    )


def _with_places(
    spec: BatchSpec, ragged: list[str], new: list[str], renamed: Mapping[str, str], lengths: Lengths
) -> BatchSpec:
    """A new ragged field is shaped like one in `by` if it is as long in all probed rows, if it
    takes the place of that one, or if `fields` declares it and it is not flat."""
    made, follows, places = spec.made or {}, dict(spec.follows or {}), {*spec.by.values()}
    known = {name: place for name, place in spec.by.items() if name in ragged}
    replaced = {*known.values()} != places and not isinstance(spec.recipe, Lines)
    known |= {name: spec.by[old] for name, old in renamed.items() if old in spec.by and name in new}
    by = dict(known)
    for name in (name for name in new if name not in known and places):
        if name in made and (made[name].flat or made[name].like is False) and not replaced:
            continue
        surely, like = name in made or replaced, name in made and made[name].like
        if not like and shapes_rows(spec) and not (surely and len(places) == 1):
            like = next((n for n in known if as_long(lengths(name), lengths(n))), None)
        if like in known:
            by[name] = known[like]
            follows |= {} if surely else {name: like}
        elif surely:
            by[name] = min(places - {*known.values()}, default=0)
    if spec.by and not by and len(ragged) == 1:  # renamed
        by = dict.fromkeys(ragged, 0)
    if isinstance(spec.recipe, Lines) and not by:
        raise ConfigError(f"the transform must keep {some_of(spec.by)}, which is to be packed")
    return replace(spec, by=by, follows=follows)


def as_long(one: Ints, other: Ints) -> bool:
    both = (one >= 0) & (other >= 0)
    return bool(both.any()) and np.array_equal(one[both], other[both])


def shapes_rows(spec: BatchSpec) -> bool:
    """Whether the recipe does more to a field than to pad it to its longest row."""
    recipe = spec.recipe
    fixed = recipe._fills_room and recipe._limit(1) is not None
    return (
        isinstance(recipe, Lines) or fixed or recipe.round_to > 1 or recipe.too_long == "truncate"
    )


def _declared(name: str, like: str, sequences: list[str]) -> str:
    if like not in sequences or like == name:
        others = ", ".join(repr(other) for other in sequences if other != name)
        choice = f"the other ragged fields are {others}" if others else "no other field is ragged"
        raise ConfigError(f"field {name!r} has like={like!r}, but {choice}")
    return like


def _probed(
    spec: BatchSpec, name: str, leaders: list[str], lengths: Lengths, lenient: bool
) -> dict[str, str]:
    """Rows of one length may agree by chance, so they prove it only for a usual name, or where
    `lenient`. Even a usual name needs the rows: the `labels` of a translation are no such field."""
    stored = spec.field(name).stored_name or name
    usual = is_usual(name) or is_usual(str(stored))
    # `rejected_loss_mask` belongs to `rejected_ids`, even if `chosen_ids` is as long.
    for leader in sorted(leaders, key=lambda n: not name.startswith(prefix_of(n) or "\0")):
        if stored != spec.field(leader).stored_name and as_long(lengths(name), lengths(leader)):
            seen = lengths(name)
            if usual or lenient or len(np.unique(seen[seen >= 0])) > 1:
                return {name: leader}
    return {}


def counting_all(name: str, field: FieldType, tokens: Column) -> Column:
    """The mask, or the labels, of a shard that lacks them: every token counts."""
    parts: list[Column] = []
    dtype, is_labels = np.dtype(field.dtype), is_usual(name, [LABELS])
    for values, *offsets in (segment.buffers() for segment in tokens.segments):
        own = cast(values, dtype, name) if is_labels else np.ones(values.shape, dtype)
        parts.append(RaggedColumn(own, offsets[0]) if offsets else DenseColumn(own))
    return chain(parts)
