"""Files written by other people's programs have NumPy's and pyarrow's values, or are refused."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardloader.errors import DataError
from shardloader.formats import ReadOptions, describe

REFUSED = {
    "gluonnlp__cooccurrences.npz": "differ in their number of rows.*fields=",
    "npyio__data_float32_scalar_forder.npy": "no array with rows.*reshape",
    "npyio__data_float64_forder.npz": "differ in their number of rows.*fields=",
    "npyio__ragged-array-mixed.npy": "allow_pickle=True",
    "npyio__ragged-array.npy": "allow_pickle=True",
    "npyz__compressed.npz": "differ in their number of rows.*fields=",
    "npyz__pickle.npy": "allow_pickle=True",
    "npyz__sparse_csr.npz": "differ in their number of rows.*fields=",
    "numsharp__scalar.npy": "no array with rows.*reshape",
    "sketchrnn__omniglot.npz": "differ in their number of rows.*fields=",
    "xtensor-io__compressed64.npz": "differ in their number of rows.*fields=",
}


def arrays_in(path):
    loaded = np.load(path, allow_pickle=True, encoding="latin1", max_header_size=10**6)
    if path.suffix == ".npz":
        with loaded:
            return dict(loaded)
    return {name: loaded[name] for name in loaded.dtype.names or ()} or {"data": loaded}


@pytest.mark.filterwarnings("ignore:.*(Python 2|align)")
def test_numpy_files(public_data, read_all):
    paths = sorted((public_data / "npy").iterdir())
    assert REFUSED.keys() < {path.name for path in paths}
    for path in paths:
        arrays = {name: array for name, array in arrays_in(path).items() if array.ndim}
        if path.name in REFUSED:
            with pytest.raises(DataError, match=f"{path.name}: .*{REFUSED[path.name]}"):
                read_all(path)
            columns = {n: read_all(path, fields=(n,), allow_pickle=True)[n] for n in arrays}
        else:
            columns = read_all(path)
        assert list(columns) == list(arrays)
        for name, array in arrays.items():
            for ours, theirs in zip(columns[name], array, strict=True):
                if array.dtype == object and array.ndim > 1:
                    theirs = theirs.tolist()
                np.testing.assert_equal(ours, theirs, err_msg=path.name)


def filled(value, fill, kind):
    if kind == "ragged":
        return [fill if item is None else item for item in value or []]
    return fill if value is None else value


def test_parquet_files(public_data, read_all):
    fills = {"text": "?", "binary": b"?", "dense": 0, "ragged": 0, "object": None}
    for path in sorted((public_data / "parquet").iterdir()):
        table = pq.ParquetFile(path).read()
        while any(pa.types.is_struct(type_) for type_ in table.schema.types):
            table = table.flatten()
        for name in table.column_names:
            try:
                column, fill = read_all(path, fields=(name,))[name], None
            except DataError as error:
                assert str(error).startswith(f"{path}: field {name!r} has a null in row")
                assert "fill=" in str(error)
                fill = fills[describe(str(path), ReadOptions()).schema[name].kind]
                column = read_all(path, fields=(name,), fill={name: fill})[name]
            theirs, ours = table[name], list(column)
            if pa.types.is_timestamp(theirs.type):
                theirs, ours = theirs.cast(pa.int64()), np.array(ours).view(np.int64)
            for row, value in zip(ours, theirs.to_pylist(), strict=True):
                expected = filled(value, fill, column.type.kind)
                np.testing.assert_equal(row, expected, err_msg=f"{path.name}: {name}")
