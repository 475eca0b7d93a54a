import numpy as np
import pytest

import shardloader as sl
from shardloader.columns.column import RaggedColumn, as_column, chain
from shardloader.columns.dtypes import cast, pad_value


@pytest.mark.parametrize(
    ("data", "described"),
    [
        ([[1, 2], [], [3]], "int64[*]"),
        ([np.zeros((2, 80), "f4"), np.zeros((5, 80), "f4")], "float32[*, 80]"),
        (["a", "é"], "text"),
        ([b"a\0"], "binary"),
        ([1, 2], "int64"),
        ([2**63, -1], "object"),
        ([[1, "a"], [None]], "object"),
        ([[[1], [2, 3]]], "object"),
        ([{"a": 1}], "object"),
        (np.zeros((3, 2), ">i2"), "int16[2]"),
    ],
)
def test_a_column_takes_the_fastest_form_that_keeps_its_rows(data, described):
    column = as_column(data)
    assert str(column.type) == described
    for row, expected in zip(column, data, strict=True):
        assert np.array_equal(row, expected) if hasattr(expected, "shape") else row == expected


def test_a_row_that_is_changed_leaves_its_column_alone():
    for column in (as_column(np.ones((2, 2))), as_column([np.ones(2), np.ones(3)])):
        column[0][:] = 5
        assert column[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("offsets", "cause"), [([0, 3, 2], "fall at row 1"), ([0, 9], "outside"), ([-1, 2], "outside")]
)
def test_bad_offsets_are_refused_when_a_column_is_made(offsets, cause):
    with pytest.raises(sl.DataError, match=cause):
        RaggedColumn(np.arange(4), np.array(offsets))


def test_chained_columns_slice_across_segments():
    column = chain([as_column([[1], [2, 3]]), as_column([]), as_column([[4, 5, 6], []])])
    assert list(column.slice(1, 3)) == [[2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        (300, "i4", "u1"),
        (-1, "i1", "u8"),
        (2**63, "u8", "i8"),
        (1.5, "f4", "i4"),
        (np.nan, "f8", "i8"),
        (-np.inf, "f2", "i4"),
        (2**53 + 1, "i8", "f8"),
        (1e9, "f4", "f2"),
        (2, "i4", "?"),
        (1j, "c8", "f4"),
        (2**24 + 1, "i4", "f4"),
    ],
)
def test_a_cast_that_loses_a_value_is_an_error(value, old, new):
    with pytest.raises(sl.DataError, match="field 'x'"):
        cast(np.array([0, value], old), new, "x")


def test_casts_that_keep_values_or_only_round_floats_pass():
    assert cast(np.array([0, 255]), "u1", "x").tolist() == [0, 255]
    assert np.allclose(cast(np.array([0.1, np.inf]), "f4", "x"), [0.1, np.inf])
    with pytest.raises(sl.ConfigError, match=r"'ids' is uint16.*-100"):
        pad_value(-100, "u2", "ids")


def test_without_the_c_kernel_there_is_one_warning_and_the_same_batches(run_script):
    program = """
        import sys, warnings
        import numpy as np
        if sys.argv[1] == "twin":
            sys.modules["shardloader.columns._kernel"] = None
        import shardloader as sl
        with sl.ShardWriter(sys.argv[1]) as writer:
            writer.write_batch({"ids": [list(range(n % 7)) for n in range(50)]})
        with warnings.catch_warnings(record=True) as caught:
            loader = sl.load(sys.argv[1], sl.Packed(16, 2), shuffle=True, workers=0)
        print(len(caught), list(loader))
    """
    compiled, twin = run_script(program, "c"), run_script(program, "twin")
    assert (compiled[0], twin[0]) == ("0", "1") and compiled[1:] == twin[1:]
