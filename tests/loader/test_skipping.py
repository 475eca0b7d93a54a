"""What `on_error="skip"` leaves out, and how it is counted, on one rank and on several."""

import os
import pickle
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.prep.manifests import index


def load(*arguments, **options):
    return sl.load(*arguments, **{"on_error": "skip", "workers": 0, "index": True, **options})


def fresh(batches):
    return [row for batch in batches for row in batch["_index"].ravel().tolist() if row >= 0]


@pytest.mark.parametrize(
    ("values", "field", "cause"),
    [
        ([1, None, 3, None], sl.Field(), "a null"),
        (["a", None, "c", None], sl.Field(), "a null"),
        ([[1], None, [3], [4, None]], sl.Field(), "a null"),
        ([[1], [2, None], [3], [None]], sl.Field(fill=[]), "a null"),
        ([1, 300, 3, -300], sl.Field(["x"], dtype="int8"), "cannot hold"),
    ],
)
def test_a_bad_value_costs_its_own_row(tmp_path, caplog, values, field, cause):
    pq.write_table(pa.table({"x": values}), tmp_path / "b.parquet")
    loader = load(tmp_path / "b.parquet", 4, fields={"x": field})
    assert fresh(loader) == [0, 2]
    assert (loader.stats().skipped_rows, loader.stats().skipped_shards) == (2, 0)
    assert cause in caplog.text and "b.parquet, row" in caplog.text


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_a_value_that_does_not_fit_the_other_shards_dtype_costs_its_row(tmp_path, suffix):
    for name, values in ("a", np.int8([1, 2])), ("b", np.int64([3, 400, 5])):
        if suffix == "npz":
            np.savez(tmp_path / name, x=values)
        else:
            pq.write_table(pa.table({"x": values}), tmp_path / f"{name}.parquet")
    loader = load(tmp_path, 8, fields={"x": sl.Field(dtype="int8")})
    assert [batch["x"].tolist() for batch in loader] == [[1, 2, 3, 5]]
    assert loader.stats().skipped_rows == 1


@pytest.fixture
def cut(write):
    """Rows 20 to 59 are lost. A manifest lists them, but the rows' lengths are not saved."""
    folder = write([20, 40, 20], lambda n: 1 + n % 7)
    os.truncate(folder / "s1.npz", 100)
    return folder


def test_rows_of_unknown_length_count_as_skipped_and_not_as_empty(cut):
    loader = load(sl.Select(cut, slice(None, None, 2)), sl.Concat(16, 2))
    len(loader)
    for each in loader, pickle.loads(pickle.dumps(loader)):
        assert set(fresh(each)) == {*range(0, 20, 2), *range(60, 80, 2)}
        stats = each.stats()
        assert (stats.rows, stats.skipped_rows, stats.dropped_rows) == (20, 20, 0)
        assert stats.skipped_shards == 1


def test_ranks_refuse_to_guess_lengths_and_the_advice_works(cut):
    def rows():
        source = sl.Select(cut, slice(None, None, 2))
        return [
            row for n in (0, 1) for row in fresh(load(source, sl.Budget(16), ranks=sl.Ranks(n, 2)))
        ]

    with pytest.raises(sl.DataError, match=r"(?s)s1\.npz.*shardloader index"):
        rows()
    for name in "s1.npz", "manifest.json":
        (cut / name).unlink()
    index(str(cut))
    assert sorted(rows()) == list(range(0, 40, 2))


@pytest.mark.parametrize("workers", [0, "auto", pytest.param((1, 1), marks=pytest.mark.extras)])
@pytest.mark.parametrize("steps", [None, sl.Steps(2)], ids=repr)
def test_ranks_repeat_other_batches_in_place_of_a_lost_window(cut, workers, steps):
    options = {"window": 20, "steps": steps, "workers": workers}
    rows, skipped = [], 0
    for rank in range(2):
        with load(cut, 5, ranks=sl.Ranks(rank, 2, "repeat"), **options) as loader:
            batches, stats = list(loader), loader.stats()
        assert len(batches) == 8 and stats.repeated_rows == stats.skipped_rows
        assert not any(20 <= label < 60 for batch in batches for label in batch["label"])
        rows, skipped = rows + fresh(batches), skipped + stats.skipped_rows
    assert (sorted(rows), skipped) == ([*range(20), *range(60, 80)], 40)


@pytest.mark.parametrize("scheme", ["", pytest.param("local://", marks=pytest.mark.extras)])
def test_a_resume_after_damage_keeps_the_batches_of_the_other_rows(tmp_path, monkeypatch, scheme):
    for number in range(3):
        ids = [[1] * (1 + (number + n * 5) % 9) for n in range(20)]
        pq.write_table(pa.table({"ids": ids}), tmp_path / f"{number}.parquet")
    index(str(tmp_path))
    source = f"{scheme}{tmp_path}"  # fsspec opens a URL as it would a store
    loader = load(source, sl.Budget(16), shuffle=True)
    batches = iter(loader)
    list(islice(batches, 5))
    state, rest = loader.state_dict(), fresh(batches)
    os.truncate(tmp_path / "1.parquet", 50)
    monkeypatch.setenv("SHARDLOADER_CACHE", str(tmp_path / ".empty"))
    (loader := load(source, sl.Budget(16), shuffle=True)).load_state_dict(state)
    assert fresh(loader) == [row for row in rest if not 20 <= row < 40]


def test_rows_that_are_too_long_count_even_if_their_window_has_no_batch():
    data = {"ids": [[1] * (9 if 4 <= row < 12 else 2) for row in range(16)]}
    ranks = [load(data, sl.Budget(4), window=4, ranks=sl.Ranks(rank, 3)) for rank in range(3)]
    assert sorted(row for loader in ranks for row in fresh(loader)) == [0, 1, 2, 3, 12, 13, 14, 15]
    assert sum(loader.stats().skipped_rows for loader in ranks) == 8


def test_the_full_form_keeps_its_steps_on_ranks(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(16))

    def stack(rows):
        return np.array(rows) * (1 // int(rows[0] != 4))

    options = {"batchify_fn": stack, "on_error": "skip", "ranks": sl.Ranks(0, 2, "repeat")}
    loader = sl.DatasetLoader(f"{tmp_path}/*", "sequential", None, sl.Rows(4), **options)
    first, second = (batch[0] for batch in loader)
    assert first == 0 and second in (0, 8, 12)
    assert (loader.stats().skipped_rows, loader.stats().repeated_rows) == (4, 4)
