"""Flat, left-padded and class fields, through `load`."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardloader as sl

LANGUAGES = ["fr", "de", "", "日本語"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("fields") / "rows.parquet"
    columns = {
        "ids": [[1, 2, 3], [], [4], [5, 6]],
        "lang": ["de", "日本語", "", "fr"],
        "guess": ["de", None, "xx", "fr"],
        "label": [0, 1, 2, 3],
    }
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize("options", [{}, {"workers": (0, 1)}, {"workers": 0, "transform": dict}])
def test_fields_come_flat_padded_in_front_and_as_codes(table, plain, options):
    fields = {
        "bag": sl.Field("ids", flat=True),
        "prompt": sl.Field("ids", pad_side="left", pad=9, mask="seen"),
        "lang": sl.Field(classes=LANGUAGES, pad=-100),
        "guess": sl.Field(classes=LANGUAGES, fill=-1, dtype="int8"),
    }
    with sl.load(table, sl.Rows(5, last="pad"), fields=fields, **options) as loader:
        (batch,) = loader
        assert loader.stats().kernel_batches == ("transform" not in options)
    assert plain(batch) == {
        "bag": [1, 2, 3, 4, 5, 6],
        "bag_offsets": [0, 3, 3, 4, 6, 6],
        "prompt": [[1, 2, 3], [9, 9, 9], [9, 9, 4], [9, 5, 6], [9, 9, 9]],
        "seen": [[1, 1, 1], [0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 0, 0]],
        "lang": [1, 3, 2, 0, -100],
        "guess": [1, -1, -1, 0, 0],
        "_valid": [True, True, True, True, False],
    }
    assert [batch[key].dtype for key in ("bag_offsets", "lang", "guess")] == ["i8", "i8", "i1"]


def test_a_recipe_cuts_flat_and_left_padded_fields_at_their_ends(table, plain):
    fields = {"a": sl.Field("ids", flat=True), "b": sl.Field("ids", pad_side="left")}
    (batch,) = sl.load(table, sl.Buckets(4, widths=[2], too_long="truncate"), fields=fields)
    assert plain([batch["a"], batch["b"]]) == [[1, 2, 4, 5, 6], [[1, 2], [0, 0], [0, 4], [5, 6]]]


def test_a_mask_does_not_speak_for_a_copy_that_is_padded_on_the_other_side(table):
    fields = {"a": sl.Field("ids", pad_side="left", mask="m"), "b": "ids"}
    assert list(next(iter(sl.load(table, 4, fields=fields)))) == ["a", "m", "b", "b_length"]


def test_text_that_is_no_class_is_an_error_that_names_its_row_or_is_skipped(table, column):
    fields = {"lang": sl.Field(classes=["de", "fr", ""])}
    with pytest.raises(
        sl.DataError, match=r"rows.parquet, row 1: field 'lang' holds '日本語'.*fill"
    ):
        list(sl.load(table, 4, fields=fields))
    loader = sl.load(table, 4, fields=fields, on_error="skip")
    assert column(loader, "lang") == [0, 2, 1] and loader.stats().skipped_rows == 1
    with pytest.raises(sl.DataError, match="null"):
        list(sl.load(table, 4, fields={"guess": sl.Field(classes=["de", "fr", "xx"])}))


def test_a_transform_gets_codes_and_may_make_text_that_has_classes(table, column):
    def transform(row):
        return {"next": row["lang"] + 1, "parity": ["even", "odd"][row["lang"] % 2]}

    fields = {"lang": sl.Field(classes=LANGUAGES), "parity": sl.Field(classes=["odd", "even"])}
    batches = list(sl.load(table, 4, fields=fields, transform=transform, workers=0))
    assert (column(batches, "next"), column(batches, "parity")) == ([2, 4, 3, 1], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pad_side": "front"}, "pad_side must be 'right' or 'left'"),
        ({"flat": True, "mask": "m"}, "has no padding"),
        ({"flat": True, "pad_side": "left"}, "has no padding"),
        *[({"classes": bad}, "list of strings") for bad in ("de", [], [1], {"a"}, {"a": 3})],
        ({"classes": ["a", "b", "a"]}, "'a' is listed twice"),
        ({"classes": ["a"], "fill": "a"}, "fill is a code"),
        ({"classes": ["a"], "fill": -1, "dtype": "uint8"}, "cannot hold the code -1"),
        ({"classes": ["a"], "dtype": "complex64"}, "cannot be complex64"),
        ({"classes": ["a"], "stored_name": ["x", "y"]}, "one stored field"),
    ],
)
def test_settings_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(sl.ConfigError, match=message):
        sl.Field(**arguments)


@pytest.mark.parametrize(
    ("recipe", "field", "message"),
    [
        (4, sl.Field("label", flat=True), "flat=True needs a ragged one"),
        (4, sl.Field("lang", pad_side="left"), "needs a ragged one"),
        (4, sl.Field("label", classes=["0"]), "is int64, and only text has classes"),
        (sl.Packed(4, 2), sl.Field("ids", flat=True), "is laid out in lines"),
        (sl.Concat(4, 2), sl.Field("ids", pad_side="left"), "is laid out in lines"),
    ],
)
def test_settings_that_do_not_suit_the_field_are_refused(table, recipe, field, message):
    with pytest.raises(sl.ConfigError, match=f"field 'x' .*{message}"):
        sl.load(table, recipe, fields={"x": field})


def test_a_pickle_holds_the_arguments_alone_and_a_released_one_opens(table):
    field = sl.Field("lang", classes=np.array(LANGUAGES))
    loader = sl.load(table, 4, fields={"lang": field})
    assert len(list(loader)) == 1 and b"columns.classes" not in pickle.dumps(loader)
    assert pickle.loads(pickle.dumps(field)) == field
    released = (
        b"cshardloader\nField\n)\x81}(Vstored_name\nVids\nVdtype\nNVpad\nK\x07Vmask\nNVfill\nNub."
    )
    assert pickle.loads(released) == sl.Field("ids", pad=7)
