"""The full form, with samplers and batchify functions."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import ROWS, dense, dense_shards, generator, sentences, shuffled
from benchmarks.entrants.table import Table, collate
from shardloader.batchify import Pad, Stack, Tuple


def full_form(folder, batch_sampler_fn: Callable, **options) -> sl.DatasetLoader:
    return sl.DatasetLoader(f"{folder}/*.npz", "random", None, batch_sampler_fn, **options)


def buckets(dataset: sl.NumpyDataset) -> sl.FixedBucketSampler:
    lengths = dataset.transform(lambda ids, label: len(ids))
    return sl.FixedBucketSampler(lengths, 64, shuffle=True)


def shard_by_shard(small: bool) -> Iterator[tuple[Table, np.ndarray]]:
    job = sentences(small).job
    for table in (Table.decoded(job, file) for file in job.files):
        for rows in table.plan(0):
            yield table, rows


def ids_and_label(batch: dict) -> tuple:
    return batch["ids"], batch["label"]


@Case("the full form with `Pad`", "NumPy")
def pad():
    ours = full_form(sentences().job.shards, buckets, batchify_fn=Tuple(Pad(), Stack()))
    return ours, lambda: (ids_and_label(t.take(rows)) for t, rows in shard_by_shard(small=False))


@Case("the full form with a lambda", "a loop over rows")
def own_function():
    job, batchify = sentences(small=True).job, Tuple(Pad(), Stack())
    return full_form(job.shards, buckets, batchify_fn=lambda rows: batchify(rows)), lambda: (
        ids_and_label(collate(job, [table.row(row) for row in rows.tolist()]))
        for table, rows in shard_by_shard(small=True)
    )


@Case("the full form with `Rows`", "`np.load`")
def dense_rows():
    def by_hand() -> Iterator[tuple]:
        for path in dense_shards().glob("*.npz"):
            x, y = np.load(path).values()
            yield from ((x.take(rows, 0), y.take(rows)) for rows in shuffled(len(y), 256))

    return full_form(dense_shards(), sl.Rows(256), batch_sampler_params={"shuffle": True}), by_hand


def indices(given: Iterable) -> list[np.ndarray]:
    return [np.hstack(list(given))]


@Case("`RandomSampler`", "`permutation`", indices)
def random_sampler():
    return sl.RandomSampler(ROWS), lambda: generator.permutation(ROWS).tolist()


@Case("`FixedBucketSampler`", "NumPy", indices)
def bucket_sampler():
    sampler = sl.FixedBucketSampler(sentences().lengths, 64, shuffle=True)
    return sampler, lambda: (rows.tolist() for rows in sentences().plan(0))


@Case("`Stack`", "`np.array`")
def stack():
    batches = [list(dense()["x"][rows]) for rows in shuffled(ROWS // 4, 64)]
    return partial(map, Stack(), batches), partial(map, np.array, batches)
