"""The recipes that a run had before the loader's own, of which a checkpoint holds only the text."""

import ast
from dataclasses import fields
from typing import Any

from shardloader.errors import CheckpointError
from shardloader.plan.position import Position
from shardloader.plan.recipes.base import Recipe
from shardloader.plan.recipes.buckets import Buckets
from shardloader.plan.recipes.budget import Budget
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.recipes.packed import Packed
from shardloader.plan.recipes.rows import Rows
from shardloader.plan.steps.stages import history_of

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Rows, Buckets, Budget, Packed, Concat)}


def recipe_from(text: str, own: Recipe) -> Recipe:
    """The recipe whose `repr` is `text`. A function in it is that of the loader's `own`."""
    if text == repr(own):
        return own
    try:
        call: Any = ast.parse(text.replace("=<function>", "=..."), mode="eval").body
        options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        options |= {name: getattr(own, name) for name, value in options.items() if value is ...}
        recipe: Recipe = _KINDS[call.func.id](*map(ast.literal_eval, call.args), **options)
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError):
        raise CheckpointError(
            f"the checkpoint has the recipe {text}, which cannot be changed to {own!r}; make the "
            "loader as it was"
        ) from None
    return recipe


def first_recipe(position: Position, own: Recipe) -> Recipe | None:
    """The recipe that the position's run began with, unless that is the loader's `own`."""
    texts = [stage.recipe for stage in history_of(position).stages]
    return recipe_from(texts[0], own) if texts and texts[0] not in ("", repr(own)) else None


def check_change(before: Recipe, after: Recipe) -> None:
    """Refuse a recipe that cannot take over the rows which the one before it leaves."""
    if before._by_length != after._by_length:
        reason = "only one of them goes by the lengths of rows"
    elif before.group != after.group:
        reason = "they do not have the same `group`"
    elif isinstance(before, Concat) and getattr(after, "overlap", None) != before.overlap:
        reason = f"only Concat with overlap={before.overlap} can go on within a cut document"
    else:
        return
    raise CheckpointError(f"the recipe cannot change from {before!r} to {after!r}, since {reason}")


def differ_only_in_sizes(first: Recipe, second: Recipe) -> bool:
    """If so, the fields that were fitted to one can be made into the batches of the other."""

    def form(recipe: Any) -> list[object]:
        values = (getattr(recipe, field.name) for field in fields(recipe) if field.name != "by")
        given = [value if isinstance(value, str) else value is None for value in values]
        return [type(recipe), recipe.by, recipe.round_to > 1, *given]

    return form(first) == form(second)
