"""The kernel's part in planning a window, beside its twin."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader.columns import twin
from shardloader.columns.kernel import kernel


def both(name, count, call):
    """What the kernel and the twin write, which must be the same."""
    outs = np.full((2, count), -1)
    for module, out in zip((kernel, twin), outs, strict=True):
        call(getattr(module, name), out)
    assert outs[0].tolist() == outs[1].tolist()
    return outs[0]


@pytest.mark.parametrize("count", [0, 1, 2, 61])
@pytest.mark.parametrize("dtype", ["i1", "i8"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_are_dealt_to_their_groups(count, dtype, shuffled):
    random, counts = np.random.default_rng(count), np.empty(5, int)
    groups = random.integers(0, 4, count).astype(dtype)
    rows = None if shuffled else random.permutation(count)

    def call(deal, out):
        deal(groups, rows, np.random.PCG64(3) if shuffled else None, counts, out)
        assert counts.tolist() == np.bincount(groups, minlength=5).tolist()

    dealt = both("deal", count, call)
    assert sorted(dealt) == list(range(count)) and groups[dealt].tolist() == sorted(groups)


def test_every_order_is_dealt_about_as_often():
    groups = np.repeat(np.arange(24_000), 4)
    kernel.deal(groups, None, np.random.PCG64(0), np.empty(24_000, int), out := 0 * groups)
    counts = np.unique(out.reshape(-1, 4) % 4 @ [64, 16, 4, 1], return_counts=True)[1]
    assert len(counts) == 24 and 880 < counts.min() < counts.max() < 1120


@pytest.mark.parametrize("shares", [[0, 0], [1, 1], [3, 0, 50, 7], [1] * 9 + [4000, 999]])
def test_sources_are_spread_among_each_other(shares):
    rows = np.concatenate([np.arange(share)[::-1] for share in shares])
    spread = both("spread", len(rows), lambda spread, out: spread(np.array(shares), rows, out))
    assert sorted(spread) == list(range(len(rows)))


@pytest.mark.parametrize("share", [0.02, 0.5, 1])
def test_selected_rows_are_listed_from_any_bit_on(share):
    mask = np.random.default_rng(0).random(301) < share
    wanted = [(0, 301, 0), (3, 200, 1), (64, 64, 0), (299, 2, 0)]
    found = [np.flatnonzero(mask[first:][:size])[skip:] for first, size, skip in wanted]
    ranges = np.column_stack([wanted, list(map(len, found))])
    bits, count = np.packbits(mask), ranges[:, 3].sum()
    listed = both("select", count, lambda select, out: select(bits, ranges, out))
    assert listed.tolist() == np.concatenate(found).tolist()


@pytest.mark.parametrize(("stride", "heaviest"), [(1, 12), (1, 200), (3, 90)])
def test_rows_are_drawn_as_often_as_they_are_long(stride, heaviest):
    random = np.random.default_rng(0)
    units, order = random.integers(0, heaviest, 50), random.permutation(40)
    draws = (units[10:].sum() - 11) // (8 * stride)
    ranges = [(0, draws, draws), (2, draws - 5, draws), (0, 1, 1)]
    samples = np.array([(10, 40, skip, take, 0, 11, stride, n) for skip, take, n in ranges])
    rows = both("draw", samples[:, 3].sum(), lambda draw, out: draw(units, 3, order, samples, out))
    assert abs(np.bincount(rows[:draws], minlength=40) - units[10:] / (8 * stride)).max() < 3


@pytest.mark.parametrize("places", [None, np.array([4, 0, 2, 2, 1])])
def test_picks_are_looked_up_in_their_ranges(places):
    starts, ends, picks = np.array([100, 7, 50]), np.array([0, 2, 2, 5]), np.array([3, 3, 0, 8, 9])
    rows = both("look_up", 5, lambda look_up, out: look_up(starts, ends, places, out, picks))
    assert rows.tolist() == ([103, 103, 50, 58, 59] if places is None else [59, 103, 50, 50, 103])


number = st.one_of(st.integers(-1, 3), st.sampled_from([-(2**63), 2**62, 2**63 - 1]))
pair = st.lists(number, min_size=2, max_size=2).map(np.array)


@settings(max_examples=60)
@given(pair, pair, st.lists(number, min_size=8, max_size=8).map(np.array))
def test_no_numbers_make_the_kernel_write_outside_its_result(first, second, sample):
    fenced = np.full(6, 7)
    calls = [
        lambda out: kernel.deal(first, second, np.random.PCG64(0), np.empty(2, int), out),
        lambda out: kernel.spread(first, second, out),
        lambda out: kernel.select(np.full(1, 255, "u1"), sample.reshape(2, 4), out),
        lambda out: kernel.draw(first, 1, second, sample.reshape(1, 8), out),
    ]
    for call in calls:
        with contextlib.suppress(ValueError, IndexError):
            call(fenced[2:4])
    assert fenced[[0, 1, 4, 5]].tolist() == [7] * 4
