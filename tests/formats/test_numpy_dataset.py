import pickle

import numpy as np
import pytest

from shardloader.errors import ConfigError, DataError
from shardloader.formats.numpy_dataset import NumpyDataset


def test_an_npy_gives_its_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(3, 2))
    dataset = NumpyDataset(tmp_path / "a.npy", mmap_mode="r")
    assert dataset.keys is None
    assert [row.tolist() for row in dataset] == [[0, 1], [2, 3], [4, 5]]


def test_a_structured_npy_gives_records(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 0.5)], [("z", "i4"), ("a", "f4")]))
    assert NumpyDataset(tmp_path / "a.npy")[0]["z"] == 1


def test_an_npz_gives_tuples_in_sorted_key_order(tmp_path):
    np.savez(tmp_path / "a.npz", y=[1, 2], x=["a", "bc"], version=3)
    dataset = pickle.loads(pickle.dumps(NumpyDataset(tmp_path / "a.npz")))
    assert dataset.keys == ["x", "y"]
    assert list(dataset) == [("a", 1), ("bc", 2)]
    assert list(dataset.transform(lambda x, y: x * y)) == ["a", "bcbc"]
    assert list(dataset.transform_first(len)) == [(1, 1), (2, 2)]
    assert [dataset.get_field(k).tolist() for k in ("x", "y", "version")] == [
        ["a", "bc"],
        [1, 2],
        3,
    ]
    with pytest.raises(ConfigError, match="the fields are 'x', 'y', 'version'"):
        dataset.get_field("z")


def test_one_pickled_member_gives_no_tuples(tmp_path):
    np.savez(tmp_path / "a.npz", ids=np.fromiter([[1], [2, 3]], object))
    with pytest.raises(DataError, match="allow_pickle=True"):
        NumpyDataset(tmp_path / "a.npz")
    assert list(NumpyDataset(tmp_path / "a.npz", allow_pickle=True)) == [[1], [2, 3]]


def test_an_unknown_keyword_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="not 'pickle'"):
        NumpyDataset(tmp_path / "a.npz", pickle=True)
