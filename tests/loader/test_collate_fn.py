"""`collate_fn`, which makes the batches in place of the loader's padding."""

import pickle
import random

import cloudpickle
import numpy as np
import pytest

import shardloader as sl

DATA = {"ids": [[1, 2, 3], [4], [5, 6], [7]], "label": np.arange(4), "text": [*"abcd"]}


def load(source=DATA, recipe=2, **options):
    return sl.load(source, recipe, **{"workers": 0, "collate_fn": list, **options})


def test_it_gets_stored_rows_as_dicts_between_the_two_transforms(plain):
    first, _ = loader = load(fields={"x": sl.Field("ids", dtype="int16"), "label": "label"})
    assert plain(first) == [{"x": [1, 2, 3], "label": 0}, {"x": [4], "label": 1}]
    assert first[0]["x"].dtype == np.int16 and type(first[0]["label"]) is int
    assert loader.stats().rows == 4 and not loader.stats().kernel_batches
    options = {"transform": lambda row: {"n": len(row["ids"])}, "batch_transform": tuple}
    assert list(load(**options)) == [({"n": 3}, {"n": 1}), ({"n": 2}, {"n": 1})]


def test_single_numbers_are_pythons_own_unless_that_would_widen_a_float():
    (rows,) = load({"a": [True, False], "b": [0.5, 1.0], "c": np.ones(2, np.float32)})
    assert list(map(type, rows[0].values())) == [bool, float, np.float32]


def test_it_gets_items_as_they_are_and_cannot_change_the_dataset():
    def popped(rows):
        return [row.pop("label") for row in rows]

    assert list(load(sl.Items([("a", [1]), ("b", [2, 3])]))) == [[("a", [1]), ("b", [2, 3])]]
    loader = load([{"label": "x"}, {"label": "y"}], collate_fn=popped)
    assert list(loader) == list(loader) == [["x", "y"]]
    fields = {"label": sl.Field(classes=["y", "x"])}
    assert list(load([{"label": "x"}, {"label": "y"}], collate_fn=popped, fields=fields)) == [
        [1, 0]
    ]


def test_rows_come_as_the_recipe_has_chosen_and_cut_them(plain):
    recipe = sl.Buckets(2, widths=[1, 2], too_long="truncate")
    source = {"ids": DATA["ids"], "labels": DATA["ids"]}
    batches = plain(loader := load(source, recipe, collate_fn=lambda rows: {"r": rows}, index=True))
    assert sorted(batch["_index"] for batch in batches) == [[0, 2], [1, 3]]
    for batch in batches:
        assert [row["labels"] for row in batch["r"]] == [
            DATA["ids"][n][:2] for n in batch["_index"]
        ]
    assert loader.stats().truncated_rows == 1


def test_its_draws_are_the_same_in_a_process_and_after_pickling():
    def drawn(rows):
        return [(row["text"], random.random()) for row in rows]

    with pickle.loads(cloudpickle.dumps(load(collate_fn=drawn, workers=(0, 1)))) as loader:
        assert list(loader) == list(load(collate_fn=drawn))


def test_its_error_names_the_rows_or_skips_them():
    def inverse(rows):
        return [1 / row["label"] for row in rows]

    with pytest.raises(ZeroDivisionError, match="in collate_fn, on the dict, rows 0"):
        list(load(collate_fn=inverse))
    assert list(loader := load(collate_fn=inverse, on_error="skip")) == [[1 / 2, 1 / 3]]
    assert loader.stats().skipped_rows == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": sl.Packed(4, 1)}, "Packed.*joins rows"),
        ({"recipe": sl.Concat(4, 1)}, "Concat.*joins rows"),
        ({"recipe": sl.Rows(3, last="pad")}, 'last="pad"'),
        ({"batch_transform": sl.CausalLM()}, "CausalLM"),
        ({"index": True}, "must return a dict"),
        ({"collate_fn": 3}, "collate_fn"),
    ],
)
def test_what_cannot_go_with_it_is_refused(options, message):
    with pytest.raises(sl.ConfigError, match=message):
        list(load(**options))
