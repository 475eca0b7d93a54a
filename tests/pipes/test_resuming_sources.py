"""A source that is random, or has a state of its own, resumes exactly or is refused."""

import pickle
import random

import numpy as np
import pytest

from shardloader import CheckpointError, pipes


def resumed(pipe, taken=20, between=lambda: None):
    """The elements before a save, and those of a cursor that has loaded it."""
    cursor, seen = iter(pipe), []
    for _ in range(taken):
        seen.append(next(cursor))
        between()
    again = iter(pipe)
    again.load_state_dict(pickle.loads(pickle.dumps(cursor.state_dict())))
    return seen + list(again)


@pytest.mark.parametrize(
    "order", [lambda: np.random.permutation(50), lambda: random.sample(range(50), 50)]
)
def test_an_order_from_the_global_generators_is_drawn_again(order):
    assert sorted(resumed(pipes.iterable(order), between=np.random.rand)) == list(range(50))


def test_drawing_again_leaves_the_trainers_generators_alone():
    cursor = iter(pipes.iterable(lambda: np.random.permutation(50)))
    next(cursor)
    np.random.seed(1)
    twin = pickle.loads(pickle.dumps(cursor))
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert list(pickle.loads(pickle.dumps(twin))) == list(cursor)


def test_a_source_that_seeds_the_global_generator_goes_on_drawing_from_it():
    def draws():
        np.random.seed(7)
        return (np.random.rand() for _ in range(30))

    cursor = iter(pipe := pipes.iterable(draws))
    first, saved = next(cursor), pickle.dumps(cursor)
    np.random.seed(1)
    assert [first, *pickle.loads(saved)] == list(pipe)


def test_an_order_that_cannot_be_drawn_again_is_refused():
    rng = np.random.default_rng(0)
    pipe = pipes.iterable(lambda: ({"id": np.array([n])} for n in rng.permutation(50)))
    with pytest.raises(CheckpointError, match="gave other elements"):
        resumed(pipe)


def test_late_draws_that_took_turns_with_the_trainers_are_refused():
    def blocks():
        for start in (0, 30):
            yield from start + np.random.permutation(30)

    with pytest.raises(CheckpointError, match="gave other elements"):
        resumed(pipes.iterable(blocks), 45, between=np.random.rand)


def test_noise_in_floats_is_no_reason_to_refuse():
    pipe = pipes.iterable(lambda: ((n, np.random.rand()) for n in range(30)))
    assert [n for n, _ in resumed(pipe, between=np.random.rand)] == list(range(30))


class Log:
    offset = reads = 0

    def __iter__(self):
        while self.offset < 30:
            self.offset, self.reads = self.offset + 1, self.reads + 1
            yield self.offset - 1

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


@pytest.mark.parametrize("taken", [0, 20])
def test_a_dataset_resumes_through_its_own_state(taken):
    pipe = pipes.iterable(log := Log())
    assert pipe.element_spec == pipes.ArraySpec(int)
    assert resumed(pipe, taken) == list(range(30))
    assert log.reads == 30


@pytest.mark.extras
def test_torchs_random_sampler_resumes_exactly_or_is_refused():
    import torch

    sampler = torch.utils.data.RandomSampler(range(50))
    assert sorted(resumed(pipes.iterable(sampler), between=lambda: torch.rand(1))) == [*range(50)]
    sampler = torch.utils.data.RandomSampler(range(50), generator=torch.Generator())
    with pytest.raises(CheckpointError, match="gave other elements"):
        resumed(pipes.iterable(sampler))


@pytest.mark.extras
def test_a_shuffled_hugging_face_stream_loses_no_row():
    import datasets

    rows = datasets.Dataset.from_dict({"n": range(50)}).to_iterable_dataset(2)
    pipe = pipes.iterable(rows.shuffle(seed=0, buffer_size=10)).repeat(2)
    assert resumed(pipe) == list(pipe.cursor(0))
