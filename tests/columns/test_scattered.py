"""Finding rows among many columns: the kernel against its twin, and both against plain Python."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardloader.columns import twin
from shardloader.columns.column import DenseColumn, RaggedColumn, offsets_of
from shardloader.columns.kernel import NATIVE, kernel
from shardloader.columns.scattered import RowFinder

# The lengths of the rows of each segment.
segments = st.lists(st.lists(st.integers(0, 5), max_size=6), min_size=1, max_size=5).filter(any)


def ints(values):
    return np.array(values, np.int64)


def ragged_columns(lengths):
    """Their items count up from 0, and their offsets do not begin at 0."""
    firsts = offsets_of([sum(own) for own in lengths]).tolist()
    return [
        RaggedColumn(np.arange(first - 3, first + sum(own), dtype=np.int32), offsets_of(own) + 3)
        for first, own in zip(firsts, lengths, strict=False)
    ]


def read(bounds, dtype):
    parts = (ctypes.string_at(start, stop - start) for start, stop in bounds.tolist())
    return np.frombuffer(b"".join(parts), dtype).tolist()


@pytest.mark.parametrize("module", [kernel, twin], ids=["kernel", "twin"])
@given(segments, st.data())
def test_extents_gives_the_first_item_and_the_length_of_each_row(module, lengths, data):
    every = [(3 + sum(own[:row]), own[row]) for own in lengths for row in range(len(own))]
    rows = ints(data.draw(st.lists(st.integers(0, len(every) - 1))))
    offsets = tuple(offsets_of(own) + 3 for own in lengths)
    starts = offsets_of([len(own) for own in lengths])
    firsts, found, alone = (np.full_like(rows, -1) for _ in range(3))
    module.extents(offsets, starts, rows, None, firsts, found)
    module.extents(offsets, starts, rows, None, None, alone)
    assert list(zip(firsts, found, strict=True)) == [every[row] for row in rows]
    assert alone.tolist() == found.tolist()


@pytest.mark.parametrize("module", [kernel, twin], ids=["kernel", "twin"])
@given(segments, st.data())
def test_extents_gives_the_lengths_of_ranges_that_cross_segments(module, lengths, data):
    every = [n for own in lengths for n in own]
    bound = st.integers(0, len(every))
    ranges = ints([sorted(own) for own in data.draw(st.lists(st.tuples(bound, bound), min_size=9))])
    offsets, starts = tuple(map(offsets_of, lengths)), offsets_of(list(map(len, lengths)))
    counts = ranges[:, 1] - ranges[:, 0]
    found = np.full(counts.sum(), -1)
    module.extents(offsets, starts, ranges[:, 0].copy(), counts, None, found)
    assert found.tolist() == [n for start, stop in ranges for n in every[start:stop]]


@pytest.mark.parametrize(("rows", "room"), [([-1], 1), ([2], 1), ([1 << 62], 1), ([0, 1], 1)])
def test_the_kernel_refuses_rows_that_are_not_there_and_an_output_too_small(rows, room):
    assert NATIVE
    with pytest.raises(ValueError):
        kernel.extents(
            (ints([0, 2, 5]),), ints([0, 2]), ints(rows), None, None, np.empty(room, np.int64)
        )


@given(segments, st.data())
def test_a_finder_gives_lengths_and_the_memory_of_ranges(lengths, data):
    every, columns = [n for own in lengths for n in own], ragged_columns(lengths)
    finder, some_row = RowFinder(columns), st.integers(0, len(every) - 1)
    rows = data.draw(st.lists(some_row))
    assert finder.lengths(ints([0]), ints([len(every)])).tolist() == every
    assert finder.lengths(ints(rows)).tolist() == [every[row] for row in rows]

    first, last = sorted([data.draw(some_row), data.draw(some_row)])
    values, offsets = (finder.memory(ints([first]), ints([last + 1]), v) for v in (True, False))
    assert read(values, np.int32) == list(range(sum(every[:first]), sum(every[: last + 1])))
    found = [np.diff(read(bounds[None], np.int64)).tolist() for bounds in offsets]
    assert [n for own in found for n in own] == every[first : last + 1]


def test_dense_rows_have_values_and_no_offsets():
    finder = RowFinder([DenseColumn(part) for part in np.split(np.arange(20).reshape(10, 2), [4])])
    starts, stops = ints([8, 3]), ints([9, 5])
    assert read(finder.memory(starts, stops, True), np.int64) == [16, 17, 6, 7, 8, 9]
    assert not len(finder.memory(starts, stops, False))
