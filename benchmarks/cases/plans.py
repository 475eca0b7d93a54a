"""Chosen rows, mixes, ranks, steps and checkpoints."""

from functools import partial

import numpy as np

import shardloader as sl
from benchmarks.cases.case import Case
from benchmarks.cases.data import (
    ROWS,
    dense,
    first_epoch,
    generator,
    load,
    numpy_loop,
    sentences,
    shuffled,
    take,
)
from shardloader import debug

PLAIN = "a plain loader"


def chosen_rows(rows: np.ndarray):
    return map(partial(take, dense()), shuffled(rows, 256))


@Case("`Select` of half", "NumPy")
def select():
    mask = dense()["y"] < 5
    return load(sl.Select(dense(), mask), 256), partial(chosen_rows, np.flatnonzero(mask))


@Case("a new `Select` of 1%", "NumPy", fresh=True)
def select_few():
    data = dense(20 * ROWS, 1)
    ours = first_epoch(sl.Select(data, lambda columns: columns["x"][:, 0] < 0.01), 256)
    return ours, lambda: map(
        partial(take, data), shuffled(np.flatnonzero(data["x"][:, 0] < 0.01), 256)
    )


@Case("`Weighted`", PLAIN, repeats=True)
def weighted():
    weights = generator.uniform(1.01, 2, ROWS)
    return load(sl.Weighted(dense(), weights, rows=round(weights.sum())), 256), load(dense(), 256)


def mix_of(count: int):
    parts = np.split(np.arange(ROWS), count)
    mix = sl.Mix([(take(dense(), rows), 1) for rows in parts])
    return load(mix, 256), partial(numpy_loop, dense())


@Case("`Mix` of 2", "NumPy")
def mix_2():
    return mix_of(2)


@Case("`Mix` of 200", "NumPy")
def mix_200():
    return mix_of(200)


@Case("`Rows(group=...)`", "NumPy")
def group():
    def by_hand():
        groups = (np.flatnonzero(dense()["y"] == label) for label in range(10))
        planned = [rows for own in groups for rows in shuffled(own, 256)]
        return (take(dense(), planned[n]) for n in generator.permutation(len(planned)))

    return load(dense(), sl.Rows(256, group="y")), by_hand


@Case("8 ranks in turn", PLAIN, repeats=True)
def ranks():
    loaders = [load(dense(), 256, ranks=sl.Ranks(rank, 8), workers=0) for rank in range(8)]
    return lambda: (batch for own in loaders for batch in own), load(dense(), 256, workers=0)


def bucketed(**options):
    return load(sentences().job.shards, sl.Buckets(64), **options)


@Case("`Steps(8)`", PLAIN, repeats=True)
def steps():
    return bucketed(steps=sl.Steps(8)), bucketed()


@Case("`state_dict` every 100 batches", PLAIN)
def checkpoints():
    loader = bucketed()

    def saving():
        for number, batch in enumerate(loader):
            if number % 100 == 0:
                loader.state_dict()
            yield batch

    return saving, bucketed()


@Case("a live `profile`", PLAIN)
def profile():
    return partial(debug.profile, bucketed(), live=True), bucketed()
