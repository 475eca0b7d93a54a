"""torch's DataLoader, with per-row code and with hand-vectorised code."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from benchmarks.entrants.job import Job
from benchmarks.entrants.table import collate
from benchmarks.entrants.tasks import Tasks


def unchanged(item):
    return item


def collate_tensors(job: Job, rows: list[dict]) -> dict:
    if not job.ragged:
        return default_collate(rows)
    values = [torch.from_numpy(row.pop(job.field)) for row in rows]
    lengths = torch.tensor([len(value) for value in values])
    padded = pad_sequence(values, batch_first=True)
    return {job.field: padded, f"{job.field}_length": lengths, **default_collate(rows)}


def shared_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that is shared from the start, which saves a copy; `default_collate` does the same."""
    like = torch.from_numpy(np.empty(0, dtype))
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)) * dtype.itemsize)
    return like.set_(storage).view(*shape).numpy()


class RowArrays(Tasks):
    def make(self, table, planned):
        return [self.collate([table.row(i) for i in rows.tolist()]) for rows in planned]

    def collate(self, rows: list[dict]) -> dict:
        return collate(self.job, rows)


class RowTensors(RowArrays):
    def collate(self, rows: list[dict]) -> dict:
        return collate_tensors(self.job, rows)


class VectorTensors(Tasks):
    def make(self, table, planned):
        return [self.shared(table.take(rows, shared_empty)) for rows in planned]

    def shared(self, batch: dict) -> dict:
        """Only the large field is a tensor: small arrays travel faster pickled."""
        array = batch[self.job.field]
        is_shared = isinstance(array.base, torch.Tensor)
        return batch | {self.job.field: array.base if is_shared else torch.from_numpy(array)}


def as_arrays(job: Job, run: list[dict]):
    if isinstance(run[0][job.field], np.ndarray):
        return run
    return (batch | {job.field: batch[job.field].numpy()} for batch in run)


def through_loader(tasks: Tasks, workers: int):
    loader = DataLoader(tasks, batch_size=None, num_workers=workers, collate_fn=unchanged)
    for run in loader:
        yield from as_arrays(tasks.job, run)


def batches(job: Job, vectorised: bool, workers: int, tensors: bool = False):
    """Tensors reach the trainer through shared memory, and arrays through a pipe."""
    if tensors or not vectorised:
        job = replace(job, run=1)
    kinds = (Tasks, VectorTensors) if vectorised else (RowArrays, RowTensors)
    return through_loader(kinds[tensors](job), workers)
