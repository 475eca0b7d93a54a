import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader import prepare
from shardloader.formats.manifest import read_manifest
from shardloader.prep.read import chunk
from shardloader.prep.write import shuffle
from shardloader.prep.write.splitter import Splitter

NUMBERS = "n,text\n" + "".join(f"{n},{'x' * (n % 9)}y\n" for n in range(1000))


def test_splits_are_exact_disjoint_and_spread_over_the_input(write, tmp_path, stored):
    shares = {"train": 0.8, "val": 0.1, "test": 0.1}
    corpus = prepare(write("a.csv", NUMBERS), tmp_path / "out", split=shares)
    parts = {name: stored(corpus.folder / name)["n"] for name in shares}
    assert corpus.splits == {name: len(rows) for name, rows in parts.items()}
    assert corpus.splits == {"train": 800, "val": 100, "test": 100}
    assert sorted(n for rows in parts.values() for n in rows) == list(range(1000))
    assert parts["val"] == sorted(parts["val"])
    assert 400 < np.mean(parts["val"]) < 600


@settings(max_examples=15)
@given(st.integers(10, 300_000), st.integers(1000, 100_000))
def test_splits_do_not_depend_on_how_rows_arrive(rows, step):
    shares = {"a": 0.7, "b": 0.2, "c": 0.1}
    whole, splitter = Splitter(shares, rows, 0).take(rows), Splitter(shares, rows, 0)
    parts = [splitter.take(min(step, rows - start)) for start in range(0, rows, step)]
    assert np.array_equal(np.concatenate(parts), whole)
    assert np.abs(np.bincount(whole) - np.array([0.7, 0.2, 0.1]) * rows).max() <= 1


def test_a_shuffle_on_disk_equals_one_in_memory_and_mixes_all_shards(rows_of, monkeypatch):
    found = rows_of("a.csv", NUMBERS, shuffle=True, shard_size=100)
    assert sorted(found["n"]) == list(range(1000))
    assert found["text"] == ["x" * (n % 9) + "y" for n in found["n"]]
    assert len({n // 100 for n in found["n"][:100]}) == 10
    assert rows_of("a.csv", NUMBERS, shuffle=True, seed=1) != found

    monkeypatch.setattr(chunk, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(shuffle, "MEMORY_BYTES", 800)  # some buckets must be divided again
    monkeypatch.setattr(shuffle, "_PARTITION_BYTES", 20_000)
    assert rows_of("a.csv", NUMBERS, shuffle=True, workers=3) == found


@pytest.mark.parametrize(
    ("size", "rows"), [(300, [300, 300, 300, 100]), ("3.2kB", [400, 400, 200]), ("1MiB", [1000])]
)
def test_shards_are_cut_by_rows_or_bytes(write, tmp_path, small_chunks, size, rows):
    corpus = prepare(write("a.csv", NUMBERS), tmp_path / "out", fields="n", shard_size=size)
    assert [info.rows for info in read_manifest(corpus.folder).values()] == rows


def test_a_row_larger_than_a_shard_is_a_shard_of_its_own(write, tmp_path):
    corpus = prepare(write("a.txt", f"a\n{'b' * 99}\nc\nd\n"), tmp_path / "out", shard_size="50B")
    assert [info.rows for info in read_manifest(corpus.folder).values()] == [1, 1, 2]
