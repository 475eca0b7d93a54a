"""An Array that has a value for each token is laid out like the tokens."""

import numpy as np
import pytest

import shardloader as sl


@pytest.fixture
def load(tmp_path):
    for row in range(4):
        np.save(tmp_path / f"x{row}.npy", np.arange(1, row + 4))
        np.save(tmp_path / f"t{row}.npy", np.arange(1, row + 4) * 10)

    def load(recipe, name="t", like="x", **settings):
        paths = {key: [f"{key}{row}.npy" for row in range(4)] for key in "xt"}
        fields = {"x": sl.Array(root=tmp_path), name: sl.Array("t", root=tmp_path, like=like)}
        return list(sl.load(paths, recipe, fields=fields, workers=0, **settings))

    return load


@pytest.mark.parametrize(("name", "like"), [("t", "x"), ("loss_mask", None)])
@pytest.mark.parametrize(
    "recipe",
    [
        sl.Buckets(4, by="x", widths=[4], too_long="truncate"),
        sl.Budget(16, by="x", round_to=8),
        sl.Packed(10, 1, by="x"),
        sl.Concat(4, 2, by="x"),
    ],
    ids=repr,
)
def test_it_is_cut_rounded_and_packed_alike(load, recipe, name, like):
    batches = load(recipe, name, like)
    assert batches
    for batch in batches:
        assert batch[name].tolist() == (batch["x"] * 10).tolist()


@pytest.mark.parametrize("recipe", [sl.Buckets(4, by="x"), sl.Packed(10, 1, by="x")], ids=repr)
def test_a_file_of_another_length_is_an_error(load, tmp_path, recipe):
    np.save(tmp_path / "t1.npy", np.arange(2))
    with pytest.raises(sl.DataError, match="'t' has 2 items where 'x' has 4"):
        load(recipe)
