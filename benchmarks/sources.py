"""Data in memory, datasets and chosen rows."""

import tracemalloc
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, TensorDataset

import shardloader as sl
from benchmarks.conditions import cores
from benchmarks.figures import with_spread
from benchmarks.settings import scaled
from benchmarks.storage import kept
from benchmarks.timing import interleaved
from benchmarks.workloads import sentences

SECONDS = scaled(0.7, 0.02)
MANY_ROWS = scaled(100_000_000, 100_000)
Rows = list[tuple[str, str]]


def measure(work: Path) -> Rows:
    shards = sentences(work)
    table = as_table(shards)
    ours = partial(sl.load, batches=sl.Buckets(64), shuffle=True)
    half = sl.Select(shards, np.random.default_rng(0).random(len(table)) < 0.5)
    sources = {"in mapped files": shards, "in an Arrow table": table, "a `Select` of half": half}
    makers = {name: partial(ours, source) for name, source in sources.items()}
    return [
        *compared("sentences", makers, lambda batch: len(batch["label"])),
        *data_frame(),
        *hugging_face(table, work),
        *slow_items(),
        *many_rows(work),
    ]


def as_table(shards: Path) -> pa.Table:
    fields = {"ids": sl.Field(flat=True), "label": "label"}
    (rows,) = sl.load(shards, 1 << 20, fields=fields, workers=0)
    ids = pa.LargeListArray.from_arrays(rows["ids_offsets"], rows["ids"])
    return pa.table({"ids": ids, "label": rows["label"]})


def compared(what: str, makers: Mapping[str, Callable], rows_of: Callable) -> Rows:
    """Rows a second of each loader, once it runs, and their ratios to the first's."""

    def rate(make: Callable) -> float:
        loader = make()
        batches = (batch for _ in range(1 << 30) for batch in loader)
        ours = isinstance(loader, sl.DatasetLoader)
        for _ in islice(batches, 3 * len(loader) if ours else 200):
            pass
        start, rows = perf_counter(), 0
        while perf_counter() - start < SECONDS:
            rows += sum(map(rows_of, islice(batches, 64)))
        seconds = perf_counter() - start
        if ours:
            loader.close()
        return rows / seconds

    samples = interleaved({name: partial(rate, make) for name, make in makers.items()})
    first, rows = median(next(iter(samples.values()))), []
    for name, own in samples.items():
        ratio = f", {median(own) / first:.2f}x" if rows else ""
        rows.append((f"rows a second, {what}: {name}", with_spread(own) + ratio))
    return rows


def torch_at_its_best(dataset, size: int, **options) -> dict[str, Callable]:
    """With whichever of no workers and a worker a core gives its first batches sooner."""

    def make(workers: int) -> DataLoader:
        more = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(dataset, size, shuffle=True, **more, **options)

    def seconds(workers: int) -> float:
        batches = iter(make(workers))
        next(batches)
        start = perf_counter()
        for _ in islice(batches, 300):
            pass
        return perf_counter() - start

    best = min((0, cores()), key=seconds)
    return {f"torch's DataLoader, {best} workers": partial(make, best)}


def data_frame() -> Rows:
    matrix = np.random.default_rng(0).random((scaled(500_000, 2_000), 40), np.float32)
    frame = pd.DataFrame(matrix, columns=[f"c{n}" for n in range(40)])
    fields = {"x": sl.Field(list(frame))}
    makers = torch_at_its_best(TensorDataset(torch.from_numpy(matrix)), 256)
    makers["`sl.load`"] = partial(sl.load, frame, 256, fields=fields, shuffle=True, output="torch")
    return compared(
        "a DataFrame of 40 columns", makers, lambda b: len(b["x" if isinstance(b, dict) else 0])
    )


def padded(rows: list[dict]) -> dict:
    ids = torch.nn.utils.rnn.pad_sequence([row["ids"] for row in rows], batch_first=True)
    return {"ids": ids, "label": torch.stack([row["label"] for row in rows])}


def hugging_face(table: pa.Table, work: Path) -> Rows:
    datasets.disable_progress_bars()
    datasets.Dataset(table).save_to_disk(work / "dataset")
    dataset = datasets.load_from_disk(work / "dataset")
    makers = torch_at_its_best(dataset.with_format("torch"), 64, collate_fn=padded)
    fields = {"ids": sl.Field(dtype="int64"), "label": "label"}
    makers["`sl.load`"] = partial(sl.load, dataset, 64, fields=fields, shuffle=True, output="torch")
    return compared("a Hugging Face `Dataset`", makers, lambda batch: len(batch["label"]))


def slow_items() -> Rows:
    class Slow:
        def __len__(self) -> int:
            return scaled(4_096, 128)

        def __getitem__(self, row: int) -> tuple:
            until = perf_counter() + 200e-6
            while perf_counter() < until:
                pass
            return np.full(64, row, np.float32), row

    workers = cores()
    theirs = partial(DataLoader, Slow(), 64, True, num_workers=workers, persistent_workers=True)
    ours = partial(sl.load, Slow(), 64, shuffle=True, workers=(0, workers), output="torch")
    makers = {f"torch's DataLoader, {workers} workers": theirs, "`sl.load`, as many": ours}
    return compared("a `__getitem__` of 200 µs", makers, lambda batch: len(batch[1]))


def many_rows(work: Path) -> Rows:
    def build(folder: Path) -> None:
        score = np.random.default_rng(0).random(MANY_ROWS // 10, np.float32)
        for number in range(10):
            np.save(folder / f"score-{number}.npy", score)

    folder = kept(work, f"scores-{MANY_ROWS}", build)

    def select() -> sl.DatasetLoader:
        return sl.load(sl.Select(folder, lambda c: c["data"] > 0.5), 256)

    def read() -> None:
        for path in folder.glob("*.npy"):
            np.load(path)

    def seconds(function: Callable) -> float:
        start = perf_counter()
        function()
        return perf_counter() - start

    samples = interleaved({"read": partial(seconds, read), "select": partial(seconds, select)})
    tracemalloc.start()
    with select():
        held, peak = (8 * size / MANY_ROWS for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    ratio = median(samples["select"]) / median(samples["read"])
    what = f"`Select` on one column of {MANY_ROWS:,} rows"
    return [
        (f"{what}: time", f"{with_spread(samples['select'], 's')}, {ratio:.2f}x `np.load` of it"),
        (f"{what}: memory", f"{held:.2f} bits a row, and {peak:.2f} at the peak"),
    ]
