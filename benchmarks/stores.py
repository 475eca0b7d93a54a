"""Array stores.

Every store has the same rows of 256 `float32` values and a label, written with its library's
defaults. Batches have 256 shuffled rows, and the file system's caches are warm. The loader keeps
no decoded block, so every epoch decodes all chunks, and its clock includes its start. The
DataLoader indexes the store row by row, with a worker for each core; its clock starts after
its first batch.
"""

from functools import cached_property, partial
from pathlib import Path
from statistics import median
from time import perf_counter

import h5py
import numpy as np
import zarr
from safetensors.numpy import save_file
from torch.utils.data import DataLoader, Dataset

import shardloader as sl
from benchmarks.conditions import cores
from benchmarks.contest.consumer import consume
from benchmarks.figures import with_spread
from benchmarks.settings import scaled
from benchmarks.storage import kept
from benchmarks.timing import epochs_a_second, interleaved

ROWS, WIDTH, BATCH = scaled(1_000_000, 2_000), 256, scaled(256, 16)
SECONDS = scaled(5, 0.02)
MAPPED = {"contiguous HDF5": "plain.h5", "safetensors": "plain.safetensors"}
CHUNKED = {"HDF5 with gzip": "gzip.h5", "Zarr 2": "v2.zarr", "Zarr 3": "v3.zarr"}


def measure(work: Path) -> list[tuple[str, str]]:
    root = kept(work, f"stores-{ROWS}", build)
    sources = {".npy": {name: root / f"{name}.npy" for name in "xy"}}
    sources |= {name: root / file for name, file in MAPPED.items()}
    rates = interleaved({name: partial(mapped_rate, own) for name, own in sources.items()})
    rows = [(f"rows a second: {name}", with_spread(own)) for name, own in rates.items()]
    for name in MAPPED:
        share = median(np.divide(rates[name], rates[".npy"]))
        rows.append((f"{name}, of the same rows in .npy", f"{share:.0%}"))
    for name, file in CHUNKED.items():
        rates = interleaved({rate: partial(rate, root / file) for rate in (our_rate, torch_rate)})
        ours, theirs = rates.values()
        rows += [
            (f"rows a second: {name}", with_spread(ours)),
            (f"rows a second: {name}, in the DataLoader", with_spread(theirs)),
            (f"{name}, over the DataLoader", f"{median(np.divide(ours, theirs)):,.0f}x"),
        ]
    return rows


def build(root: Path) -> None:
    """The values are whole numbers below 256, so that they can be compressed."""
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (ROWS, WIDTH), np.uint8).astype(np.float32)
    arrays = {"x": x, "y": random.integers(0, 1000, ROWS)}
    save_file(arrays, root / "plain.safetensors")
    for name, values in arrays.items():
        np.save(root / f"{name}.npy", values)
        for file, compression in {"plain.h5": None, "gzip.h5": "gzip"}.items():
            with h5py.File(root / file, "a") as store:
                store.create_dataset(name, data=values, compression=compression)
        for version in (2, 3):
            zarr.open_group(root / f"v{version}.zarr", zarr_format=version)[name] = values


def mapped_rate(source: object) -> float:
    make = partial(sl.load, source, BATCH, shuffle=True)
    return ROWS * epochs_a_second(make, "x")


def our_rate(path: Path) -> float:
    start = perf_counter()
    with sl.load(path, BATCH, shuffle=True, cache=False) as loader:
        return consume(loader, "x") / (perf_counter() - start)


class Indexed(Dataset):
    """Each worker opens the store once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def arrays(self) -> dict:
        store = h5py.File(self.path) if self.path.is_file() else zarr.open(self.path, mode="r")
        return {name: store[name] for name in "xy"}

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> dict:
        return {name: array[row] for name, array in self.arrays.items()}


def torch_rate(path: Path) -> float:
    """The workers deliver in turn, so whole turns are timed."""
    workers = scaled(cores(), 1)
    batches = iter(DataLoader(Indexed(path), BATCH, shuffle=True, num_workers=workers))
    arrays = ({"x": batch["x"].numpy()} for batch in batches)
    turn = partial(consume, arrays, "x", workers * BATCH)
    turn()
    start, rows = perf_counter(), 0
    while perf_counter() - start < SECONDS and (taken := turn()):
        rows += taken
    return rows / (perf_counter() - start)
