"""A mix keeps its shares over the epochs, and counts its sources in little memory."""

import math
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import shardloader as sl
from shardloader.plan.position import digest
from shardloader.plan.windows import exact_shares, rows_before


@pytest.mark.parametrize("weights", [(99.6, 0.4), (1, 1, 1), (7, 0, 0.01, 2.5, 3, 3)])
@pytest.mark.parametrize("first", [0, 10**12])
def test_each_epoch_rounds_the_shares_and_the_errors_do_not_add_up(weights, first):
    shares = exact_shares(weights, 100)
    before = np.array([rows_before(shares, first + epoch) for epoch in range(40)])
    for counts in np.diff(before, axis=0).tolist():
        assert sum(counts) == 100
        assert all(math.floor(s) <= n <= math.ceil(s) for s, n in zip(shares, counts, strict=True))
    had = (before[-1] - before[0]).tolist()
    assert all(abs(n - 39 * s) < Fraction(5, 2) for s, n in zip(shares, had, strict=True))


def small_share(shuffle):
    mix = sl.Mix([(np.zeros(10, int), 9.75), (np.arange(1, 4), 0.25)], rows=10)
    return sl.load(mix, 10, shuffle=shuffle, workers=0)


def drawn(loader, epochs):
    return [n for _ in range(epochs) for batch in loader for n in batch["data"].tolist() if n]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_source_that_is_due_less_than_a_row_goes_through_its_rows(shuffle):
    first, resumed = drawn(loader := small_share(shuffle), 5), small_share(shuffle)
    resumed.load_state_dict(loader.state_dict())
    copy, rest = pickle.loads(pickle.dumps(loader)), drawn(loader, 7)
    assert sorted(first + rest) == [1, 2, 3]
    assert drawn(resumed, 7) == drawn(copy, 7) == rest


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_state_of_an_earlier_release_keeps_its_rounding(shuffle):
    loader, again = small_share(shuffle), small_share(shuffle)
    state = {key: value for key, value in loader.state_dict().items() if key != "check"}
    state["settings"]["shuffle"] = shuffle
    loader.load_state_dict({**state, "check": digest(state)})
    again.load_state_dict(loader.state_dict())
    assert drawn(pickle.loads(pickle.dumps(loader)), 4) == drawn(loader, 4) == drawn(again, 4) == []
    with pytest.raises(sl.CheckpointError, match="shuffle"):
        small_share(not shuffle).load_state_dict(small_share(shuffle).state_dict())


def test_counting_many_sources_needs_no_table_of_batches_by_sources():
    mix = sl.Mix({str(n): (np.full(200, n), 1) for n in range(60)})
    with sl.load(mix, 2, shuffle=True, workers=0) as loader:
        tracemalloc.start()
        try:
            sources = next(iter(loader))["data"].tolist()
            assert tracemalloc.get_traced_memory()[1] < 6000 * 60 * 16
        finally:
            tracemalloc.stop()
        counts = [own.rows for own in loader.stats().sources.values()]
    assert counts == np.bincount(sources, minlength=60).tolist()


@pytest.mark.parametrize("rows", [3, 12, 30])
def test_more_lanes_than_batches(column, rows):
    batches = list(sl.load(np.arange(rows), 4, steps=sl.Steps(8, lanes=8), index=True))
    assert len(batches) == 8
    assert sorted(row for row in column(batches, "_index") if row >= 0) == list(range(rows))
