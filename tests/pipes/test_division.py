"""In a job of several processes, each row reaches one of them, or the pipe is refused."""

import random

import numpy as np
import pytest

import shardloader as sl
from shardloader import ConfigError, pipes

ALL = list(range(12))


@pytest.fixture(autouse=True)
def two_processes(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


class Chunks:
    def chunk_count(self):
        return 4

    def read_chunk(self, index):
        return [index]


class Wrapper:
    def __init__(self, inner=None):
        self.inner = inner

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(self.inner or random.sample(np.random.permutation(12).tolist(), 12))


def chunks(*samplers, **options):
    return pipes.chunks(Chunks(), *samplers, preloaders=0, **options).unbatch()


def check_parts(make, seed):
    """Two ranks with seeds of their own share out all rows, in a new order each epoch."""
    epochs = [], []
    for rank in range(2):
        seed(42 + rank)
        part = make(rank)
        for rows in epochs:
            rows += np.ravel(list(part)).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == ALL
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("inner", [None, {}, {"seed": 1}])
def test_sharded_iterators_agree_on_the_order_of_any_sampler(inner):
    def make(rank):
        return sl.ShardedIterator(
            Wrapper(inner is not None and sl.RandomSampler(12, **inner)), 2, rank
        )

    check_parts(make, random.seed)
    assert random.getstate() == random.Random(43).getstate()


def test_a_sharded_iterator_goes_on_as_its_state_began():
    sampler = sl.ShardedIterator(Wrapper(own := sl.RandomSampler(12)), 2, 0)
    state, seeded = sampler.state_dict(), list(sampler)
    sampler.load_state_dict(state)
    assert list(sampler) == seeded
    sampler.load_state_dict({**state, "version": 1})
    assert list(sampler) == own.for_epoch(0, own.state_dict()["seed"])[:6]


@pytest.mark.extras
def test_parts_agree_on_the_order_of_torchs_samplers():
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    for data in (
        lambda: RandomSampler(ALL),
        lambda: BatchSampler(RandomSampler(ALL), 2, False),
        lambda: BatchSampler(sl.RandomSampler(12), 2, False),
        lambda: DataLoader(ALL, 2, shuffle=True, collate_fn=list),
    ):
        check_parts(lambda n, data=data: sl.ShardedIterator(data(), 2, n), torch.manual_seed)
        check_parts(lambda n, data=data: pipes.iterable(data()).shard(2, n), torch.manual_seed)
        cursor, resumed = (pipes.iterable(data()).shard(2, 1).cursor(3) for _ in range(2))
        next(cursor)
        resumed.load_state_dict(cursor.state_dict())
        assert list(resumed) == list(cursor)


def test_a_shard_refuses_an_order_that_each_process_picks():
    numbers = pipes.iterable(ALL)
    for pipe in (
        numbers.shuffle(12, seed=None),
        numbers.bucket(2, int, seed=None).unbatch(),
        chunks(sl.RandomSampler, seed=None),
    ):
        with pytest.raises(ConfigError, match="seed=None.*same seed"):
            list(pipe.shard(2, 1))
    assert sorted(numbers.shard(2, 1).shuffle(12, seed=None)) == ALL[1::2]
    assert list(chunks(seed=None).shard(2, 1)) == [1, 3]


def test_a_shard_refuses_to_divide_a_part_in_the_same_way_again(monkeypatch):
    loader = sl.load(np.arange(16), 2, ranks=sl.Ranks(1, 2), workers=0)
    parts = loader.pipe, pipes.iterable(sl.DistributedRandomSampler(8, 2, 1)), chunks().shard(2, 1)
    for part in parts:
        with pytest.raises(ConfigError, match="part 1 of 2.*remove the shard"):
            list(part.shard(2, 1))
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert [len(list(part.shard(2, 1))) for part in parts] == [2, 2, 1]
