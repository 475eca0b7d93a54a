"""`sl.Array` and `root=`, against NumPy."""

import io
import os
import pickle
import tracemalloc

import fsspec
import numpy as np
import pytest

import shardloader as sl
from shardloader.columns.kernel import kernel


def numbered(*shape, dtype="float32", start=1):
    return (start + np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(dtype)


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def batches(source, recipe, fields, **settings):
    with sl.load(source, recipe, fields=fields, **{"workers": 0} | settings) as loader:
        return list(loader)


def padded(arrays, pad=0):
    batch = np.full((len(arrays), *np.max([a.shape for a in arrays], axis=0)), pad, arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return batch


@pytest.fixture
def folder(tmp_path):
    """Write arrays, or bytes, as files. It gives their table, and the keyword for its folder."""

    def write(arrays, name="x"):
        (root := tmp_path / name).mkdir()
        for number, array in enumerate(arrays):
            (root / f"{number}.npy").write_bytes(array if type(array) is bytes else saved(array))
        return {name: [f"{number}.npy" for number in range(len(arrays))]}, {"root": root}

    return write


SHAPES = {
    "one shape": [(3, 4)] * 3,
    "the first axis": [(3, 4), (0, 4), (5, 4)],
    "the last axis": [(1100, 2), (1100, 5), (1100, 3)],
    "a middle axis": [(2, 3, 4), (3, 1, 4), (1, 2, 4)],
    "every axis": [(2, 3, 4), (4, 2, 3), (3, 4, 2)],
}


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_rows_are_padded_on_every_axis_that_differs(shapes, folder):
    arrays = [numbered(*shape, start=shape[0]) for shape in shapes]
    table, root = folder(arrays)
    (batch,) = batches(table, 3, {"x": sl.Array(pad=-1, **root)})
    assert list(batch) == ["x", "x_shape"]
    assert batch["x"].dtype == np.float32
    assert np.array_equal(batch["x"], padded(arrays, -1))
    assert batch["x_shape"].tolist() == list(map(list, shapes))


@pytest.mark.parametrize("size", [None, 3, (2, 3)])
@pytest.mark.parametrize("kind", ["folder", "parquet", "tar", "items", "url", "paths", "numpy"])
def test_every_place_of_a_file_gives_the_same(kind, size, folder, shard, tar, request):
    arrays = [numbered(5, 4), np.asfortranarray(numbered(7, 6)), numbered(3, 3, dtype=">f4")]
    files, (table, root) = list(map(saved, arrays)), folder(arrays)
    remote = {f"memory://{request.node.name[-12:-1]}/{n}.npy": f for n, f in enumerate(files)}
    fsspec.filesystem("memory").pipe(remote)
    source, settings = {
        "folder": lambda: (sl.Files(root["root"]), {"stored_name": "data"}),
        "parquet": lambda: (shard(files), {"stored_name": "data"}),
        "tar": lambda: (tar(dict(zip(table["x"], files, strict=True))), {"stored_name": "npy"}),
        "items": lambda: (sl.Items([{"x": file} for file in files]), {}),
        "url": lambda: (table, {"root": min(remote).rpartition("/")[0]}),
        "paths": lambda: ({"x": sorted(root["root"].iterdir())}, {"root": "/"}),
        "numpy": lambda: ({"x": np.array(table["x"])}, root),
    }[kind]()
    (batch,) = batches(source, 3, {"x": sl.Array(size=size, **settings)})
    a, b, c = arrays
    crops = {None: arrays, 3: [a[1:4], b[2:5], c], (2, 3): [a[1:3, :3], b[2:4, 1:4], c[:2]]}[size]
    assert np.array_equal(batch["x"], padded(crops))
    assert batch["x_shape"].tolist() == [list(crop.shape) for crop in crops]
    fsspec.filesystem("memory").rm(list(remote))


def test_single_values_and_named_fields_load(folder):
    table, root = folder([np.float64(2), np.float64(3)])
    (batch,) = batches(table, 2, {"x": sl.Array(**root)})
    assert (batch["x"].tolist(), batch["x_shape"].shape) == ([2, 3], (2, 0))
    wide = np.ones(2, [(f"a_long_name_{n}", "i2") for n in range(20)])
    table, root = folder([wide, wide[:1]], "y")
    (batch,) = batches(table, 2, {"y": sl.Array(**root)})
    assert batch["y"]["a_long_name_7"].tolist() == [[1, 1], [1, 0]]


def test_a_crop_larger_than_every_row_is_padded_to_its_size(folder):
    table, root = folder([numbered(2, 3)])
    (batch,) = batches(table, 1, {"x": sl.Array(size=5, axis=-1, **root)})
    assert batch["x"].tolist() == [[[1, 2, 3, 0, 0], [4, 5, 6, 0, 0]]]


def test_random_crops_reach_every_place_and_follow_from_the_plan(folder):
    table, root = folder([numbered(4, 5, start=0)])
    table, fields = {"x": table["x"] * 96}, {"x": sl.Array(size=(3, 3), crop="random", **root)}
    expected = [batch["x"].tolist() for batch in batches(table, 48, fields)]
    assert {row[0][0] for batch in expected for row in batch} == {0, 1, 2, 5, 6, 7}
    with sl.load(table, 48, fields=fields) as loader:
        assert next(iter(loader))["x"].tolist() == expected[0]
        with pickle.loads(pickle.dumps(loader)) as resumed:
            assert [batch["x"].tolist() for batch in resumed] == expected[1:]


@pytest.mark.parametrize("size", [(8, 8), (2, None)])
def test_only_the_crop_of_a_large_file_is_read(size, tmp_path):
    scene = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "uint8", (1 << 16, 1 << 16))
    scene[1 << 15, 1 << 15] = 7
    loader = sl.load(sl.Files(tmp_path), 1, fields={"x": sl.Array("data", size=size)}, workers=0)
    tracemalloc.start()
    (batch,) = loader
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert batch["x"].sum() == 7
    assert peak < 40 << 20


def test_a_mapped_file_that_is_replaced_is_read_anew(folder):
    table, root = folder([np.zeros((600, 600), "float32")])
    fields = {"x": sl.Array(size=(300, 4), **root)}
    with sl.load({"x": table["x"] * 40}, 1, fields=fields, workers=0) as loader:
        stream = iter(loader)
        assert not next(stream)["x"].any()
        np.save(new := root["root"] / "new.npy", np.ones((600, 600), "float32"))
        os.replace(new, root["root"] / "0.npy")
        assert list(loader)[-1]["x"].all()


@pytest.mark.parametrize(
    ("shape", "size", "other", "axis"),
    [
        ((3, 9, 8), (None, 4, 4), lambda a: a[0], 0),
        ((9, 8, 3), (4, 4), lambda a: a[..., 0], 0),
        ((9, 8), (4, 4), lambda a: a[None], 0),
        ((9, 3), 4, lambda a: a[:, 0], 0),
        ((9,), 4, lambda a: np.stack([a] * 9), 1),
    ],
)
def test_like_crops_the_same_places_among_other_axes(shape, size, other, axis, folder):
    (xs, x_root), (ys, y_root) = folder([numbered(*shape)]), folder([other(numbered(*shape))], "y")
    fields = {
        "y": sl.Array(like="x", axis=axis, **y_root),
        "x": sl.Array(size=size, crop="random", **x_root),
    }
    (batch,) = batches({"x": xs["x"] * 8, "y": ys["y"] * 8}, 8, fields)
    assert np.array_equal(batch["y"], [other(row) for row in batch["x"]])
    assert len({row.tobytes() for row in batch["x"]}) > 1


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(
    ("recipe", "widths"),
    [
        (sl.Budget(18), [3, 9]),
        (sl.Buckets(2, by="x", round_to=4), [4, 8, 12]),
        (sl.Buckets(2, widths=[4, 8], too_long="truncate"), [4, 8]),
    ],
    ids=repr,
)
def test_recipes_by_length_go_by_the_axis(recipe, widths, transform, folder):
    arrays = [numbered(2, length, start=length) for length in (9, 2, 3, 8)]
    table, root = folder(arrays)
    fields = {"x": sl.Array(axis=1, **root)}
    with sl.load(
        table, recipe, fields=fields, index=True, transform=transform, workers=0
    ) as loader:
        found = list(loader)
        assert loader.stats().truncated_items == (widths == [4, 8])
    assert sorted(batch["x"].shape[1:] for batch in found) == [(2, width) for width in widths]
    for batch in found:
        for row, shape, number in zip(batch["x"], batch["x_shape"], batch["_index"], strict=True):
            assert np.array_equal(row[:, : shape[1]], arrays[number][:, : max(widths)])
            assert not row[:, shape[1] :].any()


def test_a_recipe_can_go_by_the_members_of_a_tar(tar):
    path = tar({f"{n}.mel.npy": saved(numbered(n, 4 - n)) for n in (1, 2, 3)})
    found = batches(path, sl.Budget(4), {"x": sl.Array("mel.npy")})
    assert sorted(batch["x"].shape for batch in found) == [(1, 3, 1), (2, 2, 3)]


def test_filler_rows_are_padding(folder):
    table, root = folder([numbered(2)])
    (batch,) = batches(table, sl.Rows(2, last="pad"), {"x": sl.Array(pad=9, **root)})
    assert (batch["x"].tolist(), batch["x_shape"].tolist()) == ([[1, 2], [9, 9]], [[2], [0]])


@pytest.mark.parametrize("recipe", [sl.Packed(5, 1), sl.Concat(5, 1)], ids=repr)
def test_files_of_tokens_share_lines(recipe, folder):
    table, root = folder([numbered(3, dtype="int32"), numbered(2, dtype="int32", start=4)])
    (batch,) = batches(table, recipe, {"x": sl.Array(**root)}, batch_transform=sl.CausalLM())
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5]]


def test_a_transform_may_change_the_shapes(folder):
    table, root = folder([numbered(2, 3), numbered(4, 1)])
    (batch,) = batches(table, 2, {"x": sl.Array(**root)}, transform=lambda r: {"x": r["x"].T})
    assert np.array_equal(batch["x"], padded([numbered(2, 3).T, numbered(4, 1).T]))
    assert batch["x_shape"].tolist() == [[3, 2], [1, 4]]


def test_an_absolute_path_needs_the_root_of_all_and_is_not_skipped(tmp_path):
    np.save(path := tmp_path / "0.npy", [1, 2])
    with pytest.raises(sl.DataError, match='give root="/"'):
        batches({"x": [str(path), "0.npy"]}, 2, {"x": sl.Array(root=tmp_path)}, on_error="skip")
    (batch,) = batches({"x": [str(path)]}, 2, {"x": sl.Array(root="/")})
    assert batch["x"].tolist() == [[1, 2]]


FAULTS = {
    "is missing": "gone.npy",
    "cut short": saved(numbered(50, 4))[:-1],
    "header of the array is cut short": saved(numbered(1, 4))[:40],
    "not an .npy file": b"text",
    "is empty": b"",
    "after the end": saved(numbered(1, 4)) * 2,
    "leaves root": "a/../../x/0.npy",
    'give root="/"': "/0.npy",
    "cannot be read": ".",
    "null character": "a\0",
    "uint8 cannot hold": numbered(90, 4),
}


@pytest.mark.parametrize("words", FAULTS)
@pytest.mark.parametrize("recipe", [3, sl.Budget(999)], ids=repr)
def test_a_bad_file_names_its_row_and_path_and_costs_one_row(words, recipe, folder):
    is_path = isinstance(fault := FAULTS[words], str)
    table, root = folder([numbered(2, 4), b"" if is_path else fault, numbered(2, 4)])
    table["x"][1] = fault if is_path else "1.npy"
    fields = {"x": sl.Array(dtype="uint8", **root)}
    with pytest.raises(sl.DataError, match=f"row 1: field 'x'.*{words}") as caught:
        batches(table, recipe, fields)
    assert table["x"][1].strip("\0") in str(caught.value)
    with sl.load(table, recipe, fields=fields, on_error="skip", workers=0) as loader:
        assert [batch["x"].tolist() for batch in loader] == [[numbered(2, 4).tolist()] * 2]
        assert loader.stats().skipped_rows == 1


def test_a_null_path_costs_one_row(folder, shard):
    _, root = folder([numbered(2)])
    path = shard([b""] * 2, x=[None, "0.npy"])
    (batch,) = batches(path, 2, {"x": sl.Array(**root), "n": "n"}, on_error="skip")
    assert batch["n"].tolist() == [1]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_nothing_is_unpickled_without_leave(folder):
    table, root = folder([np.array([Trap()])])
    with pytest.raises(sl.DataError, match="allow_pickle=True"):
        batches(table, 1, {"x": sl.Array(**root)}, on_error="skip")
    table, root = folder([np.array([[1, 2]], object)], "y")
    (batch,) = batches(table, 1, {"y": sl.Array(**root)}, allow_pickle=True)
    assert batch["y"].tolist() == [[[1, 2]]]


def test_the_dtype_does_not_depend_on_the_batch(folder):
    table, root = folder([numbered(2, dtype="int16"), numbered(2)])
    with pytest.raises(sl.DataError, match=r'row 1.*1\.npy.*dtype="float32"'):
        batches(table, 1, {"x": sl.Array(**root)}, on_error="skip")
    found = batches(table, 1, {"x": sl.Array(dtype="float32", **root)})
    assert [batch["x"].dtype for batch in found] == [np.float32] * 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (lambda at: {"x": sl.Array()}, "give their folder as root="),
        (lambda at: {"x": sl.Array(root="no-such-folder")}, "not a folder"),
        (lambda at: {"x": sl.Array("n", **at)}, "name a field of text"),
        (lambda at: {"x": sl.Array(crop="random")}, "needs the size"),
        (lambda at: {"x": sl.Array(size=(4, 4), **at)}, "None for those to keep"),
        (lambda at: {"x": sl.Array(size=(1,) * 4, **at)}, "too few axes"),
        (lambda at: {"x": sl.Array(size=(2, 2), axis=-1, **at)}, "from axis=-1 on"),
        (lambda at: {"x": sl.Array(axis=3, **at)}, "no axis=3"),
        (lambda at: {"x": sl.Array(pad=0.5, dtype="int8", **at)}, "pad value"),
        (lambda at: {"x": sl.Array(**at), "x_shape": "n"}, "'x_shape' twice"),
        (lambda at: {"x": sl.Array(like="n", **at), "n": "n"}, "must be the name of an"),
        (lambda at: {"x": sl.Array(like="x", **at)}, "like itself"),
        (lambda at: {"x": sl.Array(**at), "y": sl.Array(like="x", size=2)}, "its own size out"),
    ],
)
def test_settings_of_arrays_that_cannot_work_are_refused(fields, words, folder):
    table, root = folder([numbered(3, 8, 8)])
    with pytest.raises(sl.ShardloaderError, match=words):
        batches(table | {"n": [1]}, 1, fields(root), on_error="skip")


@pytest.mark.parametrize(("size", "axis"), [((4, 4), 1), ((4, 4), -2), ((None, 4, 4), 2)])
def test_a_size_with_fewer_lengths_than_axes_begins_at_axis(size, axis, folder):
    table, root = folder([numbered(3, 8, 8)])
    (batch,) = batches(table, 1, {"x": sl.Array(size=size, axis=axis, **root)})
    assert np.array_equal(batch["x"][0], numbered(3, 8, 8)[:, 2:6, 2:6])


@pytest.mark.extras
def test_worker_processes_deliver_the_same_patches(folder):
    table, root = folder([numbered(700, 700), numbered(600, 200)])
    fields = {"x": sl.Array(size=(256, 256), crop="random", **root)}
    (expected,), (found,) = (batches(table, 2, fields, workers=each) for each in (0, (1, 1)))
    assert np.array_equal(found["x"], expected["x"])
    assert found["x_shape"].tolist() == [[256, 256], [256, 200]]


@pytest.mark.parametrize(
    "line",
    [(0, 1, 9, 0, 0), (0, 1, 4, 5, 0), (0, 3, 2, 0, 4), (0, 2, 4, 0, 2), (0, 1, 1, -1, 0)],
)
def test_the_kernel_reads_no_file_to_a_place_outside_its_memory(line):
    with pytest.raises(ValueError, match="do not match"):
        kernel.read_files((os.fsencode(__file__),), np.array([[*line, 0, 0, 0]]), bytearray(8))


@pytest.mark.parametrize("line", [(7, 1, 2, 0, 2, 0), (0, 2, 2, 0, 2, 5), (4, 2, 2, 0, 2, -4)])
def test_the_kernel_copies_nothing_from_outside_a_mapped_file(line):
    with pytest.raises(ValueError, match="do not match"):
        kernel.read_files((np.zeros(8, np.uint8),), np.array([[*line, 0, 0]]), bytearray(8))


def test_without_the_kernel_the_same_is_read(folder, monkeypatch):
    table, root = folder(arrays := [numbered(2, 3), numbered(3, 2)])
    monkeypatch.setattr("shardloader.collate.decoders.local_files.NATIVE", False)
    assert np.array_equal(batches(table, 2, {"x": sl.Array(**root)})[0]["x"], padded(arrays))


class FirstBatch:
    """Gives each batch with a copy of the first, which it has kept, as mixup keeps the last."""

    kept = None

    def __call__(self, batch):
        self.kept = batch["x"] if self.kept is None else self.kept
        return {"x": batch["x"], "first": self.kept.copy()}


def test_a_batch_transform_in_a_worker_may_keep_its_batch(folder):
    table, root = folder([numbered(99, 800, start=n) for n in range(60)])
    recipe, fields = sl.Buckets(2, widths=[128]), {"x": sl.Array(**root)}
    settings = {"workers": (0, 1), "batch_transform": FirstBatch(), "memory_budget": 32 << 20}
    with sl.load(table, recipe, fields=fields, **settings) as loader:
        corners = [(batch["x"][0, 0, 0], batch["first"][0, 0, 0]) for batch in loader]
    assert {first for _, first in corners} == {corners[0][0]}
