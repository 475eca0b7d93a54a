"""litdata: shuffled rows from its chunk files, sorted by length within a pool."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from litdata import StreamingDataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table, collate, plan
from benchmarks.entrants.torch_loader import as_arrays, collate_tensors

# It has no batching by length, so a pool of rows is collated into several batches.
_SHORT_POOL, _LONG_POOL = 2_048, 64


def convert(job: Job, folder: Path) -> None:
    table = Table.mapped(replace(job, loops=0))
    chunk = -(-job.rows // len(job.files))
    # Its default, framed compression, writes chunks of tuples that its reader then refuses.
    codec = {"compression": "zstd", "compression_level": "chunk"} if job.codec else {}
    cache = Cache(str(folder), chunk_size=chunk, **codec)
    for index in range(len(table)):
        row = table.row(index)
        # As bytes, which it decodes faster than arrays.
        cache[index] = (row[job.field].tobytes(), int(row.get("label", -1)))
    cache.done()
    cache.merge()


def collate_pool(job: Job, like: Table, tensors: bool, items: list) -> list[dict]:
    shape = like.values.shape[1:]
    shape = (-1, *shape) if job.ragged else shape
    rows = []
    for data, label in items:
        values = np.frombuffer(data, like.values.dtype).reshape(shape)
        row = {job.field: job.transform(values) if job.loops else values}
        rows.append(row if like.label is None else row | {"label": label})
    join = collate_tensors if tensors else collate
    if not job.ragged:
        return [join(job, rows[i : i + job.size]) for i in range(0, len(rows), job.size)]
    lengths = np.array([len(row[job.field]) for row in rows])
    return [join(job, [rows[i] for i in batch]) for batch in plan(job, len(rows), lengths, 0)]


def batches(job: Job, workers: int = 0, tensors: bool = False):
    pool = _SHORT_POOL if job.run > 1 else _LONG_POOL
    # Its StreamingDataLoader adds checkpoints, and is several times slower with workers.
    loader = DataLoader(
        StreamingDataset(job.own, shuffle=True, drop_last=False),
        batch_size=pool,
        num_workers=workers,
        persistent_workers=bool(workers),
        collate_fn=partial(collate_pool, job, Table.mapped(job).part(0, 1), tensors),
    )
    for _ in range(job.epochs):
        for run in loader:
            yield from as_arrays(job, run)
