"""Which epoch each loop reads, over a loader or its pipe, and where that leaves the loader."""

import gc
import pickle
import weakref
from contextlib import nullcontext
from functools import cache
from itertools import islice

import numpy as np
import pytest

import shardloader as sl
from shardloader import CheckpointError, ConfigError, pipes


def load(shuffle=True, **options):
    return sl.load({"x": np.arange(48)}, 4, shuffle=shuffle, workers=0, **options)


def rows(batches, count=None):
    return [batch["x"].tolist() for batch in islice(batches, count)]


@cache
def epoch(number, **options):
    loader = load(**options)
    loader.set_epoch(number)
    return rows(loader)


def resumed(state, **options):
    loader = load(**options)
    loader.load_state_dict(state)
    return loader


IN_STEP = {
    "loader": lambda loader: loader,
    "pipe": lambda loader: loader.pipe,
    "prefetch": lambda loader: loader.pipe.map(dict).prefetch(3),
}
READERS = {**IN_STEP, "regrouped": lambda loader: loader.pipe.unbatch().batch(4)}
any_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@any_reader
@pytest.mark.parametrize(
    ("taken", "epochs"),
    [
        ([None, None, None], [0, 1, 2]),
        ([3, 2, None], [0, 1, 2]),
        ([0, 1, 0, None, 1, 5, 1], [0, 0, 0, 0, 1, 1, 2]),
        ([1, 1, 1, 0, 1, None], [0, 0, 1, 2, 2, 3]),
    ],
)
def test_a_loop_that_is_left_early_counts_unless_it_was_a_lone_look(read, taken, epochs):
    loader = load()
    for count, number in zip(taken, epochs, strict=True):
        assert rows(read(loader), count) == epoch(number)[:count]


@any_reader
def test_set_epoch_and_a_state_decide_instead(read):
    loader, other = load(), load()
    reader = read(loader)
    rows(reader, 3), rows(other, 5)
    loader.set_epoch(0)
    assert rows(reader, 3) == epoch(0)[:3]
    loader.load_state_dict(other.state_dict())
    assert rows(reader, 1) == epoch(0)[5:6]
    loader.set_epoch(0)
    assert (rows(reader), rows(reader), loader.epoch) == (epoch(0)[5:], epoch(1), 2)


@pytest.mark.parametrize("read", IN_STEP.values(), ids=IN_STEP)
def test_a_state_after_a_break_resumes_in_the_epoch(read):
    loader = load()
    rows(read(loader), 5)
    assert loader.epoch == 0
    for other in resumed(loader.state_dict()), pickle.loads(pickle.dumps(loader)):
        assert rows(other) == epoch(0)[5:]


@any_reader
def test_several_ranks_ignore_looks_and_refuse_to_guess_after_a_longer_loop(read):
    ranks = sl.Ranks(1, 2)
    reader = read(loader := load(ranks=ranks))
    for _ in range(10):
        assert rows(reader, 1) == epoch(0, ranks=ranks)[:1]
    with pytest.raises(ConfigError, match=r"last 10 loops took one batch each.*set_epoch"):
        list(reader)
    loader.set_epoch(0)
    rows(reader, 2)
    with pytest.raises(ConfigError, match=r"left early.*set_epoch"):
        list(reader)
    loader.set_epoch(1)
    assert rows(reader) == epoch(1, ranks=ranks)


@pytest.mark.parametrize("options", [{"ranks": sl.Ranks(1, 2)}, {"steps": sl.Steps(1, total=6)}])
def test_a_loop_that_would_be_refused_takes_a_state(options):
    pipe = (loader := load(**options)).pipe.shuffle(2)
    rows(cursor := iter(pipe), 3)
    (again := iter(pipe)).load_state_dict(cursor.state_dict())
    assert len(rest := rows(again)) == 3 and rest == rows(cursor)
    assert rows(loader) == ([] if "steps" in options else epoch(1, **options))


@any_reader
@pytest.mark.parametrize("ranks", [None, sl.Ranks(1, 2)])
def test_an_unshuffled_loop_starts_again(read, ranks):
    reader = read(loader := load(False, ranks=ranks))
    assert rows(reader, 3) == rows(reader, 3) == rows(load(False, ranks=ranks), 3)
    assert loader.epoch == 0


def test_the_full_form_follows_its_file_sampler(tmp_path):
    for number in range(6):
        np.savez(tmp_path / f"{number}.npz", x=np.arange(4) + 4 * number, y=np.zeros(4))

    def full(sampler, taken):
        loader = sl.DatasetLoader(f"{tmp_path}/*.npz", sampler, batch_sampler_fn=sl.Rows(2))
        list(islice(loader, taken))
        return loader

    left, finished, in_order = full("random", 3), full("random", None), full("sequential", 3)
    assert [x.tolist() for x, _ in left] == [x.tolist() for x, _ in finished]
    assert (len(list(in_order)), in_order.epoch) == (12, 1)
    with pytest.raises(ConfigError, match="left early"):
        iter(full(sl.SplitSampler(6, 2, 1), 3))


@pytest.mark.parametrize("read", IN_STEP.values(), ids=IN_STEP)
def test_a_total_of_steps_goes_on_from_seek_and_after_a_break(read):
    steps = sl.Steps(1, total=20)
    whole, reader = rows(load(steps=steps)), read(loader := load(steps=steps))
    loader.seek(10)
    assert rows(reader, 4) == whole[10:14]
    assert loader.state_dict()["step"] == 14
    assert (rows(reader), rows(reader)) == (whole[14:], [])


def test_the_loader_refuses_a_position_that_only_the_pipes_cursor_knows():
    loader = load()
    cursor = iter(loader.pipe.shuffle(3))
    rows(cursor, 2)
    for save in (loader.state_dict, lambda: pickle.dumps(loader)):
        with pytest.raises(CheckpointError, match="state of the pipe's cursor"):
            save()
    list(cursor)
    assert rows(resumed(loader.state_dict())) == epoch(1)
    with loader.pipe.cursor(5) as cursor:
        assert rows(cursor, 2) == epoch(5)[:2]
        with pytest.raises(CheckpointError, match="state of the pipe's cursor"):
            loader.state_dict()
    assert loader.state_dict()["epoch"] == 1


@pytest.mark.parametrize("full", [False, True])
def test_the_loader_follows_its_pipe_batch_by_batch_and_past_an_error(tmp_path, full):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.arange(300) + 300 * number)

    def make():
        if full:
            return sl.DatasetLoader(f"{tmp_path}/*", "random", batch_sampler_fn=sl.Rows(10))
        return sl.load(tmp_path, 10, shuffle=True, workers=0)

    followed, direct, calls = make(), make(), iter(range(60))
    cursor = iter(followed.pipe.map(lambda _: 1 / (next(calls) - 7)).prefetch())
    for number, _ in enumerate(islice(direct, 59)):
        with pytest.raises(ZeroDivisionError) if number == 7 else nullcontext():
            next(cursor)
        ours, theirs = followed.state_dict(), direct.state_dict()
        assert ours == theirs or (full and number == 29)  # where one file ends, the next begins


def test_steps_that_were_lost_in_a_buffer_need_seek():
    loader = load(steps=sl.Steps(1, total=20))
    rows(loader.pipe.shuffle(3), 2)
    with pytest.raises(CheckpointError, match="seek"):
        iter(loader)
    loader.seek(18)
    assert len(rows(loader)) == 2


def test_repeat_and_take_go_on_from_the_loaders_position():
    loader = load()
    loader.set_epoch(3)
    rows(loader, 5)
    loader.load_state_dict(loader.state_dict())
    assert rows(loader.pipe.repeat().prefetch(), 10) == epoch(3)[5:] + epoch(4)[:3]
    assert rows(resumed(loader.state_dict())) == epoch(4)[3:]
    ranks = sl.Ranks(0, 2)
    short = load(ranks=ranks).pipe.take(2)
    assert [rows(short), rows(short)] == [epoch(n, ranks=ranks)[:2] for n in range(2)]


@pytest.mark.parametrize("taken", [0, 3, 15, None])
def test_a_cursor_that_began_at_the_loaders_position_is_restored(taken):
    def build(loader):
        noisy = loader.pipe.map(lambda b: {"x": b["x"] + np.random.rand()}, seed=0)
        return noisy.repeat(2).shuffle(2)

    def begun():
        loader = load()
        loader.set_epoch(3)
        rows(loader, 5)
        return iter(build(resumed(loader.state_dict())))

    whole, cursor, fresh = rows(begun()), begun(), load()
    first = rows(cursor, taken)
    (again := iter(build(fresh))).load_state_dict(cursor.state_dict())
    assert first + rows(pickle.loads(pickle.dumps(cursor))) == first + rows(again) == whole
    assert fresh.epoch == 5


def test_a_seeded_map_goes_on_with_its_draws_from_the_loaders_state():
    def draws(loader):
        return loader.pipe.map(lambda _: np.random.rand(), seed=0)

    loader = load()
    first, cursor = list(draws(loader)), iter(draws(loader))
    begun = list(islice(cursor, 5))
    assert begun != first[:5]
    assert list(draws(resumed(loader.state_dict()))) == list(cursor)


def test_the_children_of_a_fork_read_the_same_epoch_of_a_loader():
    one, other = load().pipe.fork(2)
    assert [rows(one), rows(other), rows(other), rows(one)] == [epoch(n) for n in (0, 0, 1, 1)]


def test_two_loaders_in_a_pipe_keep_their_own_epochs():
    one, other = load(), load()
    other.set_epoch(4)
    both = pipes.concat(one, other)
    assert [rows(both), rows(both)] == [epoch(0) + epoch(4), epoch(1) + epoch(5)]


def test_a_loop_over_the_pipe_does_not_keep_the_loader_alive():
    gc.disable()
    try:
        loader = load()
        rows(loader.pipe.prefetch(), 2), rows(loader.pipe)
        alive = weakref.ref(loader._stream), weakref.ref(loader.pipe)
        del loader
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()
