"""Hugging Face datasets: mapped Arrow tables indexed a batch at a time, or streamed Parquet."""

from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table
from benchmarks.entrants.tasks import Tasks
from benchmarks.entrants.torch_loader import VectorTensors, shared_empty, through_loader

datasets.disable_progress_bars()


def to_arrow(table: Table) -> pa.Table:
    """Rows are flat lists, which convert to NumPy without a copy; Array3D and the like do not."""
    flat, item = pa.array(table.values.reshape(-1)), table.values[0].size
    if table.offsets is None:
        columns = {table.job.field: pa.FixedSizeListArray.from_arrays(flat, item)}
    else:
        columns = {table.job.field: pa.ListArray.from_arrays(table.offsets * item, flat)}
    return pa.table(columns if table.label is None else columns | {"label": table.label})


def convert(job: Job, folder: Path) -> None:
    parts = [to_arrow(part) for part in Table.mapped(job).parts()]
    for number, part in enumerate(parts):
        if job.codec:
            codec = "gzip" if job.codec == "deflate" else job.codec
            pq.write_table(part, folder / f"{number}.parquet", compression=codec)
        else:
            with pa.ipc.new_stream(str(folder / f"{number}.arrow"), part.schema) as writer:
                writer.write_table(part)


class DatasetArrays(Tasks):
    empty = staticmethod(np.empty)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        files = sorted(map(str, Path(job.own).iterdir()))
        if job.codec:
            self.streams = [datasets.IterableDataset.from_parquet(file) for file in files]
        else:
            parts = [datasets.Dataset.from_file(file) for file in files]
            self.dataset = datasets.concatenate_datasets(parts).with_format("arrow")

    def decode(self, shard: int) -> Table:
        [table] = self.streams[shard].with_format("arrow").iter(batch_size=self.job.rows)
        return Table.from_arrow(self.job, table)

    def make(self, table, planned):
        if self.job.codec:
            return [table.take(rows) for rows in planned]
        fetched = self.dataset[np.concatenate(planned).tolist()]
        run = Table.from_arrow(self.job, fetched, table.values.shape[1:])
        cuts = np.cumsum([len(rows) for rows in planned])[:-1]
        if self.job.ragged:
            return [run.take(rows, self.empty) for rows in np.split(np.arange(len(run)), cuts)]
        return [self.job.transform_batch({self.job.field: x}) for x in np.split(run.values, cuts)]


class DatasetTensors(DatasetArrays, VectorTensors):
    empty = staticmethod(shared_empty)

    def make(self, table, planned):
        return [self.shared(batch) for batch in super().make(table, planned)]


def batches(job: Job, workers: int = 0, tensors: bool = False):
    tasks = DatasetTensors(replace(job, run=1)) if tensors else DatasetArrays(job)
    return through_loader(tasks, workers)
