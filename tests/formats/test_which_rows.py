"""Which files, and which parts of them, a source stands for."""

import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.errors import ConfigError, DataError
from shardloader.prep.manifests import index


@pytest.fixture
def table(tmp_path, write):
    write("year=2020/city=New%20York/part-0.parquet", x=[1, 2])
    write("year=2020/city=007/part-0.parquet", x=[0])
    write("year=2021/city=7/000000_0", x=[3])
    (tmp_path / "year=2022").mkdir()
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


def test_a_partitioned_folder_has_its_partition_fields(table, loaded, caplog):
    rows = {"x": [0, 1, 2, 3], "year": [2020] * 3 + [2021], "city": ["007", *["New York"] * 2, "7"]}
    assert loaded(table) == loaded(table, workers=(1, 1)) == rows
    assert loaded(table, fields=["city"]) == {"city": rows["city"]}
    index(str(table))
    assert loaded(table) == rows
    assert not caplog.messages


def test_a_partitioned_folder_loads_from_a_server(web, write, loaded):
    write("www/k=a%2Fb/0.parquet", x=[1])
    write("www/k=c/0.parquet", x=[2])
    assert loaded(f"{web.url}/") == {"x": [1, 2], "k": ["a/b", "c"]}


def test_other_sources_have_a_partition_field_only_when_it_is_named(table, loaded):
    for source in (table / "**/*.parquet", sorted(table.glob("**/*.parquet"))):
        assert loaded(source) == {"x": [0, 1, 2]}
        assert loaded(source, fields={"y": "year", "x": "x"}) == {"y": [2020] * 3, "x": [0, 1, 2]}
    assert loaded(table / "year=2021") == {"x": [3], "city": [7]}
    with pytest.raises(ConfigError, match="no field 'month'"):
        loaded(table, fields=["year", "month"])


def test_a_stored_field_comes_before_a_partition_of_its_name(tmp_path, write, loaded):
    write("a=1/b=2/0.parquet", a=[1.5])
    assert loaded(tmp_path) == loaded(tmp_path, fields=["a", "b"]) == {"a": [1.5], "b": [2]}


def test_partition_values_are_cast_and_their_nulls_filled(tmp_path, write, loaded):
    write("rate=0.5/ok=true/day=2020-01-02/0.parquet", x=[1])
    write("rate=__HIVE_DEFAULT_PARTITION__/ok=false/day=2020-01-03/0.parquet", x=[2])
    with pytest.raises(DataError, match=r"0\.parquet: the partition field 'rate' is null.*fill="):
        loaded(tmp_path)
    fields = {
        "rate": sl.Field(dtype="float32", fill=-1),
        "ok": sl.Field(dtype=bool),
        "day": sl.Field(dtype="datetime64[D]"),
    }
    rows = loaded(tmp_path, fields=fields)
    assert (rows["rate"], rows["ok"]) == ([0.5, -1], [True, False])
    assert list(map(str, rows["day"])) == ["2020-01-02", "2020-01-03"]
    with pytest.raises(DataError, match="'day' is '2020-01-02', which is no int64"):
        loaded(tmp_path, fields={"day": sl.Field(dtype="int64")})


def test_what_spark_leaves_beside_the_data_is_passed_over(tmp_path, write, loaded, caplog):
    write("000000_0", x=[1])
    for name in ("_SUCCESS", "_committed_17", "_metadata", ".000000_0.crc"):
        (tmp_path / name).touch()
    assert loaded(tmp_path / "*") == {"x": [1]}
    assert not caplog.messages
    write("job/a.parquet", x=[2])
    write("job/_temporary/0/a.parquet", x=[3])
    write("job/_mine/a.parquet", x=[4])
    assert loaded(tmp_path / "job/**/*.parquet") == {"x": [4, 2]}
    assert loaded(tmp_path / "*/_temp*/*/*.parquet") == {"x": [3]}


@pytest.mark.parametrize("marker", ["state.json", "dataset_info.json"])
def test_the_caches_of_datasets_are_read_only_when_asked_for(tmp_path, write, loaded, marker):
    write("set/data.arrow", x=[1])
    write("set/cache-0123.arrow", x=[2])
    assert loaded(tmp_path / "set") == {"x": [2, 1]}
    (tmp_path / "set" / marker).write_text("{}")
    for source in ("set", "set/*.arrow", "**/*.arrow"):
        assert loaded(tmp_path / source) == {"x": [1]}
    assert loaded(tmp_path / "set/cache-*") == {"x": [2]}


@pytest.mark.parametrize("pattern", ["a/*.npz", "*/*.npz", "**/shard-*", "*"])
def test_a_glob_does_not_hide_a_shard_that_the_manifest_lists(tmp_path, loaded, pattern):
    for name in "ab":
        with sl.ShardWriter(tmp_path / name, shard_rows=1) as writer:
            writer.write_batch({"x": [1, 2]})
    for name in ("shard-00001.npz", "shard-00000.npz"):
        (tmp_path / "a" / name).unlink()
        with pytest.raises(DataError, match=f"a/{name}: the file is missing"):
            loaded(tmp_path / pattern)
    assert loaded(tmp_path / "[b-z]/*0.npz") == {"x": [1]}


@pytest.mark.parametrize("name", ["appended.npy", "pickled.npy", "streams.arrows"])
def test_a_file_that_goes_on_after_its_end_is_refused(tmp_path, write, loaded, name):
    path = write(f"d/{name}", data=[1])
    if path.suffix == ".npy":
        np.save(path, np.array([1], object if name == "pickled.npy" else int))
    path.write_bytes(path.read_bytes() * 2)
    for _ in ("from its header", "from the manifest"):
        with pytest.raises(DataError, match=f"{name}: .* bytes after the end"):
            loaded(path.parent, allow_pickle=True, on_error="skip")
        assert loaded(tmp_path / "{d}", allow_pickle=True) == {"data": [1]}
        index(str(path.parent), allow_pickle=True)
    if path.suffix == ".npy":
        with pytest.raises(DataError, match="bytes after the end"):
            sl.prepare(path, tmp_path / "out", allow_pickle=True)
        with pytest.raises(DataError, match="bytes after the end"):
            sl.NumpyDataset(path, allow_pickle=True)
    else:
        assert sl.prepare(path, tmp_path / "out").rows == 2


def test_a_member_that_is_no_array_is_mentioned(tmp_path, loaded, caplog):
    np.savez(tmp_path / "a.npz", data=[1])
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("notes.txt", "1")
    assert loaded(tmp_path) == {"data": [1]}
    assert "'notes.txt' are not read" in caplog.text


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.npz"])
def test_files_that_were_joined_end_to_end_are_refused(tmp_path, write, loaded, name):
    path, parts = tmp_path / name, []
    for value in (1, 2):
        np.savez(path, x=[value]) if name == "a.npz" else write(name, x=[value])
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    with pytest.raises(DataError, match=f"{name}: it is several files joined"):
        loaded(path)


def test_row_groups_that_fill_a_window_bring_a_warning(tmp_path, caplog):
    pq.write_table(pa.table({"x": range(1000)}), tmp_path / "a.parquet", row_group_size=100)
    for shuffle, window in [(False, 150), (True, 200), (True, 150)]:
        assert not caplog.messages
        with sl.load(tmp_path, 10, shuffle=shuffle, window=window, workers=0) as loader:
            assert [len(list(loader)) for _ in range(2)] == [100, 100]
    (warning,) = caplog.messages
    assert "has 100 rows and the window 150" in warning and "window=800" in warning
