"""Values and arguments that NumPy, torch or a dataclass cannot take as they are."""

import numpy as np
import pytest

import shardloader as sl
from shardloader import batchify


def first(source, **options):
    return next(iter(sl.load(source, 2, workers=0, **options)))


@pytest.mark.extras
def test_sparse_columns_of_pandas_are_numbers():
    import pandas as pd

    table = pd.get_dummies(pd.Series(["a", "b"]), sparse=True, dtype="float32")
    batch = first(table, fields={"a": "a", "both": sl.Field(["a", "b"])})
    assert (batch["a"].dtype, batch["a"].tolist()) == (np.float32, [1, 0])
    assert batch["both"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.extras
def test_a_complex_column_of_pandas_is_numbers():
    import pandas as pd

    values = first(pd.DataFrame({"a": np.complex64([1j, 2])}))["a"]
    np.testing.assert_array_equal(values, np.complex64([1j, 2]), strict=True)


@pytest.mark.extras
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_a_scipy_matrix_gives_its_sparse_rows(layout):
    from scipy import sparse

    matrix = sparse.eye(2, format=layout)
    for source in matrix, {"data": matrix}:
        assert sparse.vstack(first(source)["data"]).toarray().tolist() == [[1, 0], [0, 1]]


@pytest.mark.extras
def test_a_checkpoint_of_0_2_0_fits_a_sparse_column():
    import pandas as pd

    loader = sl.load(pd.DataFrame({"a": pd.arrays.SparseArray([0, 1, 0, 2])}), 2, workers=0)
    data = {"shards": 1, "rows": 4, "names and sizes": "9a31f69f14879283 1 b3f3ae2a9431bcff"}
    settings = {"batches": "Rows(2)", "by": [], "shuffle": False, "seed": 0}
    settings |= {"window": None, "tail": "repeat"}
    position = {"epoch": 0, "splits": [[1, 1]], "window": None, "check": "28b81b95f0cd8582"}
    loader.load_state_dict({"version": 1, "data": data, "settings": settings, **position})
    assert [batch["a"].tolist() for batch in loader] == [[0, 2]]


@pytest.mark.extras
@pytest.mark.parametrize("kind", ["Sparse", "float8"])
def test_a_tensor_that_numpy_cannot_hold_is_refused_unless_there_is_a_collate_fn(kind):
    import torch

    rows = torch.eye(2).to_sparse() if kind == "Sparse" else torch.eye(2).to(torch.float8_e5m2)
    for source in ({"x": rows}, [{"x": rows}] * 2, torch.utils.data.TensorDataset(rows)):
        with pytest.raises(sl.DataError, match=f"NumPy cannot hold.*{kind}.*collate_fn"):
            first(source, on_error="skip")
    batch = first(sl.Items([rows] * 2), collate_fn=torch.stack, output="torch")
    assert (batch.layout, batch.dtype, batch.shape) == (rows.layout, rows.dtype, (2, 2, 2))


@pytest.mark.extras
def test_integers_beyond_int64_reach_torch():
    numbers = [2**63, 2**64 - 1]
    for source in ({"x": numbers}, [{"x": number} for number in numbers]):
        assert first(source, output="torch")["x"].tolist() == numbers


def test_an_integer_beyond_64_bits_is_called_so():
    with pytest.raises(sl.DataError, match=r"field 'x' .* too large for 64 bits"):
        first([{"x": 1}, {"x": 2**64}])


def test_batchify_functions_for_other_rows_name_the_right_one():
    stack = batchify.Stack()
    with pytest.raises(sl.DataError, match=r"is a dict; use batchify\.Dict"):
        first({"a": [1, 2], "b": [3, 4]}, collate_fn=batchify.Tuple(stack, stack), on_error="skip")
    with pytest.raises(sl.DataError, match=r"are tuples; use batchify\.Tuple"):
        first([(1, 2)] * 2, collate_fn=batchify.Dict({"a": stack}), on_error="skip")


def test_subclasses_of_fields_may_have_their_own_constructors(tmp_path):
    class Floats(sl.Field):
        def __init__(self):
            super().__init__(dtype="float32")

    class Middle(sl.Array):
        def __init__(self, length):
            super().__init__(size=length)

    assert first({"x": [1, 2]}, fields={"x": Floats()})["x"].dtype == np.float32
    np.save(tmp_path / "a.npy", np.arange(9))
    assert first(sl.Files(tmp_path), fields={"data": Middle(3)})["data"].tolist() == [[3, 4, 5]]
