"""Delta Lake tables, as the deltalake package writes them."""

import json
import pickle
import shutil
import sys

import pyarrow as pa
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras


@pytest.fixture
def table(tmp_path):
    """A table whose rows 1 and 3 are left, beside the files of earlier versions."""
    import deltalake

    path = tmp_path / "www" / "my table"
    path.parent.mkdir(exist_ok=True)
    rows = pa.table({"x": [0, 1, 2, 3], "k": ["a b", "a b", "c", "d"]})
    deltalake.write_deltalake(path, rows, partition_by=["k"])
    deltalake.DeltaTable(path).create_checkpoint()
    deltalake.DeltaTable(path).delete("x = 0 or x = 2")
    return path


def commit(table, *actions):
    (table / f"_delta_log/{2:020}.json").write_text("\n".join(map(json.dumps, actions)))


def added(table, path, value, **more):
    """The action that adds a copy of the file with row 3."""
    (source,) = table.glob("k=d/*")
    (table / path).parent.mkdir(exist_ok=True)
    shutil.copy(source, table / path)
    sizes = {"size": source.stat().st_size, "modificationTime": 0, "dataChange": True}
    return {"add": {"path": path, "partitionValues": {"k": value}, **sizes, **more}}


def test_only_the_current_rows_are_read(web, table, loaded, tmp_path, caplog):
    rows = {"x": [1, 3], "k": ["a b", "d"]}
    assert loaded(table) == loaded(f"{web.url}/my%20table/") == rows
    assert loaded(sl.prepare(table, tmp_path / "out")) == rows
    assert loaded(table / "**/*.parquet") == {"x": [1, 3]}
    assert loaded(sl.prepare(table / "*/*.parquet", tmp_path / "glob")) == {"x": [1, 3]}
    assert loaded(table / "k=a%20b") == loaded(table / "k=a%20b/*") == {"x": [1]}
    assert not caplog.messages
    shutil.rmtree(table / "k=d")
    with pytest.raises(sl.DataError, match="k=d/.*the file is missing"):
        loaded(table)


def test_partition_values_come_from_the_log(table, loaded):
    commit(table, added(table, "zz/0.parquet", "e"), added(table, "k=/0.parquet", ""))
    with pytest.raises(sl.DataError, match="'k' is null"):
        loaded(table)
    loader = sl.load(table, 9, fields={"k": sl.Field(fill="none")}, workers=0)
    with pickle.loads(pickle.dumps(loader)) as copy:
        assert [batch["k"] for batch in copy] == [["none", "a b", "d", "e"]]


def test_a_column_that_the_table_gained_is_null_in_older_files(table, loaded):
    import deltalake

    more = pa.table({"x": [4], "k": ["e"], "score": [0.5], "note": ["new"]})
    deltalake.write_deltalake(table, more, mode="append", schema_mode="merge")
    with pytest.raises(sl.DataError, match="'score' is null.*fill="):
        loaded(table)
    fields = {"score": sl.Field(fill=-1), "note": sl.Field(fill="")}
    assert loaded(table, fields=fields) == {"score": [-1, -1, 0.5], "note": ["", "", "new"]}
    assert loaded(table, fields=["x"]) == {"x": [1, 3, 4]}


def protocol(feature):
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}


def test_deletion_vectors_are_refused_while_they_delete_rows(table, loaded):
    commit(table, protocol("deletionVectors"))
    assert loaded(table)["x"] == [1, 3]
    vector = {"storageType": "u", "pathOrInlineDv": "a" * 20, "sizeInBytes": 9, "cardinality": 1}
    action = added(table, "k=e/0.parquet", "e", deletionVector=vector | {"offset": 1})
    commit(table, protocol("deletionVectors"), action)
    with pytest.raises(sl.DataError, match="Delta table .*deletion vectors"):
        loaded(table)


def test_a_table_that_its_files_do_not_tell_is_refused(table, loaded):
    for action, cause in [
        (protocol("somethingNew"), "somethingNew"),
        (added(table, "../0.parquet", "e"), "outside its folder"),
    ]:
        commit(table, action)
        with pytest.raises(sl.DataError, match=f"Delta table .*{cause}"):
            loaded(table)


def test_without_the_package_the_error_says_what_to_install(table, loaded, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(sl.ConfigError, match='pip install "deltalake'):
        loaded(table)
