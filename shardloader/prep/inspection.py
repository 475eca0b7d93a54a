"""`inspect`: what a corpus holds, and the padding that each batch recipe would give on it."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.columns.column import FieldType, Ints, offsets_of
from shardloader.errors import ConfigError, DataError
from shardloader.formats.documents import TokenFormat, describe_flat
from shardloader.formats.info import ReadOptions, ShardFile, ShardInfo
from shardloader.formats.shards import describe, open_reader
from shardloader.formats.storage.folders import is_tar_name, partitions_of
from shardloader.ordering import histogram
from shardloader.plan.recipes.base import padding_share
from shardloader.plan.recipes.buckets import Buckets
from shardloader.plan.recipes.budget import Budget
from shardloader.plan.recipes.packed import Packed
from shardloader.plan.recipes.rows import Rows
from shardloader.prep.load_call import (
    batches_code,
    decoding_hint,
    fields_code,
    load_call,
    paths_code,
    tokens_code,
)
from shardloader.prep.source_kinds import (
    listed_shards,
    recognize,
    suffix_counts,
    with_split_folders,
    with_splits,
)
from shardloader.prep.threads import map_with_progress
from shardloader.sources.files import Files

VERSION = 1
NULLS_SEARCHED_BYTES = 1 << 30

_TOKENS_A_ROW = 1024
# As many .npy files as this, and as small on average, may well be a row each.
_MANY_FILES, _SMALL_FILE_BYTES = 8, 16 << 20
_ARRAY = "{'data': sl.Array()}"
_Described = tuple[ShardFile, ShardInfo]


def inspect(
    sources: Sequence[str],
    *,
    fields: Sequence[str] | None = None,
    batch_size: int = 64,
    tokens: int | None = None,
    length: int | None = None,
    allow_pickle: bool = False,
    form: TokenFormat | None = None,
    files: bool = False,
    every_shard: bool = False,
) -> dict[str, Any]:
    """A report that is ready for JSON. Shards that the manifest describes are opened only to count
    nulls, and of a large corpus only some, unless `every_shard` is asked for."""
    for flag, value in {"--batch-size": batch_size, "--tokens": tokens, "--length": length}.items():
        if value is not None and not 1 <= value < 1 << 31:
            raise ConfigError(f"{flag} must be 1 or more and below 2**31, not {value}")
    given, sources = sources, with_splits(sources)
    found = recognize(sources, form, files)
    if found.kind == "files":
        return _of_files(given, with_split_folders(sources), fields, batch_size)
    shards = listed_shards(sources, found)
    options = ReadOptions(tuple(fields) if fields else None, allow_pickle=allow_pickle)
    flat = found.kind == "tokens"
    describe = partial(_describe_flat, found.form) if flat else partial(_describe, options)
    infos = map_with_progress("reading", describe, shards)
    filled = [(s, info) for s, info in zip(shards, infos, strict=True) if info.rows]
    nbytes, by_file = sum(info.file_bytes for info in infos), None
    if not (flat or fields) and all(shard.name.endswith(".npy") for shard in shards):
        files_code = paths_code(_array_files(_to_load(given, sources), shards))
        by_file = load_call(f"sl.Files({files_code})", str(batch_size), fields=_ARRAY)
        if _differ_in_axes(infos):
            listed = _of_files(given, _array_files(sources, shards), None, batch_size)
            return listed | {"load": by_file, "decoding": None}
    small = len(shards) >= _MANY_FILES and nbytes < _SMALL_FILE_BYTES * len(shards)
    schema = _common_schema(filled or [(shards[0], infos[0])], fields)
    counted = [] if flat else _sample(filled, every_shard)
    options = replace(options, fields=tuple(schema))
    nulls = sum(map_with_progress("nulls", partial(_nulls, options), counted), Counter[str]())
    report = {name: _about(field) | {"nulls": nulls[name]} for name, field in schema.items()}
    for name, field in schema.items():
        blocks = [block for _, info in filled for block in info.lengths.get(name, ())]
        if field.kind == "ragged" and blocks:
            values, counts = _summed(*map(np.concatenate, zip(*blocks, strict=True)))
            report[name]["lengths"] = _summary(values, counts)
            report[name]["padding"] = _padding(values, counts, batch_size, tokens, length)

    sources = _to_load(given, sources)
    row_length = min(length or _TOKENS_A_ROW, max(max(info.rows for info in infos), 1))
    tars = any(is_tar_name(shard.name) for shard in shards)
    needs_fill = [name for name in nulls if tars or schema[name].kind != "object"]
    # A partition's folder may be a null too.
    named = any(
        i.schema.keys() != schema.keys() or None in partitions_of(s.name).values()
        for s, i in filled
    )
    call = load_call(
        tokens_code(sources, found.form, row_length) if flat else paths_code(sources),
        batches_code(schema, batch_size, length or _TOKENS_A_ROW),
        fields=fields_code(schema, needs_fill, named or bool(fields)),
        allow_pickle="True" if allow_pickle else None,
    )
    return {
        "version": VERSION,
        "kind": found.kind,
        "shards": len(shards),
        "rows": sum(info.rows for info in infos),
        "bytes": nbytes,
        "manifest": all(shard.info or shard.as_tokens for shard in shards),
        "fields": report,
        "shards_not_searched_for_nulls": 0 if flat else len(_sample(filled, True)) - len(counted),
        "load": call,
        "load_by_file": by_file if small else None,
        "decoding": decoding_hint(
            {n: n for n, field in schema.items() if field.kind == "binary"}, tars
        ),
    }


def _to_load(given: Sequence[str], sources: Sequence[str]) -> Sequence[str]:
    """The sources for the suggested call. Of a folder with splits, that is one split."""
    if len(given) == 1 and len(sources) > 1:
        return [min(sources, key=lambda source: not source.endswith("train"))]
    return sources


def _array_files(sources: Sequence[str], shards: list[ShardFile]) -> list[str]:
    """Sources of .npy shards as `sl.Files` needs them, which would take a folder's other files."""
    pattern = "**/*.npy" if any("/" in shard.name for shard in shards) else "*.npy"
    folders = {own for own in sources if os.path.isdir(os.path.expanduser(own))}
    return [os.path.join(own, pattern) if own in folders else own for own in sources]


def _differ_in_axes(infos: list[ShardInfo]) -> bool:
    """Whether .npy files differ in the sizes of their other axes, and in nothing else."""
    types = {field for info in infos for field in info.schema.values()}
    return len(types) > len({(field.dtype, len(field.shape)) for field in types}) == 1


def _of_files(
    given: Sequence[str], sources: Sequence[str], fields: Sequence[str] | None, batch_size: int
) -> dict[str, Any]:
    """The report on a folder of files. Without a saved listing, its bytes are an estimate."""
    files = Files(sources)
    listings, classes = files._listings, Counter[str]()
    for listing in listings:
        for folder, count in zip(listing.tree.folders, listing.tree.counts.tolist(), strict=True):
            classes[folder.partition("/")[0]] += count
    classes = Counter({name: classes[name] for name in sorted(classes) if name and classes[name]})
    infos = [shard.info for shard in files._contents(ReadOptions()).shards if shard.info]
    schema, suffixes = dict(infos[0].schema), suffix_counts(listings)
    labelled = len(classes) > 1 and all(any(listing.tree.folders) for listing in listings)
    if labelled:
        schema["label"] = FieldType("dense", np.dtype(np.int64))
    schema = {
        name: schema[name] for name in ReadOptions(tuple(fields) if fields else None).choose(schema)
    }
    label = ", label='folder'" if labelled else ""
    source = f"sl.Files({paths_code(_to_load(given, sources))}{label})"
    return {
        "version": VERSION,
        "kind": "files",
        "rows": sum(info.rows for info in infos),
        "bytes": sum(info.file_bytes for info in infos),
        "manifest": all(listing.tree.sizes is not None for listing in listings),
        "fields": {name: _about(field) | {"nulls": 0} for name, field in schema.items()},
        "suffixes": dict(suffixes.most_common()),
        "classes": dict(classes) if labelled else {},
        "load": load_call(source, str(batch_size), fields=fields_code(schema, [], bool(fields))),
        "decoding": decoding_hint({"data": suffixes.most_common(1)[0][0]}),
    }


def _about(field: FieldType) -> dict[str, Any]:
    dtype = None if field.dtype is None else str(field.dtype)
    return {"type": str(field), "kind": field.kind, "dtype": dtype, "shape": list(field.shape)}


def _common_schema(shards: list[_Described], fields: Sequence[str] | None) -> dict[str, FieldType]:
    """The schema that the shards share. A field that has only nulls in a shard fits any type."""
    schema, model = {}, dict(shards[0][1].schema)
    tars = [info for shard, info in shards if is_tar_name(shard.name)]
    for info in tars:  # what a tar lacks counts as null
        model |= {name: field for name, field in info.schema.items() if name not in model}
    ReadOptions(tuple(fields or ())).choose(model)
    for name in fields or model:
        telling = [(s, info) for s, info in shards if name not in info.valueless] or shards[:1]
        first, schema[name] = next(
            ((s, info.schema[name]) for s, info in telling if name in info.schema),
            (shards[0][0], model[name]),
        )
        for shard, info in telling:
            other = info.schema.get(name, schema[name] if tars else "missing")
            if other != schema[name]:
                raise DataError(
                    f"{shard.path}: field {name!r} is {other}, but {schema[name]} in {first.path}; "
                    "inspect them apart, or choose other fields with --fields"
                )
    return schema


def _sample(shards: list[_Described], every_shard: bool) -> list[_Described]:
    """The shards to search for nulls, spread evenly over those whose format has any."""
    shards = [(s, info) for s, info in shards if not s.name.endswith((".npy", ".npz", ".bin"))]
    nbytes = sum(info.file_bytes for _, info in shards)
    return shards[:: 1 if every_shard else nbytes // NULLS_SEARCHED_BYTES + 1]


def _nulls(options: ReadOptions, described: _Described) -> Counter[str]:
    shard, info = described
    lacking = dict.fromkeys(set(options.fields or ()) - info.schema.keys(), info.rows)
    with open_reader(shard.path, replace(options, optional=lacking), shard.info) as reader:
        blocks = pairwise(offsets_of(info.blocks).tolist())
        return sum((Counter(reader.nulls(*block)) for block in blocks), Counter(lacking))


def _describe_flat(form: TokenFormat, shard: ShardFile) -> ShardInfo:
    entry = shard.as_tokens
    return entry if entry and form.agrees_with(entry) else describe_flat(shard.path, form)


def _describe(options: ReadOptions, shard: ShardFile) -> ShardInfo:
    info = shard.info
    if info and set(options.fields or ()) <= info.schema.keys():
        ragged = {name for name, kind in info.schema.items() if kind.kind == "ragged"}
        if ragged <= info.lengths.keys():
            return info
    return describe(shard.path, options, lengths=True)


def _summed(values: Ints, counts: Ints) -> tuple[Ints, Ints]:
    distinct, totals = histogram(values[:, None], counts)
    return distinct[:, 0], totals


def _summary(values: Ints, counts: Ints) -> dict[str, Any]:
    ranks, total = np.cumsum(counts), int(values @ counts)
    median, p99 = values[np.searchsorted(ranks, ranks[-1] * np.array([0.5, 0.99]))].tolist()
    return {
        "min": int(values[0]),
        "median": median,
        "mean": total / int(ranks[-1]),
        "p99": p99,
        "max": int(values[-1]),
        "total": total,
        "values": values.tolist(),
        "counts": counts.tolist(),
    }


def _padding(
    values: Ints, counts: Ints, batch_size: int, tokens: int | None, length: int | None
) -> dict[str, float]:
    """The share of padding with each recipe.

    By default, the budget and the packed length are round numbers that fit the longest row.
    """
    longest = int(values[-1])
    fits = 1 << max(longest - 1, 0).bit_length()
    tokens, length = tokens or max(4096, fits), length or max(512, fits)
    cut = ', too_long="truncate"'
    recipes: dict[str, tuple[Any, int]] = {
        f"Rows({batch_size})": (Rows(batch_size), longest),
        f"Buckets({batch_size})": (Buckets(batch_size), longest),
        f"Budget({tokens}{cut * (longest > tokens)})": (Budget(tokens), tokens),
        f"Packed({length}, 8{cut * (longest > length)})": (Packed(length, 8), length),
    }
    return {
        name: float(padding_share(recipe, *_summed(np.minimum(values, limit), counts)))
        for name, (recipe, limit) in recipes.items()
    }
