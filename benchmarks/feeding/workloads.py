"""The rows that are sent to the device, as shardloader reads them and as its peers do."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice, repeat
from pathlib import Path

import numpy as np
from torch.utils.data import default_collate

import shardloader as sl
from benchmarks import workloads
from benchmarks.contest.jobs import make_job, settle
from benchmarks.entrants.table import Table
from benchmarks.entrants.torch_loader import collate_tensors
from benchmarks.feeding.clock import Feed, sized
from benchmarks.media import write_photos
from benchmarks.storage import kept

IMAGE_BATCH = sized(256, 64, 4)


@dataclass(frozen=True)
class Workload:
    title: str
    field: str
    feed: Callable
    """shardloader's `Feed`. Keywords go to `sl.load`."""
    take: Callable[[np.ndarray, Callable], dict]
    """The peers' code, which gathers these rows into arrays from this `np.empty`."""
    collate: Callable[[list[int]], dict]
    """The usual code for torch, which reads these rows one by one and makes tensors of them."""
    plan: list[np.ndarray]
    """The rows of each batch of one shuffled epoch, which the peers get for free."""
    run: int
    """Batches a task, for peers that can pay for a message once for many."""


@contextmanager
def endless(source, batches, **options) -> Iterator[Iterator[dict]]:
    with sl.load(source, batches, shuffle=True, **options) as loader:
        yield chain.from_iterable(repeat(loader))


def ready(feed: Feed, count: int, convert: Callable) -> Feed:
    """The feed's first batches over and over, with each array converted beforehand."""
    with feed() as batches:
        made = [{name: convert(a) for name, a in batch.items()} for batch in islice(batches, count)]
    return lambda: nullcontext(cycle(made))


def _of_peers(name: str, title: str, **changes) -> Workload:
    job = replace(make_job(name), **changes)
    settle(job)
    table, recipe = Table.mapped(job), sl.Buckets if job.ragged else sl.Rows
    for rows in table.plan(0):  # maps the pages, and builds the masks once for all workers
        table.take(rows)
    feed = partial(endless, job.shards, recipe(job.size))

    def collate(rows: list[int]) -> dict:
        return collate_tensors(job, [table.row(row) for row in rows])

    return Workload(title, job.field, feed, table.take, collate, table.plan(0), job.run)


def sentences() -> Workload:
    return _of_peers("sentences", "*sentences*")


def small_tables() -> Workload:
    return _of_peers("tabular", "*tabular*")


def large_tables() -> Workload:
    return _of_peers("tabular", "*tabular* in batches of 8,192", size=8192, run=1)


def raw_images() -> Workload:
    return _of_peers("images", "*images*", size=IMAGE_BATCH)


def many_fields() -> Workload:
    shards, size = workloads.clicks(), 4096
    rows = workloads.SHARDS * workloads.TABULAR_ROWS
    with sl.load(shards, rows, workers=0) as loader:
        (columns,) = ({name: array.copy() for name, array in batch.items()} for batch in loader)

    def take(rows: np.ndarray, empty: Callable) -> dict:
        # Any mode but "raise" writes straight into the array that it is given.
        return {
            name: array.take(rows, 0, empty((len(rows), *array.shape[1:]), array.dtype), "clip")
            for name, array in columns.items()
        }

    def collate(rows: list[int]) -> dict:
        return default_collate([{n: array[row] for n, array in columns.items()} for row in rows])

    plan = np.split(np.random.default_rng(0).permutation(rows), range(size, rows, size))
    return Workload(
        "28 fields", "label", partial(endless, shards, size), take, collate, plan, run=1
    )


def photos() -> Path:
    """The JPEG files of `media`, linked often enough that an epoch has work for every core."""
    originals, copies = kept("photos", write_photos), sized(16, 1, 1)

    def link(folder: Path) -> None:
        for path in originals.glob("*/*.jpg"):
            (folder / path.parent.name).mkdir(exist_ok=True)
            for copy in range(copies):
                os.link(path, folder / path.parent.name / f"{copy}-{path.name}")

    return kept(f"{copies}-links-of-photos", link)


def decoded_photos(folder: Path, size: int, device: str, **image) -> Feed:
    fields = {"image": sl.Image("data", crop="random", flip=True, **image), "label": "label"}
    files = sl.Files(folder, label="folder")
    return partial(endless, files, size, fields=fields, output="torch", device=device)
