import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardloader.batchify import List, Pad, Stack, Tuple
from shardloader.batchify.structures import default_batchify
from shardloader.batchify.vectorised import vectorise
from shardloader.columns.allocator import Packer
from shardloader.columns.datasets import ArrayDataset, SimpleDataset
from shardloader.columns.layout import Selection
from shardloader.errors import ConfigError

ROWS = 12
RAGGED = [np.arange(i % 5, dtype=np.uint16) + i for i in range(ROWS)]
FRAMES = [np.full((i % 3, 2), i, np.float32) for i in range(ROWS)]
DENSE = np.arange(ROWS * 4, dtype=">i4").reshape(ROWS, 4)
LABELS = np.arange(ROWS) % 2 == 0
TEXT = [f"röw {i}" for i in range(ROWS)]
FIELDS = [
    (RAGGED, Pad()),
    (RAGGED, Pad(-100, dtype="int64", round_to=4)),
    (RAGGED, Pad(7, axis=-1)),
    (RAGGED, List()),
    ([row.tolist() for row in RAGGED], Pad(-1)),
    (FRAMES, Pad(-0.5)),
    (FRAMES, Pad(axis=-2, dtype="float16")),
    (DENSE, Stack()),
    (DENSE, Stack("float32")),
    (DENSE, Pad(round_to=2)),
    (DENSE, default_batchify),
    (LABELS, Stack()),
    (TEXT, Stack()),
    (TEXT, List()),
]
batch_lists = st.lists(st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=5), min_size=1)


def described(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return (type(value), *map(described, value)) if isinstance(value, list | tuple) else value


def assert_same_on_both_paths(fn, dataset, batches):
    rows, bounds = np.concatenate(batches), np.cumsum([0, *map(len, batches)])
    selection = Selection(rows, bounds[:-1], np.diff(bounds))
    run = vectorise(fn, dataset)(selection, Packer(lambda n: np.empty(n, np.uint8))).batches
    slow = [fn([dataset[i] for i in rows[a:b]]) for a, b in pairwise(bounds)]
    assert described(list(pickle.loads(pickle.dumps(run)))) == described(slow)


@given(st.lists(st.sampled_from(FIELDS), min_size=1, max_size=3), batch_lists)
def test_the_kernels_path_equals_the_slow_path(fields, batches):
    columns, fns = zip(*fields, strict=True)
    fn = Tuple(fns) if len(fns) > 1 else fns[0]
    assert_same_on_both_paths(fn, ArrayDataset(*columns), batches)


def test_the_default_takes_the_kernels_path():
    dataset = ArrayDataset(DENSE, LABELS, TEXT)
    assert_same_on_both_paths(default_batchify, dataset, [[3, 1], [0]])


class Own(Pad):
    def __call__(self, data):
        return len(data)


@pytest.mark.parametrize(
    ("fn", "dataset"),
    [
        (len, ArrayDataset(RAGGED)),
        (Own(), ArrayDataset(RAGGED)),
        (Tuple(Pad(), len), ArrayDataset(RAGGED, LABELS)),
        (Tuple(Pad(), Stack(), Stack()), ArrayDataset(RAGGED, LABELS)),
        (Stack(), ArrayDataset(LABELS, LABELS)),
        (Stack(), ArrayDataset(RAGGED)),
        (Stack(), ArrayDataset(np.array(TEXT))),
        (Pad(), ArrayDataset(LABELS)),
        (Pad(axis=1), ArrayDataset(FRAMES)),
        (Pad(round_to=3), ArrayDataset(DENSE)),
        (Pad(), ArrayDataset(RAGGED).transform(lambda row: row[:1])),
        (Stack(), SimpleDataset([{}, {}])),
        (Stack(), [1, 2]),
    ],
)
def test_anything_else_is_left_to_the_slow_path(fn, dataset):
    assert vectorise(fn, dataset) is None


def test_a_bad_pad_value_is_refused_before_any_batch():
    with pytest.raises(ConfigError, match="'1' is uint16"):
        vectorise(Tuple(Stack(), Pad(-100)), ArrayDataset(LABELS, RAGGED))
