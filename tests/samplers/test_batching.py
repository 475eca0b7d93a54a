"""The vectorised samplers against their rules, written out a row at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardloader.samplers as s
from shardloader.ordering import stable_order
from shardloader.samplers.buckets import assign_buckets

length = st.integers(0, 30)
lengths = st.lists(length, max_size=40) | st.lists(st.tuples(length, length), max_size=40)
SCHEMES = [s.ConstWidthBucket(), s.LinearWidthBucket(), s.ExpWidthBucket(), s.OptimalBuckets(4)]


def rows_of(batches):
    return sorted(int(row) for batch in batches for row in batch)


@given(st.data(), st.integers(1, 3), st.sampled_from([1, 10**7]))
def test_a_row_gets_the_first_key_with_least_padding(data, fields, scale):
    table = st.lists(st.tuples(*[st.integers(0, 6)] * fields), min_size=1, max_size=9)
    rows, keys = np.array(data.draw(table)) * scale, np.array(data.draw(table)) * scale
    fitting = [[(k.sum(), i) for i, k in enumerate(keys) if (row <= k).all()] for row in rows]
    assert assign_buckets(rows, keys).tolist() == [min(f, default=(0, -1))[1] for f in fitting]


@given(st.lists(st.integers(0, 5)), st.sampled_from([1, 2**20, 2**60]))
def test_stable_order_for_keys_of_any_size(keys, scale):
    order = stable_order(np.array(keys, np.int64) * scale)
    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)


@given(lengths, st.integers(1, 6), st.integers(1, 50), st.sampled_from(SCHEMES), st.booleans())
def test_fixed_buckets_lose_no_row(lengths, size, buckets, scheme, average):
    options = {"ratio": 0.5, "use_average_length": average, "bucket_scheme": scheme}
    in_order = s.FixedBucketSampler(lengths, size, buckets, **options)
    shuffled = s.FixedBucketSampler(lengths, size, buckets, shuffle=True, seed=0, **options)
    batches = list(shuffled)
    assert rows_of(in_order) == rows_of(batches) == list(range(len(lengths)))
    assert sorted(map(len, batches)) == sorted(map(len, in_order))
    assert len(shuffled) == len(batches)


def test_shuffled_batches_stay_within_a_bucket_and_meet_new_rows():
    lengths = np.arange(600) % 200
    sampler = s.FixedBucketSampler(lengths, 2, bucket_keys=range(200), shuffle=True, seed=0)
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert all(len(set(lengths[list(batch)])) == 1 for batch in first)
    assert first != second


def test_repr_shows_the_buckets_that_have_rows():
    sampler = s.FixedBucketSampler([1, 2, 2, 8], 1, bucket_keys=[8, 2, 5, 2], ratio=0.5)
    assert list(sampler) == [[3], [0, 1], [2]]
    for part in ("sample_num=4, batch_num=3", "key=[2, 8]", "cnt=[3, 1]", "batch_size=[2, 1]"):
        assert part in repr(sampler)
    assert "key=[(3, 4)]" in repr(s.FixedBucketSampler([(3, 4)], 1))


def test_a_scheme_may_be_any_function_and_lengths_any_iterable():
    def halves(longest, shortest, count):
        return [longest // 2, longest]

    sampler = s.FixedBucketSampler((n for n in [1, 9, 4, 10]), 5, bucket_scheme=halves)
    assert list(sampler) == [[1, 3], [0, 2]]


def test_schemes_work_field_by_field():
    assert s.ConstWidthBucket()(10, 1, 3) == [10, 7, 4]
    assert s.LinearWidthBucket()(16, 1, 3) == [4, 9, 16]
    assert s.ExpWidthBucket(2)((15, 8), (1, 1), 3) == [(3, 2), (7, 4), (15, 8)]


sort_keys = (
    lengths
    | st.lists(st.text(max_size=2))
    | st.lists(st.floats(allow_nan=False))
    | st.lists(st.integers(-(2**40), 2**40))
    | st.lists(st.lists(length, max_size=2).map(tuple))
)


@given(sort_keys, st.booleans(), st.integers(1, 4), st.sampled_from([1, 1.5, 3, 1e12]))
def test_sorting_is_pythons_stable_sort(keys, reverse, size, mult):
    def in_order(rows):
        return sorted(rows, key=keys.__getitem__, reverse=reverse)

    rows, stretch = range(len(keys)), int(size * mult)
    assert list(s.SortedSampler(keys, reverse)) == in_order(rows)
    stretches = [in_order(rows[i : i + stretch]) for i in rows[::stretch]]
    expected = [part[i : i + size] for part in stretches for i in range(0, len(part), size)]
    assert list(s.SortedBucketSampler(keys, size, mult, reverse)) == expected
    shuffled = list(s.SortedBucketSampler(keys, size, mult, reverse, shuffle=True, seed=0))
    assert rows_of(shuffled) == list(rows)
    assert len(shuffled) == len(expected)
    assert all(batch == in_order(batch) for batch in shuffled)


@given(lengths, st.integers(1, 90), st.sampled_from([-1, 3, 7]), st.integers(1, 4), st.booleans())
def test_budget_batches_are_greedy_and_never_over(lengths, tokens, most, multiple, by_max):
    longest = [int(np.max(n)) for n in lengths]
    left = sorted(range(len(lengths)), key=(longest if by_max else lengths).__getitem__)

    def fits(batch):
        return len(batch) * max(longest[i] for i in batch) <= tokens and not 0 < most < len(batch)

    expected = []
    while left:
        size = 1
        while size < len(left) and fits(left[: size + 1]):
            size += 1
        if multiple <= size < len(left):
            size -= size % multiple
        expected.append(left[:size])
        left = left[size:]

    arguments = lengths, tokens, most, multiple, "max" if by_max else "sequential"
    assert [b.tolist() for b in s.BoundedBudgetSampler(*arguments, shuffle=False)] == expected
    assert sorted(b.tolist() for b in s.BoundedBudgetSampler(*arguments)) == sorted(expected)


def test_the_two_budget_cases_that_gluonnlp_got_wrong():
    def sizes(*arguments):
        return [len(batch) for batch in s.BoundedBudgetSampler(*arguments, shuffle=False)]

    assert sizes([1] * 7 + [10], 10, -1, 4) == [4, 3, 1]
    assert sizes([20, 30], 10) == [1, 1]
    assert sizes([20, 30, 40], -1, 2) == [2, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.FixedBucketSampler([1], 0), "batch_size must be at least 1"),
        (lambda: s.FixedBucketSampler([1], 1, None), "num_buckets must be an integer"),
        (lambda: s.FixedBucketSampler([1], 1, ratio=-1), "ratio"),
        (lambda: s.FixedBucketSampler([1, -2], 1), r"lengths\[1\] is -2"),
        (lambda: s.FixedBucketSampler([1.5], 1), r"lengths\[0\] is 1.5"),
        (lambda: s.FixedBucketSampler([1, None], 1), r"lengths\[1\] is None"),
        (lambda: s.FixedBucketSampler([(1, 2), (1,)], 1), "one integer a field"),
        (lambda: s.FixedBucketSampler(5, 1), "one entry a row"),
        (lambda: s.FixedBucketSampler([1, 9], 1, bucket_keys=[5]), "row 1 has length 9"),
        (lambda: s.FixedBucketSampler([1], 1, bucket_keys=[(1, 2)]), "2 lengths each"),
        (lambda: s.FixedBucketSampler([1], 1, bucket_keys=[]), "empty"),
        (lambda: s.FixedBucketSampler([1], 1, bucket_scheme=s.ExpWidthBucket), "bucket_scheme"),
        (lambda: s.ExpWidthBucket(1), "other than 1"),
        (lambda: s.ExpWidthBucket()(9, 1, 10_000), "too many"),
        (lambda: s.SortedSampler([1, "a"]), "cannot be compared"),
        (lambda: s.SortedBucketSampler([1], 1, mult=0.5), "mult"),
        (lambda: s.BoundedBudgetSampler([1]), "max_num_tokens or max_num_sentences"),
        (lambda: s.BoundedBudgetSampler([1], 5, sort_type="min"), "sort_type"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
