"""Elements that are made already, which later stages take without doing the work again."""

import threading

import numpy as np
import pytest

import shardloader as sl
from shardloader import pipes
from shardloader.testing import check_pipe


@pytest.mark.parametrize("size", [1, 3])
def test_prefetch_gives_a_loaders_batches_and_position(size):
    def load():
        return sl.load({"x": np.arange(600)}, 2, shuffle=True, workers=0)

    plain, followed = load(), load()
    for ours, theirs in zip(followed.pipe.repeat(1).prefetch(size), plain, strict=True):
        assert ours["x"].tolist() == theirs["x"].tolist()
        assert followed.state_dict() == plain.state_dict()


def test_prefetch_runs_a_generator_on_its_own_thread_alone():
    def threads():
        for _ in range(3000):
            yield threading.get_ident()

    (thread,) = set(pipes.iterable(threads).map(int, 2, threads=True).prefetch(1))
    assert thread != threading.get_ident()


class Columns:
    def __init__(self, as_rows):
        self.as_rows = as_rows

    def chunk_count(self):
        return 3

    def read_chunk(self, number):
        x, y = np.arange(14, dtype="f4").reshape(7, 2) + number, np.arange(7, dtype="u1")
        return (
            [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]
            if self.as_rows
            else {"x": x, "y": y}
        )


def test_chunks_of_columns_give_the_batches_of_their_rows():
    columns, rows = (
        pipes.chunks(Columns(as_rows), None, sl.RandomSampler, 3, 0, batchify_fn=None)
        for as_rows in (False, True)
    )
    assert repr(list(columns)) == repr(list(rows))
    check_pipe(columns, steps=4)
