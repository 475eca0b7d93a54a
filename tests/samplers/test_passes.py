"""What all samplers share: epochs, states, pickling and planned seeds."""

import copy
import hashlib
import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest

import shardloader.samplers as s
from shardloader.errors import CheckpointError
from shardloader.ordering import planned_seeds

LENGTHS = [(i * 7) % 23 for i in range(60)]
SHUFFLING = {
    "random": lambda **k: s.RandomSampler(30, **k),
    "replacement": lambda **k: s.RandomSampler(30, replacement=True, num_samples=20, **k),
    "distributed": lambda seed=None: s.DistributedRandomSampler(50, 3, 1, seed=seed),
    "split": lambda **k: s.SplitSampler(25, 3, 2, even_size=True, repeat=2, **k),
    "fixed": lambda **k: s.FixedBucketSampler(LENGTHS, 4, shuffle=True, **k),
    "stretches": lambda **k: s.SortedBucketSampler(LENGTHS, 4, mult=3, shuffle=True, **k),
    "budget": lambda **k: s.BoundedBudgetSampler(LENGTHS, 50, **k),
    "sharded": lambda **k: s.ShardedIterator(SHUFFLING["fixed"](), 2, 1, even_size=True, **k),
}
ALL = SHUFFLING | {
    "sequential": lambda: s.SequentialSampler(9),
    "distributed in order": lambda: s.DistributedSequentialSampler(20, 3, 2),
    "sorted": lambda: s.SortedSampler(LENGTHS),
}
BATCHED = ("fixed", "stretches", "budget")

every = pytest.mark.parametrize("make", ALL.values(), ids=ALL)
shuffling = pytest.mark.parametrize("make", SHUFFLING.values(), ids=SHUFFLING)
batched = pytest.mark.parametrize("make", [ALL[name] for name in BATCHED], ids=BATCHED)


def plain(items):
    return [np.asarray(item).tolist() for item in items]


def test_seeded_orders_never_change():
    orders = [plain(make(seed=3).for_epoch(2, 0)) for make in SHUFFLING.values()]
    assert hashlib.sha256(json.dumps(orders).encode()).hexdigest()[:16] == "77478f6d7fc74d5f"


@every
def test_a_state_or_a_pickle_from_any_step_gives_the_rest_and_the_next_pass(make):
    sampler = make()
    list(sampler)
    twin = copy.deepcopy(sampler)
    this, following = plain(twin), plain(twin)
    assert len(this) == len(sampler)
    cursor = iter(sampler)
    for step in range(len(this) + 1):
        restored = make()
        state = json.loads(json.dumps(sampler.state_dict()))
        restored.load_state_dict(state)
        assert restored.state_dict() == state
        for other in (restored, pickle.loads(pickle.dumps(sampler))):
            other.set_epoch(1)  # as a training loop does
            assert plain(other) == this[step:]
            assert plain(other) == following
        next(cursor, None)
    restored.load_state_dict(sampler.state_dict())
    assert plain(restored) == following


@shuffling
def test_each_pass_is_new_even_after_a_break_and_set_epoch_brings_one_back(make):
    sampler = make(seed=1)
    iter(sampler)  # torch's DataLoader makes such an iterator and drops it
    first = plain(sampler)
    next(iter(sampler))
    third = plain(sampler)
    assert first != third
    assert [first, third] == [plain(sampler.for_epoch(epoch, 99)) for epoch in (0, 2)]
    for _ in range(2):
        sampler.set_epoch(0)
        assert plain(islice(sampler, 3)) == first[:3]


@shuffling
def test_for_epoch_uses_the_given_seed_when_there_is_no_other_and_changes_nothing(make):
    sampler = make()
    before = sampler.state_dict()
    assert plain(sampler.for_epoch(1, 5)) == plain(make().for_epoch(1, 5))
    assert plain(sampler.for_epoch(1, 5)) != plain(sampler.for_epoch(1, 6))
    assert sampler.state_dict() == before


@shuffling
def test_in_a_plan_a_sampler_built_earlier_follows_the_plan_alone(make):
    def planned(sampler, seed):
        with planned_seeds(seed):
            return plain(sampler)

    used = make()
    first = planned(used, 1)
    assert planned(used, 2) != first
    assert planned(used, 1) == planned(make(), 1) == first
    seeded = make(seed=4)
    assert planned(seeded, 1) == planned(seeded, 2)


@shuffling
def test_global_generators_are_left_alone(make):
    before = random.getstate(), pickle.dumps(np.random.get_state())
    list(make())
    assert (random.getstate(), pickle.dumps(np.random.get_state())) == before


@batched
def test_as_arrays_is_the_next_pass(make):
    def unflattened(sampler):
        rows, bounds = sampler.as_arrays()
        assert rows.dtype == bounds.dtype == np.int64
        return plain(np.split(rows, bounds[1:-1]))

    one, other = make(seed=2), make(seed=2)
    assert [unflattened(one), unflattened(one)] == [plain(other), plain(other)]
    cursor = iter(other)
    next(cursor)
    one.load_state_dict(other.state_dict())
    assert unflattened(one) == plain(cursor)
    with planned_seeds(1):
        flat = unflattened(make())
    with planned_seeds(1):
        assert flat == plain(make())


def test_a_subclass_with_its_own_iteration_is_not_bypassed():
    class Heads(s.FixedBucketSampler):
        def __iter__(self):
            return (batch[:1] for batch in super().__iter__())

    sampler = Heads([1, 1, 5, 5], 2)
    assert sampler.for_epoch(0, 0) == [[2], [0]]
    assert plain(sampler.as_arrays()) == [[2, 0], [0, 1, 2]]


def test_an_old_iterator_does_not_move_the_position():
    sampler = s.SequentialSampler(5)
    old, new = iter(sampler), iter(sampler)
    next(old), next(new)
    assert list(old) == [1, 2, 3, 4]
    assert sampler.state_dict()["position"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"version": None}, "not a sampler's state"),
        ({"position": "3"}, "damaged.*position"),
        ({"position": 11}, "item 11"),
        ({"epoch": -1}, "epoch -1"),
        ({"sampler": "SplitSampler"}, "SplitSampler's"),
        ({"settings": {"size": 12}}, "size was 12 and is 10"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(change, message):
    sampler = s.RandomSampler(10)
    before = sampler.state_dict()
    with pytest.raises(CheckpointError, match=message):
        sampler.load_state_dict(s.RandomSampler(10).state_dict() | change)
    assert sampler.state_dict() == before


def test_a_state_for_other_lengths_is_refused():
    with pytest.raises(CheckpointError, match="buckets was"):
        s.FixedBucketSampler([1, 9], 1).load_state_dict(
            s.FixedBucketSampler([9, 1], 1).state_dict()
        )


@pytest.mark.extras
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_samplers_work_in_the_dataloader_of_torch(name, workers):
    from torch.utils.data import DataLoader

    sampler = ALL[name]()
    twin = copy.deepcopy(sampler)
    batches = name in (*BATCHED, "sharded")
    how = {"batch_sampler": sampler} if batches else {"sampler": sampler, "batch_size": None}
    loader = DataLoader(range(60), num_workers=workers, **how)
    assert len(loader) == len(sampler)
    assert [plain(loader), plain(loader)] == [plain(twin), plain(twin)]
