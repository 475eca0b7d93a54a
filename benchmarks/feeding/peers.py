"""The other ways of getting batches to the device."""

import ctypes
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count, cycle, repeat
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.conditions import cores
from benchmarks.contest.process import PEER_MALLOC
from benchmarks.entrants.torch_loader import shared_empty, unchanged
from benchmarks.feeding.clock import DEVICE, ON_GPU, Feed
from benchmarks.feeding.workloads import Workload

WORKERS = sorted({max(1, cores() * eighths // 8) for eighths in (1, 2, 4, 6, 8)})
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_TOP_PAD_": -2, "MALLOC_MMAP_THRESHOLD_": -3}
_TORCH_TYPES = {np.dtype(n): getattr(torch, n) for n in ("uint8", "int32", "int64", "float32")}
# With no limit, a peer that is faster than the link would pin more and more memory.
_RUNS_IN_FLIGHT = 16


def reuse_large_blocks() -> None:
    """Sets glibc's allocator as the topic `peers` does for them. It cannot be set back."""
    for name, value in PEER_MALLOC.items():
        ctypes.CDLL(None).mallopt(_MALLOPT[name], int(value))


def pinned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return torch.empty(shape, dtype=_TORCH_TYPES[dtype], pin_memory=True).numpy()


class Runs:
    """`runs[i]` is a list of batches. Epochs follow each other, so that workers prefetch across."""

    def __init__(self, workload: Workload, length: int, empty: Callable) -> None:
        self._workload, self._length, self._empty = workload, length, empty

    def __getitem__(self, index: int) -> list[dict]:
        take, plan = self._workload.take, self._workload.plan
        numbers = range(index * self._length, (index + 1) * self._length)
        batches = [take(plan[number % len(plan)], self._empty) for number in numbers]
        if self._empty is np.empty:
            return batches
        return [{name: self._owner(array) for name, array in batch.items()} for batch in batches]

    def _owner(self, array: np.ndarray) -> torch.Tensor | np.ndarray:
        """The tensor that `empty` made, since torch guards an asynchronous copy only of that.
        Sentences are not gathered in place, and travel faster pickled than in shared memory."""
        if isinstance(array.base, torch.Tensor):
            return array.base
        return torch.from_numpy(array).pin_memory() if self._empty is pinned_empty else array


def sent(runs: Iterable[list[dict]]) -> Iterator[dict]:
    """Each batch as tensors on the device, copied without waiting."""
    events: deque[torch.cuda.Event] = deque()
    from_numpy, device = torch.from_numpy, torch.device(DEVICE)
    for run in runs:
        for batch in run:
            batch = {n: from_numpy(a) if type(a) is np.ndarray else a for n, a in batch.items()}
            if ON_GPU:
                batch = {n: tensor.to(device, non_blocking=True) for n, tensor in batch.items()}
            yield batch
        if ON_GPU:
            events.append(torch.cuda.current_stream().record_event())
            if len(events) > _RUNS_IN_FLIGHT:
                events.popleft().synchronize()


def feed_of(runs: Callable[[], Iterator[list[dict]]]) -> Feed:
    def batches() -> Iterator[dict]:
        with closing(runs()) as started:
            yield from sent(started)

    return lambda: closing(batches())


def _from_data_loader(runs: Runs, workers: int, pin: bool) -> Iterator[list[dict]]:
    options = {"multiprocessing_context": "fork", "pin_memory": pin} if workers else {}
    yield from DataLoader(
        runs, None, sampler=count(), num_workers=workers, collate_fn=unchanged, **options
    )


def data_loaders(workload: Workload) -> dict[str, Feed]:
    """Every setting. Arrays reach the trainer through a pipe, and tensors in shared memory."""
    arrays = Runs(workload, workload.run, np.empty)
    tensors = Runs(workload, 1, shared_empty)
    settings = {"`num_workers=0`": (arrays, 0, False)}
    if ON_GPU:
        settings["`num_workers=0`, pinned"] = (Runs(workload, workload.run, pinned_empty), 0, False)
    for workers in WORKERS:
        settings[f"`num_workers={workers}`, arrays"] = (arrays, workers, False)
        settings[f"`num_workers={workers}`, tensors"] = (tensors, workers, ON_GPU)
    return {
        f"torch's DataLoader, {name}": feed_of(partial(_from_data_loader, *setting))
        for name, setting in settings.items()
    }


def row_by_row(workload: Workload) -> dict[str, Feed]:
    """The DataLoader as it is mostly used, for each number of workers."""

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # It is only read.

    def runs(workers: int) -> Iterator[list[dict]]:
        options = {"multiprocessing_context": "fork"} if workers else {}
        for batch in DataLoader(
            range(sum(map(len, workload.plan))),
            batch_sampler=(rows.tolist() for rows in cycle(workload.plan)),
            collate_fn=workload.collate,
            num_workers=workers,
            pin_memory=ON_GPU,
            **options,
        ):
            yield [batch]

    return {
        f"per row, {workers} workers": feed_of(partial(runs, workers)) for workers in (0, *WORKERS)
    }


def _from_threads(runs: Runs, threads: int) -> Iterator[list[dict]]:
    with ThreadPoolExecutor(threads) as pool:
        futures = deque(pool.submit(runs.__getitem__, index) for index in range(2 * threads))
        for index in count(2 * threads):
            yield futures.popleft().result()
            futures.append(pool.submit(runs.__getitem__, index))


def threads_by_hand(workload: Workload) -> dict[str, Feed]:
    """For each number of threads. They gather straight into pinned tensors."""
    runs = Runs(workload, workload.run, pinned_empty if ON_GPU else np.empty)
    return {f"threads by hand ({n})": feed_of(partial(_from_threads, runs, n)) for n in WORKERS}


def link(workload: Workload) -> Feed:
    """One pinned batch, sent again and again."""
    run = Runs(workload, 1, pinned_empty)[0]
    return lambda: closing(sent(repeat(run)))


def torchvision_loader(folder: Path, size: int) -> Feed:
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    dataset = ImageFolder(folder, augment, loader=partial(decode_image, mode="RGB"))

    def runs() -> Iterator[list[dict]]:
        rows = range(len(dataset))
        sampler = (row for _ in count() for row in random.sample(rows, len(rows)))
        options = {"num_workers": cores(), "multiprocessing_context": "fork", "pin_memory": ON_GPU}
        for image, label in DataLoader(dataset, size, sampler=sampler, **options):
            yield [{"image": image, "label": label}]

    return feed_of(runs)
