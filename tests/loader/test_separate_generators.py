"""`random` and `np.random` draw other numbers, except in runs that release 0.2.0 began."""

import pickle
import random

import numpy as np
import pytest

import shardloader as sl
from shardloader import pipes
from shardloader.plan.position import Rules, digest, order_in, with_order


def agree(_=None):
    return random.random() == np.random.rand()


def noted(row):
    return {**row, "agree": agree()}


def dataset_fn(paths):
    return [agree()] * 4


def sampler_fn(dataset):
    return [[int(agree())], [2]]


def batchify_fn(rows):
    return {"agree": np.array([*rows, agree()])}


def agreements(batches):
    return {bool(each) for batch in batches for each in batch["agree"]}


@pytest.fixture(params=["unshuffled", "shuffled", "mix", "steps", "full form"])
def make(request, tmp_path):
    if request.param == "full form":
        for name in "ab":
            (tmp_path / name).touch()
        arguments = f"{tmp_path}/*", "sequential", dataset_fn, sampler_fn
        workers = {"num_dataset_workers": 0, "num_batch_workers": 0}
        return lambda: sl.DatasetLoader(
            *arguments, batchify_fn=batchify_fn, output="numpy", **workers
        )
    source = {"x": np.arange(7)}
    if request.param == "mix":
        source = sl.Mix([(source, 1), (source, 2)])
    options = {"shuffle": request.param != "unshuffled", "transform": noted, "workers": 0}
    steps = sl.Steps(2, total=3) if request.param == "steps" else None
    return lambda: sl.load(source, 2, steps=steps, **options)


def without_the_mark(state):
    state = {key: value for key, value in state.items() if key != "check"}
    rules = Rules.of(order_in(state["settings"]))._replace(apart=False)
    state["settings"] = with_order(state["settings"], rules.saved)
    return {**state, "check": digest(state)}


@pytest.mark.parametrize("earlier", [False, True])
def test_a_run_keeps_its_kind_of_draws_in_states_and_pickles(make, earlier):
    loader, resumed = make(), make()
    if earlier:
        loader.load_state_dict(without_the_mark(loader.state_dict()))
    resumed.load_state_dict(loader.state_dict())
    copied = pickle.loads(pickle.dumps(loader))
    assert agreements(loader) == agreements(resumed) == agreements(copied) == {earlier}


def test_a_state_suits_a_loader_that_has_lost_its_transform():
    loader, plain = sl.load({"x": [1, 2]}, 1, transform=noted, workers=0), sl.load({"x": [1, 2]}, 1)
    next(iter(loader))
    plain.load_state_dict(loader.state_dict())
    assert [batch["x"].tolist() for batch in plain] == [[2]]


def test_a_map_of_a_pipe():
    assert list(pipes.iterable(range(3)).map(agree, seed=0)) == [False] * 3


def test_held_generators_differ_from_each_other_and_from_the_global_ones():
    held = random.Random(1), np.random.RandomState(1), np.random.Generator(np.random.MT19937(1))

    def draws(row):
        return {"draws": np.array([each.random() for each in (*held, random, np.random)])}

    (batch,) = sl.load({"x": [0]}, 1, transform=draws, workers=0)
    assert len(set(batch["draws"][0])) == 5


@pytest.mark.extras
def test_torch_has_a_stream_of_its_own():
    import torch

    def words(row):
        own = torch.randint(1 << 16, (8,)).numpy()
        numpy = np.random.randint(1 << 32, size=16, dtype=np.uint64) % (1 << 16)
        python = [random.getrandbits(32) % (1 << 16) for _ in range(16)]
        return {"shared": len({*own} & {*numpy, *python})}

    (batch,) = sl.load({"x": [0]}, 1, transform=words, workers=0)
    assert batch["shared"].tolist() == [0]
