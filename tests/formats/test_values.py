"""Fields have their right values and types, whichever shards are looked at first."""

import datetime
import errno
import json
import os
import pickle
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl
from shardloader.columns.column import ObjectColumn
from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.formats.arrow.columns import arrow_errors
from shardloader.formats.storage.content import errors_with_path
from shardloader.formats.write.parquet import write_parquet
from shardloader.prep.manifests import index

SUFFIXES = pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows"])
MANY = 70  # more shards than are described at once


@pytest.mark.parametrize("first", [np.float16(1), np.int8(1)])
@pytest.mark.parametrize("kind", ["files", "pickles allowed", "tokens", "paired", "remote"])
def test_a_cast_does_not_go_through_the_first_shards_dtype(web, loaded, first, kind):
    count = 3 if kind == "remote" else MANY
    for number in range(count):
        np.save(web.root / f"{number}.npy", [np.float32(1000.123) if number else first])
    sources = {"tokens": sl.Tokens(web.root, 1), "paired": {"data": web.root}, "remote": web.url}
    fields = {"x": sl.Field("tokens" if kind == "tokens" else "data", dtype="float32")}
    rows = loaded(sources.get(kind, web.root), fields=fields, allow_pickle="pickles" in kind)
    assert np.ravel(rows["x"]).tolist() == [1] + [float(np.float32(1000.123))] * (count - 1)


@SUFFIXES
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("stored", [pa.null(), pa.float64(), pa.int32(), pa.string()])
def test_a_field_of_nulls_takes_the_others_type(tmp_path, write, loaded, suffix, place, stored):
    full = {"n": [7], "t": ["a"], "ids": [[1, 2]], "words": [["a"]], "s": [{"n": 1.5}]}
    nulls = pa.nulls(1, stored)
    write(f"{1 - place}.{suffix}", **full)
    write(
        f"{place}.{suffix}",
        **dict.fromkeys(full, nulls) | {"s": pa.table({"n": nulls}).to_struct_array()},
    )
    fills = {"n": -1, "t": "?", "ids": [], "words": None, "s.n": 0.5}
    fields = {name: sl.Field(fill=fill) for name, fill in fills.items()}
    full["s.n"] = [1.5]
    expected = {name: [fills[name], *full[name]][:: 1 - 2 * place] for name in fills}
    assert loaded(tmp_path, fields=fields) == expected
    index(str(tmp_path))
    assert loaded(tmp_path, fields=fields) == expected
    with pytest.raises(DataError, match=f"{place}.{suffix}: field 'n' has a null in row 0"):
        loaded(tmp_path, fields=["n"])


@pytest.mark.parametrize("empty", ["null items", "float items", "npz", "pickle"])
@pytest.mark.parametrize("place", [0, MANY - 1])
def test_a_field_of_empty_lists_takes_the_others_type(tmp_path, write, empty, place):
    for number in set(range(MANY)) - {place}:
        np.savez(tmp_path / f"{number}", **{"ids.values": np.int16([5]), "ids.offsets": [0, 1]})
    if empty == "npz":
        np.savez(tmp_path / f"{place}", **{"ids.values": [], "ids.offsets": [0, 0]})
    elif empty == "pickle":
        np.savez(tmp_path / f"{place}", ids=np.fromiter([[]], object))
    else:
        items = pa.null() if empty == "null items" else pa.float64()
        write(f"{place}.parquet", ids=pa.array([[]], pa.list_(items)))
    with sl.load(tmp_path, sl.Budget(100), workers=0, allow_pickle=True, index=True) as loader:
        (batch,) = loader
    assert (batch["ids"].dtype, batch["ids"].sum()) == (np.int16, 5 * (MANY - 1))
    assert batch["_index"][batch["ids_length"] == 0].tolist() == [place]


def test_paired_files_may_have_a_shard_of_nulls(tmp_path, write, loaded):
    for number, label in enumerate([None, 3]):
        write(f"x{number}.parquet", image=[number])
        write(f"y{number}.parquet", label=[label])
    source = {"x": tmp_path / "x*", "y": tmp_path / "y*"}
    assert loaded(source, fields={"x": "x", "y": sl.Field(fill=-1)}) == {"x": [0, 1], "y": [-1, 3]}


def test_a_damaged_first_shard_is_skipped_though_a_cast_needs_its_values(tmp_path, write, loaded):
    first, _ = (write(f"{number}.parquet", x=[Decimal(number)] * 99) for number in range(2))
    first.write_bytes(b"PAR1" + bytes(20) + first.read_bytes()[24:])
    rows = loaded(tmp_path, fields={"x": sl.Field(dtype="float32")}, on_error="skip")
    assert rows == {"x": [1.0] * 99}


def test_a_mismatch_names_a_shard_that_has_values(tmp_path, write):
    for number, value in enumerate([None, 1, "a"]):
        write(f"{number}.parquet", x=[value])
    with pytest.raises(
        DataError, match=r"2\.parquet: field 'x' is text, but int64 in .*1\.parquet"
    ):
        sl.load(tmp_path, 1)


@pytest.mark.parametrize("without", [None, 0, MANY - 1])
def test_pandas_index_is_a_field_only_if_every_shard_has_it(tmp_path, loaded, without):
    for number in range(MANY):
        kept = {} if number == without else {"__index_level_0__": [9]}
        np.savez(tmp_path / f"{number}", x=[number], **kept)
    kept = {"__index_level_0__": [9] * MANY} if without is None else {}
    assert loaded(tmp_path) == {"x": list(range(MANY)), **kept}


@pytest.mark.parametrize("name", ["when", "all", "span.end"])
def test_int96_times_beyond_nanoseconds_are_refused_or_right(tmp_path, loaded, name):
    days = [datetime.datetime(2020, 1, 2, 3, 4, 5, 6), datetime.datetime(9999, 12, 31)]
    columns = {"when": days, "all": [[d] for d in days], "span": [{"end": d, "n": 1} for d in days]}
    for path, rows in (("far.parquet", 2), ("near.parquet", 1)):
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        pq.write_table(pa.table(columns)[:rows], tmp_path / path, **options)
    with pytest.raises(DataError, match=rf"field '{name}' has a time in row 1 .*datetime64\[us\]"):
        loaded(tmp_path / "far.parquet", fields=[name])
    with pytest.raises(DataError, match=rf"far\.parquet: field '{name}.*cannot hold"):
        sl.prepare(tmp_path / "far.parquet", tmp_path / ".out", fields=[name], progress=False)
    fields = {name: sl.Field(dtype="datetime64[us]"), "n": "span.n"}
    assert np.ravel(loaded(tmp_path, fields=fields)[name]).tolist() == [*days, days[0]]
    near = loaded(tmp_path / "near.parquet", fields=[name])[name]
    assert np.ravel(near).tolist() == [1577934245000006000]


def test_a_time_does_not_overflow_when_it_is_cast_to_a_finer_unit(tmp_path, write, loaded):
    days = np.array(["2020-01-01", "9999-01-01"], "M8[us]")
    np.savez(tmp_path / "a.npz", when=days)
    for path in (write("a.parquet", when=days), tmp_path / "a.npz"):
        with pytest.raises(
            DataError, match=r"field 'when' (holds 9999|cannot be cast).*datetime64\[ns\]"
        ):
            loaded(path, fields={"when": sl.Field(dtype="datetime64[ns]")})


@pytest.mark.parametrize("shape", [json.dumps([2, 3]).encode(), pickle.dumps((2, 3))])
def test_rays_tensors_have_their_shape(tmp_path, loaded, shape):
    tensors = np.arange(12).reshape(2, 2, 3)
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor", "ARROW:extension:metadata": shape}
    schema = pa.schema([pa.field("x", pa.list_(pa.int64()), metadata=metadata)])
    pq.write_table(pa.table({"x": list(tensors.reshape(2, 6))}, schema), tmp_path / "a.parquet")
    assert loaded(tmp_path) == {"x": tensors.tolist()}


@SUFFIXES
def test_an_image_may_have_only_its_bytes_or_only_its_path(write, loaded, suffix):
    images = [{"bytes": b"png", "path": None}, {"bytes": None, "path": "b.png"}]
    path = write(f"a.{suffix}", image=images)
    assert loaded(path) == {"image.bytes": [b"png", b""], "image.path": ["", "b.png"]}
    assert loaded(path, fields={"image.path": sl.Field(fill="?")}) == {"image.path": ["?", "b.png"]}
    with pytest.raises(DataError, match="'image.bytes' has a null in row 1"):
        loaded(path, fields=["image.bytes"])
    pair = [write(f"c.{suffix}", image=images[:1]), write(f"d.{suffix}", image=images[1:])]
    assert loaded(pair) == loaded(path)
    with pytest.raises(DataError, match="'image.bytes' has a null in row 2"):
        loaded(write(f"b.{suffix}", image=[*images, None]))


@SUFFIXES
def test_lists_of_equally_long_lists_are_ragged_once_cast(tmp_path, write, loaded, suffix):
    rows = [[], [], [[1, 2, 3]], [[4, 5, 6], [7, 8, 9]]]
    write(f"0.{suffix}", frames=rows[:1])
    write(f"1.{suffix}", frames=rows[1:])
    fields = {"frames": sl.Field(dtype="float32")}
    for _ in ("from headers", "from the manifest"):
        with sl.load(tmp_path, sl.Buckets(4, 1), fields=fields, workers=0) as loader:
            (batch,) = loader
        assert (batch["frames"].dtype, batch["frames"].shape) == (np.float32, (4, 2, 3))
        assert loaded(tmp_path, fields=fields) == loaded(tmp_path) == {"frames": rows}
        index(str(tmp_path))
    write(f"2.{suffix}", frames=[[[1, 2, 3]], [[1, 2, 3], [4, 5]]])
    with pytest.raises(DataError, match=f"2.{suffix}: .* 2 items where 3 are expected in row 1"):
        loaded(tmp_path, fields=fields)


@SUFFIXES
def test_decimals_are_cast_to_the_nearest_float_or_an_exact_integer(
    tmp_path, write, loaded, suffix
):
    texts = ["0.1", "1234567.891", "-20.07", "0.000000000000000003"]
    prices, large = list(map(Decimal, texts)), [Decimal(2**62 + n) for n in range(4)]
    write(f"1.{suffix}", price=prices, all=[prices] * 4, id=large, words=[["a"]] * 4)
    fields = {
        "price": sl.Field(dtype="f8"),
        "all": sl.Field(dtype="f8"),
        "id": sl.Field(dtype="i8"),
    }
    floats = list(map(float, texts))
    assert loaded(tmp_path, fields=fields) == {"price": floats, "all": [floats] * 4, "id": large}
    with pytest.raises(DataError, match="field 'price' cannot be cast to int64"):
        loaded(tmp_path, fields={"price": sl.Field(dtype="int64")})
    with pytest.raises(ConfigError, match="field 'words' is object, and cannot be cast"):
        loaded(tmp_path, fields={"words": sl.Field(dtype="int64")})
    write(f"0.{suffix}", price=[7])
    assert loaded(tmp_path, fields={"price": fields["price"]}) == {"price": [7, *floats]}


@pytest.mark.parametrize(
    ("stored", "dtype", "fill"),
    [("uint8", "int64", -100), ("int32", "float32", np.nan), ("float32", "float64", 0.1)],
)
def test_a_fill_need_only_fit_the_cast_dtype(write, loaded, stored, dtype, fill):
    numbers = pa.array([3, None], stored)
    path = write("a.parquet", n=numbers, ids=pa.ListArray.from_arrays([0, 0, 2], numbers))
    rows = loaded(path, fields=dict.fromkeys(["n", "ids"], sl.Field(dtype=dtype, fill=fill)))
    np.testing.assert_equal(rows, {"n": [3, fill], "ids": [[], [3, fill]]})


@pytest.mark.parametrize("form", ["plain parquet", "parquet", "arrow", "in lists", "in maps"])
def test_dictionary_encoded_strings_count_against_the_budget(tmp_path, write, loaded, form):
    word = "x" * 10_000
    text = pa.DictionaryArray.from_arrays(np.zeros(400, np.int32), [word])
    if form == "in lists":
        text = pa.ListArray.from_arrays(np.arange(401), text)
    elif form == "in maps":
        text = pa.MapArray.from_arrays(np.arange(401), np.arange(400), text)
    path = write("a.arrow" if form == "arrow" else "a.parquet", text=text)
    if form != "parquet" and path.suffix == ".parquet":
        pq.write_table(pa.table({"text": text}), path, store_schema=False)
    with pytest.raises(RefusedError, match="strings of .* 4,000,000 bytes.*budget is 2,000,000"):
        loaded(path, memory_budget=2_000_000, on_error="skip")
    assert loaded(path, memory_budget=64_000_000) == {"text": text.to_pylist()}


def nested(depth):
    return [nested(depth - 1)] if depth else 1


def test_nesting_has_a_limit_in_reading_and_in_writing(tmp_path, write, loaded):
    write_parquet(tmp_path / "a.parquet", {"tree": ObjectColumn([nested(49)])})
    assert loaded(tmp_path) == {"tree": [nested(49)]}
    with pytest.raises(DataError, match="'tree' nests .* 50 levels deep, and the limit is 49"):
        write_parquet(tmp_path / "b.parquet", {"tree": ObjectColumn([nested(50)])})
    deep = write("c.parquet", tree=[nested(50)])
    if int(pa.__version__.partition(".")[0]) < 26:  # these have no such limit
        assert loaded(deep) == {"tree": [nested(50)]}
    else:
        with pytest.raises(DataError, match=r"c\.parquet: .* too deeply \(the limit is 49 levels"):
            loaded(deep)
    with sl.ShardWriter(tmp_path / "shards") as writer:
        for depth in (33, 100, 900):
            with pytest.raises(DataError, match="'tree' is nested too deeply.* 32 dimensions"):
                writer.write({"tree": nested(depth)})
        writer.write({"tree": nested(2)})
    assert loaded(tmp_path / "shards") == {"tree": [nested(2)]}


SHORTAGE = """
import resource, sys
import shardloader as sl
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.errors import RefusedError
import pyarrow.parquet, pyarrow.compute, psutil

path, what = sys.argv[1:]
options = ReadOptions(max_bytes=1 << 40)
describe(path, options)
if what == "descriptors":
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
else:
    room = psutil.Process().memory_info().vms + (16 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
try:
    read(path, 0, 64, options)
except RefusedError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("name", "what"), [("a.npy", "descriptors"), ("a.npy", "memory"), ("a.npz", "memory")]
)
def test_running_out_of_something_is_no_damage_to_the_shard(tmp_path, run_script, name, what):
    path = tmp_path / name
    if name == "a.npy":
        np.lib.format.open_memmap(path, "w+", np.uint8, (64, 1 << 20))
    else:
        np.savez_compressed(path, data=np.zeros((64, 1 << 20), np.uint8))
    printed = run_script(SHORTAGE, path, what)
    assert printed.startswith(f"{path}: reading it ran out of") and what in printed
    assert re.search(
        "ulimit -n" if what == "descriptors" else r"64\.0 MiB|67,108,... bytes", printed
    )


@pytest.mark.parametrize(
    ("error", "what"),
    [
        (pa.ArrowMemoryError("malloc of size 640 failed"), r"memory \(malloc of size 640"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "disk space"),
    ],
)
def test_a_shortage_inside_pyarrow_is_not_called_damage(error, what):
    refused = pytest.raises(RefusedError, match=f"a.parquet: reading it ran out of {what}")
    with refused, errors_with_path("a.parquet"), arrow_errors("the data"):
        raise error


@pytest.mark.extras
def test_bfloat16_survives_np_save_and_the_writer(tmp_path):
    import ml_dtypes
    import torch

    values = np.array([[0.5, -3], [2.0**100, 1]], ml_dtypes.bfloat16)
    np.savez(tmp_path / "saved.npz", x=values, raw=values.view("V2"))
    with sl.ShardWriter(tmp_path / "written", ragged=["ids"]) as writer:
        writer.write({"x": values[0], "ids": values[0]})
        tensor = torch.tensor([[2.0**100, 1]], dtype=torch.bfloat16)
        writer.write_batch({"x": tensor, "ids": tensor[:, :1]})
    for workers in (0, (1, 1)):
        with sl.load(tmp_path / "written", 2, workers=workers) as loader:
            (written,) = loader
        assert written["x"].dtype == written["ids"].dtype == values.dtype
        assert written["x"].tolist() == values.tolist()
        assert written["ids"].tolist() == [[0.5, -3], [2.0**100, 0]]
    fields = {"x": "x", "wide": sl.Field("x", dtype="float32"), "raw": "raw"}
    with sl.load(tmp_path / "saved.npz", 2, fields=fields, workers=0) as loader:
        (saved,) = loader
    assert [saved[name].dtype for name in fields] == [values.dtype, "float32", "V2"]
    assert saved["x"].tolist() == saved["wide"].tolist() == values.tolist()


@pytest.mark.extras
@pytest.mark.parametrize("workers", [0, (0, 1)])
def test_bfloat16_from_casts_and_transforms_reaches_torch(write, workers):
    import torch

    path = write("a.parquet", x=[[0.1, 1e30], [3.0]], n=[257, 2])
    expected = torch.tensor([[0.1, 1e30], [3, 0]]).bfloat16()
    for settings in (
        {"fields": {"x": sl.Field(dtype="bfloat16")}},
        {"transform": lambda row: {"x": torch.from_numpy(row["x"]).bfloat16()}},
        {"batch_transform": lambda batch: {"x": torch.from_numpy(batch["x"]).bfloat16()}},
    ):
        with sl.load(path, 2, output="torch", workers=workers, **settings) as loader:
            (batch,) = loader
        assert batch["x"].dtype == torch.bfloat16 and torch.equal(batch["x"], expected)
    with pytest.raises(DataError, match="holds 257, which bfloat16 cannot hold"):
        list(sl.load(path, 2, fields={"n": sl.Field(dtype=torch.bfloat16)}, workers=0))
    padded = sl.batchify.Pad(val=0)([expected[0], expected[1, :1]])
    assert (padded.dtype.name, padded.tolist()) == ("bfloat16", expected.tolist())
