"""Items and datasets that only look like the usual ones."""

import functools
import importlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import shardloader as sl
from shardloader import batchify

MASKED = np.ma.array([[1.0, -999.0], [2.0, 3.0]], mask=[[0, 1], [0, 0]])


def first(source, rows=2, **options):
    return next(iter(sl.load(source, rows, workers=0, **options)))


@dataclass(slots=True)
class Sample:
    x: np.ndarray


@pytest.mark.parametrize(
    ("make", "array_of"),
    [
        (Sample, lambda item: item.x),
        (lambda x: SimpleNamespace(x=x), lambda item: item.x),
        (lambda x: [0, x], lambda item: item[1]),
    ],
)
def test_a_transform_does_not_change_the_datasets_own_objects(make, array_of):
    def halved(item):
        array_of(item)[:] /= 2
        return {"x": array_of(item)}

    loader = sl.load([make(np.full(1, 64.0)) for _ in range(4)], 4, transform=halved, workers=0)
    assert [batch["x"].tolist() for _ in range(2) for batch in loader] == [[[32]] * 4] * 2


@pytest.mark.extras
@pytest.mark.parametrize("side", [8, 2048])
def test_a_transform_does_not_change_the_datasets_own_images(side):
    import PIL.Image

    image = PIL.Image.new("L", (side, side))
    image.filename = "a.png"

    def shrunk(item):
        assert item["image"].filename == "a.png"
        item["image"].putpixel((0, 0), 9)
        item["image"].thumbnail((item["image"].width // 2,) * 2)
        return {"width": item["image"].width}

    assert first([{"image": image}] * 2, transform=shrunk)["width"].tolist() == [side // 2] * 2
    assert image.getpixel((0, 0)) == 0


@pytest.mark.extras
def test_a_list_of_tensors_is_batched_as_in_torch():
    import torch

    items = [([torch.full((1,), n), torch.full((2,), n + 10)], n) for n in range(2)]
    (views, _), (expected, _) = first(items), torch.utils.data.default_collate(items)
    assert isinstance(views, list)
    assert [view.tolist() for view in views] == [view.tolist() for view in expected]


def test_a_list_of_arrays_is_padded_in_every_batch_if_their_number_varies():
    items = [{"frames": [np.ones(3)] * count} for count in (1, 0, 1, 1)]
    batches = list(sl.load(items, 2, workers=0))
    assert [batch["frames"].shape for batch in batches] == [(2, 1, 3)] * 2
    assert [batch["frames_length"].tolist() for batch in batches] == [[1, 0], [1, 1]]


def with_boxes(counts, box):
    """The 16 items that are tried first leave out rows 2 to 5."""
    return [{"boxes": [box] * counts.get(row, counts[0])} for row in range(100)]


def forms(items, rows, **options):
    batches = sl.load(items, rows, workers=0, **options)
    return {(*batch, batch["boxes"].dtype.name, batch["boxes"].shape[2:]) for batch in batches}


@pytest.mark.extras
@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("rare", [0, 3])
@pytest.mark.parametrize("shape", [(4,), ()])
def test_a_list_of_tensors_that_rarely_varies_is_refused_unless_it_is_declared(rows, rare, shape):
    import torch

    items = with_boxes({0: 2, 2: rare, 3: rare}, torch.ones(shape))
    with pytest.raises(sl.DataError, match=rf"row 2: field 'boxes' is a list of {rare}.*pad=0"):
        list(sl.load(items, rows, workers=0, on_error="skip"))
    declared, numbered = {"boxes": sl.Field(pad=0)}, [{"n": n} for n in range(100)]
    expected = {("boxes", "boxes_length", "float32", shape)}
    assert forms(items, rows, fields=declared) == expected
    made = {"transform": lambda item: items[item["n"]], "fields": {"n": "n", **declared}}
    assert forms(numbered, rows, **made) == expected


@pytest.mark.extras
def test_a_list_of_tensors_that_was_always_empty_is_padded():
    import torch

    batches = list(sl.load(with_boxes({0: 0, 2: 3}, torch.ones(4)), 1, workers=0))
    assert [batch["boxes_length"].item() for batch in batches[:4]] == [0, 0, 3, 0]
    assert batches[2]["boxes"].shape == (1, 3, 4)


@pytest.mark.parametrize("box", [np.ones(4), [1.0] * 4])
def test_a_batch_of_empty_lists_has_the_type_of_the_others(box):
    items = with_boxes({0: 1, 2: 0, 3: 0, 99: 2}, box)
    assert forms(items, 2) == {("boxes", "boxes_length", "float64", (4,))}


@pytest.mark.parametrize("members", [["a", "b"], [np.ones(2), np.ones(3)]])
def test_lists_that_form_no_array_stay_lists_in_every_batch(members):
    items = [{"x": members[:count]} for count in (2, 1, 0)]
    batches = list(sl.load(items, 1, workers=0))
    assert [(*batch, type(batch["x"])) for batch in batches] == [("x", list)] * 3


def test_a_list_of_arrays_of_another_shape_than_the_first_is_refused():
    items = with_boxes({0: 1}, np.ones(4))
    items[3] = {"boxes": [np.ones(5)]}
    with pytest.raises(sl.DataError, match=r"'boxes' has lists that do not form one array"):
        list(sl.load(items, 2, workers=0))


def test_a_list_of_arrays_is_taken_apart_only_in_a_tuple():
    views = [np.zeros(3), np.ones(3)]
    assert first([{"views": views}] * 4, 4)["views"].shape == (4, 2, 3)
    assert [view.shape for view in first([(views, 0)] * 4, 4)[0]] == [(4, 3)] * 2


def test_a_large_array_that_items_share_is_neither_copied_nor_changed():
    video = np.zeros((1000, 1000))

    def look(item):
        return np.shares_memory(item.x, video), item.x.flags.writeable

    shared, writable = first([Sample(video)] * 2, transform=look)
    assert shared.all() and not writable.any()


def test_an_item_may_refer_to_itself():
    item = SimpleNamespace(x=1)
    item.family = [item]
    assert first([item] * 2, transform=lambda item: {"x": item.x})["x"].tolist() == [1, 1]


def test_a_cached_function_that_cannot_be_imported_goes_to_the_workers():
    @functools.cache
    def doubled(number):
        return doubled(number - 1) + 2 if number else 0

    with sl.load(sl.Items(range(4)), 4, transform=doubled, workers=(0, 1)) as loader:
        assert next(iter(loader)).tolist() == [0, 2, 4, 6]


@pytest.mark.extras
def test_a_subclass_of_a_hugging_face_dataset_gives_its_own_items():
    import datasets

    class Scaled(datasets.Dataset):
        def __getitem__(self, row):
            return {"x": super().__getitem__(row)["x"] * 10}

    assert first(Scaled.from_dict({"x": [1, 2]}))["x"].tolist() == [10, 20]


def test_a_dataset_of_strings_is_no_list_of_files():
    assert first(sl.SimpleDataset(["hello", "world"])) == ["hello", "world"]


def test_a_subclass_of_causal_lm_is_given_the_masks_that_fields_leaves_out():
    class Own(sl.CausalLM):
        pass

    data = {"ids": [[1, 2, 3], [4, 5]], "loss_mask": [[0, 0, 1], [0, 1]]}
    batch = first(data, fields=["ids"], batch_transform=Own())
    assert batch["labels"].tolist() == [[-100, -100, 3], [-100, 5, -100]]


def test_a_recipe_measures_the_rows_that_a_subclass_gives():
    class Tripled(sl.ArrayDataset):
        def __getitem__(self, row):
            return np.tile(super().__getitem__(row), 3)

    data = Tripled([np.ones(length) for length in (1, 2, 3, 4)])
    assert sorted(map(len, sl.Budget(12)(data))) == [1, 1, 2]


@pytest.mark.parametrize(
    "use",
    [
        lambda: first(list(MASKED)),
        lambda: first(sl.Items(MASKED[0])),
        lambda: first({"x": list(MASKED)}),
        lambda: first({"x": np.arange(2)}, transform=lambda row: {"x": MASKED[0]}),
        lambda: batchify.Stack()(list(MASKED)),
        lambda: batchify.Pad()(list(MASKED)),
        lambda: sl.ArrayDataset(MASKED),
    ],
)
def test_masked_values_are_never_delivered(use):
    with pytest.raises(sl.DataError, match="masked values"):
        use()


def test_the_default_batchify_loses_no_field_and_makes_no_text_of_numbers():
    with pytest.raises(sl.DataError, match="no field 'b'"):
        list(sl.pipes.iterable([{"a": 1}, {"a": 2, "b": 3}]).batch(2))
    with pytest.raises(sl.DataError, match="text beside numbers"):
        list(sl.pipes.iterable([["a", 1], ["b", 2]]).batch(2))


@pytest.mark.extras
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_a_table_is_taken_apart_into_rows(library):
    module = importlib.import_module(library)
    table = (module.table if library == "pyarrow" else module.DataFrame)({"a": [1, 2], "b": [3, 4]})
    assert list(sl.pipes.iterable([table]).unbatch()) == [{"a": 1, "b": 3}, {"a": 2, "b": 4}]
