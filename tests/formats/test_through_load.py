"""Every format, local and remote, as `sl.load` delivers it."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.errors import DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe

ROWS = 3000
LENGTHS = np.arange(ROWS) % 50
OFFSETS = np.cumsum([0, *LENGTHS])
VALUES = np.arange(OFFSETS[-1])
TABLE = pa.table({"ids": pa.LargeListArray.from_arrays(OFFSETS, VALUES), "y": np.arange(ROWS)})
MEMBERS = {"ids.values": VALUES, "ids.offsets": OFFSETS, "y": np.arange(ROWS)}


def save_arrow(path, codec=None):
    options = pa.ipc.IpcWriteOptions(compression=codec)
    with pa.ipc.new_stream(str(path), TABLE.schema, options=options) as writer:
        writer.write_table(TABLE, max_chunksize=1000)


SAVERS = {
    "stored.npz": lambda path: np.savez(path, **MEMBERS),
    "deflated.npz": lambda path: np.savez_compressed(path, **MEMBERS),
    "groups.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=700),
    "mapped.arrow": save_arrow,
    "zstd.arrow": lambda path: save_arrow(path, "zstd"),
}


def delivered(source, **settings):
    """The `y` of each row in the order of delivery, once its `ids` are checked."""
    order = []
    with sl.load(source, sl.Buckets(64), shuffle=True, **settings) as loader:
        for batch in loader:
            for ids, length, y in zip(batch["ids"], batch["ids_length"], batch["y"], strict=True):
                assert ids[:length].tolist() == list(range(OFFSETS[y], OFFSETS[y + 1]))
            order += batch["y"].tolist()
    return order


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("window", [None, 450])
def test_each_format_gives_every_row_once(tmp_path, name, window):
    SAVERS[name](tmp_path / name)
    assert sorted(delivered(tmp_path, workers=0, window=window)) == list(range(ROWS))


def test_mixed_formats_give_one_stream_from_a_folder_or_a_failing_server(web, monkeypatch):
    for name, save in SAVERS.items():
        save(web.root / name)
    local = delivered(web.root, workers=0)
    assert sorted(local) == sorted(list(range(ROWS)) * len(SAVERS))
    assert delivered(web.root, workers=(1, 1)) == local
    monkeypatch.setenv("SHARDLOADER_CACHE_BYTES", "1M")
    web.faults = ["drop", None, "drop"]
    assert delivered(web.url, workers=(2, 1)) == local


def test_a_damaged_shard_is_named_or_skipped(tmp_path):
    with sl.ShardWriter(tmp_path, shard_rows=1000) as writer:
        writer.write_batch({"ids": TABLE["ids"].to_pylist(), "y": np.arange(ROWS)})
    shard = tmp_path / "shard-00001.npz"
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"shard-00001\.npz: .*cut short"):
        delivered(tmp_path, workers=0)
    rest = delivered(tmp_path, workers=0, on_error="skip")
    assert sorted(rest) == [*range(1000), *range(2000, 3000)]


ROWS_DIFFER = "differ in their number of rows.*fields="
NO_ROWS = "no array with rows.*reshape"
NULL = "has a null in row.*fill="
# Every public file that does not load as it is, and what its error must say.
REFUSED = {
    "gluonnlp__cooccurrences.npz": ROWS_DIFFER,
    "npyio__data_float32_scalar_forder.npy": NO_ROWS,
    "npyio__data_float64_forder.npz": ROWS_DIFFER,
    "npyio__ragged-array-mixed.npy": "allow_pickle=True",
    "npyio__ragged-array.npy": "allow_pickle=True",
    "npyz__compressed.npz": ROWS_DIFFER,
    "npyz__pickle.npy": "allow_pickle=True",
    "npyz__sparse_csr.npz": ROWS_DIFFER,
    "numsharp__empty.npy": "there is no row",
    "numsharp__scalar.npy": NO_ROWS,
    "sketchrnn__omniglot.npz": ROWS_DIFFER,
    "xtensor-io__compressed64.npz": ROWS_DIFFER,
    "delta_byte_array.parquet": NULL,
    "float16_nonzeros_and_nans.parquet": NULL,
    "int32_with_null_pages.parquet": NULL,
    "int96_from_spark.parquet": r"row 2 that datetime64\[ns\] cannot hold",
    "list_columns.parquet": NULL,
    "nullable.impala.parquet": NULL,
    "nulls.snappy.parquet": NULL,
}


def row_by_row(path, **settings):
    """Batches of one row have no padding."""
    with sl.load(path, 1, workers=0, **settings) as loader:
        batches = list(loader)
    names = [
        name
        for name in batches[0]
        if name.removesuffix("_length") not in batches[0].keys() - {name}
    ]
    return {name: [batch[name][0] for batch in batches] for name in names}


def assert_rows(ours, theirs, where):
    assert len(ours) == len(theirs), where
    for row, expected in zip(ours, theirs, strict=True):
        np.testing.assert_equal(row, expected, err_msg=where)


def test_the_refusals_of_public_files_are_these(public_data):
    refused = {}
    for path in [*public_data.glob("npy/*"), *public_data.glob("parquet/*")]:
        try:
            with sl.load(path, 1000, workers=0) as loader:
                list(loader)
        except DataError as error:
            refused[path.name] = str(error)
    assert refused.keys() == REFUSED.keys()
    for name, message in refused.items():
        assert re.search(f"{name}: .*{REFUSED[name]}", message)


@pytest.mark.filterwarnings("ignore:.*(Python 2|align)")
def test_public_numpy_files_have_numpys_values(public_data):
    for path in sorted(public_data.glob("npy/*")):
        saved = np.load(path, allow_pickle=True, encoding="latin1", max_header_size=10**6)
        if path.suffix == ".npz":
            with saved:
                arrays = dict(saved)
        else:
            arrays = {name: saved[name] for name in saved.dtype.names or ()} or {"data": saved}
        arrays = {name: array for name, array in arrays.items() if array.ndim and len(array)}
        if path.name in REFUSED:  # Do as the error says.
            fields = {n: row_by_row(path, fields=[n], allow_pickle=True)[n] for n in arrays}
        else:
            fields = row_by_row(path)
        assert list(fields) == list(arrays)
        for name, array in arrays.items():
            nested = array.dtype == object and array.ndim > 1
            assert_rows(fields[name], array.tolist() if nested else array, f"{path.name}: {name}")


def with_fill(value, fill, kind):
    if kind == "ragged":
        return [fill if item is None else item for item in value or []]
    return fill if value is None else value


def test_public_parquet_files_have_pyarrows_values(public_data):
    fills = {"text": "?", "binary": b"?", "dense": 0, "ragged": 0, "object": None}
    for path in sorted(public_data.glob("parquet/*")):
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        while any(pa.types.is_struct(type_) for type_ in table.schema.types):
            table = table.flatten()
        schema = describe(str(path), ReadOptions()).schema
        times = {name for name in schema if pa.types.is_timestamp(table[name].type)}
        fields = {
            name: sl.Field(fill=fills[type_.kind], dtype="M8[us]" if name in times else None)
            for name, type_ in schema.items()
        }
        ours = row_by_row(path, fields=fields if path.name in REFUSED else None)
        assert list(ours) == table.column_names
        for name, type_ in schema.items():
            rows, theirs = ours[name], table[name]
            if name in times:
                rows, theirs = np.array(rows, "M8[us]").view(np.int64), theirs.cast(pa.int64())
            fill = fills[type_.kind] if path.name in REFUSED else None
            expected = [with_fill(value, fill, type_.kind) for value in theirs.to_pylist()]
            assert_rows(rows, expected, f"{path.name}: {name}")
