"""For `load`: fits the fields and the recipe to a source, which gives what the workers need."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from shardloader.collate.assembly import Form
from shardloader.collate.causal import CausalLM, mask_left_out
from shardloader.collate.decoders.choosing import decoded_types, decoders_in, undecoded
from shardloader.collate.decoders.on_device import check_on_device
from shardloader.collate.fields import (
    Field,
    Fields,
    checked_fields,
    column_type,
)
from shardloader.collate.parts import Context
from shardloader.formats.info import ReadOptions
from shardloader.loader.engine.options import Options
from shardloader.loader.shards.measures import resolve_by
from shardloader.loader.shards.opening import OpenedSource
from shardloader.loader.token_fields import as_long, implied_fields
from shardloader.plan.recipes import Recipe
from shardloader.sources.corpus import Corpus
from shardloader.sources.kinds import Source


def make_context(
    source: Source,
    recipe: Recipe,
    fields: Fields,
    index: bool,
    transform: Any,
    batch_transform: Any,
    reading: ReadOptions,
    options: Options,
) -> tuple[Context, Corpus]:
    decoders, converter = decoders_in(fields), options.converter
    transforms = transform is not None or batch_transform is not None
    check_on_device(decoders, converter.output, converter.device, transforms)

    causal = None
    if type(batch_transform) is CausalLM:  # the kernel does its work; a subclass is the user's
        causal, batch_transform = batch_transform, None

    # Fields that the source need not store: those that a transform may make, and a loss mask.
    chosen = checked_fields(undecoded(fields, decoders)) or {}
    given = fields.items() if transform and isinstance(fields, Mapping) else ()
    own = [name for name, field in given if isinstance(field, Field) and field.stored_name is None]
    implied = implied_fields(chosen, causal)

    skip, wanted = options.on_error == "skip", chosen | implied
    opened = OpenedSource(source, wanted, [*own, *implied], reading, skip, options.seed, decoders)
    decoders, chosen = opened.decoders, undecoded(chosen, opened.decoders)
    corpus, made = opened.corpus, {n: f for n, f in opened.made.items() if n not in implied}
    if opened.datasets:  # their fields show only once they are fetched
        made = {name: chosen[name] for name in own}
    else:
        if transform and implied.keys() - opened.made.keys():
            raise mask_left_out()
        chosen = {name: f for name, f in (chosen | implied).items() if name not in opened.made}
        chosen = chosen or {name: Field(name) for name in corpus.schema}

    recipe, by = resolve_by(recipe, chosen, opened, causal)
    named = chosen or {name: Field(name) for name in by}
    keys = {name: name if name in decoders else f.stored_name for name, f in named.items()}
    places = {name: by.index(key) for name, key in keys.items() if key in by}
    has_source = bool(index and corpus.mix and corpus.mix.names)
    form = Form(chosen, places, recipe, index, made, has_source, causal)
    if opened.datasets:
        transform, by = opened.fetcher(transform, bool(by)), ()
    else:
        types = {name: column_type(name, field, corpus.schema) for name, field in chosen.items()}
        types |= decoded_types(decoders, corpus.schema)
        by = () if corpus.sized_by else by
        form = form.with_along(types, partial(as_long, corpus))
        if transform is None:  # else it is the transform's rows that must fit
            form.check(types)

    stored = dict(corpus.schema), corpus.options, skip
    return Context(form, by, *stored, transform, batch_transform, decoders), corpus
