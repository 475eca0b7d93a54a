"""The hand-vectorised NumPy code that peers share: planning an epoch, and making a batch."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.entrants.job import Job


def plan(job: Job, count: int, lengths: np.ndarray | None, seed: int) -> list[np.ndarray]:
    """The rows of each batch of one shuffled pass."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(count)
    if lengths is None:
        return [order[i : i + job.size] for i in range(0, count, job.size)]
    if job.budget:
        order = order[np.argsort(-lengths[order], kind="stable")]
        cuts = [0]
        while cuts[-1] < count:
            cuts.append(cuts[-1] + job.size // int(lengths[order[cuts[-1]]]))
    else:
        bucket_of = np.searchsorted(job.keys, np.arange(lengths.max() + 1)).astype(np.uint8)
        buckets = bucket_of[lengths[order]]
        order = order[np.argsort(buckets, kind="stable")]
        ends = [0, *np.cumsum(np.bincount(buckets)).tolist()]
        cuts = [cut for start, stop in pairwise(ends) for cut in range(start, stop, job.size)]
        cuts.append(count)
    return [order[cuts[b] : cuts[b + 1]] for b in generator.permutation(len(cuts) - 1).tolist()]


class Table:
    """Rows in memory or mapped: `values`, `offsets` if they are ragged, and maybe `label`."""

    def __init__(self, job: Job, values, offsets=None, label=None) -> None:
        self.job, self.values, self.offsets, self.label = job, values, offsets, label
        self.lengths = None if offsets is None else np.diff(offsets)
        self.short = offsets is not None and values.ndim == 1
        self._windows = self._masks = None

    def __len__(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    @classmethod
    def mapped(cls, job: Job) -> "Table":
        files = Path(job.arrays).glob("*.npy")
        return cls(job, **{f.stem: np.asarray(np.load(f, mmap_mode="r")) for f in files})

    @classmethod
    def decoded(cls, job: Job, path: str) -> "Table":
        if path.endswith(".parquet"):
            import pyarrow.parquet as pq

            return cls.from_arrow(job, pq.ParquetFile(path).read())
        with np.load(path) as shard:
            if not job.ragged:
                return cls(job, shard[job.field])
            values, offsets = shard[f"{job.field}.values"], shard[f"{job.field}.offsets"]
            return cls(job, values, offsets, shard.get("label"))

    @classmethod
    def from_arrow(cls, job: Job, table, shape: tuple[int, ...] = ()) -> "Table":
        """Each row is a flat list of items of this shape."""
        column = table[job.field].combine_chunks()
        values = column.flatten().to_numpy().reshape(-1, *shape)
        offsets = None
        if job.ragged:
            offsets = column.offsets.to_numpy().astype(np.int64)
            offsets = (offsets - offsets[0]) // int(np.prod(shape))
        label = table["label"].to_numpy() if "label" in table.column_names else None
        return cls(job, values, offsets, label)

    def plan(self, seed: int) -> list[np.ndarray]:
        return plan(self.job, len(self), self.lengths, seed)

    def part(self, start: int, stop: int) -> "Table":
        label = None if self.label is None else self.label[start:stop]
        if self.offsets is None:
            return Table(self.job, self.values[start:stop], None, label)
        offsets = self.offsets[start : stop + 1]
        return Table(self.job, self.values[offsets[0] : offsets[-1]], offsets - offsets[0], label)

    def parts(self) -> list["Table"]:
        """As many equal parts as there are shards."""
        cuts = np.linspace(0, len(self), len(self.job.files) + 1).astype(int)
        return [self.part(start, stop) for start, stop in pairwise(cuts)]

    def row(self, index: int) -> dict:
        if self.offsets is None:
            values = self.values[index]
        else:
            values = self.values[self.offsets[index] : self.offsets[index + 1]]
        row = {self.job.field: self.job.transform(values) if self.job.loops else values}
        if self.label is not None:
            row["label"] = self.label[index]
        return row

    def take(self, rows: np.ndarray, empty: Callable = np.empty) -> dict:
        field = self.job.field
        if self.lengths is None:
            out = empty((len(rows), *self.values.shape[1:]), self.values.dtype)
            # Any mode but "raise" writes straight into `out`.
            self.values.take(rows, 0, out, "clip")
            return self.job.transform_batch({field: out})
        lengths, starts = self.lengths.take(rows), self.offsets.take(rows)
        if self.short:
            padded = self._pad_short(starts, lengths)
        else:
            padded = self._pad_long(starts, lengths, empty)
        batch = {field: padded, f"{field}_length": lengths}
        if self.label is not None:
            batch["label"] = self.label.take(rows)
        return batch

    def _pad_short(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Copy each row with what follows it, and multiply that away: two gathers a batch."""
        if self._windows is None:
            most = int(self.lengths.max())
            self._masks = np.tri(most + 1, most, -1, self.values.dtype)
            extended = np.concatenate([self.values, self._masks[0]])
            self._windows = sliding_window_view(extended, most)
        width = lengths.max()
        padded = self._windows[starts, :width]
        padded *= self._masks[lengths, :width]
        return padded

    def _pad_long(self, starts: np.ndarray, lengths: np.ndarray, empty: Callable) -> np.ndarray:
        """For long rows, one copy a row beats any index arithmetic."""
        padded = empty((len(starts), lengths.max(), *self.values.shape[1:]), self.values.dtype)
        for line, start, length in zip(padded, starts.tolist(), lengths.tolist(), strict=True):
            line[:length] = self.values[start : start + length]
            line[length:] = 0
        return padded


def collate(job: Job, rows: list[dict]) -> dict:
    """A batch of rows that were read one by one."""
    values = [row[job.field] for row in rows]
    if not job.ragged:
        return {job.field: np.stack(values)}
    lengths = np.array([len(value) for value in values])
    padded = np.zeros((len(rows), lengths.max(), *values[0].shape[1:]), values[0].dtype)
    for line, value in zip(padded, values, strict=True):
        line[: len(value)] = value
    batch = {job.field: padded, f"{job.field}_length": lengths}
    if "label" in rows[0]:
        batch["label"] = np.array([row["label"] for row in rows], np.int64)
    return batch
