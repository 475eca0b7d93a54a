"""Which loaders can be joined into JAX arrays that span processes. JAX does not compare the ranks'
shapes, and with unlike ones each process would silently have another array."""

from typing import Any

from shardloader.collate.spec import INDEX
from shardloader.errors import ConfigError
from shardloader.outputs.output import Converter
from shardloader.outputs.to_jax import row_parts
from shardloader.plan.ranks import Ranks, find_rank
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.buckets import Buckets
from shardloader.plan.recipes.lines import Lines


def check_joining(converter: Converter, ranks: Ranks, context: Any, skip: bool) -> None:
    """`context` is that of `load`, or that of the full form, which has no `batch_spec`."""
    if getattr(converter.device, "is_fully_addressable", True):
        return
    if (ranks.rank, ranks.world_size) == (0, 1):
        converter.joins = False  # every process has the whole batch, and JAX checks that
        return
    if (parts := row_parts(converter.device)) != (world_size := find_rank(ranks).world_size):
        raise ConfigError(
            f"the sharding gives its processes {parts} different parts of a batch's rows, but the "
            f"loader has {world_size} ranks; shard the first axis over the processes, or give "
            f"those that share rows the same ranks=sl.Ranks(rank, {parts})"
        )
    if fault := _unlike_shapes(ranks, context, skip):
        raise ConfigError(
            f"a sharding over several processes needs one batch shape on all ranks, but {fault}"
        )


def _unlike_shapes(ranks: Ranks, context: Any, skip: bool) -> str | None:
    if ranks.tail == "uneven":
        return 'tail="uneven" leaves some without a last one; use "split", "repeat" or "drop"'
    spec = getattr(context, "batch_spec", None)
    recipe = spec.recipe if spec else context.batch_sampler_fn
    if not isinstance(recipe, Recipe):
        return None  # the converter refuses a shape that changes
    full = recipe.last == "drop" and not skip
    if not (full or recipe._full_size()):
        return f'those of {recipe!r} differ in rows; use Packed, or Rows or Buckets with last="pad"'
    if isinstance(recipe, Buckets) and len(recipe.widths or ()) != 1:
        return f"those of {recipe!r} differ in width; give it one, as in widths=[128]"
    if not spec or context.batch_transform or spec.collate_fn:
        return None
    if spec.causal and spec.causal.flatten:
        return "CausalLM(flatten=True) makes lines of any length; leave flatten out"
    open_segments = isinstance(recipe, Lines) and recipe.max_segments is None
    fields = spec.fields
    if spec.causal and spec.by:  # it keeps only those that are named
        kept = {*spec.by, *spec.named}
        fields = {name: field for name, field in fields.items() if name in kept}
    names = {name: field.stored_name for name, field in fields.items()}
    for name, stored_name in (names | ({INDEX: None} if spec.index else {})).items():
        stored = context.schema.get(stored_name)
        varies = stored is not None and stored.kind == "ragged"
        field = spec.field(name)
        numeric = stored is None or stored.dtype is not None or field.classes
        if field.flat:
            return f"field {name!r} is flat, and so of any length; pad it to one width"
        if name not in spec.by and numeric and open_segments and not varies:
            return (
                f"{recipe!r} leaves the width of field {name!r} open; leave the field out, or give "
                "the recipe max_segments"
            )
        if name not in spec.by and varies:
            return (
                f"{recipe!r} leaves the width of field {name!r} open; leave the field out, "
                "fix its width with Buckets(size, widths=[width], by=...), or pad it in a "
                "batch_transform"
            )
    return None
