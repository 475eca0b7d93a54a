"""Batches that the user's code has a part in: their layout, and their way out of a worker."""

from itertools import count

import numpy as np
import pyarrow as pa
import pytest

import shardloader as sl
from shardloader.execution.generators import call_seeded, generators_put_back

CHATS = {"ids": [[5, 6, 7], [8, 9]], "loss_mask": [[0, 0, 1], [0, 1]], "score": [1, 0]}
AS_LABELS = {"input_ids": "ids", "labels": "ids"}
ITEMS = [dict(zip(CHATS, row, strict=True)) for row in zip(*CHATS.values(), strict=True)]


@pytest.mark.parametrize("source", [CHATS, ITEMS, sl.Mix([({"ids": [[1]]}, 1), (CHATS, 1)])])
def test_labels_that_would_pass_over_the_loss_mask_are_refused(source):
    with pytest.raises(sl.ConfigError, match=r"'loss_mask'.*sl\.CausalLM\(\)"):
        list(sl.load(source, 2, fields=AS_LABELS, workers=0))


@pytest.mark.parametrize("source", [CHATS, ITEMS])
def test_the_remedies_for_those_labels_work(source):
    def labels(fields, **options):
        (batch,) = sl.load(source, 2, fields=fields, workers=0, **options)
        return batch["labels"].tolist()

    assert labels(AS_LABELS, batch_transform=sl.CausalLM()) == [[-100, -100, 7], [-100, 9, -100]]
    assert labels(AS_LABELS | {"loss_mask": "loss_mask"}) == [[5, 6, 7], [8, 9, 0]]
    assert labels({"input_ids": "ids", "labels": "score"}) == [1, 0]


def rows_of(lengths, as_items):
    rows = [{"ids": np.ones(length, int)} for length in lengths]
    return sl.Items(rows, ids_length=lengths) if as_items else {"ids": [r["ids"] for r in rows]}


@pytest.mark.parametrize("as_items", [False, True])
def test_a_new_field_has_one_layout_in_every_batch(as_items):
    def widths(transform):
        source, recipe = rows_of([2, 3, 2, 5], as_items), sl.Buckets(1, round_to=8)
        return {b["new"].shape[1] for b in sl.load(source, recipe, transform=transform, workers=0)}

    assert widths(lambda row: {**row, "new": row["ids"] + 1}) == {8}
    assert widths(lambda row: {**row, "new": row["ids"][:2]}) == {2}


def test_a_later_row_in_which_a_new_field_stops_following_the_tokens_is_refused():
    source, recipe = rows_of([2, 3] * 40 + [5], False), sl.Buckets(9, round_to=8)
    options = {"transform": lambda row: {**row, "new": row["ids"][:3]}, "workers": 0}
    with pytest.raises(sl.DataError, match=r"row 80.*like=False"):
        list(sl.load(source, recipe, **options))
    fields = {"new": sl.Field(like=False)}
    assert {b["new"].shape[1] for b in sl.load(source, recipe, fields=fields, **options)} == {3}


def test_whatever_a_batch_transform_returns_leaves_a_worker_as_it_was():
    buffer = np.zeros((2, 1, 1, 3), np.float16)
    forms = [
        lambda n: {"a": buffer, "b": np.arange(n * n)[::2], "text": [str(n)], "n": n, "no": None},
        lambda n: (np.full((n % 3 * 40_000, 2), n), np.array([n > 3])),
        lambda n: np.full((n, 2), n).T,
        lambda n: [np.float32(n), {"a": buffer}],
    ]

    def transform(batch):
        buffer[:] = number = int(batch["data"][0])
        return forms[number // 30](number)

    ours = sl.load(np.arange(120), 1, batch_transform=transform, workers=(0, 1))
    for number, batch in zip(count(), list(ours), strict=False):
        expected = transform({"data": [number]})
        assert type(batch) is type(expected)
        np.testing.assert_equal(batch, expected)
    assert number == 119


@pytest.mark.extras
def test_the_kernel_gives_the_items_of_torchs_own_datasets():
    import torch
    from torch.utils.data import ConcatDataset, Subset, TensorDataset

    class Doubled(TensorDataset):
        def __getitem__(self, row):
            return tuple(2 * part for part in super().__getitem__(row))

    one, other = (TensorDataset(torch.rand(n, 2, 3), torch.arange(n)) for n in (9, 5))
    joined = Subset(ConcatDataset([Subset(one, [8, -2, 0, 0]), other]), range(8, 0, -1))
    for dataset, on_kernel in (joined, True), (Doubled(*one.tensors), False):
        source = sl.Select(dataset, range(1, 8))
        ours = sl.load(source, 3, shuffle=True, output="torch", workers=0)
        by_rows = sl.load(source, 3, shuffle=True, output="torch", workers=0, transform=tuple)
        torch.testing.assert_close(list(ours), list(by_rows), rtol=0, atol=0)
        assert bool(ours.stats().kernel_batches) == on_kernel


@pytest.mark.parametrize("seed", [0, 1, 2**32, 2**64 - 1, 0x1234_5678_9ABC_DEF0])
def test_numpy_is_seeded_as_by_its_own_function(seed):
    def draws():
        return np.random.standard_normal(701).tolist()  # an odd count leaves one for later

    with generators_put_back():
        np.random.seed([seed % 2**32, seed >> 32])
        assert draws() == call_seeded(seed, draws)


@pytest.mark.parametrize("drawn", [1, 2])
def test_numpy_goes_on_after_a_batch_as_if_none_had_been_made(drawn):
    with generators_put_back():
        np.random.seed(7)
        before = np.random.standard_normal(drawn).tolist()
        list(sl.load(np.ones(3), 1, batch_transform=lambda _: np.random.randn(1), workers=0))
        after = np.random.standard_normal(3).tolist()
    assert before + after == np.random.RandomState(7).standard_normal(drawn + 3).tolist()


def test_text_that_is_cut_inside_a_character_is_refused():
    utf8, ends = "aé€b".encode(), np.array([0, 1, 3, 4, 7], np.int32)
    text = pa.StringArray.from_buffers(4, pa.py_buffer(ends), pa.py_buffer(utf8))
    assert [batch["data"] for batch in sl.load(text[:2], 1)] == [["a"], ["é"]]
    with pytest.raises(sl.DataError, match="not UTF-8"):
        list(sl.load(text, 4))


def large_row(row):
    return {"x": np.full((128, 128), row["n"], np.float32).T, "n": row["n"]}


@pytest.mark.parametrize("workers", [0, (0, 2)])
@pytest.mark.parametrize("source", [{"n": np.arange(100)}, [{"n": n} for n in range(100)]])
def test_batches_of_large_rows_keep_their_values(source, workers):
    with sl.load(source, 8, transform=large_row, workers=workers) as loader:
        batches = list(loader)
    images = np.concatenate([batch["x"] for batch in batches])
    assert images.shape == (100, 128, 128) and (np.arange(100) == images.T).all()
    assert all(batch["x"].flags.c_contiguous and batch["x"].flags.writeable for batch in batches)
