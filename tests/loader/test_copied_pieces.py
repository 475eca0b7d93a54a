"""Shuffled sources that are copied as they are read, and are too large to be copied whole."""

from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

import shardloader as sl
from shardloader.errors import DataError
from shardloader.formats import shards

ROWS, SHARDS, WINDOW = 1200, 3, 300
SIDE_BY_SIDE = {"x": sl.Field(["a", "b"], dtype="float64"), "text": "text"}


def arrays(rows):
    return {"a": rows, "b": (rows / 2).astype(">f4"), "text": rows.astype(str)}


def table(rows):
    words = pa.array(rows.astype(str))
    ids = [[row] * (row % 3) for row in rows.tolist()]
    return pa.table({"a": rows, "b": rows / 2, "text": words, "ids": ids})


def write_npz(path, rows):
    np.savez(path, **arrays(rows))


def write_shard(path, rows):
    with sl.ShardWriter(path, ragged=["ids"]) as writer:
        writer.write_batch(table(rows).to_pydict())


def write_stream(path, rows, data=None):
    data = data or table(rows)
    with pa.ipc.new_stream(f"{path}.arrow", data.schema) as writer:
        writer.write_table(data, 100)


def write_dictionaries(path, rows):
    data = table(rows)
    write_stream(path, rows, data.set_column(2, "text", data["text"].dictionary_encode()))


def stored(folder, write):
    for number, rows in enumerate(np.split(np.arange(ROWS), SHARDS)):
        write(folder / f"s{number}", rows)
    return sorted(folder.iterdir())


def load(source, fields=SIDE_BY_SIDE, **options):
    settings = {"shuffle": True, "index": True, "window": WINDOW, "workers": 0}
    return sl.load(source, 50, fields=fields, memory_budget=20_000, **settings | options)


def checked_rows(loader):
    rows = []
    for batch in loader:
        index = batch["_index"]
        assert np.array_equal(batch["x"], np.column_stack([index, index / 2]))
        assert list(batch["text"]) == list(map(str, index))
        if "ids" in batch:
            assert np.array_equal(batch["ids"].sum(axis=1), index * (index % 3))
        rows += index.tolist()
    return rows


@pytest.mark.parametrize("write", [write_npz, write_shard, write_stream, write_dictionaries])
def test_a_window_opens_each_shard_once(tmp_path, monkeypatch, write):
    fields = SIDE_BY_SIDE | ({} if write is write_npz else {"ids": "ids"})
    loader = load(stored(tmp_path, write), fields)
    len(loader)
    monkeypatch.setattr(shards, "open_reader", opened := Mock(wraps=shards.open_reader))
    assert sorted(checked_rows(loader)) == list(range(ROWS))
    assert SHARDS <= opened.call_count <= SHARDS * ROWS // WINDOW + 1


@pytest.mark.parametrize("make", [arrays, table])
def test_data_in_memory_comes_as_it_does_with_any_budget(make):
    data = make(np.arange(ROWS))
    whole = sl.load(data, 50, fields=SIDE_BY_SIDE, shuffle=True, index=True, window=WINDOW)
    assert checked_rows(load(data)) == checked_rows(whole)


def test_a_trace_names_the_file_and_row(tmp_path):
    loader = load(stored(tmp_path, write_npz), steps=sl.Steps(2, total=3))
    found = loader.trace(1)
    assert found["_index"].tolist() == checked_rows(loader)[100:200]
    assert np.array_equal(found["row"], found["_index"] % (ROWS // SHARDS))
    assert [int(file[-5]) for file in found["file"]] == list(found["_index"] * SHARDS // ROWS)


def test_a_null_is_named_by_its_row_and_may_be_selected_away(tmp_path):
    def write(path, rows):
        write_stream(path, rows, table(rows).set_column(0, "a", pa.array(rows, mask=rows == 634)))

    files, others = stored(tmp_path, write), np.delete(np.arange(ROWS), 634)
    with pytest.raises(DataError, match=r"s1\.arrow: field 'a' has a null in row 234"):
        list(load(files))
    assert sorted(checked_rows(load(sl.Select(files, others)))) == others.tolist()
