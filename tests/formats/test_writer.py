import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader.columns.column import FieldType, as_column
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.manifest import checksum
from shardloader.formats.numpy.stored_array import read_directory
from shardloader.formats.shards import describe
from shardloader.formats.storage.content import MemoryContent
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.write.npz import write_npz
from shardloader.formats.write.writer import ShardWriter

ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "ids": st.lists(st.integers(-5, 2**40), max_size=4),
            "label": st.integers(0, 9),
            "text": st.text(max_size=4),
            "blob": st.binary(max_size=4),
        }
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=25)
@given(rows=ROWS, limit=st.sampled_from([{}, {"shard_rows": 3}, {"shard_bytes": 150}]))
def test_rows_and_batches_give_the_same_shards(tmp_path_factory, rows_of, rows, limit):
    one, many = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("many")
    with ShardWriter(one, **limit) as writer:
        for row in rows:
            writer.write(row)
    with ShardWriter(many, **limit) as writer:
        for part in (rows[:2], rows[2:]):
            writer.write_batch({name: [row[name] for row in part] for name in rows[0]})
    shards = list_shards(one)
    assert [s.info for s in shards] == [s.info for s in list_shards(many)]
    for name in rows[0]:
        assert [x for s in shards for x in rows_of(s.path)[name]] == [row[name] for row in rows]


def test_a_shard_is_a_plain_aligned_npz_that_its_manifest_describes(tmp_path):
    with ShardWriter(tmp_path, ragged=["größe"]) as writer:
        for n in (3, 1, 3):
            writer.write({"größe": np.ones((n, 2), ">f4"), "image": np.zeros((5, 5), "u1")})
    (shard,) = list_shards(tmp_path)
    with np.load(shard.path) as archive:
        assert archive["größe.offsets"].tolist() == [0, 3, 4, 7]
        assert archive["größe.values"].shape == (7, 2)
    members, _ = read_directory(MemoryContent((tmp_path / shard.name).read_bytes()))
    assert [member.offset % 64 for member in members] == [0, 0, 0]
    assert shard.info.schema["größe"] == FieldType("ragged", np.dtype("f4"), (2,))
    assert shard.info.checksum == checksum(shard.path)
    assert np.array(shard.info.lengths["größe"]).tolist() == [[[1, 3], [1, 2]]]


def test_a_newer_shard_format_is_refused(tmp_path):
    write_npz(tmp_path / "a.npz", {"x": as_column([1])})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.comment = b"shardloader shard 2"
    with pytest.raises(DataError, match=r"version '2'.*upgrade"):
        describe(str(tmp_path / "a.npz"), ReadOptions())


def test_arrays_are_cut_into_shards_and_copied_when_given(tmp_path, rows_of):
    buffer = np.arange(10).reshape(5, 2)
    with ShardWriter(tmp_path, ragged="r", shard_rows=3) as writer:
        writer.write_batch({"x": buffer, "r": buffer})
        buffer[:] = -1
    last = [[6, 7], [8, 9]]
    assert [s.info.rows for s in list_shards(tmp_path)] == [3, 2]
    assert rows_of(tmp_path / "shard-00001.npz") == {"x": last, "r": last}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"n": 1, "x": np.zeros(3)}, r"row 1: field 'x' has shape \(3,\).*ragged=\['x'\]"),
        ({"n": 1, "x": [0.0, 0.0]}, r"row 1: field 'x' is ragged.*ragged=\['x'\]"),
        ({"n": 1}, "row 1 has the fields 'n', and earlier rows have 'n', 'x'"),
        ({"n": None, "x": np.zeros(2)}, "row 1: field 'n' is None"),
        ({"n": "1", "x": np.zeros(2)}, "is text, and earlier rows are dense"),
        ({"n": 1, "x": [[1], [2, 3]]}, "regular arrays"),
        ({"n": 0.5, "x": np.zeros(2)}, r"holds 0\.5.*wider dtype"),
    ],
)
def test_a_bad_row_is_refused_and_the_writer_goes_on(tmp_path, rows_of, row, message):
    with ShardWriter(tmp_path, shard_rows=1) as writer:
        writer.write({"n": 1, "x": np.zeros(2)})
        with pytest.raises(DataError, match=message):
            writer.write(row)
        writer.write({"x": np.ones(2), "n": 2})
    assert [rows_of(s.path)["n"] for s in list_shards(tmp_path)] == [[1], [2]]


def test_dtypes_follow_the_values_until_the_first_shard_is_written(tmp_path, read_all):
    with ShardWriter(tmp_path, ragged=["ids"]) as writer:
        writer.write({"score": 1, "ids": [], "small": np.int8(1)})
        writer.write({"score": 0.5, "ids": np.array([7], "u2"), "small": 2})
    columns = read_all(tmp_path / "shard-00000.npz")
    assert columns["score"].array.tolist() == [1.0, 0.5]
    assert (columns["ids"].type.dtype, columns["small"].type.dtype) == ("u2", "i1")


def test_a_folder_cannot_be_loaded_until_its_writer_closes_cleanly(tmp_path):
    with pytest.raises(KeyError), ShardWriter(tmp_path, shard_rows=1) as writer:
        writer.write({"x": 1})
        raise KeyError
    for source in (tmp_path, tmp_path / "*.npz"):
        with pytest.raises(DataError, match="interrupted"):
            list_shards(source)
    with pytest.raises(ConfigError, match="interrupted"):
        ShardWriter(tmp_path)
    with pytest.raises(ConfigError, match="closed"):
        writer.write({"x": 1})


def test_nothing_is_overwritten(tmp_path):
    np.save(tmp_path / "old.npy", [1])
    with pytest.raises(ConfigError, match=r"already holds 'old\.npy'"):
        ShardWriter(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["old.npy"]


def test_mistaken_arguments_are_named(tmp_path):
    with pytest.raises(ConfigError, match="shard_rows must be a positive"):
        ShardWriter(tmp_path, shard_rows=0)
    writer = ShardWriter(tmp_path, ragged=["ids"])
    with pytest.raises(ConfigError, match="ragged names 'ids', but the fields are 'id'"):
        writer.write({"id": [1]})
    with pytest.raises(DataError, match="read back as one"):
        writer.write({"ids": [1], "ids.offsets": 1})
    with pytest.raises(DataError, match="'ids' has 2, 'y' has 1"):
        writer.write_batch({"ids": [[1], [2]], "y": [1]})
    with pytest.raises(DataError, match="one item for each row"):
        writer.write_batch({"ids": [[1], [2]], "y": "ab"})


def test_integers_are_never_rounded_to_floats(tmp_path, rows_of):
    with ShardWriter(tmp_path) as writer:
        writer.write({"n": 2**53 + 1, "hashes": [2**63 + 1, 1]})
        with pytest.raises(DataError, match="in earlier rows field 'n' holds 9007199254740993"):
            writer.write({"n": 0.5, "hashes": []})
        for hashes in ([2**63 + 1, -1], [2**53 + 1, float("nan")]):
            with pytest.raises(DataError, match=f"row 1: field 'hashes' holds {hashes[0]}"):
                writer.write({"n": 1, "hashes": hashes})
    assert rows_of(tmp_path / "shard-00000.npz") == {"n": [2**53 + 1], "hashes": [[2**63 + 1, 1]]}


@pytest.mark.parametrize("values", [np.ma.array([1, 2], mask=[0, 1]), pa.array([1, None])])
def test_a_missing_value_is_not_stored_as_a_number(tmp_path, values):
    with ShardWriter(tmp_path) as writer:
        for write in (writer.write, writer.write_batch):
            with pytest.raises(DataError, match="field 'n' has masked or null values"):
                write({"n": values})


@pytest.mark.parametrize("rows", [([1, 2], [], [3]), ([], [1, 2], [3])])
def test_an_empty_array_has_no_say_in_the_dtype(tmp_path, rows):
    with ShardWriter(tmp_path, ragged=["ids"]) as writer:
        for row in rows:
            writer.write({"ids": np.array(row)})
    (shard,) = list_shards(tmp_path)
    assert describe(shard.path, ReadOptions()).schema["ids"].dtype == np.int64


@pytest.mark.parametrize(
    ("earlier", "later", "shard_rows"),
    [
        (np.float32(0), np.float64(1_700_000_001.5), 1),
        (np.datetime64("9999-01-01"), np.datetime64(1, "ns"), 10),
    ],
)
def test_a_dtype_that_would_change_a_value_is_refused(tmp_path, earlier, later, shard_rows):
    with ShardWriter(tmp_path, shard_rows=shard_rows) as writer:
        writer.write({"x": earlier})
        with pytest.raises(DataError, match="row 1"):
            writer.write({"x": later})


@pytest.mark.extras
def test_a_null_of_pandas_is_refused(tmp_path):
    import pandas as pd

    series = pd.Series([None, 2**60 + 1], dtype="Int64")
    with pytest.raises(DataError, match="null values"):
        ShardWriter(tmp_path).write_batch({"x": series})
