"""Fields that a transform makes, renames or lengthens, and the count of what is truncated."""

import cloudpickle
import numpy as np
import pytest

import shardloader as sl


@pytest.fixture
def load(write):
    """Row n has `lengths[n]` ids, which count up from n."""

    def load(lengths, recipe, workers=0, **settings):
        folder = write([len(lengths)], length=lengths.__getitem__)
        return sl.load(folder, recipe, workers=workers, **settings)

    return load


def add_end(row):
    return {**row, "ids": np.pad(row["ids"], (0, 1))}


@pytest.mark.parametrize(
    ("lengths", "recipe"),
    [
        ([8, 7, 7, 7, 7, 7, 7, 7], sl.Budget(64)),
        ([4, 3, 4], sl.Buckets(3, widths=[4])),
        ([6, 2, 5], sl.Packed(8, 2)),
    ],
)
def test_skip_does_not_hide_that_a_transform_outgrows_the_recipe(load, column, lengths, recipe):
    with pytest.raises(sl.DataError, match="outgrow.*Buckets without widths"):
        list(load(lengths, recipe, transform=add_end, on_error="skip"))
    assert sorted(column(load(lengths, sl.Buckets(3), transform=add_end))) == [*range(len(lengths))]


@pytest.mark.parametrize("workers", [0, (1, 1)])
def test_fields_declares_what_a_transform_makes(load, plain, workers):
    fields = {
        "ids": "ids",
        "labels": sl.Field(pad=-100, dtype="int64"),
        "weights": sl.Field(pad=0.5, mask="real"),
    }

    def transform(row):
        return {**row, "labels": row["ids"][1:], "weights": np.ones(len(row["ids"]))}

    with load([3, 1], sl.Budget(8), workers, fields=fields, transform=transform) as loader:
        copy = cloudpickle.loads(cloudpickle.dumps(loader))
        (batch,) = loader
    assert batch["labels"].dtype == np.int64
    assert plain(batch) == {
        "ids": [[0, 1, 2], [1, 0, 0]],
        "ids_length": [3, 1],
        "labels": [[1, 2], [-100, -100]],
        "labels_length": [2, 0],
        "weights": [[1, 1, 1], [1, 0.5, 0.5]],
        "real": [[1, 1, 1], [1, 0, 0]],
    }
    with copy:
        assert plain(copy) == [plain(batch)]


def test_a_declared_field_has_the_recipes_width_and_must_be_made(load):
    def make(name):
        return load(
            [3, 1],
            sl.Buckets(2, widths=[4]),
            fields={name: sl.Field(pad=-1)},
            transform=lambda row: {**row, "rest": row["ids"][1:]},
            on_error="skip",
        )

    (batch,) = make("rest")
    assert batch["rest"].tolist() == [[1, 2, -1, -1], [-1] * 4] and "label" in batch
    with pytest.raises(sl.ConfigError, match=r"no field 'rst'.*transform gave .*'rest'"):
        list(make("rst"))
    with pytest.raises(sl.ConfigError, match="no field 'rest'"):
        load([3], 1, fields={"rest": sl.Field()})


@pytest.mark.parametrize(
    ("fields", "transform"),
    [
        (None, lambda row: {"a": np.tile(row["ids"], 2), "b": np.tile(row["ids"], 2)}),
        ({"ids": "ids", "a": sl.Field()}, lambda row: {**row, "a": np.tile(row["ids"], 2)}),
    ],
)
def test_fields_that_are_declared_or_replace_the_budgeted_one_keep_to_it(load, fields, transform):
    settings = {"fields": fields, "transform": transform}
    with pytest.raises(sl.DataError, match="outgrow"):
        list(load([4] * 4, sl.Budget(16), **settings))


def test_a_renamed_field_keeps_its_pad(load):
    fields = {"ids": sl.Field(pad=9), "label": sl.Field(pad=-100)}

    def moved(row):
        ids = row.pop("ids")
        return {"x": ids, "ones": np.ones_like(ids), "y": row["label"]}

    (batch,) = load([2, 1], sl.Rows(3, "pad"), fields=fields, transform=moved)
    assert batch["x"].tolist() == [[0, 1], [1, 9], [9, 9]] and batch["y"].tolist() == [0, 1, -100]
    assert batch["ones"].tolist() == [[1, 1], [1, 0], [0, 0]]
    (batch,) = load([2, 1], 2, fields=fields, transform=lambda row: {"x": row["ids"] + 1})
    assert batch["x"].tolist() == [[1, 2], [2, 9]]


@pytest.mark.parametrize(
    "settings", [{}, {"workers": "auto"}, {"workers": (1, 1)}, {"transform": dict}]
)
@pytest.mark.parametrize(
    "recipe",
    [
        sl.Budget(32, too_long="truncate"),
        sl.Buckets(2, widths=[8, 32], too_long="truncate"),
        sl.Packed(32, 1, too_long="truncate"),
    ],
)
def test_truncation_is_counted_as_it_is_delivered(load, column, recipe, settings):
    lengths, seen = [4, 50, 8, 70, 33, 32], []
    with load(lengths, recipe, shuffle=True, index=True, **settings) as loader:
        for batch in loader:
            seen += [lengths[row] - 32 for row in column([batch], "_index") if lengths[row] > 32]
            stats = loader.stats()
            assert (stats.truncated_rows, stats.truncated_items) == (len(seen), sum(seen))
    assert sorted(seen) == [1, 18, 38]
