"""Headers are parsed without `ast`, which on Python 3.11 is not safe on threads."""

import ast
import io
import tarfile

import numpy as np
import pytest

from shardloader.errors import DataError
from shardloader.formats.numpy.stored_array import MAGIC, read_header
from shardloader.formats.storage.saved_arrays import read_arrays

NAMES = ["it's", 'a "b"', "'\"", "\\", "(1, 2)", "3L", "True", ",]", "é", "名", "\n\x00", "😀"]


def header_of(text):
    data = MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()
    return read_header(lambda count: data[:count], "it")


@pytest.mark.parametrize(
    "dtype",
    [
        ">M8[ns]",
        [(name, "<i2") for name in NAMES],
        [(("title", "a"), [("b", "<f4", (2, 3)), ("c", "|S3", (1,))])],
        np.dtype("u1,<f8", align=True),
    ],
)
@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_what_numpy_writes_is_read(dtype, shape):
    array = np.zeros(shape, dtype, order="F")
    np.lib.format.write_array(file := io.BytesIO(), array, version=(3, 0))
    header = read_header(lambda count: file.getvalue()[:count], "it")
    assert header[:3] == (array.dtype, shape, len(shape) > 1)


def test_what_python_2_and_other_writers_write_is_read():
    text = """{"shape":(2L, 3L, ) , 'fortran_order': False,'descr': [(u'\\xe9', '<i4')],}  \n"""
    assert header_of(text)[:3] == (np.dtype([("é", "<i4")]), (2, 3), False)


@pytest.mark.parametrize("shape", ["[3]", "(3", "(3.0,)", "(1 + 2,)", "(True,)", "(" * 9999])
def test_other_text_is_damage(shape):
    with pytest.raises(DataError, match="cannot be parsed"):
        header_of(f"{{'descr': '<i4', 'fortran_order': False, 'shape': {shape}}}")


def test_shards_and_saved_indexes_are_read_without_ast(tmp_path, monkeypatch, downloads, loaded):
    np.save(tmp_path / "a.npy", np.arange(17))
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in range(99):
            tar.add(tmp_path / "a.npy", f"{name}.npy")
    with monkeypatch.context() as patch:
        patch.setattr(ast, "literal_eval", None)
        assert loaded(tmp_path / "a.tar")["npy"] == [list(range(17))] * 99
        (index,) = downloads()
        assert read_arrays("the index", str(index), [])[0]["version"] == 1
