"""What workers do, without Ray: any piece can be made anywhere, from any element on."""

import numpy as np
import pytest

import shardloader as sl
from shardloader import pipes
from shardloader.plan.position import Position
from shardloader.plan.ranks import RankInfo
from shardloader.service.actors import streams
from shardloader.service.actors.served import serve
from shardloader.service.messages import PassRequest
from shardloader.service.payloads import payload_of
from shardloader.testing import check_pipe


def read(pipe, rank=0, world_size=1, tail="repeat"):
    """Every run is made by a new worker."""
    payload, request = (
        payload_of(pipe),
        PassRequest("id", Position(), RankInfo(rank, world_size, tail)),
    )

    def worker():
        served = serve(payload)
        served.attend(request)
        return served

    found = []
    for piece in worker().plan(request).pieces:
        while piece:
            stream = worker().stream(request, piece)
            run = stream.run(0, "lz4")
            stream.close()
            assert run.failure is None
            found += [element for part in run.elements.values() for element in part]
            piece = run.after
    return found


@pytest.mark.parametrize("bookmark_seconds", [0, 1e9])
def test_unseeded_draws_survive_a_change_of_worker(monkeypatch, bookmark_seconds):
    pipe = pipes.iterable(lambda: range(60)).filter(lambda x: np.random.rand() < 0.5)
    whole = read(pipe)
    monkeypatch.setattr(streams, "_RUN_ELEMENTS", 4)
    monkeypatch.setattr(streams, "_BOOKMARK_SECONDS", bookmark_seconds)
    assert read(pipe) == whole
    assert 0 < len(whole) < 60


def test_a_loader_is_the_same_in_pieces(shards, plain, monkeypatch):
    monkeypatch.setattr(streams, "_RUN_ELEMENTS", 4)
    with sl.load(shards, sl.Buckets(64), shuffle=True, window=1000, workers=0) as loader:
        assert plain(read(loader.pipe)) == plain(loader)


@pytest.mark.parametrize("data", [range(11), lambda: range(11)], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("tail", "steps", "distinct"),
    [("repeat", [4, 4, 4], 11), ("drop", [3, 3, 3], 9), ("uneven", [4, 4, 3], 11)],
)
def test_ranks_of_a_pipe_keep_equal_steps(data, tail, steps, distinct):
    parts = [read(pipes.iterable(data), rank, 3, tail) for rank in range(3)]
    assert list(map(len, parts)) == steps
    assert len({element for part in parts for element in part}) == distinct


def test_splitting_does_not_undo_a_shuffle():
    pipe = pipes.iterable(range(100)).shuffle(100)
    assert read(pipe) == list(pipe)


def test_an_array_that_is_filled_again_arrives_as_it_was():
    def refill():
        array = np.zeros(100_000)
        for value in range(3):
            array[:] = value
            yield array

    arrays = read(pipes.iterable(refill))
    assert [array[0] for array in arrays] == [0, 1, 2]
    assert all(array.flags.writeable for array in arrays)


@pytest.mark.parametrize("count", [1, 3, 1000])
def test_the_splits_of_a_loader_join_into_its_epoch(shards, plain, count):
    pipe = sl.load(shards, 100, shuffle=True, window=1000, workers=0).pipe
    splits = pipe.split(count, epoch=1)
    assert len(splits) == min(count, 40)
    assert plain(b for split in splits for b in split.cursor(1)) == plain(pipe.cursor(1))
    assert sum(map(len, splits)) == 40


def test_a_split_of_a_loader_restores_at_every_step(shards):
    check_pipe(sl.load(shards, 200, window=1000, workers=0).pipe.split(3)[1])


def test_windows_that_cannot_be_counted_are_split_whole(shards):
    def halves(dataset):
        return [[0, 1], [2, 3]]

    loader = sl.DatasetLoader(f"{shards}/*.npz", "random", None, halves, batchify_fn=repr)
    splits = loader.pipe.split(3)
    assert len(splits) == 3
    assert [batch for split in splits for batch in split] == list(loader) == read(loader.pipe)
