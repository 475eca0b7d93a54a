import os
import random

import numpy as np
import pytest

import shardloader as sl
from shardloader.batchify import Pad, Stack, Tuple


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npy")
    rows = np.random.default_rng(0).random((5, 100, 20))
    for number, part in enumerate(rows):
        np.save(folder / f"part_{number}.npy", part)
    return folder, rows


def in_order(length):
    return sl.SplitSampler(length, shuffle=False)


@pytest.mark.parametrize("workers", [(1, 1), (1, 2), (2, 1), (2, 2), (0, 0), (0, 1), (1, 0)])
def test_five_files_give_their_rows_in_order(files, workers):
    folder, rows = files
    with sl.DatasetLoader(
        f"{folder}/*.npy",
        in_order(5),
        lambda paths: sl.NumpyDataset(paths[0]),
        lambda dataset, size: sl.FixedBucketSampler([1] * len(dataset), size, 1),
        batch_sampler_params={"size": 2},
        num_dataset_workers=workers[0],
        num_batch_workers=workers[1],
        pin_memory=True,
    ) as loader:
        batches = list(loader)
        assert (loader.stats().kernel_batches, loader.stats().pinning, loader.epoch) == (
            250,
            "mlock",
            1,
        )
    assert len(batches) == 250 and np.array_equal(np.concatenate(batches), rows.reshape(500, 20))


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_repeated_file_gives_its_rows_twice_and_is_loaded_once(files, tmp_path, workers):
    folder, rows = files

    def load(paths):
        with open(tmp_path / "loads", "a") as log:
            log.write("x")
        return sl.NumpyDataset(paths[0])

    with sl.DatasetLoader(
        f"{folder}/part_0.npy",
        sl.SplitSampler(1, repeat=2),
        load,
        sl.Rows(2),
        num_dataset_workers=workers,
        num_batch_workers=workers,
        dataset_cached=True,
        num_max_dataset_cached=1,
    ) as loader:
        batches = list(loader)
    assert len(batches) == 100 and np.array_equal(np.concatenate(batches), np.tile(rows[0], (2, 1)))
    assert (tmp_path / "loads").read_text() == "x"


def test_draws_in_every_function_are_planned_and_a_hit_equals_a_miss(corpus, plain):
    def stream(**settings):
        with sl.DatasetLoader(
            f"{corpus}/s[0-2].npz, {corpus}/s[34].npz",
            "random",
            lambda paths: sl.SimpleDataset(
                [random.random() for _ in range(5 * len(paths))]
            ).transform(lambda x: x + np.random.rand()),
            lambda dataset: sl.FixedBucketSampler([1] * len(dataset), 3, shuffle=True),
            batchify_fn=lambda rows: [*rows, random.random()],
            circle_length=2,
            dataset_cached=True,
            **settings,
        ) as loader:
            return [plain(loader) for _ in range(4)]

    expected = stream(num_max_dataset_cached=1)
    assert expected[0] != expected[1] and len(expected[0]) == 10
    assert stream(num_max_dataset_cached=50, num_dataset_workers=2, num_batch_workers=2) == expected
    assert (
        stream(num_max_dataset_cached=2, num_batch_workers=1, batch_prefetch=1, dataset_prefetch=3)
        == expected
    )


def test_built_in_batchify_takes_the_kernel_and_any_other_gives_the_same(corpus, plain):
    def run(batchify):
        loader = sl.DatasetLoader(
            f"{corpus}/*.npz",
            "sequential",
            None,
            sl.Buckets(16),
            batchify_fn=batchify,
            circle_length=3,
        )
        return len(loader), plain(loader), loader.stats().kernel_batches

    built_in = Tuple(Pad(-1, round_to=4), Stack())
    steps, batches, on_kernel = run(built_in)
    assert steps == len(batches) == on_kernel
    assert run(lambda rows: built_in(rows)) == (steps, batches, 0)


@pytest.mark.parametrize("batchify", [None, lambda rows: np.stack(rows)])
def test_a_list_of_index_lists_gives_a_batch_for_each_device(files, batchify):
    folder, rows = files
    steps = [[[0, 1], [2]], [[3], [-1, 5]]]
    loader = sl.DatasetLoader(
        f"{folder}/part_1.npy", [0], None, lambda _: steps, batchify_fn=batchify
    )
    for step, batches in zip(steps, loader, strict=True):
        assert [batch.tolist() for batch in batches] == [rows[1][part].tolist() for part in step]


@pytest.mark.extras
@pytest.mark.parametrize("prefetch", [0, 1, 6])
def test_prefetch_is_bounded(files, tmp_path, prefetch):
    def logged(name, result):
        (tmp_path / f"{name}-{os.urandom(8).hex()}").touch()
        return result

    with sl.DatasetLoader(
        f"{files[0]}/*.npy",
        in_order(5),
        lambda paths: logged("load", range(100)),
        sl.Rows(4),
        batchify_fn=lambda rows: logged("batch", rows),
        num_dataset_workers=1,
        num_batch_workers=2,
        dataset_prefetch=1,
        batch_prefetch=prefetch,
    ) as loader:
        for step, _ in enumerate(loader):
            assert len(list(tmp_path.glob("batch-*"))) <= step + 1 + prefetch
            assert len(list(tmp_path.glob("load-*"))) <= (step + prefetch + 1) // 25 + 2


def test_opaque_functions_have_no_length_on_one_rank(files):
    loader = sl.DatasetLoader(f"{files[0]}/*.npy", "random", lambda paths: range(3), sl.Rows(2))
    with pytest.raises(TypeError, match="no len"):
        len(loader)
    assert loader and len(list(loader)) == 10


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"file_patterns": "nothing/*.npy"}, "no files match"),
        ({"file_sampler": "shuffled"}, "file_sampler must be"),
        ({"file_sampler": sl.SplitSampler(5, 2), "ranks": "auto"}, "split the data twice"),
        ({"batch_sampler_fn": None}, "batch_sampler_fn is needed"),
        ({"circle_length": 0}, "circle_length"),
        ({"num_batch_workers": -1}, "num_batch_workers"),
        ({"dataset_cached": True}, "num_max_dataset_cached"),
    ],
)
def test_bad_arguments_are_value_errors(files, settings, cause):
    good = {
        "file_patterns": f"{files[0]}/*.npy",
        "file_sampler": "random",
        "batch_sampler_fn": sl.Rows(2),
    }
    with pytest.raises(ValueError, match=cause):
        sl.DatasetLoader(**{**good, **settings})


@pytest.mark.parametrize(
    ("file_sampler", "sampler", "cause"),
    [
        ([5], sl.Rows(2), "gave 5, but 5 files match"),
        ([0], lambda _: [1, 2], "lists of row numbers"),
        ([0], lambda _: [[100]], "gave row 100"),
    ],
)
def test_samplers_that_give_nonsense_are_named(files, file_sampler, sampler, cause):
    with pytest.raises((sl.ConfigError, IndexError), match=cause):
        list(sl.DatasetLoader(f"{files[0]}/*.npy", file_sampler, None, sampler))


def test_a_bad_file_or_row_is_raised_in_its_place_or_skipped(files):
    def load(paths):
        if any("part_1" in path for path in paths):
            raise OSError("unreadable")
        return sl.SimpleDataset(range(-1, 2 * len(paths))).transform(lambda n: 1 // n)

    def loader(**settings):
        return sl.DatasetLoader(
            f"{files[0]}/*.npy", [0, 1, 1, 1, 2, 3], load, sl.Rows(1), circle_length=2, **settings
        )

    with pytest.raises(OSError, match=r"in dataset_fn, on .*part_1\.npy"):
        list(loader())
    skipping = loader(on_error="skip")
    assert np.concatenate(list(skipping)).tolist() == [-1, 1, -1, 1, 0, 0]
    assert (skipping.stats().skipped_rows, skipping.stats().skipped_shards) == (2, 1)


class Negated(sl.NumpyDataset):
    def __getitem__(self, row):
        return -super().__getitem__(row)


class FirstTen(sl.NumpyDataset):
    def __len__(self):
        return 10


@pytest.mark.parametrize("batchify_fn", [None, Stack(), np.array])
def test_a_subclass_decides_its_own_rows(files, batchify_fn):
    folder, rows = files

    def read(kind):
        loader = sl.DatasetLoader(
            f"{folder}/*.npy", "sequential", lambda own: kind(*own), sl.Rows(7), {}, {}, batchify_fn
        )
        return np.concatenate(list(loader))

    assert np.array_equal(read(Negated), -rows.reshape(500, 20))
    assert np.array_equal(read(FirstTen), rows[:, :10].reshape(50, 20))
