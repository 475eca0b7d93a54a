import datetime
import decimal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardloader.columns.column import DenseColumn, RaggedColumn, as_column, chain
from shardloader.errors import ConfigError, DataError
from shardloader.formats.arrow.columns import columns_from_arrow
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.formats.storage.listing import list_shards
from shardloader.formats.write.npz import write_npz
from shardloader.formats.write.parquet import write_parquet
from shardloader.memory.mapping import file_origin

FORMS = ["parquet", "file", "stream", "file-zstd", "stream-lz4"]


def save(path, table, form, rows=2):
    kind, _, codec = form.partition("-")
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
        options = pa.ipc.IpcWriteOptions(compression=codec or None)
        with new(str(path), table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=rows)
    return str(path)


@pytest.fixture(params=FORMS)
def saved(request, tmp_path):
    return lambda table, rows=2: save(tmp_path / "shard", pa.table(table), request.param, rows)


def plain(column):
    return [row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in column]


DAY = datetime.datetime(2020, 1, 2)
KINDS = [
    ("uint16", pa.array([1, 2, 3], pa.uint16())),
    ("bool", pa.array([True, False, True])),
    ("datetime64[us]", pa.array([DAY] * 3)),
    ("datetime64[D]", pa.array([DAY.date()] * 3)),
    ("timedelta64[us]", pa.array([DAY - DAY] * 3)),
    ("int32[*]", pa.array([[1], [], [2, 3]], pa.list_(pa.int32()))),
    ("bool[*]", pa.array([[True], [], [False, True]], pa.large_list(pa.bool_()))),
    ("float64[2]", pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float64(), 2))),
    ("int8[*, 2]", pa.array([[[1, 2]], [], [[3, 4]] * 2], pa.list_(pa.list_(pa.int8(), 2)))),
    ("text", pa.array(["é", "", "日本"])),
    ("text", pa.array(["a", "b", ""], pa.large_string())),
    ("text", pa.array(["a", "b", "a"]).dictionary_encode()),
    ("int64", pa.array([7, 8, 7]).dictionary_encode()),
    ("binary", pa.array([b"\xff", b"", b"\0"])),
    ("binary", pa.array([b"ab", b"cd", b"ef"], pa.binary(2))),
    ("object", pa.array([["a"], [], ["b", None]])),
    ("object", pa.array([[[1], [2, 3]], [], [[]]])),
    ("object", pa.array([decimal.Decimal("1.5")] * 3)),
]


def test_every_type_has_pyarrows_values_in_every_range(saved):
    table = pa.table({f"c{i}": array for i, (_, array) in enumerate(KINDS)})
    path = saved(table)
    schema = describe(path, ReadOptions()).schema
    assert [str(type_) for type_ in schema.values()] == [name for name, _ in KINDS]
    for start, stop in [(0, 3), (1, 3), (1, 2), (2, 3), (3, 3)]:
        columns = read(path, start, stop, ReadOptions())
        assert {name: column.type for name, column in columns.items()} == schema
        assert {name: plain(c) for name, c in columns.items()} == table[start:stop].to_pydict()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_tensors_have_their_shape(saved, read_all, axes):
    values = np.arange(72, dtype="f4").reshape(3, 2, 3, 4).transpose(axes)
    order = [axis - 1 for axis in axes[1:]]
    type_ = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=order)
    storage = pa.FixedSizeListArray.from_arrays(np.arange(72, dtype="f4"), 24)
    column = read_all(saved({"t": pa.ExtensionArray.from_storage(type_, storage)}))["t"]
    assert plain(column) == values.tolist()


def test_structs_give_dotted_names_and_other_fields_are_not_read(saved, rows_of):
    rows = [{"a": i, "in": {"ids": [i], "bad": None if i else 1}} for i in range(3)]
    path = saved({"meta": rows, "x.y": [1, 2, 3]})
    chosen = rows_of(path, fields=("x.y", "meta.in.ids"))
    assert chosen == {"x.y": [1, 2, 3], "meta.in.ids": [[0], [1], [2]]}
    with pytest.raises(ConfigError, match=r"no field 'meta'; the fields are 'meta\.a'"):
        rows_of(path, fields=("meta",))


@pytest.mark.parametrize(
    ("array", "fill", "last"),
    [
        (pa.array([1, 2, 3, None]), -1, -1),
        (pa.array([True] * 3 + [None]), False, False),
        (pa.array([DAY] * 3 + [None]), "2020-01-02", DAY),
        (pa.array(["a"] * 3 + [None]), "?", "?"),
        (pa.array(["a"] * 3 + [None]).dictionary_encode(), "?", "?"),
        (pa.array([[1]] * 3 + [None]), 0, []),
        (pa.array([[1]] * 3 + [None]), [], []),
        (pa.array([[1, 2]] * 3 + [[3, None]]), 9, [3, 9]),
        (pa.array([[1, 2]] * 3 + [[None, 3]], pa.list_(pa.int8(), 2)), 9, [9, 3]),
        (pa.array([{"a": 1}] * 3 + [None]), 5, 5),
    ],
)
def test_a_null_is_an_error_with_its_row_unless_it_is_filled(saved, rows_of, array, fill, last):
    path = saved({"x": array})
    (name,) = describe(path, ReadOptions(), lengths=True).schema
    with pytest.raises(DataError, match=rf"shard: field '{name}' has a null in row 3; .*fill="):
        rows_of(path)
    assert rows_of(path, fill={name: fill})[name][-1] == last


def test_a_null_tensor_is_filled_whole():
    table = pa.table({"x": pa.array([None, [1, 2]], pa.list_(pa.int8(), 2))})
    assert plain(columns_from_arrow(table, {"x": 7})["x"]) == [[7, 7], [1, 2]]


@pytest.mark.parametrize(("value", "fill"), [(1, 0.5), (1, "0"), (1, np.nan), ("a", 0)])
def test_a_fill_that_the_field_cannot_hold_is_refused(value, fill):
    with pytest.raises(ConfigError, match="field 'x'"):
        columns_from_arrow(pa.table({"x": [value, None]}), {"x": fill})


@settings(max_examples=40)
@given(
    rows=st.lists(st.none() | st.lists(st.none() | st.booleans(), max_size=9), max_size=20),
    cut=st.integers(0, 20),
)
def test_sliced_and_chunked_lists_keep_their_values(rows, cut):
    array = pa.array(rows, pa.list_(pa.bool_()))
    table = pa.table({"x": pa.chunked_array([array[:cut], array[cut:]])})
    column = columns_from_arrow(table, {"x": True})["x"]
    assert isinstance(column, RaggedColumn)
    assert plain(column) == [[item is not False for item in row or []] for row in rows]


def test_types_are_equal_across_order_nullability_width_and_format(tmp_path):
    strict = pa.schema(
        [pa.field("t", pa.large_string(), False), pa.field("n", pa.large_list(pa.int64()), False)]
    )
    data = {"n": [[1]], "t": ["a"]}
    a = describe(save(tmp_path / "a", pa.table(data), "parquet"), ReadOptions())
    b = describe(save(tmp_path / "b", pa.table(data, strict), "stream"), ReadOptions())
    c = write_npz(tmp_path / "c", {name: as_column(rows) for name, rows in data.items()})
    assert a.schema == b.schema == c.schema


@pytest.mark.parametrize("form", FORMS)
def test_a_block_is_what_must_be_decoded_together(tmp_path, form):
    path = save(tmp_path / "a", pa.table({"ids": [[1], [1], [1, 2]], "y": [0, 1, 2]}), form)
    info = describe(path, ReadOptions(), lengths=True)
    histograms = [[part.tolist() for part in block] for block in info.lengths["ids"]]
    if form in ("file", "stream"):
        assert (info.sliceable, info.blocks, histograms) == (True, (3,), [[[1, 2], [2, 1]]])
    else:
        assert (info.sliceable, info.blocks) == (False, (2, 1))
        assert histograms == [[[1], [2]], [[2], [1]]]
    assert describe(path, ReadOptions(("y",))).data_bytes == info.data_bytes


@pytest.mark.parametrize("form", ["file", "stream"])
def test_uncompressed_arrow_is_mapped(tmp_path, form):
    ids = pa.ListArray.from_arrays(np.arange(0, 90_001, 3000, "i4"), np.arange(90_000))
    path = save(tmp_path / "a", pa.table({"ids": ids}), form, rows=10)
    column = read(path, 12, 28, ReadOptions())["ids"]
    assert [file_origin(part.values)[0].path for part in column.segments] == [path, path]
    assert plain(column) == ids[12:28].to_pylist()


def test_a_stream_may_replace_its_dictionaries(tmp_path):
    chunks = [pa.array(words).dictionary_encode() for words in (["a", "b"], ["c", "c"], ["d"])]
    path = save(tmp_path / "a", pa.table({"w": pa.chunked_array(chunks)}), "stream")
    assert list(read(path, 3, 5, ReadOptions())["w"]) == ["c", "d"]


@pytest.mark.parametrize("form", ["parquet", "file-zstd", "stream-lz4"])
def test_the_budget_bounds_a_block_and_not_the_file(tmp_path, form):
    path = save(tmp_path / "a", pa.table({"x": np.zeros(400_000)}), form, rows=100_000)
    assert len(read(path, 100_000, 200_000, ReadOptions(max_bytes=900_000))["x"]) == 100_000
    for attempt in (describe, lambda path, options: read(path, 0, 1, options)):
        with pytest.raises(DataError, match=r"would take 8\d\d,\d\d\d bytes.* budget is 500,000"):
            attempt(path, ReadOptions(max_bytes=500_000))


def test_a_cut_file_is_an_error_that_names_it(saved, read_all, tmp_path):
    path = saved({"x": np.random.default_rng(0).random(500)}, rows=500)
    data = (tmp_path / "shard").read_bytes()
    for size in (3, 7, 20, len(data) // 2, len(data) - 12):
        (tmp_path / "shard").write_bytes(data[:size])
        with pytest.raises(DataError, match="shard: .*cut short"):
            read_all(path)


def test_names_that_clash_are_refused():
    for names in (["a", "a"], ["a", "a.b"]):
        with pytest.raises(DataError, match=f"both called '{names[1]}'"):
            columns_from_arrow(pa.table([[{"b": 1}], [2]], names=names))


def test_a_table_without_rows_keeps_its_types(saved, read_all):
    columns = read_all(saved({"ids": pa.array([], pa.list_(pa.int8()))}))
    assert (len(columns["ids"]), str(columns["ids"].type)) == (0, "int8[*]")


@pytest.mark.parametrize("write", [write_npz, write_parquet])
def test_written_shards_read_back_and_repeat_their_bytes(tmp_path, rows_of, write):
    columns = {
        "image": DenseColumn(np.arange(12, dtype="u1").reshape(2, 2, 3)),
        "when": DenseColumn(np.array([DAY, DAY], "M8[us]")),
        "frames": RaggedColumn(np.ones((3, 2), "f4"), np.array([0, 3, 3])),
        "text": chain([as_column(["é"]), as_column([""])]),
        "blob": as_column([b"\xff", b""]),
    }
    info = write(tmp_path / "a", columns)
    assert info == write(tmp_path / "b", columns)
    assert info.schema == {name: column.type for name, column in columns.items()}
    assert rows_of(tmp_path / "a") == {name: plain(column) for name, column in columns.items()}
    with pytest.raises(DataError, match="field 'bad'"):
        write(tmp_path / "c", {"bad": as_column([object()])})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_numpy_files_are_read_without_pyarrow_or_fsspec(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    code = (
        "import sys; from shardloader.formats import info, shards;"
        "from shardloader.formats.storage.listing import list_shards;"
        "shards.read(list_shards(sys.argv[1])[0].path, 0, 1, info.ReadOptions());"
        "print({'pyarrow', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b"set()"


SAVE_DATASET = """
import sys, datasets as d
features = d.Features(
    ids=d.Sequence(d.Value("int32")), label=d.ClassLabel(names=["a", "b"]),
    grid=d.Array2D((2, 1), "uint8"), frames=d.Array2D((None, 2), "float32"),
    words=d.Sequence(d.Value("string")),
)
rows = d.Dataset.from_dict({
    "ids": [[1], [2, 3]], "label": [0, 1], "grid": [[[1], [2]], [[3], [4]]],
    "frames": [[[1, 2]], [[3, 4], [5, 6]]], "words": [["x"], []],
}, features)
d.DatasetDict(train=rows, test=rows).save_to_disk(sys.argv[1], num_shards={"train": 2, "test": 1})
d.load_from_disk(sys.argv[1] + "/train").map(lambda row: {"label": 0})

from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe
from shardloader.formats.storage.listing import list_shards
path = list_shards(sys.argv[1] + "/test")[0].path
print(*describe(path, ReadOptions()).schema.values(), sep=";")
"""


@pytest.mark.extras
def test_folders_saved_by_hugging_face_datasets(tmp_path, rows_of, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    folder = tmp_path / "set"
    printed = subprocess.check_output([sys.executable, "-c", SAVE_DATASET, folder], text=True)
    assert list((folder / "train").glob("cache-*.arrow"))
    with pytest.raises(ConfigError, match="the folders 'test', 'train'"):
        list_shards(folder)
    _, last = list_shards(folder / "train")
    types = ";".join(map(str, describe(last.path, ReadOptions()).schema.values()))
    assert types == printed.strip() == "int32[*];int64;uint8[2, 1];float32[*, 2];object"
    assert rows_of(last.path) == {
        "ids": [[2, 3]],
        "label": [1],
        "grid": [[[3], [4]]],
        "frames": [[[3, 4], [5, 6]]],
        "words": [[]],
    }


def test_no_damage_to_a_parquet_footer_ends_the_process(tmp_path):
    # A column that becomes required no longer matches its statistics, and pyarrow would abort.
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": [1, 2], "ids": [[1], [2, 3]]}), path, store_schema=False)
    whole = path.read_bytes()
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    refused = 0
    for at in range(footer, footer + 120):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        for attempt in (describe, lambda path, options: read(path, 0, 2, options)):
            try:
                attempt(str(path), ReadOptions())
            except DataError as error:
                refused += str(error).startswith(f"{path}: ")
    assert refused > 50


def test_parquet_pages_are_checked_against_their_checksums(tmp_path, read_all):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"t": ["stored"]}), path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"stored", b"broken"))
    with pytest.raises(DataError, match="CRC"):
        read_all(path)
