"""Ragged rows and tokens through `load`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import ROWS, generator, load, numpy_loop, sentences, shuffled
from benchmarks.entrants.table import collate, plan
from benchmarks.storage import scratch


def random_batches(size: int = 64, small: bool = False) -> Iterator[dict]:
    return map(sentences(small).take, shuffled(len(sentences(small)), size))


@Case("sentences in batches of 1", "NumPy")
def batch_1():
    return load(sentences(small=True).job.shards, 1), partial(random_batches, 1, small=True)


@Case("`Budget`", "NumPy")
def budget():
    table = sentences()
    job = replace(table.job, budget=True, size=4096)
    return load(job.shards, sl.Budget(4096)), lambda: map(
        table.take, plan(job, len(table), table.lengths, 0)
    )


@Case("a cast and a `mask`", "NumPy")
def mask():
    def finish(batch: dict) -> dict:
        ids = batch["ids"].astype(np.int64)
        return {"ids": ids, "mask": (ids > 0).astype(np.int32), "label": batch["label"]}

    table, fields = sentences(), {"ids": sl.Field(dtype="int64", mask="mask"), "label": "label"}
    ours = load(table.job.shards, sl.Buckets(64), fields=fields)
    return ours, lambda: map(finish, map(table.take, table.plan(0)))


@Case("a `transform` of sentences", "a loop over rows")
def transform():
    def shift(row: dict) -> dict:
        return {"ids": row["ids"] + 1, "label": row["label"]}

    table = sentences(small=True)
    return load(table.job.shards, 64, transform=shift), lambda: (
        collate(table.job, [shift(table.row(row)) for row in rows.tolist()])
        for rows in shuffled(len(table), 64)
    )


def end_to_end(rows: np.ndarray) -> dict:
    table = sentences()
    lengths = table.lengths.take(rows)
    offsets = np.concatenate([[0], lengths.cumsum()])
    places = np.repeat(table.offsets.take(rows) - offsets[:-1], lengths) + np.arange(offsets[-1])
    return {"ids": table.values.take(places), "ids_offsets": offsets}


def each_token(batches: Iterable[dict]) -> Iterator[np.ndarray]:
    """How often each token comes, since the two sides lay them out differently."""
    tokens = np.concatenate([batch["ids"].ravel() for batch in batches])
    yield np.bincount(tokens)[None, 1:]


@Case("`Field(flat=True)`", "NumPy", each_token)
def flat():
    ours = load(sentences().job.shards, 256, fields={"ids": sl.Field(flat=True)})
    return ours, lambda: map(end_to_end, shuffled(len(sentences()), 256))


def concatenated() -> Iterator[dict]:
    """Sentences end to end in lines of 512, with their positions."""
    for batch in map(end_to_end, shuffled(len(sentences()), 256)):
        ids, offsets = batch.values()
        positions = np.arange(len(ids)) - np.repeat(offsets[:-1], np.diff(offsets))
        arrays = np.zeros((2, -(-len(ids) // 512) * 512), np.int32)
        arrays[:, : len(ids)] = ids, positions
        yield dict(zip(("ids", "ids_position"), arrays.reshape(2, -1, 512), strict=True))


@Case("`Concat`", "NumPy", each_token)
def concat():
    return load(sentences().job.shards, sl.Concat(512, 12), fields=["ids"]), concatenated


@Case("`Packed`", "NumPy, which cuts rows", each_token)
def packed():
    length = max(512, int(sentences().lengths.max()))
    return load(sentences().job.shards, sl.Packed(length, 12), fields=["ids"]), concatenated


@Case("`Tokens`", "`np.memmap`")
def token_file():
    path = scratch() / "tokens.bin"
    generator.integers(50_000, size=(ROWS // 10, 1024), dtype=np.uint16).tofile(path)
    stored = {"tokens": np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, 1024)}
    ours = load(sl.Tokens(path, 1024, dtype="uint16"), 8, fields={"tokens": sl.Field(dtype="i8")})
    return ours, lambda: ({"tokens": b["tokens"].astype(np.int64)} for b in numpy_loop(stored, 8))
