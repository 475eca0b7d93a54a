"""Generators that datasets and functions hold, and datasets that are told the epoch."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest

import shardloader as sl
from shardloader import ConfigError, pipes

MODULES_OWN = np.random.default_rng(0)


def from_the_module():
    return MODULES_OWN.random()


def noisy(**more):
    """A dataset with a draw from a generator in each kind of place. It goes to workers by value."""
    closed_over, of_the_class = random.Random(1), np.random.RandomState(2)

    class Slotted:
        __slots__ = ("rng",)

        def __init__(self, seed):
            self.rng = np.random.Generator(np.random.Philox(seed))

        def __call__(self):
            return self.rng.random()

    class Noisy:
        shared, lazy = of_the_class, None

        def __init__(self):
            self.rng, self.nested = np.random.default_rng(), {"steps": [Slotted(3)]}
            self.many = [Slotted(10), *[None] * 300, Slotted(11)]
            self.bound = {
                "method": np.random.default_rng(4).random,
                "partial": partial(
                    lambda rng: rng.rand(), np.random.RandomState(np.random.PCG64())
                ),
                "global": np.random.rand,
                **more,
            }

        def __len__(self):
            return 8

        def __getitem__(self, row):
            self.lazy = self.lazy or np.random.default_rng(5)
            return {
                "attribute": self.rng.random(),
                "nested": self.nested["steps"][0](),
                "last of many": self.many[-1](),
                "closure": closed_over.gauss(),
                "class": self.shared.randn(),
                "module": from_the_module(),
                "lazy": self.lazy.random(),
                **{name: draw() for name, draw in self.bound.items()},
            }

    return Noisy()


def draws(batches):
    return [value for batch in batches for array in batch.values() for value in array.tolist()]


def load(dataset, **options):
    return sl.load(dataset, 2, **{"workers": 0, **options})


def test_each_batch_rank_epoch_and_seed_has_its_own_draws():
    loaders = [load(noisy(), ranks=sl.Ranks(rank, 2)) for rank in range(2)]
    found = [x for loader in [*loaders, *loaders, load(noisy(), seed=1)] for x in draws(loader)]
    assert len(set(found)) == len(found) == 3 * 8 * 10


def test_a_resumed_loader_has_the_same_draws():
    first, resumed = load(noisy()), load(noisy())
    batches = iter(first)
    list(islice(batches, 2))
    resumed.load_state_dict(first.state_dict())
    assert draws(resumed) == draws(batches)


@pytest.mark.extras
def test_workers_have_the_same_draws_also_from_torch():
    import torch

    def made():
        generator = torch.Generator()
        return noisy(torch=lambda: torch.rand((), generator=generator).item())

    with load(made(), workers=(0, 1)) as loader:
        assert draws(loader) == (found := draws(load(made())))
    assert len(set(found)) == len(found)


def test_the_trainers_generators_get_their_state_back():
    rng, twin = np.random.default_rng(7), np.random.default_rng(7)
    loader = load({"x": np.zeros(8)}, transform=lambda row: {"x": rng.random()})
    assert [rng.random() for _ in loader] == twin.random(4).tolist()


def test_generators_that_were_seeded_alike_stay_in_step():
    image, mask, other = (np.random.default_rng(seed) for seed in (0, 0, 1))
    loader = load(np.zeros(8), batch_transform=lambda _: [r.random() for r in (image, mask, other)])
    found = list(loader)
    assert all(a == b != c for a, b, c in found) and len({a for a, _, _ in found}) == 4


def test_those_of_the_full_form_are_seeded_too(tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    rng = np.random.default_rng()

    def loader():
        return sl.DatasetLoader(
            f"{tmp_path}/*",
            "sequential",
            lambda paths: noisy(),
            lambda dataset: rng.permutation(8).reshape(4, 2).tolist(),
            batchify_fn=lambda rows: {"x": np.array([rows[0]["closure"], rng.random()])},
        )

    assert (found := draws(loader())) == draws(loader()) and len(set(found)) == 16


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.extras)])
def test_those_of_a_seeded_map_are_seeded_for_each_element(workers):
    def mapped(workers):
        pipe = pipes.iterable(range(8)).map(noisy().__getitem__, workers, seed=0)
        return [value for row in pipe for value in row.values()]

    assert (found := mapped(workers)) == mapped(0) and len(set(found)) == len(found)


class Staged:
    epoch = 1

    def set_epoch(self, epoch):
        self.epoch, self.drawn = epoch, np.random.rand()
        self.rng = np.random.default_rng(epoch)

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return {"epoch": self.epoch, "drawn": self.drawn, "noise": self.rng.random()}


def seen(batches, field="epoch"):
    return [value for batch in batches for value in batch[field].tolist()]


@pytest.mark.parametrize("workers", [0, pytest.param((0, 2), marks=pytest.mark.extras)])
def test_a_dataset_is_told_each_epoch(workers):
    with load(dataset := Staged(), workers=workers) as loader:
        batches = [list(loader) for _ in range(2)]
        loader.set_epoch(7)
        batches.append(list(loader))
    assert [seen(each) for each in batches] == [[0] * 4, [1] * 4, [7] * 4]
    assert dataset.epoch == 7
    every = [batch for each in batches for batch in each]
    assert (len(set(seen(every, "drawn"))), len(set(seen(every, "noise")))) == (3, 12)
    assert draws(batches[0]) == draws(load(Staged()))


def test_a_dataset_that_is_shared_or_wrapped_or_read_by_a_pipe_is_told_too():
    class Subset:
        def __init__(self, dataset):
            self.dataset = dataset

        def __len__(self):
            return 2

        def __getitem__(self, row):
            return self.dataset[row]

    train, test = load(dataset := Staged()), load(Subset(dataset))
    train.set_epoch(3)
    assert [(seen([batch]), seen(test)) for batch in train] == [([3, 3], [n, n]) for n in (0, 1)]
    assert seen(train.pipe.repeat(2)) == [4] * 4 + [5] * 4


def test_another_epoch_than_the_loaders_is_refused():
    loader = load(dataset := Staged())
    dataset.set_epoch(5)
    with pytest.raises(ConfigError, match=r"loader.set_epoch\(5\)"):
        iter(loader)
    loader.set_epoch(5)
    assert seen(loader) == [5] * 4


def test_a_length_that_changes_with_the_epoch_is_refused():
    class Growing(Staged):
        def __len__(self):
            return 4 + self.epoch

    with pytest.raises(ConfigError, match="changed the length"):
        list(load(Growing()))


def test_on_another_thread_only_a_draw_from_the_global_generators_is_refused():
    def own():
        return load(np.zeros(8), transform=lambda _: {"x": from_the_module()})

    with ThreadPoolExecutor(1) as pool:
        for reader in (load(noisy()), load(noisy()).pipe):
            with pytest.raises(ConfigError, match=r"another thread.*workers=\(1, 1\)"):
                pool.submit(list, reader).result()
        assert pool.submit(draws, own()).result() == draws(own())
