"""A BERT-style GluonNLP program on the kernel's path and off it."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import shardloader as sl
from benchmarks.workloads import SENTENCE_ROWS, sentences
from shardloader.batchify import Pad, Stack, Tuple
from shardloader.gluon.loading import DatasetLoader, NumpyDataset

FILES = 4
FILE_ROWS = min(10_000, SENTENCE_ROWS)
ROWS = FILES * FILE_ROWS
BATCH = 64
REPEATS = 3
TORCH = "torch's DataLoader"
# Our loaders start on the next epoch while the others are timed, so theirs are timed in a row.
EPOCHS = {"kernel's path": 8, "slow path": 2, TORCH: 1}
BATCHIFY = Tuple(Pad(), Pad(), Stack())


def measure(work: Path) -> list[tuple[str, str]]:
    shards = [NumpyDataset(path) for path in sorted(sentences(work).glob("*.npz"))[:FILES]]
    return _program(shards, work / "bert")


def _program(shards: list[NumpyDataset], folder: Path) -> list[tuple[str, str]]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"part-{i}.npz" for i in range(len(shards))]
    for path, shard in zip(paths, shards, strict=True):
        ids, labels = shard.get_field("ids")[:FILE_ROWS], shard.get_field("label")[:FILE_ROWS]
        masked = np.fromiter((row[::7] for row in ids), object, len(ids))
        np.savez(path, input_ids=ids, masked_ids=masked, next_label=labels)
    return _compare(paths, cached=False) + _compare(paths, cached=True)


def _compare(paths: list[Path], cached: bool) -> list[tuple[str, str]]:
    with (
        _loader(paths[0].parent, BATCHIFY, cached) as kernel,
        _loader(paths[0].parent, lambda rows: BATCHIFY(rows), cached) as slow,
    ):
        theirs = partial(_torch_loader, paths, cached)
        loaders = [lambda: kernel, lambda: slow, cache(theirs) if cached else theirs]
        for loader in loaders:
            _drain(loader, 1)  # starts the workers and fills the caches
        jobs = zip(EPOCHS.items(), loaders, strict=True)
        seconds = _median_seconds({name: partial(_drain, ld, n) for (name, n), ld in jobs})
        assert kernel.stats().kernel_batches > 0 == slow.stats().kernel_batches
    rates = {name: ROWS * EPOCHS[name] / taken for name, taken in seconds.items()}
    what = "files kept loaded" if cached else "files unpickled each epoch"
    return [
        (f"BERT program, {what}: {name}", f"{rate:,.0f} rows/s, {rate / rates[TORCH]:.1f}x")
        for name, rate in rates.items()
    ]


def _loader(folder: Path, batchify_fn: Any, cached: bool) -> DatasetLoader:
    def prepare_sampler(dataset: NumpyDataset) -> sl.FixedBucketSampler:
        lengths = dataset.transform(lambda ids, masked, label: len(ids))
        return sl.FixedBucketSampler(lengths, BATCH, shuffle=True)

    return DatasetLoader(
        str(folder / "part-*.npz"),
        sl.SplitSampler(FILES),
        dataset_fn=lambda paths: NumpyDataset(paths[0], allow_pickle=True),
        batch_sampler_fn=prepare_sampler,
        batchify_fn=batchify_fn,
        num_dataset_workers=1,
        num_batch_workers=1,
        dataset_cached=cached,
        num_max_dataset_cached=FILES if cached else 0,
        output="torch",
    )


def _torch_loader(paths: list[Path], cached: bool) -> Iterable[Any]:
    """The same batches as a torch user would make them, with as many workers."""
    import torch

    def pad(rows: Iterable[Any]) -> Any:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)

    def collate(batch: list[Any]) -> Any:
        ids, masked, labels = zip(*batch, strict=True)
        return pad(ids), pad(masked), torch.from_numpy(np.array(labels))

    rows: list[Any] = []
    for path in paths:
        with np.load(path, allow_pickle=True) as file:
            rows += zip(file["input_ids"], file["masked_ids"], file["next_label"], strict=True)
    sampler = sl.FixedBucketSampler([len(row[0]) for row in rows], BATCH, shuffle=True)
    return torch.utils.data.DataLoader(
        rows, batch_sampler=sampler, collate_fn=collate, num_workers=2, persistent_workers=cached
    )


def _drain(loader: Callable[[], Iterable[Any]], epochs: int) -> None:
    for _ in range(epochs):
        assert sum(len(batch[2]) for batch in loader()) == ROWS


def _median_seconds(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(REPEATS):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}
