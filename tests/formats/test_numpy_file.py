import io
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shardloader.columns.column import FieldType
from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ReadOptions
from shardloader.formats.shards import describe, read
from shardloader.memory.mapping import file_origin


def objects(*items):
    return np.fromiter(items, object, len(items))


def npy_bytes(header, data=b""):
    text = header.encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + data


@given(
    array=arrays.arrays(
        arrays.scalar_dtypes(), arrays.array_shapes(min_side=0, max_side=4, max_dims=3)
    ),
    order=st.sampled_from("CF"),
    form=st.sampled_from([(1, 0), (2, 0), (3, 0), np.savez, np.savez_compressed]),
    cut=st.tuples(st.integers(0, 4), st.integers(0, 4)),
)
def test_any_range_of_any_saved_array_has_numpys_values(tmp_path, array, order, form, cut):
    path = tmp_path / "shard"
    with open(path, "wb") as file:
        if callable(form):
            form(file, data=np.asarray(array, order=order))
        else:
            np.lib.format.write_array(file, np.asarray(array, order=order), form)
    start, stop = sorted(min(n, len(array)) for n in cut)
    column = read(str(path), start, stop, ReadOptions())["data"]
    assert column.type == describe(str(path), ReadOptions()).schema["data"]
    assert column.array.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(column.array, array[start:stop])


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_only_the_range_asked_for_is_mapped(tmp_path, name):
    array = np.arange(200_000.0).reshape(-1, 2)
    path = str(tmp_path / name)
    np.save(path, array) if name == "a.npy" else np.savez(path, data=array)
    rows = read(path, 50_000, 60_000, ReadOptions())["data"].array
    np.testing.assert_array_equal(rows, array[50_000:60_000])
    assert file_origin(rows)[0].path == path


def test_a_file_far_larger_than_the_budget_is_read_by_the_block(tmp_path):
    path = str(tmp_path / "huge.npy")
    header = npy_bytes("{'descr': '<f4', 'fortran_order': False, 'shape': (50000000, 256)}")
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(len(header) + 50_000_000 * 1024)
    options = ReadOptions(max_bytes=1 << 20)
    info = describe(path, options)
    assert info.sliceable
    assert max(info.blocks) <= 16_384
    assert max(info.blocks) - min(info.blocks) <= 1
    assert read(path, 49_999_900, 50_000_000, options, info)["data"].array.shape == (100, 256)


def test_large_compressed_and_fortran_members_have_their_values(tmp_path, read_all):
    noise = np.random.default_rng(0).integers(0, 1000, (100_000, 3))
    np.savez_compressed(tmp_path / "a.npz", noise=noise, zeros=np.zeros((100_000, 9)))
    np.save(tmp_path / "f.npy", np.asfortranarray(noise))
    columns = read_all(tmp_path / "a.npz")
    np.testing.assert_array_equal(columns["noise"].array, noise)
    assert not columns["zeros"].array.any()
    rows = read(str(tmp_path / "f.npy"), 10, 90_000, ReadOptions())["data"].array
    np.testing.assert_array_equal(rows, noise[10:90_000])


def test_the_layout_does_not_depend_on_the_chosen_fields(tmp_path):
    path = str(tmp_path / "a.npz")
    np.savez(path, big=np.zeros((70_000, 4), "f4"), small=np.zeros(70_000, "u1"))
    whole, part = describe(path, ReadOptions()), describe(path, ReadOptions(("small",)))
    assert whole.blocks == part.blocks == (35_000, 35_000)
    assert whole.data_bytes == part.data_bytes == 70_000 * 17
    assert list(part.schema) == ["small"]


def test_structured_arrays_give_their_fields_by_dotted_name(tmp_path, rows_of):
    dtype = [("id", ">i2"), ("name", "U4"), ("at", [("x", "f4"), ("y", "u1", (2,))], (2,))]
    table = np.array([(7, "été", [(0.5, [1, 2]), (1.5, [3, 4])])], dtype)
    np.save(tmp_path / "a.npy", table)
    np.savez(tmp_path / "a.npz", table=table)
    expected = {"id": [7], "name": ["été"], "at.x": [[0.5, 1.5]], "at.y": [[[1, 2], [3, 4]]]}
    assert rows_of(tmp_path / "a.npy") == expected
    assert rows_of(tmp_path / "a.npz") == {f"table.{k}": v for k, v in expected.items()}


def test_types_are_equal_across_order_width_and_endianness(tmp_path, rows_of):
    np.savez(tmp_path / "a.npz", t=["a"], b=[b"a"], n=np.ones(1, ">i4"), grid=[["a", "b"]])
    np.savez(tmp_path / "b.npz", grid=[["cc", "d"]], n=np.ones(1, "<i4"), b=[b"abc"], t=["日本語"])
    a, b = (describe(str(tmp_path / name), ReadOptions()) for name in ("a.npz", "b.npz"))
    assert a.schema == b.schema
    assert a.schema["t"] == FieldType("text")
    rows = rows_of(tmp_path / "b.npz")
    assert rows == {"grid": [["cc", "d"]], "n": [1], "b": [b"abc"], "t": ["日本語"]}


def test_fields_are_picked_before_rows_are_compared_and_0d_members_are_metadata(tmp_path, rows_of):
    path = tmp_path / "a.npz"
    np.savez(path, train=[1, 2, 3], test=[4], version=2, config=np.array({"a": 1}))
    assert rows_of(path, fields=("test",)) == {"test": [4]}
    with pytest.raises(DataError, match=r"a\.npz: .*'train' has 3, 'test' has 1.*fields="):
        rows_of(path)
    with pytest.raises(ConfigError, match=r"no field 'val'; the fields are 'train', 'test'$"):
        rows_of(path, fields=("val",))
    with pytest.raises(ConfigError, match="'version' is 0-d metadata"):
        rows_of(path, fields=("version",))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_nothing_is_unpickled_without_permission(tmp_path, rows_of):
    np.savez(tmp_path / "a.npz", trap=objects(Trap()), safe=[1])
    with pytest.raises(DataError, match=r"a\.npz: field 'trap' .*allow_pickle=True"):
        rows_of(tmp_path / "a.npz")
    assert rows_of(tmp_path / "a.npz", fields=("safe",)) == {"safe": [1]}


def test_pickled_arrays_of_arrays_are_ragged(tmp_path):
    path = str(tmp_path / "a.npy")
    np.save(path, objects(np.ones((2, 3), "i2"), np.ones((0, 3), "i2"), np.ones((2, 3), "i2")))
    info = describe(path, ReadOptions(allow_pickle=True), lengths=True)
    assert info.schema == {"data": FieldType("ragged", np.dtype("i2"), (3,))}
    assert (info.sliceable, info.blocks) == (False, (3,))
    assert np.array(info.lengths["data"]).tolist() == [[[0, 2], [1, 2]]]


@pytest.mark.parametrize("package", [b"numpy.core", b"numpy._core"])
def test_pickles_of_either_numpy_load(tmp_path, rows_of, package):
    data = pickle.dumps(objects([1], [2, 3]), 2).replace(b"numpy._core", b"numpy.core")
    header = "{'descr': '|O', 'fortran_order': False, 'shape': (2L,), }"
    (tmp_path / "a.npy").write_bytes(npy_bytes(header, data.replace(b"numpy.core", package)))
    assert rows_of(tmp_path / "a.npy", allow_pickle=True) == {"data": [[1], [2, 3]]}


def test_zip64_directories_are_read(tmp_path, rows_of, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez(tmp_path / "a.npz", a=[1, 2], b=[3, 4])
    assert b"PK\x06\x06" in (tmp_path / "a.npz").read_bytes()
    assert rows_of(tmp_path / "a.npz") == {"a": [1, 2], "b": [3, 4]}


def test_encrypted_members_and_huge_directories_are_refused(tmp_path, read_all):
    path = tmp_path / "a.npz"
    np.savez(path, x=[1])
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + 8] |= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match="member 'x.npy' is encrypted"):
        read_all(path)
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(300):
            entry = zipfile.ZipInfo(f"{number}.npy")
            entry.comment = bytes(60_000)
            archive.writestr(entry, b"")
    with pytest.raises(DataError, match="zip directory claims .* limit is 16,777,216"):
        read_all(path)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_file_cut_anywhere_is_an_error_that_names_it(tmp_path, read_all, save):
    whole = io.BytesIO()
    save(whole, np.arange(10))
    path = tmp_path / "cut.npz"
    for size in range(len(whole.getvalue())):
        path.write_bytes(whole.getvalue()[:size])
        with pytest.raises(DataError, match="cut short" if size else "empty") as caught:
            read_all(path)
        assert str(caught.value).startswith(f"{path}: ")
        assert "copy the file again" in str(caught.value)


def test_a_header_that_claims_more_than_the_file_holds_is_refused_with_the_numbers(tmp_path):
    data = npy_bytes("{'descr': '<f8', 'fortran_order': False, 'shape': (10000000000000,)}", b"1")
    (tmp_path / "a.npy").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", data)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(DataError, match=r"needs 80,000,000,000,000 bytes, has 1\)"):
            describe(str(tmp_path / name), ReadOptions())


def test_a_member_that_would_inflate_past_the_budget_is_refused(tmp_path, rows_of):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, big=np.zeros((2, 500_000)), small=[1, 2])
    with pytest.raises(DataError, match=r"'big' .* 8,000,272 bytes.* budget is 1,000,000"):
        read(str(path), 0, 1, ReadOptions(max_bytes=1_000_000))
    assert rows_of(path, fields=("small",), max_bytes=1_000_000) == {"small": [1, 2]}


def test_a_flipped_bit_in_a_compressed_member_is_found(tmp_path, read_all):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).integers(0, 256, 200_000, np.uint8))
    data = bytearray(path.read_bytes())
    data[150_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match="field 'x' is damaged"):
        read_all(path)


@pytest.mark.parametrize("offsets", [[0, 3, 2], [0, 1, 5], [-1, 1, 2], [0.0, 1.0]])
def test_offsets_that_fall_or_point_outside_are_refused(tmp_path, read_all, offsets):
    np.savez(tmp_path / "a.npz", **{"ids.values": [1, 2, 3], "ids.offsets": offsets})
    with pytest.raises(DataError, match=r"a\.npz: the offsets of field 'ids'"):
        read_all(tmp_path / "a.npz")


def test_a_file_that_changed_or_went_since_it_was_described_is_refused(tmp_path):
    path = str(tmp_path / "a.npy")
    np.save(path, np.zeros((4, 2)))
    info = describe(path, ReadOptions())
    np.save(path, np.zeros((2, 4)))
    with pytest.raises(DataError, match="2 rows where 4 were expected"):
        read(path, 0, 2, ReadOptions(), info)
    np.save(path, np.zeros((4, 1)))
    with pytest.raises(DataError, match="cut short .has 160 bytes where 192"):
        read(path, 0, 2, ReadOptions(), info)
    (tmp_path / "a.npy").unlink()
    with pytest.raises(DataError, match=r"a\.npy: the file is missing"):
        read(path, 0, 2, ReadOptions(), info)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"id,label\n1,2\n", "shardloader prep"),
        (b"\x93NUMPY\x04\x00" + bytes(20), "version 4"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f" + bytes(20), "limit is 1,048,576"),
        (npy_bytes("{'descr':[('a','S0')],'fortran_order':False,'shape':(1,)}"), "no size"),
        (npy_bytes("__import__('os')"), "cannot be parsed"),
        (npy_bytes(f"{{'descr':'f8','fortran_order':False,'shape':({10**15},0)}}"), "too large"),
    ],
)
def test_files_of_another_kind_say_what_they_are(tmp_path, read_all, data, message):
    (tmp_path / "a.npy").write_bytes(data)
    with pytest.raises(DataError, match=message):
        read_all(tmp_path / "a.npy")
