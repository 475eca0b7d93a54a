"""Binds the fields and the recipe of `load` to the source's schema, once for the loader's life."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shardloader.collate import token_fields
from shardloader.collate.causal import LABELS, CausalLM
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.parts import Context
from shardloader.collate.spec import (
    BatchSpec,
    Field,
    Fields,
    casts,
    checked_fields,
    column_type,
    fills,
    stored_names,
)
from shardloader.errors import ConfigError
from shardloader.formats.info import ReadOptions
from shardloader.formats.manifest import PrepRecord, find_prep_record
from shardloader.outputs.output import Converter
from shardloader.plan.recipes.base import LOSS_MASK, Recipe, choose_by
from shardloader.plan.recipes.lines import Lines
from shardloader.sources.column_functions import values_of
from shardloader.sources.corpus import Corpus
from shardloader.sources.items import Datasets
from shardloader.sources.kinds import SourceLike
from shardloader.sources.listing import LoaderSources
from shardloader.sources.mix import Mix
from shardloader.sources.shard import PairedShard, Shard

_LENGTH = "_length"


def bind(
    source: SourceLike,
    recipe: Recipe,
    fields: Fields,
    *,
    index: bool,
    transform: Any,
    batch_transform: Any,
    reading: ReadOptions,
    converter: Converter,
    skip: bool,
    seed: int,
    collate_fn: Any = None,
) -> tuple[Context, Corpus]:
    """What every worker is given, and the shards with their agreed schema."""
    chosen, decoders = checked_fields(fields)
    if decoders:
        from shardloader.collate.decoders.links import (
            linked,
            with_array_followers,
            with_paths_as_rows,
        )
        from shardloader.collate.decoders.on_device import check_on_device

        source = with_paths_as_rows(source, decoders)
        decoders = linked(decoders, chosen, reading, recipe, type(batch_transform) is CausalLM)
        transforms = any(each is not None for each in (transform, batch_transform, collate_fn))
        check_on_device(decoders, converter.output, converter.device, transforms)
    causal, heeding = None, batch_transform if isinstance(batch_transform, CausalLM) else None
    if type(batch_transform) is CausalLM:  # the kernel does its work; a subclass is the user's
        causal, batch_transform = batch_transform, None
    if collate_fn is not None and (obstacle := against_collate_fn(recipe, causal)):
        raise ConfigError(f"collate_fn cannot be used with {obstacle}")
    user_named, rows = tuple(chosen), None

    # With a transform, a Field that names no stored field may be one that the transform makes.
    given = fields.items() if transform and isinstance(fields, Mapping) else ()
    made = {n: chosen[n] for n, f in given if isinstance(f, Field) and f.stored_name is None}
    reading = replace(reading, casts=casts(chosen))
    wanted = tuple(stored for field in chosen.values() for stored in stored_names(field))
    sources = LoaderSources(source, replace(reading, fields=wanted or None), skip)
    if sources.datasets:  # their fields show only once a worker fetches items
        corpus = sources.open(replace(reading, fields=()), {}, seed)
    else:
        if index and (added := sources.index_fields()) and chosen:
            chosen |= {name: Field(name) for name in sorted(added)}
        found = _find_optional(sources, chosen, decoders, [*made], reading)
        decoders = {name: decoder._bound(found) for name, decoder in decoders.items()}
        made = {name: field for name, field in made.items() if name not in found}
        chosen = {name: field for name, field in chosen.items() if name not in made}
        chosen |= {name: Field(decoder.stored_name) for name, decoder in decoders.items()}
        plain = {name: field for name, field in chosen.items() if name not in decoders}
        options = _read_options(plain, decoders, found, reading)
        if heeding or isinstance(source, Mix) or LABELS in plain:
            reopen = partial(sources.open, casts=casts(plain), seed=seed)
            how = heeding, isinstance(source, Mix), transform is not None
            masks, rows = token_fields.open_with_masks(reopen, options, chosen, *how)
            chosen, corpus = chosen | masks, sources.corpus
        else:
            corpus = sources.open(options, casts(plain), seed)
        if not rows and _several_ragged(chosen, corpus):
            rows = token_fields.FirstRows(corpus)
        chosen = chosen or {name: Field(name) for name in corpus.schema}
        chosen = with_meanings(chosen, corpus, check=True)
        if decoders:
            from shardloader.collate.decoders.first_rows import settled

            decoders = settled(decoders, corpus)

    recipe, by = _bind_recipe(recipe, chosen, decoders, causal, sources, rows)
    named = chosen or {name: Field(name) for name in by}
    keys = {name: name if name in decoders else f.stored_name for name, f in named.items()}
    places = {name: by.index(key) for name, key in keys.items() if key in by}
    has_source = bool(index and corpus.mix and corpus.mix.names)
    spec = BatchSpec(chosen, places, recipe, index, made, source=has_source, causal=causal)
    spec = replace(spec, named=user_named, keeps_named=bool(causal), collate_fn=collate_fn)
    if not sources.datasets:
        types = {name: column_type(name, field, corpus.schema) for name, field in chosen.items()}
        types |= {name: each._checked_type(name, corpus.schema) for name, each in decoders.items()}
        spec = token_fields.bound(spec, types, corpus, rows) if rows else spec
        spec = with_array_followers(spec, decoders) if decoders else spec
        if transform is None:  # otherwise it is the transform's rows that must fit
            spec.check(types)
    context = Context(
        spec,
        by=() if corpus.sized_by else by,
        schema=dict(corpus.schema),
        options=corpus.options,
        skip=skip,
        transform=transform,
        batch_transform=batch_transform,
        decoders=decoders,
        datasets=Datasets.of(sources.datasets, corpus, bool(by)) if sources.datasets else None,
    )
    return context, corpus


def against_collate_fn(recipe: Recipe, causal: CausalLM | None) -> str | None:
    """The setting, if any, that leaves no list of rows for a function to collate, and a remedy."""
    if isinstance(recipe, Lines):
        return f"{recipe!r}, which joins rows itself; use Rows, Buckets or Budget"
    if recipe.last == "pad":
        return 'last="pad", whose filler is not made of rows; use "keep" or "drop"'
    return "CausalLM, which pads the rows itself; leave one of them out" if causal else None


def _several_ragged(fields: Mapping[str, Field], corpus: Corpus) -> bool:
    ragged = sum(field.kind == "ragged" for field in corpus.schema.values())
    return ragged > 1 or any(field.like for field in fields.values())


def with_meanings(fields: dict[str, Field], corpus: Corpus, check: bool) -> dict[str, Field]:
    """The fields, with the pad id that `prepare` recorded for those that have no `pad`. With
    `check`, sources are refused if their classes or vocabularies differ."""
    types = {name: corpus.schema.get(str(field.stored_name)) for name, field in fields.items()}
    numbers = {name: own for name, own in types.items() if own and own.dtype is not None}
    padded = [n for n, own in numbers.items() if own.kind == "ragged" and fields[n].pad is None]
    folders = {shard.path.rpartition("/")[0]: shard for shard in reversed(corpus.shards)}
    check = check and len(corpus.shards) > 1 and bool(numbers)
    joins = check and (len(folders) > 1 or len(corpus.sources) > 1)
    records = _prep_records(reversed(folders.values())) if padded or joins else []
    has_pad = any("tokenizer.json" in record.content["files"] for record in records)
    schemas = {id(s.info.schema): s.info.schema for s in corpus.shards if check and s.info}
    has_classes = any(field.classes for schema in schemas.values() for field in schema.values())
    if not (has_pad or has_classes or len(records) > 1):
        return fields
    from shardloader.sources import meanings

    if check:
        strict = [str(fields[n].stored_name) for n in numbers if fields[n].classes is not False]
        meanings.check_agreement(corpus, records, dict.fromkeys(strict), has_classes)
    pads = {name: meanings.pad_id(records, str(fields[name].stored_name)) for name in padded}
    return fields | {name: replace(fields[name], pad=pad) for name, pad in pads.items()}


def _prep_records(shards: Iterable[Shard]) -> list[PrepRecord]:
    records = []
    for shard in shards:
        members = shard.members if isinstance(shard, PairedShard) else {None: shard}
        for name, own in members.items():
            # A server is asked only if it has given a manifest.
            if not own.in_memory and (not own.remote or (own.info and own.info.checksum)):
                renamed = dict.fromkeys(own.info.schema, name) if name and own.info else {}
                records.append(find_prep_record(own.path, renamed))
    return list(filter(None, records))


def _find_optional(
    sources: LoaderSources,
    fields: Mapping[str, Field],
    decoders: Mapping[str, Decoder],
    optional: list[str],
    reading: ReadOptions,
) -> set[str]:
    """Which of the `optional` fields the source stores, and which of those that decoders try."""
    names = optional + [name for decoder in decoders.values() for name in decoder._candidates]
    if not names:
        return set()
    needed = [field for name, field in fields.items() if name not in (*optional, *decoders)]
    stored = tuple(name for field in needed for name in stored_names(field))
    return sources.find(names, replace(reading, fields=stored))


def _read_options(
    plain: Mapping[str, Field], decoders: Mapping[str, Decoder], found: set[str], base: ReadOptions
) -> ReadOptions:
    """The stored fields to read and their fills. A plain field's fill goes before a decoder's."""
    stored = dict.fromkeys(name for field in plain.values() for name in stored_names(field))
    encoded = {n: fill for each in decoders.values() for n, fill in each._fills(found).items()}
    encoded = {name: fill for name, fill in encoded.items() if name not in stored}
    filled = {name: fill for name, fill in encoded.items() if fill is not None}
    return replace(base, fields=(*stored, *encoded) or None, fill=fills(plain) | filled)


def _bind_recipe(
    recipe: Any,
    fields: Mapping[str, Field],
    decoders: Mapping[str, Decoder],
    causal: CausalLM | None,
    sources: LoaderSources,
    rows: token_fields.FirstRows | None,
) -> tuple[Recipe, tuple[str, ...]]:
    """The recipe, and the fields whose lengths count: by stored name, or by output name if decoded.

    Where `by` is not a stored ragged field, this gives the corpus a size for each row."""
    if (group := recipe.group) is not None:
        from shardloader.sources.groups import groups_of

        if isinstance(group, str) and group in fields:
            group = str(fields[group].stored_name)
        sources.measure({"group": groups_of(group, sources.corpus)})
        return replace(recipe, group=MeasuredBy()) if callable(group) else recipe, ()
    if not recipe._by_length:
        return recipe, ()
    if callable(recipe.by):
        sources.measure({"by": values_of(recipe.by)})
        return replace(recipe, by=MeasuredBy()), ()
    names = [recipe.by] if isinstance(recipe.by, str) else recipe.by
    stored = names and [str(fields[n].stored_name) if n in fields else n for n in names]
    if sources.datasets:
        known = sources.stored().names
        ragged = [name.removesuffix(_LENGTH) for name in known if name.endswith(_LENGTH)]
        stored = stored or (known if len(known) == 1 and not ragged else None)
        if not (stored or ragged):
            raise ConfigError(
                f"{recipe!r} plans from lengths before any item is fetched; give them as in "
                "sl.Items(dataset, ids_length=lengths), or name a known column with by=..."
            )
    else:
        ragged = [name for name, field in sources.corpus.schema.items() if field.kind == "ragged"]
    if decoders:
        from shardloader.collate.decoders.lengths import measure_files

        if by := measure_files(names or stored, ragged, fields, decoders, sources):
            return recipe, by
    if stored and len(stored) == 1 and stored[0] not in ragged and _is_number(stored[0], sources):
        recipe._refuse_measure(f"the numeric field {stored[0]!r}")
        sources.measure({stored[0]: values_of(stored[0])})
        return replace(recipe, by=MeasuredBy()), ()
    by = choose_by(stored, ragged if names else _likely_tokens(ragged, fields, causal, rows))
    if names and len(by) != len(names):
        raise ConfigError(f"by={recipe.by!r} names one stored field twice; once is enough")
    if sources.datasets:
        sources.measure({name: values_of(name + _LENGTH) for name in by})
    return recipe, by


def _is_number(name: str, sources: LoaderSources) -> bool:
    if (field := sources.corpus.schema.get(name)) is None:  # `fields` may have left it out
        stored = sources.stored()
        if not (corpus := stored.corpus(name)):
            return name in stored.names  # the length of a ragged field
        field = corpus.schema[name]
    return field.kind == "dense" and not field.shape


def _likely_tokens(
    ragged: Sequence[str],
    fields: Mapping[str, Field],
    causal: CausalLM | None,
    rows: token_fields.FirstRows | None,
) -> Sequence[str]:
    """The ragged stored fields that `by=None` may mean."""

    def stored(name: object) -> object:
        return fields[name].stored_name if isinstance(name, str) and name in fields else name

    if causal and stored(causal.field) in ragged:
        return [str(stored(causal.field))]
    masks = [stored(LOSS_MASK), stored(causal and causal.loss_mask)]
    masks += [field.stored_name for field in fields.values() if field.like]
    names = [name for name in ragged if name not in masks] or list(ragged)
    if rows and len(names) > 1:
        return token_fields.leading(names, fields, rows, bool(causal))
    return names


class MeasuredBy:
    """Replaces a recipe's function once the corpus holds its values, since it may not pickle."""

    def __call__(self, columns: Mapping[str, Any]) -> Any:
        raise ConfigError("this recipe belongs to a loader; make a new one")
