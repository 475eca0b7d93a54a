"""What recipes accept as `by`."""

import pytest

import shardloader as sl


def seconds(columns):
    return columns["seconds"] * 100


def test_a_function_is_kept_and_is_not_in_the_text_that_checkpoints_hold():
    assert sl.Budget(99, by=seconds).by is sl.Buckets(8, by=seconds).by is seconds
    assert repr(sl.Budget(99, by=seconds, max_rows=3)) == "Budget(99, by=<function>, max_rows=3)"
    assert repr(sl.Buckets(8, by=lambda c: c["x"])) == "Buckets(8, by=<function>)"


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: sl.Budget(99, by=seconds, too_long="truncate"), 'too_long="truncate"'),
        (lambda: sl.Buckets(8, by=seconds, too_long="truncate"), 'too_long="truncate"'),
        (lambda: sl.Buckets(8, by=seconds, widths=[4]), "widths"),
        (lambda: sl.Packed(8, 2, by=seconds), "Packed"),
    ],
)
def test_settings_that_cut_or_lay_out_items_refuse_a_function(make, setting):
    with pytest.raises(sl.ConfigError, match=f"{setting} needs the lengths of a ragged field"):
        make()


def test_a_batch_sampler_refuses_a_function():
    with pytest.raises(sl.ConfigError, match=r"only sl\.load can run"):
        sl.Buckets(8, by=seconds)([[1], [2, 3]])
