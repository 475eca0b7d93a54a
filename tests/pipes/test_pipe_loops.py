"""Which pass each loop over a pipe reads, and what its maps draw on each rank."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import shardloader as sl
from shardloader import ConfigError, pipes


def shuffled():
    return pipes.iterable(range(20)).shuffle(20)


def passes(*numbers):
    return [list(shuffled().cursor(number)) for number in numbers]


def as_released(state):
    """The state without what release 0.2.0 lacked."""
    ((key, (stages, captured)),) = (item for item in state.items() if item[0] != "version")
    return {"version": 2, key: (stages[:-1], captured)}


def test_each_loop_is_followed_by_the_next_pass_and_a_cursor_is_no_loop():
    pipe = shuffled()
    first, _, _ = list(pipe), list(pipe.cursor(7)), next(iter(pipe))
    assert [first, list(pipe)] == passes(0, 1)
    assert list(islice(pipe, 5)) == passes(2)[0][:5]
    assert [list(pipe)] == passes(3)


def test_a_restored_loop_is_followed_by_the_pass_after_its_own():
    pipe = shuffled()
    (cursor := iter(pipe)).load_state_dict(shuffled().cursor(4).state_dict())
    assert [list(cursor), list(pipe)] == passes(4, 5)


def test_a_shuffled_part_that_is_left_early_does_not_guess():
    part, plain = shuffled().shard(2, 1), pipes.iterable(range(20)).shard(2, 1)
    assert list(islice(plain, 3)) == list(islice(plain, 3))
    list(islice(cursor := iter(part), 3))
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"left early.*cursor\(epoch\).*take\(\)"):
            list(part)
    (again := iter(part)).load_state_dict(cursor.state_dict())
    assert (list(again), list(part)) == (list(cursor), list(part.cursor(1)))
    short = part.take(3)
    assert [list(short), list(short)] == [list(islice(part.cursor(n), 3)) for n in range(2)]


@pytest.mark.parametrize("before", [0, 1, 5, None])
@pytest.mark.parametrize("peeked", [0, 1])
def test_the_children_of_a_fork_stay_in_one_pass(before, peeked):
    children = shuffled().fork(2)
    list(islice(children[peeked], before))
    loops = [list(zip(*children, strict=False)) for _ in range(3)]
    assert all(len(pairs) == 20 and all(a == b for a, b in pairs) for pairs in loops)
    assert loops[0] != loops[1] != loops[2]


def test_a_generator_that_loops_over_a_pipe_reads_its_own_pass():
    def outer():
        yield from inner

    inner, pipe = shuffled(), pipes.iterable(outer)
    assert [list(pipe)] == passes(0)
    first = list(islice(cursor := iter(pipe), 3))
    cursor.load_state_dict(cursor.state_dict())
    assert [first + list(cursor)] == passes(1)


class Staged:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


def test_an_iterable_is_told_the_pass_unless_the_user_tells_it():
    pipe = pipes.iterable(data := Staged())
    assert [list(pipe), list(pipe), list(pipe.cursor(0))] == [[0, 0], [1, 1], [0, 0]]
    for epoch in (7, 8):
        data.set_epoch(epoch)
        assert list(pipes.iterable(data).repeat(1)) == [epoch] * 2
    data.set_epoch(3)
    next(cursor := iter(pipes.iterable(data).repeat(2)))
    (resumed := iter(pipes.iterable(Staged()).repeat(2))).load_state_dict(cursor.state_dict())
    assert list(resumed) == list(cursor) == [3, 4, 4]


def test_a_sampler_is_told_the_pass_also_inside_another():
    class Batches:
        def __init__(self):
            self.sampler = Staged()

        def __len__(self):
            return 1

        def __iter__(self):
            yield list(self.sampler)

    for pipe in pipes.iterable(Batches()), pipes.sequence(range(9)).to_iter(Batches()):
        assert [list(pipe), list(pipe)] == [[[0, 0]], [[1, 1]]]


def test_a_state_of_an_earlier_release_goes_on_without_telling_the_epoch():
    cursor = pipes.iterable(Staged()).repeat(2).cursor()
    cursor.load_state_dict(as_released(cursor.state_dict()))
    assert list(pickle.loads(pickle.dumps(cursor))) == list(cursor) == [0] * 4


@pytest.mark.extras
def test_a_hugging_face_iterable_has_another_order_in_each_pass():
    import datasets

    def stream():
        rows = datasets.Dataset.from_dict({"x": range(20)}).to_iterable_dataset(4)
        return pipes.iterable(rows.shuffle(seed=0, buffer_size=5)).map(lambda row: row["x"])

    pipe = stream()
    first, begun = list(pipe), list(islice(cursor := iter(pipe), 3))
    (resumed := iter(stream())).load_state_dict(cursor.state_dict())
    second = begun + list(resumed)
    assert second == begun + list(cursor) != first == list(pipe.cursor(0))
    assert sorted(second) == sorted(first)


def draw(_):
    return np.random.rand()


PARTS = {
    "shard": lambda n: pipes.iterable(range(6)).shard(3, n).prefetch(),
    "loader": lambda n: sl.load(np.arange(6), 1, ranks=sl.Ranks(n, 3), workers=0).pipe,
    "sampler": lambda n: pipes.iterable(sl.DistributedRandomSampler(6, 3, n, seed=0)),
    "to_iter": lambda n: pipes.sequence(range(6)).to_iter(sl.SplitSampler(6, 3, n, seed=0)),
    "split": lambda n: pipes.iterable(range(6)).split(3)[n],
    "loader's split": lambda n: sl.load(np.arange(6), 1, workers=0).pipe.split(3)[n],
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_each_part_has_its_own_draws_unless_its_state_is_of_an_earlier_release(part):
    first, *others = (list(part(n).map(draw, seed=0)) for n in range(3))
    assert len({*first, *others[0], *others[1]}) == 6
    assert first == list(pipes.iterable(range(2)).map(draw, seed=0))
    cursor = iter(part(1).map(draw, seed=0))
    cursor.load_state_dict(as_released(cursor.state_dict()))
    (again := iter(part(1).map(draw, seed=0))).load_state_dict(cursor.state_dict())
    assert list(again) == list(cursor) == first


def test_a_seeded_map_draws_only_on_the_thread_that_made_it():
    pipe = pipes.iterable(range(3)).map(lambda _: threading.get_ident(), seed=0)
    assert set(pipe.prefetch()) == {threading.get_ident()}
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(list, pipe).result()) == 3
        with pytest.raises(ConfigError, match="workers=1"):
            pool.submit(list, pipe.map(draw, seed=0)).result()
