"""The peers of the topic `samples`. It prints each one's job, name and rate."""

import json
import random
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.entrants.media_job import BATCH, CORES, RATE, steady_rate
from benchmarks.samples import PART_SECONDS, PARTS, PATCH, PATCHES, SMALL, table_of


class Rows(torch.utils.data.Dataset):
    def __init__(self, read: Callable, keys: Sequence) -> None:
        self.read, self.keys = read, keys

    def __getitem__(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.read(self.keys[row]))


def rows_of(dataset: Rows, collate: Callable, workers: int):
    rows = range(len(dataset.keys))
    sampler = (row for _ in count() for row in random.sample(rows, len(rows)))
    loader = DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers, collate_fn=collate)
    for batch in loader:
        yield len(batch[0] if isinstance(batch, tuple | list) else batch)


def best_rate(read: Callable, keys: Sequence, collate: Callable = default_collate) -> float:
    return max(steady_rate(rows_of(Rows(read, keys), collate, n)) for n in (0, CORES))


def padded(rows: list[torch.Tensor]):
    return torch.nn.utils.rnn.pad_sequence(rows, True), torch.tensor(list(map(len, rows)))


def patch(open_file: Callable, path: str) -> np.ndarray:
    """A view, so that the collation makes the only copy."""
    scene = open_file(path)
    top, left = (random.randrange(side - PATCH + 1) for side in scene.shape)
    return scene[top : top + PATCH, left : left + PATCH]


def mapped(path: str) -> np.ndarray:
    """torch wants an array that can be written to."""
    return np.asarray(np.load(path, mmap_mode="c"))


def part(key: tuple[str, float]) -> np.ndarray:
    with soundfile.SoundFile(key[0]) as file:
        file.seek(round(key[1] * RATE))
        return file.read(PART_SECONDS * RATE, "float32")


def main(small: Path, large: Path, long: Path) -> None:
    torch.set_num_threads(1)
    scenes, table = [f"{large}/{path}" for path in table_of(large)["path"]], table_of(long)
    parts = [
        (f"{long}/{p}", s) for p, s in zip(table["path"], table["start"].tolist(), strict=True)
    ]
    rates = {
        (SMALL, "`np.load`"): best_rate(np.load, list(map(str, small.iterdir())), padded),
        (PATCHES, "a memory map"): best_rate(partial(patch, mapped), scenes),
        (PATCHES, "all files kept mapped"): best_rate(partial(patch, cache(mapped)), scenes),
        (PARTS, "soundfile's `seek`"): best_rate(part, parts),
    }
    lines = [(job, f"torch's DataLoader with {how}", rate) for (job, how), rate in rates.items()]
    print(json.dumps(lines))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
