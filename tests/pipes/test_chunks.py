import itertools
import os
import pickle

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import pipes
from shardloader.errors import ConfigError
from shardloader.samplers import RandomSampler, SequentialSampler


def reader(sizes, example=lambda i, j: (i, j)):
    class Reader:
        def __init__(self):
            self.read = []

        def chunk_count(self):
            return len(sizes)

        def read_chunk(self, i):
            self.read.append(i)
            return (example(i, j) for j in range(sizes[i]))

    return Reader()


def flat(batches):
    return [example for batch in batches for example in batch]


@settings(max_examples=50)
@given(
    st.lists(st.sampled_from([0, 0, 1, 3, 20]), max_size=6),
    st.integers(1, 7),
    st.integers(0, 3),
    st.integers(1, 8),
)
def test_batches_cross_borders_whatever_the_chunks_and_cache(sizes, size, preloaders, cache):
    batches = list(pipes.chunks(reader(sizes), None, None, size, preloaders, cache, threads=True))
    examples = [(i, j) for i, count in enumerate(sizes) for j in range(count)]
    assert batches == [examples[start : start + size] for start in range(0, len(examples), size)]


@pytest.mark.parametrize(
    "sampler", [RandomSampler, RandomSampler(0), RandomSampler(3, seed=5), np.random.permutation]
)
def test_chunks_and_their_examples_are_shuffled_anew_each_pass(sampler):
    pipe = pipes.chunks(reader([9] * 9), sampler, sampler, 9, preloaders=0)
    batches = list(pipe)
    assert sorted(flat(batches)) == list(itertools.product(range(9), repeat=2))
    assert [batch[0][0] for batch in batches] != list(range(9))
    assert len({tuple(j for _, j in batch) for batch in batches}) == 9
    assert batches == list(pipe.cursor(0)) != list(pipe)
    assert [batch for split in pipe.split(4) for batch in split] == batches


def test_processes_give_the_same_stream_and_are_restored_mid_chunk():
    source = reader([0, 30, 0, 2, 5, 0], lambda i, j: (i, j, np.random.rand()))
    expected = list(pipes.chunks(source, RandomSampler, RandomSampler, 4, 0, 8))
    with iter(pipes.chunks(source, RandomSampler, RandomSampler, 4, 2, 8)) as cursor:
        assert [next(cursor), next(cursor)] == expected[:2]
        saved = pickle.dumps(cursor)
    assert list(pickle.loads(saved)) == expected[2:]


def test_leaving_early_ends_the_preloaders():
    for (pid,) in pipes.chunks(reader([5] * 100, lambda i, j: os.getpid()), cache_size=2):
        worker = psutil.Process(pid)
        break
    assert worker.pid != os.getpid()
    assert not worker.is_running()


def test_the_cache_bounds_reading_ahead():
    source = reader([10] * 50)
    cursor = iter(pipes.chunks(source, SequentialSampler, None, 5, 2, 30, threads=True))
    for step, _ in enumerate(cursor, 1):
        assert 10 * len(source.read) - 5 * step <= 30
    (cache,) = cursor.stats()["iter.Chunks"]
    assert 20 < cache.peak <= cache.capacity == 30


def test_a_chunk_may_be_columns():
    class Columns:
        def chunk_count(self):
            return 2

        def read_chunk(self, i):
            return {"x": np.arange(3) + 3 * i}

    pipe = pipes.chunks(Columns(), batch_size=4, preloaders=0, batchify_fn=None, drop_last=True)
    assert [batch["x"].tolist() for batch in pipe] == [[0, 1, 2, 3]]


def test_a_bad_chunk_is_named_and_costs_no_other():
    cursor = iter(pipes.chunks(reader([1, 1, 1], lambda i, j: 2 // (1 - i)), None, None, 2, 0))
    with pytest.raises(ZeroDivisionError) as caught:
        next(cursor)
    assert "chunk 1" in caught.value.__notes__[0]
    assert list(cursor) == [[2, -2]]


def test_bad_readers_and_samplers_are_refused():
    with pytest.raises(ConfigError, match="needs chunk_count"):
        pipes.chunks([[1]])
    with pytest.raises(ConfigError, match="any size"):
        pipes.chunks(reader([1]), example_sampler=[0])
    with pytest.raises(ConfigError, match="gave 4, but there are 1 chunks"):
        list(pipes.chunks(reader([1]), chunk_sampler=[4]))
