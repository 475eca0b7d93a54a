import collections

import numpy as np
import pytest

from shardloader.errors import ConfigError
from shardloader.ordering import derive_seed, permutation, planned_seeds, resolve_seed


def test_a_shuffle_is_the_same_on_every_numpy():
    assert permutation(1, 10).tolist() == [9, 2, 4, 7, 5, 0, 8, 6, 3, 1]
    assert derive_seed(0, "window", 3) == 9639568971743087857


@pytest.mark.parametrize("n", [0, 1, 2, 255, 256, 257, 70_000])
def test_a_permutation_has_each_index_once(n):
    order = permutation(5, n)
    assert order.dtype == np.int64
    assert np.array_equal(np.sort(order), np.arange(n))


def test_all_orders_are_about_equally_likely():
    counts = collections.Counter(tuple(permutation(seed, 3)) for seed in range(3000))
    assert len(counts) == 6
    assert all(420 < count < 580 for count in counts.values())


def test_seeds_depend_on_the_parts_values_and_not_their_integer_type():
    assert derive_seed(np.int32(1), np.str_("a")) == derive_seed(1, "a")
    unlike = [(1, 2), (2, 1), (12,), ("1", 2), (-1, 2), ("1, 2",), (2**80,)]
    assert len({derive_seed(*parts) for parts in unlike}) == len(unlike)


def test_a_plan_gives_its_seeds_in_turn_and_ends_with_its_block():
    with planned_seeds(1):
        first = resolve_seed(None)
        with planned_seeds(2):
            other = resolve_seed(None)
        second = resolve_seed(None)
        assert resolve_seed(7) == 7
    with planned_seeds(1):
        assert [resolve_seed(None), resolve_seed(None)] == [first, second]
    assert len({first, second, other, resolve_seed(None), resolve_seed(None)}) == 5


def test_a_seed_is_an_integer():
    with pytest.raises(ConfigError, match="seed must be an integer"):
        resolve_seed(1.5)
