"""What items and transforms give is batched as it was meant, or refused with advice that works."""

import numpy as np
import pytest

import shardloader as sl
from shardloader import batchify

BIG = 2**63 + 1


def batches(source, recipe=9, **options):
    with sl.load(source, recipe, **{"workers": 0, **options}) as loader:
        return list(loader)


def by_transform(values, **options):
    rows = {"n": np.arange(len(values))}
    return batches(rows, transform=lambda row: {"x": values[row["n"]]}, **options)[0]["x"]


def by_items(values, **options):
    return batches([{"x": value} for value in values], **options)[0]["x"]


@pytest.mark.parametrize("collate", [by_transform, by_items, batchify.Stack()])
def test_large_integers_are_never_rounded(collate):
    assert collate([5, BIG]).tolist() == [5, BIG]
    assert collate([[5, BIG], [6, 7]]).tolist() == [[5, BIG], [6, 7]]
    assert collate([1, 0.5, 1e300]).tolist() == [1, 0.5, 1e300]
    for values in ([-1, BIG], [0.5, 2**53 + 1], [np.array([0.5]), np.array([2**53 + 1])]):
        with pytest.raises(sl.DataError, match=str(np.ravel(values[1])[0])):
            collate(values)


def test_lists_in_memory_keep_their_large_integers():
    assert batches({"x": [[5, BIG], [6]]})[0]["x"].tolist() == [[5, BIG], [6, 0]]
    assert batches({"x": [[-5, BIG], [6]]})[0]["x"] == [[-5, BIG], [6]]


@pytest.mark.parametrize("item", [(), (5,), (5, 5, 3)])
def test_a_new_field_is_padded_once_it_is_declared_as_the_error_advises(item):
    values = [np.ones((length, *item)) for length in (1, 3)]
    with pytest.raises(sl.DataError, match=r"sl.Field\(pad=0\)"):
        by_transform(values)
    padded = by_transform(values, fields={"x": sl.Field(pad=0)})
    assert padded.shape == (2, 3, *item) and padded[0, 0].all() and not padded[0, 1:].any()
    assert by_transform(values, fields={"x": sl.Field(flat=True)}).shape == (4, *item)


@pytest.mark.parametrize("collate", [by_transform, by_items])
def test_padding_is_advised_only_where_it_can_work(collate):
    with pytest.raises(sl.DataError, match="give them one shape") as error:
        collate([np.ones((2, 3)), np.ones((3, 4))])
    assert "pad=" not in str(error.value) and "axis" not in str(error.value)
    values = [np.ones((2, 3)), np.ones((2, 4))]
    with pytest.raises(sl.DataError, match="move axis 1"):
        collate(values)
    assert collate([v.T for v in values], fields={"x": sl.Field(pad=0)}).shape == (2, 4, 2)


def test_a_declared_flat_field_is_not_packed_with_the_tokens():
    def with_images(row):
        return {**row, "pixels": np.ones((len(row["ids"]), 3, 2, 2))}

    options = {"fields": {"pixels": sl.Field(flat=True)}, "transform": with_images}
    (batch,) = batches({"ids": [[1, 2], [3]]}, sl.Packed(4, 1), **options)
    assert (batch["ids"].shape, batch["pixels"].shape) == ((1, 4), (3, 3, 2, 2))


@pytest.mark.parametrize("as_items", [False, True])
@pytest.mark.parametrize("inputs", [lambda ids: ids, lambda ids: ids[:-1]])
def test_renamed_fields_keep_to_the_widths(as_items, inputs):
    rows = [np.arange(length) for length in (2, 3, 5, 5)]
    items = sl.Items([{"ids": ids} for ids in rows], ids_length=list(map(len, rows)))
    source, recipe = items if as_items else {"ids": rows}, sl.Buckets(2, widths=[4, 8])
    made = batches(source, recipe, transform=lambda r: {"x": inputs(r["ids"]), "y": r["ids"][1:]})
    assert sorted((b["x"].shape, b["y"].shape) for b in made) == [((2, 4),) * 2, ((2, 8),) * 2]
    with pytest.raises(sl.DataError, match="outgrow"):
        batches(source, recipe, transform=lambda r: {"x": r["ids"], "y": r["ids"].repeat(3)})


def test_skip_leaves_out_one_odd_row_but_not_rows_that_never_fit():
    values = [np.ones((2, 2)), np.ones((3, 3)), np.ones((2, 2))]
    assert by_items(values, on_error="skip").shape == (2, 2, 2)
    with pytest.raises(sl.DataError, match="rows 0, 1, 2: .* shapes"):
        by_items([np.ones((n, n)) for n in (2, 3, 4)], on_error="skip")


@pytest.mark.parametrize("source", [{"y": np.arange(3)}, [{"y": n} for n in range(3)]])
@pytest.mark.parametrize("transform", [None, dict])
def test_filler_rows_are_marked(source, transform):
    made = batches(source, sl.Rows(2, last="pad"), transform=transform)
    assert [batch["_valid"].tolist() for batch in made] == [[True, True], [True, False]]
    assert "_valid" not in batches(source, 2, transform=transform)[1]


def test_tuples_are_not_padded_since_nothing_would_tell_it():
    def named(item):
        return {"x": item[0], "y": item[1]}

    items = [([1, 2], 0), ([3], 1)]
    with pytest.raises(sl.DataError, match="part 0 .* return dicts"):
        batches(items, on_error="skip")
    assert batches(items, transform=named)[0]["x_length"].tolist() == [2, 1]
    with pytest.raises(sl.ConfigError, match='last="pad"'):
        batches(items[:1], sl.Rows(2, last="pad"))
    assert batches(items[:1], sl.Rows(2, last="pad"), transform=named)[0]["_valid"].sum() == 1


def test_a_grey_image_is_not_padded_to_the_channels_of_a_colour_one():
    images = [np.ones((channels, 5, 5)) for channels in (3, 1)]
    for recipe in (1, 2):
        with pytest.raises(sl.DataError, match="channels"):
            by_items(images, recipe=recipe)
    assert by_items(images, fields={"x": sl.Field(pad=0)}).shape == (2, 3, 5, 5)
    frames = [*images, np.ones((7, 5, 5))]
    assert by_items(frames, recipe=2).shape == (2, 3, 5, 5)


def test_known_lengths_give_every_batch_the_same_keys():
    rows = [{"ids": [1] * (3 if row == 7 else 8)} for row in range(200)]
    items = sl.Items(rows, ids_length=[len(row["ids"]) for row in rows])
    assert {tuple(batch) for batch in batches(items, 50)} == {("ids", "ids_length")}


def test_an_items_loss_mask_must_be_as_long_as_its_tokens():
    items = sl.Items([{"ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1, 1]}], ids_length=[4])
    with pytest.raises(sl.DataError, match="'loss_mask' has 5 items"):
        batches(items, sl.Concat(2, 1), batch_transform=sl.CausalLM())


class Numbers:
    def __len__(self):
        return 2

    def __getitem__(self, row):
        return row

    def __getitems__(self, rows):
        return rows


class Scaled(Numbers):
    def __getitem__(self, row):
        return 10 * row


class Wrapper:
    __len__, __getitem__ = Scaled.__len__, Scaled.__getitem__

    def __getattr__(self, name):
        return getattr(Numbers(), name)


@pytest.mark.parametrize("kind", [Scaled, Wrapper])
def test_another_classes_getitems_does_not_pass_over_getitem(kind):
    assert batches(kind())[0].tolist() == [0, 10]
