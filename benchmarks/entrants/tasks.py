"""The work of all epochs as a sequence, which any map-style loader can spread over its workers."""

import threading

import numpy as np

from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table


class Tasks:
    """`tasks[i]` is a list of batches: a run of them or, if shards must be decoded, a shard's.

    Epochs follow each other in one sequence, so that workers live on and prefetch across them.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.files = job, job.files
        self._lock = threading.Lock()
        self._plans: dict[int, list[np.ndarray]] = {}
        self._table: Table | None = None
        self.per_epoch = len(self.files) if job.codec else -(-len(self.plan(0)) // job.run)

    def __reduce__(self) -> tuple:
        return type(self), (self.job,)

    def __len__(self) -> int:
        return self.per_epoch * self.job.epochs

    def __getitem__(self, index: int) -> list[dict]:
        epoch, place = divmod(int(index), self.per_epoch)
        if self.job.codec:
            table = self.decode(np.random.default_rng(epoch).permutation(self.per_epoch)[place])
            planned = table.plan(index)
        else:
            planned = self.plan(epoch)[place * self.job.run : (place + 1) * self.job.run]
            table = self._table
        return self.make(table, planned)

    def plan(self, epoch: int) -> list[np.ndarray]:
        with self._lock:
            if self._table is None:
                self._table = Table.mapped(self.job)
            if epoch not in self._plans:
                self._plans[epoch] = self._table.plan(epoch)
                self._plans.pop(epoch - 2, None)
            return self._plans[epoch]

    def decode(self, shard: int) -> Table:
        return Table.decoded(self.job, self.files[shard])

    def make(self, table: Table, planned: list[np.ndarray]) -> list[dict]:
        return [table.take(rows) for rows in planned]
