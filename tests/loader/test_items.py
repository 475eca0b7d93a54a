"""Any dataset with a length, as a source."""

import collections
import importlib
import os
import pickle
import random
import threading

import cloudpickle
import numpy as np
import pytest

import shardloader as sl

Pair = collections.namedtuple("Pair", "x y")
LENGTHS = [1 + n * 7 % 11 for n in range(60)]


def dataset(item, rows=60):
    class Dataset:
        def __len__(self):
            return rows

        def __getitem__(self, row):
            return item(row)

    return Dataset()


def sentence(row):
    ids = np.arange(100 * row, 100 * row + LENGTHS[row])
    return {"ids": ids, "loss_mask": ids % 2, "label": row}


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (lambda n: n / 2, [0, 0.5]),
        (lambda n: (np.full(2, n), str(n), n > 0), [[[0, 0], [1, 1]], ["0", "1"], [False, True]]),
        (lambda n: [np.arange(2) * n, n], [[[0, 0], [0, 1]], [0, 1]]),
        (lambda n: {"x": [n, n], 3: None}, {"x": [[0, 0], [1, 1]], 3: [None, None]}),
        (lambda n: {"a": {"b": [5] * n}}, {"a": {"b": [[0], [5]], "b_length": [0, 1]}}),
    ],
)
def test_a_batch_has_the_shape_of_an_item(item, expected, plain):
    assert plain(sl.load(dataset(item, 2), 2, workers=0)) == [expected]


def test_a_list_of_named_tuples_gives_named_tuples_of_their_types():
    (batch,) = sl.load([Pair(np.float32(1), 2), Pair(np.float32(3), 4)], 2, workers=0)
    assert (type(batch), batch.x.dtype, batch.y.dtype) == (Pair, np.float32, np.int64)


def test_a_field_that_varies_has_its_lengths_in_every_batch():
    loader = sl.load(dataset(lambda n: {**sentence(n), "x": np.ones(3)}), 1, workers=0)
    keys = {"ids", "ids_length", "loss_mask", "loss_mask_length", "label", "x"}
    assert all(batch.keys() == keys for batch in loader)


@pytest.mark.parametrize(
    "recipe",
    [
        sl.Buckets(4),
        sl.Buckets(4, widths=[4, 8], too_long="truncate", last="pad"),
        sl.Budget(30),
        sl.Packed(16, 2),
        sl.Concat(8, 2),
    ],
    ids=repr,
)
def test_with_known_lengths_items_give_what_stored_rows_do(recipe, plain):
    rows = [sentence(row) for row in range(60)]
    stored = {name: [row[name] for row in rows] for name in rows[0]}
    items = sl.Items(dataset(sentence), ids_length=LENGTHS)
    options = {"shuffle": True, "index": True, "workers": 0}
    for more in ({}, {"batch_transform": sl.CausalLM()}, {"fields": {"x": sl.Field("ids", pad=9)}}):
        loaders = [sl.load(source, recipe, **options, **more) for source in (items, stored)]
        assert plain(loaders[0]) == plain(loaders[1])


def test_known_columns_choose_and_group_rows_without_fetching_others(column):
    fetched = set()
    items = sl.Items(dataset(lambda n: fetched.add(n) or sentence(n)), size=LENGTHS)
    loader = sl.load(sl.Select(items, lambda c: c["size"] < 6), sl.Budget(10), workers=0)
    batches = list(loader)
    assert set(column(batches)) == fetched == {n for n in range(60) if LENGTHS[n] < 6}
    assert max(batch["ids"].size for batch in batches) == 10


@pytest.mark.extras
def test_the_stream_survives_workers_a_death_a_pickle_and_a_resume(plain, tmp_path):
    trainer, marker = os.getpid(), tmp_path / "died"

    def item(row):
        if row == 33 and os.getpid() != trainer and not marker.exists():
            marker.touch()
            os._exit(1)
        return {"row": row, "noise": np.random.rand(2) + random.random()}

    mix = sl.Mix([(dataset(item), 1), (dataset(lambda n: item(n + 100), 5), 1)], rows=120)
    inline, loader = (sl.load(mix, 8, shuffle=True, workers=w) for w in (0, "auto"))
    expected, batches = plain(inline), iter(loader)
    first = plain([next(batches) for _ in range(3)])
    resumed = sl.load(mix, 8, shuffle=True, workers=0)
    resumed.load_state_dict(loader.state_dict())
    copy = pickle.loads(cloudpickle.dumps(resumed))
    assert first + plain(batches) == first + plain(resumed) == first + plain(copy) == expected
    assert (loader.stats().executor, loader.stats().restarts) == ("processes", 1)


def test_getitems_fetches_a_batch_at_once_and_a_bad_row_is_named(column):
    data, calls = dataset(lambda n: {"label": 12 // (n - 5)}, 8), []
    type(data).__getitems__ = lambda self, rows: calls.append(rows) or [self[n] for n in rows]
    with pytest.raises(ZeroDivisionError) as caught:
        list(sl.load(data, 4, workers=0))
    assert calls == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "in __getitem__, on the Dataset, row 5" in caught.value.__notes__
    loader = sl.load(data, 4, workers=0, on_error="skip")
    assert (len(column(loader)), loader.stats().skipped_rows) == (7, 1)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (dataset(lambda n: np.ones((2, n + 1))), {}, "only a first dimension can be padded"),
        (dataset(lambda n: {str(n): n}), {}, "a dict of '0' in one row and a dict of '1'"),
        (dataset(lambda n: {"a": n or None}), {}, "a number in one item and None"),
        (dataset(lambda n: (n, n)), {"index": True}, "need items that are dicts"),
        (dataset(sentence), {"fields": ["idz"]}, "no field 'idz', only 'ids'"),
        (dataset(sentence), {"batches": sl.Buckets(2)}, "ids_length=lengths"),
        (
            sl.Items(dataset(sentence), ids_length=[1] * 60),
            {"batches": sl.Budget(9)},
            "has 8 items",
        ),
        (sl.Mix([(dataset(sentence), 1), (np.arange(3), 1)]), {}, "not both"),
    ],
)
def test_items_that_make_no_batch_are_refused(source, options, message):
    with pytest.raises(sl.ShardloaderError, match=message):
        list(sl.load(source, **{"batches": 2, "workers": 0, **options}))


def test_a_dataset_with_an_open_handle_is_told_where_to_open_it():
    data = dataset(int)
    data.lock = threading.Lock()
    with pytest.raises(sl.ConfigError, match="in __getitem__"):
        sl.load(data, 2)
    assert len(list(sl.load(data, 2, workers=0))) == 30


@pytest.mark.extras
def test_torch_datasets_batch_as_in_torch():
    torch = importlib.import_module("torch")
    tensors = torch.rand(9, 3, 4), torch.rand(9).bfloat16(), torch.arange(9)
    data = torch.utils.data.Subset(torch.utils.data.TensorDataset(*tensors), range(1, 8))
    ours, theirs = sl.load(data, 3, output="torch"), torch.utils.data.DataLoader(data, 3)
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

        def __len__(self):
            return 9

    with pytest.raises(sl.ConfigError, match=r"sl\.pipes"):
        sl.load(Stream(), 3)


@pytest.mark.parametrize("recipe", [8, sl.Budget(8, too_long="truncate"), sl.Concat(8, 2)])
def test_the_loss_mask_counts_though_fields_name_only_the_tokens(recipe, plain):
    items = sl.Items(dataset(sentence), ids_length=LENGTHS)
    named, every = (
        plain(sl.load(items, recipe, fields=fields, batch_transform=sl.CausalLM(), workers=0))
        for fields in ({"input": "ids"}, ["ids", "loss_mask"])
    )
    assert named == every


def test_a_transform_that_works_in_place_leaves_the_dataset_as_it_was(plain):
    def raised(row):
        row["x"] += 1
        row["pair"].x.append(7)
        row["n"] += 1
        return row

    rows = [{"x": np.zeros(1), "pair": Pair([5], 0), "n": 0}]
    loader = sl.load(rows, 1, transform=raised, workers=0)
    assert plain(loader) == plain(loader) == [{"x": [[1]], "pair": [[[5, 7]], [0]], "n": [1]}]


def test_large_hashes_are_not_rounded():
    (batch,) = sl.load([2**63 + 1, 1], 2, workers=0)
    assert batch.tolist() == [2**63 + 1, 1]
    fields = {"both": sl.Field(["a", "b"], dtype="int64")}
    (batch,) = sl.load([{"a": 2**60 + 1, "b": 1.0}], 1, fields=fields, workers=0)
    assert batch["both"].tolist() == [[2**60 + 1, 1]]
    with pytest.raises(sl.DataError, match="no dtype holds both"):
        list(sl.load([2**63 + 1, -1], 2, workers=0))


def test_fill_replaces_none_in_an_item(plain):
    fields = {"a": sl.Field(fill=-1), "both": sl.Field(["a", "b"], dtype="float32", fill=9)}
    loader = sl.load([{"a": None, "b": 1}, {"a": 2, "b": None}], 2, fields=fields, workers=0)
    assert plain(loader) == [{"a": [-1, 2], "both": [[9, 1], [2, 9]]}]


def test_a_column_that_is_not_known_is_asked_for():
    with pytest.raises(sl.ConfigError, match=r"sl.Items\(dataset, label=values\)"):
        sl.load(sl.Select(dataset(sentence), lambda c: c["label"] > 0), 2)


def test_a_list_of_sources_is_not_taken_for_rows():
    with pytest.raises(sl.ConfigError, match=r"combine them with sl\.Mix"):
        sl.load(list(sl.split(np.arange(4), {"a": 0.5, "b": 0.5}).values()), 2)


@pytest.mark.extras
def test_an_iterable_dataset_is_taken_for_paths_only_if_it_names_shards(tmp_path):
    import torch

    class Lines(torch.utils.data.IterableDataset):
        def __init__(self, line):
            self.line = line

        def __iter__(self):
            return iter([self.line])

    for text in ("some text", "what? " * 1000, "a\0b", ""):
        with pytest.raises(sl.ConfigError, match=r"sl\.pipes"):
            sl.load(Lines(text), 2)
    np.savez(tmp_path / "a.npz", x=np.arange(2))
    assert next(iter(sl.load(Lines(str(tmp_path / "a.npz")), 2)))["x"].tolist() == [0, 1]


def spanned(row):
    """Its `spans` are as long as its tokens in the first rows only."""
    ids = np.arange(100 * row, 100 * row + LENGTHS[row])
    return {"ids": ids, "tags": -ids, "spans": ids if row < 30 else ids[:1]}


def test_every_batch_cuts_the_same_fields_along_with_the_tokens():
    items = sl.Items(dataset(spanned), ids_length=LENGTHS)
    batches = list(sl.load(items, sl.Concat(8, 2), workers=0))
    assert all(batch.keys() == batches[0].keys() for batch in batches)
    assert {"tags_segment", "spans_length"} <= batches[0].keys()
    assert all(np.array_equal(batch["tags"], -batch["ids"]) for batch in batches)


def test_an_item_that_differs_from_the_probed_ones_is_named_and_not_cut():
    def item(row):
        ids = sentence(row)["ids"]
        return {"ids": ids, "tags": np.append(ids, 0) if row == 2 else ids}

    items = sl.Items(dataset(item), ids_length=LENGTHS)
    with pytest.raises(sl.DataError, match="row 2: field 'tags' has 5 items and 'ids' has 4"):
        list(sl.load(items, sl.Concat(8, 2), workers=0))
    loader = sl.load(items, sl.Concat(8, 2), workers=0, on_error="skip")
    assert all(np.array_equal(batch["tags"], batch["ids"]) for batch in loader)
    assert loader.stats().skipped_rows


def test_the_longest_item_is_among_those_that_are_probed():
    lengths = [9 if row == 2 else 4 for row in range(60)]
    data = dataset(lambda row: {"ids": np.ones(lengths[row], int), "box": np.ones(4)})
    batches = list(sl.load(sl.Items(data, ids_length=lengths), sl.Concat(8, 2), workers=0))
    assert all(batch["box"].shape[-1] == 4 and "box_segment" not in batch for batch in batches)


def test_with_workers_the_trainer_fetches_no_item(plain):
    trainer = os.getpid()

    def item(row):
        if os.getpid() == trainer:
            pytest.fail("the trainer fetched an item")
        return spanned(row)

    loaders = [
        sl.load(sl.Items(dataset(fetch), ids_length=LENGTHS), sl.Concat(8, 2), workers=workers)
        for fetch, workers in ((item, (0, 2)), (spanned, 0))
    ]
    assert plain(loaders[0]) == plain(loaders[1])
