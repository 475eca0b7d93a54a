"""Which fields follow the tokens: they have a value for each token, and are laid out alike.

It is decided once, from names and from some probed rows, so that no batch's shape depends on the
rows that it happens to hold. A later row that differs is an error.
"""

from collections.abc import Callable, Mapping

import numpy as np

from shardloader.collate.causal import LABELS, is_usual, prefix_of
from shardloader.collate.spec import BatchSpec
from shardloader.columns.column import Column, DenseColumn, FieldType, Ints, RaggedColumn, chain
from shardloader.columns.dtypes import cast
from shardloader.errors import ConfigError
from shardloader.plan.recipes.base import LOSS_MASK
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.recipes.lines import Lines

#: Gives a field's length in each probed row, and -1 for a row that lacks it.
Lengths = Callable[[str], Ints]


def with_followers(spec: BatchSpec, types: Mapping[str, FieldType], lengths: Lengths) -> BatchSpec:
    """The spec, with the fields that follow the tokens. Rows are probed only if it matters."""
    concat, loss = isinstance(spec.recipe, Concat), spec.loss_fields(types)
    ragged = [name for name, own in types.items() if own.kind == "ragged"]
    planned = [name for name in ragged if name in spec.by and not (concat and spec.by[name])]
    left = [name for name in ragged if spec.field(name).pad_side == "left"]
    leaders = [*([loss.tokens] if loss else []), *(planned if _shapes_rows(spec) else []), *left]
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


def as_long(one: Ints, other: Ints) -> bool:
    both = (one >= 0) & (other >= 0)
    return bool(both.any()) and np.array_equal(one[both], other[both])


def _shapes_rows(spec: BatchSpec) -> bool:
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
