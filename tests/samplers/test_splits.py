import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardloader.samplers as s
from shardloader.errors import ConfigError


def joined(parts):
    return [item for part in parts for item in part]


@given(st.integers(1, 9), st.integers(0, 30), st.integers(1, 3))
def test_split_parts_cover_every_index_once_a_repeat(parts, extra, repeat):
    length = parts + extra
    passes = [list(s.SplitSampler(length, parts, i, repeat=repeat)) for i in range(parts)]
    sizes = [len(items) // repeat for items in passes]
    assert sizes == [length // parts + (i < length % parts) for i in range(parts)]
    for turn in range(repeat):
        rounds = [sorted(p[turn * n : (turn + 1) * n]) for p, n in zip(passes, sizes, strict=True)]
        assert joined(rounds) == list(range(length))


@given(st.integers(1, 9), st.integers(0, 30))
def test_even_parts_are_equal_and_leave_nothing_out(parts, extra):
    length = parts + extra
    passes = [list(s.SplitSampler(length, parts, i, even_size=True)) for i in range(parts)]
    assert {len(items) for items in passes} == {-(-length // parts)}
    assert set(joined(passes)) == set(range(length))


def test_each_repeat_is_shuffled_anew():
    items = list(s.SplitSampler(20, repeat=2, seed=0))
    assert items[:20] != items[20:]


@given(st.integers(0, 20), st.integers(1, 8), st.booleans())
def test_sharded_iterators_share_out_any_list_of_batches(count, parts, even):
    batches = [[i] for i in range(count)]
    shards = [s.ShardedIterator(batches, parts, i, even) for i in range(parts)]
    assert [len(list(shard)) for shard in shards] == [len(shard) for shard in shards]
    if even:
        assert {len(shard) for shard in shards} == {-(-count // parts)}
    assert joined(shards)[: count if even else None] == batches


def test_sharded_iterators_agree_on_an_unseeded_shuffle():
    def shard(i):
        return s.ShardedIterator(s.FixedBucketSampler(range(50), 3, shuffle=True), 3, i)

    shards = [shard(i) for i in range(3)]
    first, second = joined(joined(shards)), joined(joined(shards))
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


@given(st.integers(0, 40), st.integers(1, 8), st.booleans(), st.booleans())
def test_replicas_get_equal_parts(size, replicas, duplicates, shuffled):
    kind = s.DistributedRandomSampler if shuffled else s.DistributedSequentialSampler
    if 0 < size < replicas and not duplicates:
        with pytest.raises(ConfigError, match="empty"):
            kind(size, replicas, 0, duplicates)
        return
    parts = [list(kind(size, replicas, rank, duplicates)) for rank in range(replicas)]
    each = -(-size // replicas) if duplicates else size // replicas
    assert {len(part) for part in parts} == {each}
    assert len(set(joined(parts))) == min(size, each * replicas)
    if not shuffled:
        assert joined(parts) == [i % size for i in range(each * replicas)]


def test_the_dropped_indices_change_with_the_epoch():
    ranks = [s.DistributedRandomSampler(11, 4, r, allow_duplicates=False) for r in range(4)]
    assert set(joined(joined(ranks) for _ in range(10))) == set(range(11))


def test_one_ranks_state_restores_another():
    zero, one = (s.DistributedRandomSampler(20, 2, rank) for rank in (0, 1))
    next(iter(zero))
    one.load_state_dict(zero.state_dict())
    assert list(one) == one.for_epoch(0, 0)[1:]


def test_random_draws_with_and_without_replacement():
    assert sorted(s.RandomSampler(range(50))) == list(range(50))
    drawn = list(s.RandomSampler(50, replacement=True, seed=0))
    assert len(drawn) == 50 > len(set(drawn))
    assert set(s.RandomSampler(5, replacement=True, num_samples=200, seed=0)) == set(range(5))
    cycled = list(s.RandomSampler(4, num_samples=10))
    assert sorted(cycled[:4]) == sorted(cycled[4:8]) == [0, 1, 2, 3]
    assert len(cycled) == 10
    assert list(s.RandomSampler(0)) == list(s.RandomSampler(0, replacement=True)) == []


@pytest.mark.parametrize(
    "kind",
    [
        s.SequentialSampler,
        s.RandomSampler,
        s.DistributedSequentialSampler,
        s.DistributedRandomSampler,
    ],
)
def test_reset_restarts_the_pass_and_may_change_the_size(kind):
    sampler = kind(8)
    first = next(iter(sampler))
    sampler.state_dict()
    sampler.reset()
    assert next(iter(sampler)) == first
    sampler.reset(3)
    assert len(sampler) == sampler.state_dict()["settings"]["size"] == 3
    assert sorted(sampler) == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.SplitSampler(2, 3), "2 cannot be split into 3"),
        (lambda: s.SplitSampler(5, 2, 2), r"part_index must be below num_parts \(2\)"),
        (lambda: s.SplitSampler(5, repeat=0), "repeat must be at least 1"),
        (lambda: s.ShardedIterator(iter([]), 2), "len"),
        (lambda: s.DistributedRandomSampler(5, 2, -1), "rank must be at least 0"),
        (lambda: s.SequentialSampler("10"), "size must be an integer"),
        (lambda: s.SequentialSampler(3).reset(-1), "size must be at least 0"),
        (lambda: s.SequentialSampler(3).set_epoch(-1), "epoch must be at least 0"),
        (lambda: s.RandomSampler(0, True, 5), "size of 0"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
