"""For `load`: what a recipe's `by` means for a source."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardloader import pickles
from shardloader.collate.causal import CausalLM
from shardloader.collate.decoders.audio import Audio
from shardloader.collate.decoders.lengths import SoundLengths
from shardloader.collate.fields import Field
from shardloader.errors import ConfigError
from shardloader.loader.shards.opening import OpenedSource
from shardloader.loader.token_fields import likely_tokens
from shardloader.plan.recipes import Recipe
from shardloader.plan.recipes.sampling import choose_by
from shardloader.sources.items import PLACEHOLDER

_LENGTH = "_length"


class Measured(NamedTuple):
    """`by` has the stored names of the ragged fields whose lengths count, and the output names of
    such decoded fields."""

    recipe: Recipe
    by: tuple[str, ...] = ()


class WorkedOut:
    """Takes the place of a `by` whose values the corpus holds, so that it need not pickle."""

    def __call__(self, columns: Mapping[str, Any]) -> Any:
        raise ConfigError("this recipe belongs to a loader; make a new one")

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("worked-out by")


def resolve_by(
    recipe: Recipe, fields: Mapping[str, Field], source: OpenedSource, causal: CausalLM | None
) -> Measured:
    """Where `by` is no stored ragged field, this gives the source's corpus its sizes."""
    if not recipe._by_length:
        return Measured(recipe)
    if callable(recipe.by):
        return _by_values(recipe, source, "by", recipe.by)
    names = [recipe.by] if isinstance(recipe.by, str) else recipe.by
    stored = names and [str(fields[n].stored_name) if n in fields else n for n in names]
    if source.datasets:
        known = [name for name in source.stored().names if name != PLACEHOLDER]
        ragged = [name.removesuffix(_LENGTH) for name in known if name.endswith(_LENGTH)]
        stored = stored or (known if len(known) == 1 and not ragged else None)
        if not (stored or ragged):
            raise ConfigError(
                f"{recipe!r} plans from lengths before any item is fetched; give them as in "
                "sl.Items(dataset, ids_length=lengths), or name a known column with by=..."
            )
    else:
        ragged = [name for name, field in source.corpus.schema.items() if field.kind == "ragged"]
    if sounds := _by_sounds(names or (stored if source.datasets else None), ragged, fields, source):
        return Measured(recipe, sounds)
    if stored and len(stored) == 1 and stored[0] not in ragged and _is_number(stored[0], source):
        recipe._refuse_measure(f"the numeric field {stored[0]!r}")
        return _by_values(recipe, source, stored[0], stored[0])
    by = choose_by(stored, ragged if names else likely_tokens(ragged, fields, causal))
    if names and len(by) != len(names):
        raise ConfigError(f"by={recipe.by!r} names one stored field twice; once is enough")
    if source.datasets:
        source.measure({name: name + _LENGTH for name in by})
    return Measured(recipe, by)


def _by_sounds(
    names: Sequence[str] | None,
    ragged: list[str],
    fields: Mapping[str, Field],
    source: OpenedSource,
) -> tuple[str, ...]:
    """The fields that count if one of them is an `Audio` field, whose headers are then read."""
    sounds = {name: each for name, each in source.decoders.items() if isinstance(each, Audio)}
    output = {str(each.stored_name).removesuffix(".bytes"): n for n, each in sounds.items()}
    output |= {name: str(field.stored_name) for name, field in fields.items()}
    output |= {name: name for name in sounds}
    wanted = names and [output.get(name, name) for name in names]
    if not sounds.keys() & (wanted or sounds):
        return ()
    by = choose_by(wanted, [*sounds, *ragged])
    if source.datasets:
        raise ConfigError(
            "the headers of a dataset's sounds cannot be read without fetching every item; give "
            "their durations as in sl.Items(dataset, frames=frames), and go by those"
        )
    skip = source.corpus.skip
    source.measure({n: SoundLengths(sounds[n], skip) if n in sounds else n + _LENGTH for n in by})
    return by


def _is_number(name: str, source: OpenedSource) -> bool:
    if (field := source.corpus.schema.get(name)) is None:  # `fields` may have left it out
        stored = source.stored()
        if not (corpus := stored.corpus(name)):
            return name in stored.names  # the length of a ragged field
        field = corpus.schema[name]
    return field.kind == "dense" and not field.shape


def _by_values(recipe: Any, source: OpenedSource, name: str, function: Any) -> Measured:
    source.measure({name: function})
    return Measured(replace(recipe, by=WorkedOut()))
