"""`inspect`: what a corpus holds, and the padding that each batch recipe would give on it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardloader import formats
from shardloader.columns import Ints
from shardloader.errors import ConfigError, DataError
from shardloader.formats import ReadOptions, ShardFile, ShardInfo
from shardloader.plan.recipes import Buckets, Budget, Packed, Rows, padding_share
from shardloader.prep.checking import map_shards, with_splits

VERSION = 1


def inspect(
    sources: Sequence[str],
    *,
    fields: Sequence[str] | None = None,
    batch_size: int = 64,
    tokens: int | None = None,
    length: int | None = None,
    allow_pickle: bool = False,
    progress: bool | None = None,
) -> dict[str, Any]:
    """A report that is ready for JSON. Shards that the manifest describes are not opened."""
    for flag, value in {"--batch-size": batch_size, "--tokens": tokens, "--length": length}.items():
        if value is not None and not 1 <= value < 1 << 31:
            raise ConfigError(f"{flag} must be 1 or more and below 2**31, not {value}")
    shards = formats.list_shards(with_splits(sources))
    options = ReadOptions(tuple(fields) if fields else None, allow_pickle=allow_pickle)
    infos = map_shards("reading", partial(_describe, options), shards, progress)
    filled = [(s, info) for s, info in zip(shards, infos, strict=True) if info.rows]
    first, schema = (filled[0][0], filled[0][1].schema) if filled else (shards[0], infos[0].schema)
    report: dict[str, Any] = {}
    for name in fields or schema:
        kind = schema[name]
        for shard, info in filled:
            if (other := info.schema.get(name, "missing")) != kind:
                raise DataError(
                    f"{shard.path}: field {name!r} is {other}, but {kind} in {first.path}; "
                    "inspect them apart, or choose other fields with --fields"
                )
        report[name] = {
            "type": str(kind),
            "kind": kind.kind,
            "dtype": None if kind.dtype is None else str(kind.dtype),
            "shape": list(kind.shape),
        }
        if kind.kind == "ragged" and filled:
            values, counts = _histogram([info for _, info in filled], name)
            report[name]["lengths"] = _summary(values, counts)
            report[name]["padding"] = _padding(values, counts, batch_size, tokens, length)
    return {
        "version": VERSION,
        "shards": len(shards),
        "rows": sum(info.rows for info in infos),
        "bytes": sum(info.file_bytes for info in infos),
        "manifest": all(shard.info for shard in shards),
        "fields": report,
    }


def _describe(options: ReadOptions, shard: ShardFile) -> ShardInfo:
    info = shard.info
    if info and set(options.fields or ()) <= info.schema.keys():
        ragged = {name for name, kind in info.schema.items() if kind.kind == "ragged"}
        if ragged <= info.lengths.keys():
            return info
    return formats.describe(shard.path, options, lengths=True)


def _histogram(infos: list[ShardInfo], name: str) -> tuple[Ints, Ints]:
    blocks = [block for info in infos for block in info.lengths[name]]
    values, where = np.unique(np.concatenate([values for values, _ in blocks]), return_inverse=True)
    counts = np.zeros(len(values), np.int64)
    np.add.at(counts, where, np.concatenate([counts for _, counts in blocks]))
    return values, counts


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
    """By default the budget and the packed length are round numbers that fit the longest row."""
    longest = int(values[-1])
    fits = 1 << max(longest - 1, 0).bit_length()
    tokens, length = tokens or max(4096, fits), length or max(512, fits)
    recipes: dict[str, tuple[Any, int]] = {
        f"Rows({batch_size})": (Rows(batch_size), longest),
        f"Buckets({batch_size})": (Buckets(batch_size), longest),
        f"Budget({tokens}{_policy(tokens, longest)})": (Budget(tokens), tokens),
        f"Packed({length}, 8{_policy(length, longest)})": (Packed(length, 8), length),
    }
    return {
        name: float(padding_share(recipe, *_capped(values, counts, limit)))
        for name, (recipe, limit) in recipes.items()
    }


def _policy(limit: int, longest: int) -> str:
    return ', too_long="truncate"' if longest > limit else ""


def _capped(values: Ints, counts: Ints, limit: int) -> tuple[Ints, Ints]:
    capped, starts = np.unique(np.minimum(values, limit), return_index=True)
    return capped, np.add.reduceat(counts, starts)
