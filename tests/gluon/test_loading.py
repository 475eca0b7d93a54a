"""GluonNLP programs, with NumPy output so that they run without MXNet."""

import subprocess
import sys

import numpy as np
import pytest

import shardloader.gluon.batchify as bf
from shardloader.gluon.loading import ArrayDataset, DatasetLoader, NumpyDataset, SimpleDataset
from shardloader.gluon.sampler import FixedBucketSampler, ShardedIterator, SplitSampler


def ragged(rows):
    return np.array(rows, dtype=object)


@pytest.fixture
def bert_files(tmp_path):
    """Three files of 20 rows. A row's label is its number, which is also each of its ids."""
    for part in range(3):
        labels = np.arange(20 * part, 20 * part + 20)
        np.savez(
            tmp_path / f"part-{part}.npz",
            input_ids=ragged([np.full(1 + n % 7, n, np.uint16) for n in labels]),
            masked_ids=ragged([[int(n)] * (n % 3) for n in labels]),
            next_label=labels,
        )
    return str(tmp_path / "part-*.npz")


def bert_loader(files, batchify_fn, workers=0, **options):
    def prepare_dataset(names):
        return NumpyDataset(names[0] if workers else names, allow_pickle=True)

    def prepare_sampler(dataset, batch_size):
        lengths = dataset.transform(lambda ids, masked, label: len(ids))
        return FixedBucketSampler(lengths, batch_size, num_buckets=2, shuffle=True)

    return DatasetLoader(
        files,
        file_sampler=SplitSampler(3),
        dataset_fn=prepare_dataset,
        batch_sampler_fn=prepare_sampler,
        batch_sampler_params={"batch_size": 4},
        batchify_fn=batchify_fn,
        num_dataset_workers=workers,
        num_batch_workers=workers,
        **{"output": "numpy", **options},
    )


def listed(loader):
    return [[(field.dtype, field.tolist()) for field in batch] for batch in loader]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bert_program_takes_the_kernels_path_and_gets_the_slow_paths_batches(bert_files, workers):
    batchify = bf.Tuple(bf.Pad(), bf.Pad(-1), bf.Stack())
    plain = bf.Tuple(bf.Pad().plain, bf.Pad(-1).plain, bf.Stack().plain).plain
    with (
        bert_loader(bert_files, batchify, workers) as fast,
        bert_loader(bert_files, lambda rows: plain(rows)) as slow,
    ):
        first = listed(fast)
        assert first == listed(slow)
        assert sorted(label for batch in first for label in batch[2][1]) == list(range(60))
        assert (fast.stats().kernel_batches, slow.stats().kernel_batches) == (len(first), 0)
        assert listed(fast) == listed(slow) != first


def test_a_pad_value_that_does_not_fit_is_refused_by_the_members_name(bert_files):
    with (
        bert_loader(bert_files, bf.Tuple(bf.Pad(-100), bf.Pad(), bf.Stack())) as loader,
        pytest.raises(ValueError, match=r"'input_ids' is uint16.*-100"),
    ):
        next(iter(loader))


@pytest.mark.extras
def test_the_same_program_can_give_tensors(bert_files):
    import torch

    with bert_loader(
        bert_files, bf.Tuple(bf.Pad(), bf.List(), bf.Stack()), output="torch"
    ) as loader:
        ids, masked, labels = next(iter(loader))
    assert (ids.dtype, type(masked), labels.dtype) == (torch.int32, list, torch.int64)


@pytest.mark.parametrize(
    ("workers", "circle", "expected"), [(0, 1, "str"), (0, 3, "list"), (1, 1, "list")]
)
def test_a_bare_path_comes_only_where_gluonnlp_gave_one(bert_files, workers, circle, expected):
    with DatasetLoader(
        bert_files,
        "sequential",
        dataset_fn=lambda paths, suffix: SimpleDataset([type(paths).__name__ + suffix]),
        batch_sampler_fn=lambda dataset: [[0]],
        dataset_params={"suffix": "!"},
        batchify_fn=bf.List(),
        num_dataset_workers=workers,
        circle_length=circle,
        output="numpy",
    ) as loader:
        assert list(loader) == [[expected + "!"]] * (3 // circle)


def test_sharded_iterators_share_out_a_files_batches(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(30))

    def part(index):
        def prepare_sampler(dataset):
            return ShardedIterator(FixedBucketSampler([1] * 30, 4, shuffle=True), 2, index)

        files = str(tmp_path / "*.npy")
        with DatasetLoader(files, [0], NumpyDataset, prepare_sampler, output="numpy") as loader:
            return np.concatenate(list(loader)).tolist()

    assert sorted(part(0) + part(1)) == list(range(30))


def test_datasets_behave_as_gluonnlps(tmp_path):
    np.savez(tmp_path / "two.npz", b=np.arange(3), a=np.arange(3) * 10)
    np.save(tmp_path / "one.npy", np.arange(3))
    two, one = NumpyDataset(str(tmp_path / "two.npz")), NumpyDataset(str(tmp_path / "one.npy"))
    assert (two.keys, one.keys) == (["a", "b"], None)
    assert two.get_field("b").tolist() == list(one) == [0, 1, 2]
    pairs = [(0, 0), (10, 1), (20, 2)]
    for dataset in (two, ArrayDataset([0, 10, 20], np.arange(3)), SimpleDataset(pairs)):
        assert (len(dataset), dataset[-1]) == (3, (20, 2))
        assert list(dataset.transform(lambda a, b: a + b, lazy=False)) == [0, 11, 22]
        assert dataset.transform_first(lambda a: -a)[1] == (-10, 1)


def test_importing_the_modules_imports_no_mxnet():
    code = "import sys, shardloader.gluon.loading, shardloader.gluon.batchify as b; b.Pad()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'mxnet' not in sys.modules"], check=True)
