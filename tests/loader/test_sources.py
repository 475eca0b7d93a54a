import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl


def test_paired_files_are_joined_row_by_row(tmp_path, plain):
    folder = tmp_path / "é, [set] 1"
    folder.mkdir()
    for number, start in ((10, 4), (2, 0)):
        labels = np.arange(start, start + 4)
        np.save(folder / f"x_{number}.npy", np.outer(labels, [1, 1]))
        np.savez_compressed(folder / f"y_{number}.npz", labels)
    source = {"image": folder / "x_*.npy", "label": folder / "y_*.npz"}
    (batch,) = plain(sl.load(source, 8, workers=(1, 1)))
    assert batch == {"image": [[n, n] for n in range(8)], "label": list(range(8))}
    assert plain(sl.load(source, 8, fields=["label"], workers=0)) == [{"label": list(range(8))}]
    np.savez(folder / "y_2.npz", np.arange(3))
    with pytest.raises(sl.DataError, match=r"x_2\.npy has 4, .*y_2\.npz has 3"):
        sl.load(source, 8)
    (folder / "y_2.npz").unlink()
    with pytest.raises(sl.ConfigError, match=r"matches 2, .* matches 1"):
        sl.load(source, 8)


def test_shards_load_by_name_across_formats_orders_and_string_widths(tmp_path, plain):
    np.savez(tmp_path / "a.npz", x=np.array([1], ">i8"), name=np.array(["a"]))
    np.savez(tmp_path / "b.npz", name=np.array(["longer"]), x=[2])
    pq.write_table(pa.table({"name": ["c", "d"], "x": [3, None]}), tmp_path / "c.parquet")
    fields = {"x": sl.Field(fill=-1), "name": "name"}
    expected = [{"x": [1, 2, 3, -1], "name": ["a", "longer", "c", "d"]}]
    assert plain(sl.load(tmp_path, 4, fields=fields, workers=0)) == expected


@pytest.mark.parametrize("fields", [None, ["x", "y"]])
@pytest.mark.parametrize("other", [{"x": [1]}, {"x": [1], "y": [1.0]}])
def test_a_missing_column_or_another_dtype_names_both_files(tmp_path, other, fields):
    np.savez(tmp_path / "a.npz", x=[1], y=[1])
    np.savez(tmp_path / "b.npz", **other)
    with pytest.raises(sl.DataError, match=r"b\.npz.*'y'.*a\.npz"):
        sl.load(tmp_path, 4, fields=fields)


def test_many_files_without_a_manifest_are_described_by_the_workers(tmp_path, column):
    for number in range(300):
        np.save(tmp_path / f"s{number}.npy", np.arange(3 * number, 3 * number + 3))
    with sl.load(tmp_path, 64, workers=(2, 1)) as loader:
        assert column(loader, "data") == list(range(900))


def test_a_compressed_shard_larger_than_the_window_is_decoded_once(tmp_path, column):
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(1000))
    loader = sl.load(tmp_path, 10, shuffle=True, window=100, cache=False, workers=0)
    assert sorted(column(loader, "x")) == list(range(1000))
    assert loader.stats().bytes_read == 8000


@pytest.mark.parametrize(
    ("count", "stride"), [(1000, None), (1000, 3), (100_000, 7), (100_000, 20)]
)
def test_token_files_are_rows_of_a_length(tmp_path, count, stride):
    tokens = (np.arange(count) % 50_000).astype(np.uint16)
    (tmp_path / "a.bin").write_bytes(b"header!" + tokens.tobytes())
    np.save(tmp_path / "a.npy", tokens)
    expected = np.lib.stride_tricks.sliding_window_view(tokens, 16)[:: stride or 16]
    raw = sl.Tokens(tmp_path / "*.bin", 16, stride, dtype="uint16", header_bytes=7)
    for source, workers in ((raw, (1, 1)), (sl.Tokens(tmp_path / "a.npy", 16, stride), 0)):
        fields = {"tokens": sl.Field(dtype="int64")}
        with sl.load(source, 50, fields=fields, window=2000, workers=workers) as loader:
            rows = np.concatenate([batch["tokens"] for batch in loader])
        assert rows.dtype == np.int64 and np.array_equal(rows, expected)


def test_token_files_that_cannot_be_read_so_say_why(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(10))
    with pytest.raises(sl.ConfigError, match="dtype"):
        sl.load(sl.Tokens(tmp_path, 2), 4)
    with pytest.raises(sl.DataError, match="there is no row"):
        sl.load(sl.Tokens(tmp_path, 6, dtype="uint16"), 4)


@pytest.fixture(scope="module")
def small(write):
    return write([10, 20], start=1000)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_has_exact_shares_within_every_batch(corpus, small, column, shuffle):
    mix = sl.Mix([(corpus, 3), (small, 1)], rows=400)
    batches = list(sl.load(mix, 20, shuffle=shuffle, window=100, index=True, workers=0))
    assert [int((batch["label"] >= 1000).sum()) for batch in batches] == [5] * 20
    uses = np.bincount(column(batches))
    assert set(uses[1000:]) == {3, 4} and uses[:1000].max() == 1
    assert column(batches, "_index") == [n if n < 1000 else n - 500 for n in column(batches)]


def test_a_source_goes_on_next_epoch_where_it_stopped(corpus, small, column):
    loader = sl.load(sl.Mix([(corpus, 1), (small, 1)], rows=200), 16, shuffle=True, workers=0)
    labels = [n for _ in range(5) for n in column(loader) if n < 1000]
    assert sorted(labels) == list(range(500))


@pytest.mark.parametrize("recipe", [sl.Buckets(8), sl.Budget(90), sl.Packed(64, 2)])
def test_a_mix_knows_its_length_under_every_recipe(corpus, small, column, recipe):
    mix = sl.Mix([(corpus, 0.7), (small, 0.3)])
    loader = sl.load(mix, recipe, shuffle=True, window=120, index=True, workers=0)
    for _ in range(2):
        steps, batches = len(loader), list(loader)
        rows = np.array(column(batches, "_index"))
        assert (len(batches), (rows >= 0).sum(), (rows >= 500).sum()) == (steps, 530, 159)


def test_weights_and_fields_of_a_mix_are_checked(corpus, small, column, tmp_path):
    assert column(sl.load(sl.Mix([(corpus, 0), (small, 2)]), 8, workers=0)) == list(
        range(1000, 1030)
    )
    for weights in ((-1, 1), (0, 0), (float("nan"), 1)):
        with pytest.raises(sl.ConfigError, match="weight"):
            sl.Mix(list(zip((corpus, small), weights, strict=True)))
    np.savez(tmp_path / "other.npz", label=[7])
    unlike = sl.Mix([(small, 1), (tmp_path, 1)], rows=4)
    with pytest.raises(sl.DataError, match=r"other\.npz: it lacks 'ids', which .*s0\.npz has"):
        sl.load(unlike, 8)
    assert column(sl.load(unlike, 8, fields=["label"], workers=0)) == [1000, 7, 1001, 7]


def test_a_cast_reconciles_sources_of_different_dtypes(tmp_path, column):
    np.save(tmp_path / "a.npy", np.array([1, 2], np.uint16))
    np.save(tmp_path / "b.npy", np.array([70_000, -1], np.int32))
    mix = sl.Mix([(tmp_path / "a.npy", 1), (tmp_path / "b.npy", 1)])
    loader = sl.load(mix, 4, fields={"data": sl.Field(dtype="int64")}, workers=0)
    assert column(loader, "data") == [1, 70_000, 2, -1]


@pytest.mark.parametrize("recipe", [8, sl.Budget(64)])
@pytest.mark.parametrize("tiny", [[3], [2, 1, 2]])
def test_a_tiny_source_is_not_laid_out_for_a_whole_long_epoch(corpus, write, column, tiny, recipe):
    mix = sl.Mix([(corpus, 1), (write(tiny, start=1000), 1)], rows=10_000_000)
    began = time.process_time()
    loader = sl.load(mix, recipe, shuffle=True, window=20_000, workers=0)
    assert len(loader) >= 1_000_000 and len(next(iter(loader))["label"])
    assert time.process_time() - began < 10  # a pass at a time, it takes minutes


@pytest.mark.parametrize("window", [1, 7, 60, 1000])
def test_a_mix_counts_the_batches_that_its_windows_have(corpus, write, column, window):
    mix = sl.Mix([(corpus, 5), (write([2, 1, 2], start=1000), 4), (write([9]), 0)], rows=99)
    loader = sl.load(mix, sl.Budget(64), shuffle=True, window=window, workers=0)
    for _ in range(3):
        steps, batches = len(loader), list(loader)
        labels = np.array(column(batches))
        assert (len(batches), len(labels), np.sum(labels >= 1000)) == (steps, 99, 44)


@pytest.mark.parametrize("workers", [0, "auto", (1, 1)])
def test_many_shards_are_cast_straight_to_the_asked_dtype(tmp_path, column, workers):
    np.savez(tmp_path / "s0.npz", a=np.ones(1, np.float16), b=np.ones(1, np.int8))
    for number in range(1, 70):
        np.savez(tmp_path / f"s{number}.npz", a=np.float32([1000.125]), b=np.int32([70_000]))
    both, one = sl.Field(["a", "b"], dtype="float32"), sl.Field(dtype="float32")
    for fields in ({"x": both}, {"x": both, "a": one}):
        with sl.load(tmp_path, 16, fields=fields, workers=workers) as loader:
            batches = list(loader)
        assert column(batches, "x") == [1, 1, *[1000.125, 70_000] * 69]
    assert column(batches, "a") == [1, *[1000.125] * 69]
    # Where no one type is asked for, none may be taken from the first shard.
    for fields in ({"x": sl.Field(["a", "b"])}, {"x": sl.Field("a", dtype="float64"), "a": one}):
        with pytest.raises(sl.DataError, match=r"s1\.npz: field 'a' is float32"):
            list(sl.load(tmp_path, 16, fields=fields, workers=0))
