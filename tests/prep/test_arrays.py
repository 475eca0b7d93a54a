import gzip
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardloader import prepare
from shardloader.errors import DataError

TENSORS = np.arange(400, dtype=np.float32).reshape(100, 2, 2)
ROWS = {
    "text": [f"row {n}" for n in range(100)],
    "kind": ["a", "b"] * 50,
    "ids": [list(range(n % 5)) for n in range(100)],
    "meta.n": list(range(100)),
    "blob": [b"\xff\x00"] * 100,
    "image": TENSORS.tolist(),
}
TABLE = pa.table(
    {
        "text": ROWS["text"],
        "kind": pa.array(ROWS["kind"]).dictionary_encode(),
        "ids": pa.array(ROWS["ids"], pa.list_(pa.uint16())),
        "meta": [{"n": n} for n in range(100)],
        "blob": ROWS["blob"],
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS),
    }
)


def save(table, path):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=40)
    else:
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(
            path, table.schema
        ) as writer:
            writer.write_table(table, max_chunksize=40)
    return path


@pytest.mark.parametrize("format", ["npz", "parquet"])
@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_arrow_and_parquet_keep_values_and_types(tmp_path, stored, small_chunks, name, format):
    corpus = prepare(save(TABLE, tmp_path / name), tmp_path / "out", format=format, shard_size=64)
    assert stored(corpus) == ROWS
    assert (corpus.fields["ids"], corpus.fields["image"]) == ("uint16[*]", "float32[2, 2]")
    assert sorted(path.name for path in corpus.folder.glob("shard*")) == [
        f"shard-00000.{format}",
        f"shard-00001.{format}",
    ]


def test_chosen_columns_come_in_the_order_asked(tmp_path, stored):
    source = save(TABLE, tmp_path / "a.parquet")
    corpus = prepare(source, tmp_path / "out", fields=["meta.n", "Text"], classes="kind")
    assert list(stored(corpus).items()) == [
        ("meta.n", ROWS["meta.n"]),
        ("Text", ROWS["text"]),
        ("kind", [0, 1] * 50),
    ]


def test_a_null_is_reported_with_its_row_or_filled(tmp_path, stored):
    source = save(pa.table({"n": [1] * 70 + [None]}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a\.parquet: row 70: field 'n'.*--fill n="):
        prepare(source, tmp_path / "out")
    assert stored(prepare(source, tmp_path / "out", fill={"n": -1}))["n"][-2:] == [1, -1]


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, rows_of, name):
    with pytest.raises(DataError, match="cannot be read as"):
        rows_of(name, save(TABLE, tmp_path / name).read_bytes()[:-300])


def test_numpy_arrays_of_any_type_come_through(tmp_path, rows_of, small_chunks):
    arrays = {
        "image": np.asfortranarray(TENSORS.astype(">f4")),
        "complex": np.arange(100) * 1j,
        "day": np.arange(100).astype("M8[D]"),
        "flag": np.arange(100) % 2 == 0,
        "text": np.array(ROWS["text"]),
    }
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    found = rows_of("b.npz", (tmp_path / "a.npz").read_bytes())
    assert found == {name: array.tolist() for name, array in arrays.items()}
    np.save(tmp_path / "a.npy", TENSORS)
    zipped = gzip.compress((tmp_path / "a.npy").read_bytes())
    assert rows_of("a.npy.gz", zipped) == {"data": TENSORS.tolist()}


def test_pickled_rows_need_permission_and_become_ragged(tmp_path, stored):
    np.savez(tmp_path / "a.npz", train=np.array(ROWS["ids"], object), other=np.arange(3))
    with pytest.raises(DataError, match="allow.pickle"):
        prepare(tmp_path / "a.npz", tmp_path / "out", fields="train")
    corpus = prepare(
        tmp_path / "a.npz", tmp_path / "out", fields="train", allow_pickle=True, max_length=2
    )
    assert stored(corpus) == {"train": [row[:2] for row in ROWS["ids"]]}
    assert corpus.truncated == {"train": 40}


def test_what_a_shard_cannot_store_can_be_given_a_type(tmp_path, stored):
    np.save(tmp_path / "a.npy", np.array([{"k": np.arange(2)}, 1], object))
    corpus = prepare(tmp_path / "a.npy", tmp_path / "a", allow_pickle=True, types={"data": "text"})
    assert stored(corpus) == {"data": ['{"k": [0, 1]}', "1"]}
    source = save(pa.table({"price": [Decimal("1.5")]}), tmp_path / "b.parquet")
    assert stored(prepare(source, tmp_path / "b", types={"price": "float32"})) == {"price": [1.5]}


def test_arrays_pair_with_lines(tmp_path, write, stored, small_chunks):
    np.save(tmp_path / "x.npy", TENSORS)
    files = {"image": tmp_path / "x.npy", "label": write("y.txt", "dog\ncat\n" * 50)}
    found = stored(prepare(files, tmp_path / "out", classes="label"))
    assert found == {"image": TENSORS.tolist(), "label": [1, 0] * 50}


def test_arrays_of_another_shape_name_both_files(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    np.save(tmp_path / "b.npy", np.zeros((2, 4)))
    with pytest.raises(DataError, match=r"b\.npy.*float64\[4\].*float64\[3\].*a\.npy"):
        prepare(tmp_path / "*.npy", tmp_path / "out")


@pytest.mark.extras
def test_a_folder_saved_by_hugging_face_datasets_is_an_input(tmp_path, stored):
    import datasets

    rows = {"text": ["a", "b"], "image": TENSORS[:2].tolist()}
    kinds = {"text": datasets.Value("string"), "image": datasets.Array2D((2, 2), "float32")}
    datasets.Dataset.from_dict(rows, datasets.Features(kinds)).save_to_disk(tmp_path / "saved")
    corpus = prepare(tmp_path / "saved", tmp_path / "out")
    assert (stored(corpus), corpus.fields["image"]) == (rows, "float32[2, 2]")


def test_fields_that_differ_only_in_case_do_not_replace_each_other(tmp_path, write):
    np.savez(tmp_path / "a.npz", x=np.arange(3), X=np.ones(3))
    lines = write("a.txt", "one\n")
    for inputs in (tmp_path / "a.npz", {"x": lines, "X": lines}):
        with pytest.raises(DataError, match="'x', 'X' differ only in letter case"):
            prepare(inputs, tmp_path / "out")


@pytest.mark.parametrize("part", [b"words", b"field"])
def test_parquet_text_that_is_not_utf8_is_refused(tmp_path, part):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"field": ["words"]}), path, compression="none", store_schema=False)
    path.write_bytes(path.read_bytes().replace(part, b"\xff" * 5))
    with pytest.raises(DataError, match=r"a\.parquet: cannot be read as parquet.*(UTF8|utf-8)"):
        prepare(path, tmp_path / "out")


def test_a_damaged_arrow_stream_is_refused_by_name(tmp_path):
    path = save(pa.table({"meta": [{"inner": n} for n in range(5)]}), tmp_path / "a.arrow")
    whole, body_size = path.read_bytes(), (40).to_bytes(8, "little")
    huge = (1 << 60).to_bytes(8, "little")
    for damaged in (whole.replace(b"inner", b"\xff" * 5), whole.replace(body_size, huge)):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=r"a\.arrow: .*copy the file again"):
            prepare(path, tmp_path / "out")
