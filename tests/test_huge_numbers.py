"""A number that nothing could work with is refused by name, and the others work."""

import sys

import numpy as np
import pytest

import shardloader as sl
from shardloader import pipes

ROWS, LENGTHS = np.arange(6), [1, 2, 3]


def rows_of(source, batches=6, **settings):
    with sl.load(source, batches, **{"workers": 0, **settings}) as loader:
        return sorted(next(iter(loader))["data"].tolist())


@pytest.mark.parametrize("number", [sys.maxsize, 10**400], ids=["largest", "no float"])
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("rows", lambda n: sl.Weighted(ROWS, np.ones(6), rows=n)),
        ("rows", lambda n: sl.Mix([(ROWS, 1)], rows=n)),
        ("batches_per_step", sl.Steps),
        ("workers", lambda n: rows_of(ROWS, workers=(1, n))),
        ("size", sl.RandomSampler),
        ("num_samples", lambda n: sl.RandomSampler(4, num_samples=n)),
        ("repeat", lambda n: sl.SplitSampler(4, repeat=n)),
        ("num_buckets", lambda n: sl.FixedBucketSampler(LENGTHS, 2, n)),
        ("lengths", lambda n: sl.FixedBucketSampler([1, n], 2)),
        ("children", lambda n: pipes.iterable(LENGTHS).fork(n)),
    ],
)
def test_a_count_that_cannot_be_held_is_refused(name, use, number):
    with pytest.raises(sl.ConfigError, match=name):
        use(number)


@pytest.mark.parametrize(
    "use",
    [
        sl.Rows,
        lambda n: sl.Packed(n, 2),
        lambda n: sl.Mix([(ROWS, n)]),
        lambda n: sl.split(ROWS, {"a": n}),
        lambda n: sl.FixedBucketSampler(LENGTHS, 2, ratio=n),
        lambda n: rows_of(ROWS, timeout=n),
        sl.ExpWidthBucket,
    ],
)
def test_a_number_beyond_every_type_is_refused(use):
    with pytest.raises(sl.ConfigError):
        use(10**400)


def test_the_largest_integer_means_no_limit_and_seeds_have_none():
    most, seed = sys.maxsize, 2**100
    found = rows_of(ROWS, most, shuffle=True, window=most, memory_budget=most, seed=seed)
    assert found == rows_of(sl.split(ROWS, {"a": 1}, seed=seed)["a"]) == ROWS.tolist()
