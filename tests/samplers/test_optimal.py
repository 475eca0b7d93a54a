from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardloader.samplers import ConstWidthBucket, FixedBucketSampler, OptimalBuckets
from shardloader.samplers.buckets import assign_buckets, optimal_keys


def padded_size(lengths, counts, keys):
    keys = np.array(keys).reshape(len(keys), -1)
    buckets = assign_buckets(lengths, keys)
    assert buckets.min() >= 0
    return int(keys.sum(axis=1)[buckets] @ counts)


@given(
    st.dictionaries(st.integers(0, 40), st.integers(1, 50), min_size=1, max_size=10),
    st.integers(1, 5),
    st.sampled_from([1, 4]),
)
def test_no_choice_of_keys_pads_less(histogram, buckets, round_to):
    lengths, counts = np.array(list(histogram))[:, None], np.array(list(histogram.values()))
    keys = optimal_keys(lengths, counts, buckets, round_to)
    *others, top = sorted({-(-n // round_to) * round_to for n in histogram})
    choices = combinations(others, min(buckets - 1, len(others)))
    assert len(keys) <= buckets
    assert keys[:, 0].tolist() == sorted({int(k) for k in keys[:, 0] if k % round_to == 0})
    assert padded_size(lengths, counts, keys) == min(
        padded_size(lengths, counts, [*choice, top]) for choice in choices
    )


def test_the_short_cut_equals_the_full_table():
    rng = np.random.default_rng(0)
    widths = np.unique(rng.lognormal(6, 1, 1500).astype(np.int64))
    counts = rng.integers(1, 1000, len(widths))
    rows = np.cumsum(counts)
    last_bucket = np.triu(widths * (rows - rows[:, None])) + np.tril(np.full(len(rows), 2**60), -1)
    cost = widths * rows
    for buckets in range(2, 13):
        cost = (cost[:, None] + last_bucket).min(axis=0)
        keys = optimal_keys(widths[:, None], counts, buckets)
        assert padded_size(widths[:, None], counts, keys) == cost[-1]


def test_a_hundred_thousand_distinct_lengths():
    lengths = np.arange(1, 100_001)[:, None]
    keys = optimal_keys(lengths, np.ones(100_000, np.int64), 10)
    assert keys[:, 0].tolist() == list(range(10_000, 100_001, 10_000))


@given(st.data(), st.sampled_from([2, 3, 12]), st.integers(1, 4))
def test_every_row_of_several_fields_fits_a_key(data, fields, buckets):
    row = st.tuples(*[st.integers(0, 20)] * fields)
    lengths = np.array(data.draw(st.lists(row, min_size=1, max_size=12, unique=True)))
    keys = optimal_keys(lengths, np.ones(len(lengths), np.int64), buckets, 2)
    assert len(keys) <= buckets
    assert keys.tolist() == sorted(keys.tolist())
    assert not (keys % 2).any()
    assert assign_buckets(lengths, keys).min() >= 0


def test_keys_for_two_fields_follow_the_data_off_the_diagonal():
    lengths = np.array([[100, 5], [99, 4], [5, 100], [4, 98], [100, 100], [3, 3], [2, 3]])
    keys = optimal_keys(lengths, np.full(7, 10), 4)
    assert keys.tolist() == [[3, 3], [5, 100], [100, 5], [100, 100]]


def test_as_a_scheme_it_beats_equal_widths_on_skewed_lengths():
    rng = np.random.default_rng(0)
    source = rng.lognormal(3, 0.8, 5000)
    pairs = np.stack([source, source * rng.lognormal(0, 0.2, 5000)], axis=1).astype(int)

    def padding(lengths, scheme):
        sampler = FixedBucketSampler(lengths, 64, bucket_scheme=scheme)
        return sum((lengths[batch].max(axis=0) - lengths[batch]).sum() for batch in sampler)

    for lengths in (pairs[:, 0], pairs):
        assert padding(lengths, OptimalBuckets()) < padding(lengths, ConstWidthBucket()) / 2


def test_without_lengths_they_are_taken_to_be_even():
    assert OptimalBuckets()(12, 1, 3) == [4, 8, 12]
    assert OptimalBuckets(round_to=8)((12, 3), (1, 1), 3) == [(8, 8), (16, 8)]
