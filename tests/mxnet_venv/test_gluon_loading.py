import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardloader as sl
import shardloader.gluon.batchify as bf
from shardloader.gluon.loading import DatasetLoader, NumpyDataset
from shardloader.gluon.sampler import FixedBucketSampler, SplitSampler

ROWS = np.arange(500 * 20, dtype=np.float32).reshape(500, 20)


@pytest.fixture
def files(tmp_path):
    for i, part in enumerate(np.split(ROWS, 5)):
        np.save(tmp_path / f"part-{i}.npy", part)
    return str(tmp_path / "part-*.npy")


def in_order(files, **options):
    defaults = {
        "dataset_fn": lambda paths: NumpyDataset(paths if isinstance(paths, str) else paths[0]),
        "batch_sampler_fn": lambda dataset: FixedBucketSampler([1] * len(dataset), 2),
    }
    return DatasetLoader(files, SplitSampler(5, shuffle=False), **defaults | options)


def workers(dataset, batch):
    return {"num_dataset_workers": dataset, "num_batch_workers": batch}


@pytest.mark.parametrize("counts", [(0, 0), (1, 2), (2, 0)])
def test_pinned_batches_are_the_rows_in_order(array_type, files, counts):
    with in_order(files, pin_memory=True, **workers(*counts)) as loader:
        batches = list(loader)
        assert loader.stats().kernel_batches == len(batches) == 250
    assert {type(batch) for batch in batches} == {array_type}
    assert np.array_equal(np.concatenate([batch.asnumpy() for batch in batches]), ROWS)


def test_mxnets_own_datasets_and_functions_run_in_workers_in_the_trainers_mode(
    array_type, mx, files
):
    make = mx.nd.array if array_type is mx.nd.NDArray else mx.np.array
    offset = make([1000])

    def prepare_dataset(paths, scale):
        return mx.gluon.data.ArrayDataset(make(np.load(paths[0])) * scale, np.arange(100))

    def batchify(rows):
        stacked = bf.Stack()([row for row, _ in rows])
        return stacked + offset, mx.npx.is_np_array(), np.array([i for _, i in rows])

    with in_order(
        files,
        dataset_fn=prepare_dataset,
        dataset_params={"scale": make([2])},
        batchify_fn=batchify,
        **workers(1, 1),
    ) as loader:
        data, modes, numbers = zip(*loader, strict=True)
    assert {type(batch) for batch in data} == {array_type}
    assert np.array_equal(np.concatenate([batch.asnumpy() for batch in data]), ROWS * 2 + 1000)
    assert set(modes) == {mx.npx.is_np_array()}
    assert type(numbers[0]) is np.ndarray


def test_the_default_batchify_stacks_mxnet_rows(array_type, mx, files):
    def prepare_dataset(paths):
        from mxnet import gluon, nd, npx

        rows = nd.array(np.load(paths[0]))
        return gluon.data.ArrayDataset(
            rows.as_np_ndarray() if npx.is_np_array() else rows, range(100)
        )

    with in_order(files, dataset_fn=prepare_dataset, **workers(1, 1)) as loader:
        batch = next(iter(loader))
    assert [type(field) for field in batch] == [array_type] * 2
    assert np.array_equal(batch[0].asnumpy(), ROWS[:2])


def test_workers_that_need_no_mxnet_do_not_import_it(mx, files):
    mx.npx.set_np()
    batchify = bf.Tuple(bf.Stack(), lambda rows: "mxnet" in sys.modules)
    pairs = {"dataset_fn": lambda paths: [(1, 2), (3, 4)], "batchify_fn": batchify}
    with in_order(files, **pairs, **workers(1, 1)) as loader:
        batch, imported = next(iter(loader))
    assert (type(batch), imported) == (mx.np.ndarray, False)


def test_list_keeps_the_kernels_path_and_its_numpy_rows(array_type, files):
    def prepare_dataset(path):
        return sl.ArrayDataset(np.load(path), np.load(path))

    batchify = bf.Tuple(bf.Stack(), bf.List())
    with in_order(files, dataset_fn=prepare_dataset, batchify_fn=batchify) as loader:
        stacked, rows = next(iter(loader))
        assert loader.stats().kernel_batches > 0
    assert (type(stacked), type(rows), type(rows[0])) == (array_type, list, np.ndarray)


def test_a_list_of_index_lists_gives_a_batch_for_each_device(array_type, files):
    with in_order(files, batch_sampler_fn=lambda dataset: [[[0, 1], [2]]]) as loader:
        batch = next(iter(loader))
    assert [(type(part), part.shape) for part in batch] == [
        (array_type, (2, 20)),
        (array_type, (1, 20)),
    ]


def test_load_gives_mxnet_arrays_too(array_type, files):
    with sl.load(files, 100, output="mxnet") as loader:
        batch = next(iter(loader))["data"]
    assert type(batch) is array_type
    assert np.array_equal(batch.asnumpy(), ROWS[:100])


def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples" / "mxnet_gluon.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
