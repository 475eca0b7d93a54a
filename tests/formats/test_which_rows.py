"""Which files, and which parts of them, a source stands for."""

import json
import shutil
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
    (warning,) = caplog.messages
    assert "_temporary, the files of a job that has not finished" in warning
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


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    (table / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_has_the_files_that_its_log_says(tmp_path, write, loaded, caplog):
    for number, name in enumerate(["k=1/a", "k=1/b c", "k=2/a", "k=3/uncommitted"]):
        write(f"{name}.parquet", x=[number])
    commit(tmp_path, 0, {"add": {"path": "k=1/a.parquet"}}, {"add": {"path": "k=2/a.parquet"}})
    commit(
        tmp_path, 1, {"add": {"path": "k=1/b%20c.parquet"}}, {"remove": {"path": "k=1/a.parquet"}}
    )
    assert loaded(tmp_path) == {"x": [1, 2], "k": [1, 2]}
    assert loaded(tmp_path / "**/*.parquet") == {"x": [1, 2]}
    assert loaded(tmp_path / "k=1") == loaded(tmp_path / "k=1/*") == {"x": [1]}

    added = [{"path": "k=1/b%20c.parquet"}, {"path": "k=2/a.parquet"}, None]
    write(f"_delta_log/{1:020}.checkpoint.parquet", add=added, txn=[None, None, 1])
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    commit(tmp_path, 2, {"remove": {"path": "k=1/b%20c.parquet"}})
    assert loaded(tmp_path) == {"x": [2], "k": [2]}
    assert not caplog.messages
    shutil.rmtree(tmp_path / "k=2")
    with pytest.raises(DataError, match="k=2/a.parquet: the file is missing"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("version", "action", "cause"),
    [
        (1, {"add": {"path": "a.parquet", "deletionVector": {"cardinality": 1}}}, "deletion vec"),
        (1, {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "renames"),
        (1, {"add": {"path": "../a.parquet"}}, "outside its folder"),
        (2, {"commitInfo": {}}, "lacks some commits"),
    ],
)
def test_a_delta_table_that_its_files_do_not_tell_is_refused(
    tmp_path, write, version, action, cause
):
    write("a.parquet", x=[1])
    commit(tmp_path, 0, {"add": {"path": "a.parquet"}})
    commit(tmp_path, version, action)
    with pytest.raises(DataError, match=f"Delta table .*{cause}"):
        sl.load(tmp_path, 1)


@pytest.mark.parametrize(
    ("names", "source", "rows", "words"),
    [
        (["train-0.parquet", "test-0.parquet"], "", 2, "splits ('test', 'train')"),
        (["train/0.parquet", "validation/0.parquet"], "**/*.parquet", 2, "splits ('train', 'val')"),
        (["a-00000-of-00003.pq", "a-00002-of-00003.pq"], "*.pq", 2, "lacks 'a-00001-of-00003.pq'"),
        (["a.parquet", "more/b.parquet"], "", 1, "passing over 'more/'"),
        (["a.parquet", "b.parquet/part-0.parquet"], "*.parquet", 1, "passing over 'b.parquet/'"),
        (["a.parquet", "k=1/b.parquet"], "", 1, "passing over 'k=1/'"),
        (["a.parquet", "b.parquet.gzip"], "*", 1, "passing over 'b.parquet.gzip'"),
        (["part-0.parquet", "part-1"], "", 1, "passing over 'part-1'"),
        (["a.parquet", ".hoodie/x"], "", 1, "Hudi"),
        (["data/a.parquet", "metadata/v1.metadata.json"], "data", 1, "Iceberg"),
    ],
)
def test_a_doubtful_source_loads_with_one_warning(
    tmp_path, write, caplog, names, source, rows, words
):
    for name in names:
        write(name, x=[1])
    with sl.load(tmp_path / source, 1, workers=0) as loader:
        assert [len(list(loader)) for _ in range(2)] == [rows, rows]
    (warning,) = caplog.messages
    assert words in warning


@pytest.mark.parametrize(
    ("names", "source"),
    [
        (["train-0.parquet", "test-0.parquet"], "train-*"),
        (["latest.parquet", "interval.parquet", "train.parquet"], ""),
        (["a-00000-of-00003.parquet", "a-00001-of-00003.parquet"], "a-0000[01]-*"),
        (["a-00001-of-00002.parquet", "a-00002-of-00002.parquet"], ""),
        (["s0.parquet", "s0.csv", "s0.parquet.md5", "README.md", "plots/loss.png"], ""),
    ],
)
def test_an_ordinary_source_loads_without_a_word(tmp_path, write, loaded, caplog, names, source):
    for name in names:
        write(name, x=[1])
    assert loaded(tmp_path / source)["x"]
    assert not caplog.messages


def test_parts_of_a_file_that_are_not_read_are_mentioned(tmp_path, write, loaded, caplog):
    for name, first in (("appended", np.array([1])), ("pickled", np.array([1], object))):
        (tmp_path / name).mkdir()
        with open(tmp_path / name / "a.npy", "wb") as file:
            np.save(file, first)
            np.save(file, [2])
    stream = write("streams/a.arrows", data=[1])
    stream.write_bytes(stream.read_bytes() * 2)
    (tmp_path / "archive").mkdir()
    np.savez(tmp_path / "archive/a.npz", data=[1])
    with zipfile.ZipFile(tmp_path / "archive/a.npz", "a") as archive:
        archive.writestr("labels.csv", "1")
    for folder in tmp_path.iterdir():
        for _ in ("from its header", "from the manifest"):
            caplog.clear()
            assert loaded(folder, allow_pickle=True) == {"data": [1]}
            (warning,) = caplog.messages
            assert warning.startswith(f"{folder}/a.") and "are not read" in warning
            index(str(folder), allow_pickle=True)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.npz"])
def test_files_that_were_joined_end_to_end_are_refused(tmp_path, write, loaded, name):
    path, parts = tmp_path / name, []
    for value in (1, 2):
        np.savez(path, x=[value]) if name == "a.npz" else write(name, x=[value])
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    with pytest.raises(DataError, match=f"{name}: it is several files joined"):
        loaded(path)


@pytest.mark.parametrize(
    ("images", "labels", "odd"),
    [
        (["x_0", "x_1", "x_3"], ["y_0", "y_1", "y_2"], "x_3"),
        (["x224_8", "x224_9", "x224_10"], ["y_008_v2", "y_009_v2", "y_010_v2"], None),
        (["x_224"], ["y_1"], None),
    ],
)
def test_paired_files_should_agree_in_their_numbers(tmp_path, loaded, caplog, images, labels, odd):
    for names in (images, labels):
        for number, name in enumerate(names):
            np.save(tmp_path / name, [number])
    rows = loaded({"x": tmp_path / "x*", "y": tmp_path / "y*"})
    assert rows["x"] == rows["y"] == list(range(len(images)))
    expected = [f"{tmp_path}/{odd}.npy"] if odd else []
    assert [message.partition(": it is paired")[0] for message in caplog.messages] == expected


def test_row_groups_that_fill_a_window_bring_a_warning(tmp_path, caplog):
    pq.write_table(pa.table({"x": range(1000)}), tmp_path / "a.parquet", row_group_size=100)
    for shuffle, window in [(False, 150), (True, 200), (True, 150)]:
        assert not caplog.messages
        with sl.load(tmp_path, 10, shuffle=shuffle, window=window, workers=0) as loader:
            assert [len(list(loader)) for _ in range(2)] == [100, 100]
    (warning,) = caplog.messages
    assert "has 100 rows and the window 150" in warning and "window=800" in warning
