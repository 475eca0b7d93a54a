"""Sliding windows.

A mapped series of `float32` readings gives shuffled batches of 256 rows, each with the 96 readings
before a position and the 24 from it. NumPy indexes two `sliding_window_view`s of the mapped file
with a permutation. The DataLoader has a dataset that slices it, and the faster of no workers and a
worker for each core counts. The file of a billion positions is sparse, so it takes no disk.
"""

from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import DataLoader, Dataset

import shardloader as sl
from benchmarks.conditions import cores
from benchmarks.contest.consumer import consume
from benchmarks.figures import with_spread
from benchmarks.settings import scaled
from benchmarks.storage import kept
from benchmarks.timing import epochs_a_second, interleaved

PAST, FUTURE, BATCH = 96, 24, 256
SPANS = {"past": ("data", range(-PAST, 0)), "future": ("data", range(FUTURE))}
SERIES = {"1 channel": (scaled(8_000_000, 2_000),), "7 channels": (scaled(2_000_000, 2_000), 7)}
LONG, TORCH_ROWS = scaled(1_000_000_000, 10_000), scaled(200_000, 512)


def measure(work: Path) -> list[tuple[str, str]]:
    root, rows = kept(work, f"sliding-{LONG}", build), []
    for name in SERIES:
        path = root / f"{name}.npy"
        rivals = {"ours": our_rate, "NumPy": numpy_rate, "the DataLoader": torch_rate}
        rates = interleaved({who: partial(rate, path) for who, rate in rivals.items()})
        rows.append((f"rows a second: {name}", with_spread(ours := rates.pop("ours"))))
        for who, theirs in rates.items():
            rows.append((f"{name}, over {who}", f"{median(np.divide(ours, theirs)):,.2f}x"))
    (seconds,) = interleaved({"first": partial(first_batch, root / "long.npy")}).values()
    return [*rows, (f"seconds to the first batch of {LONG:,} positions", with_spread(seconds))]


def build(root: Path) -> None:
    for name, shape in SERIES.items():
        np.save(root / f"{name}.npy", np.random.default_rng(0).random(shape, np.float32))
    np.lib.format.open_memmap(root / "long.npy", "w+", np.float32, (LONG,))


def load(path: Path) -> sl.DatasetLoader:
    return sl.load(sl.Sliding(path, SPANS), BATCH, shuffle=True)


def our_rate(path: Path) -> float:
    return len(Sliced(path)) * epochs_a_second(partial(load, path), "past")


def first_batch(path: Path) -> float:
    start = perf_counter()
    with load(path) as loader:
        next(iter(loader))
        return perf_counter() - start


def numpy_rate(path: Path) -> float:
    series, start = Sliced(path).series, perf_counter()
    past, future = (
        np.moveaxis(sliding_window_view(own, size, axis=0), -1, 1)
        for own, size in ((series[:-FUTURE], PAST), (series[PAST:], FUTURE))
    )
    order = np.random.default_rng(0).permutation(len(past))
    batches = (order[at : at + BATCH] for at in range(0, len(order), BATCH))
    rows = consume(({"past": past[own], "future": future[own]} for own in batches), "past")
    return rows / (perf_counter() - start)


class Sliced(Dataset):
    def __init__(self, path: Path) -> None:
        self.series = np.asarray(np.load(path, "c"))  # writable, since torch asks for that

    def __len__(self) -> int:
        return len(self.series) - PAST - FUTURE + 1

    def __getitem__(self, row: int) -> dict:
        now = row + PAST
        return {"past": self.series[row:now], "future": self.series[now : now + FUTURE]}


def torch_rate(path: Path) -> float:
    """The clock starts after the first batch."""
    rates = []
    for workers in (0, scaled(cores(), 0)):
        batches = iter(DataLoader(Sliced(path), BATCH, shuffle=True, num_workers=workers))
        next(batches)
        start = perf_counter()
        rows = consume(({"past": own["past"].numpy()} for own in batches), "past", TORCH_ROWS)
        rates.append(rows / (perf_counter() - start))
    return max(rates)
