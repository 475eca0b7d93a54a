"""The workloads of the comparison."""

import timeit
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.entrants.job import TRANSFORM_SECONDS, Job
from benchmarks.entrants.table import Table
from benchmarks.probes import read_afresh
from benchmarks.storage import kept
from shardloader.columns.column import DenseColumn, RaggedColumn
from shardloader.formats.write.parquet import write_parquet
from shardloader.prep.manifests import index
from shardloader.samplers.buckets import optimal_keys

WORKLOADS = {
    "sentences": "word ids and a label, `Buckets(64)`",
    "tabular": "64 float32, batches of 256",
    "wide": "190 float32 Parquet columns as one matrix, batches of 256",
    "images": "3 x 224 x 224 uint8, batches of 64",
    "speech": "(100 to 1,600) x 80 float32, `Budget(16384)`",
    "compressed-npz": "the sentences as deflated `.npz`, cache off",
    "compressed-parquet": "the sentences as zstd Parquet, cache off",
    "python": "200 microseconds of Python a row, batches of 32",
}


def make_job(name: str, small: bool = False) -> Job:
    """The small copy is for checking rows, which takes Python code for each."""
    if name == "images":
        shards = workloads.images(12 if small else workloads.IMAGE_ROWS)
        return _job(name, shards, field="image", size=64, run=1)
    if name == "speech":
        shards = workloads.speech(12 if small else workloads.SPEECH_ROWS)
        return _job(name, shards, field="frames", size=16384, run=1, ragged=True, budget=True)
    if name == "tabular":
        shards = workloads.tabular(1_100 if small else workloads.TABULAR_ROWS)
        return _job(name, shards, field="x", size=256, run=32)
    if name == "wide":
        shards = workloads.tabular(300 if small else workloads.WIDE_ROWS, width=190)
        job = _job(name, shards, field="x", size=256, run=32)
        shards = kept(f"{shards.name}-columns", lambda folder: _unstack(job, folder))
        return replace(job, shards=str(shards), columns=tuple(f"c{n}" for n in range(190)))
    if name == "python":
        shards = workloads.tabular(30 if small else workloads.PYTHON_ROWS)
        job = _job(name, shards, field="x", size=32, run=1)
        return replace(job, loops=_calibrated_loops(job))
    shards = workloads.sentences(1_100 if small else workloads.SENTENCE_ROWS)
    job = _job(name, shards, field="ids", size=64, run=128, ragged=True)
    lengths, counts = np.unique(Table.mapped(job).lengths, return_counts=True)
    job = replace(job, keys=tuple(optimal_keys(lengths[:, None], counts, 10)[:, 0].tolist()))
    if name == "sentences":
        return job
    codec = "deflate" if name == "compressed-npz" else "zstd"
    shards = kept(f"{shards.name}-{codec}", lambda folder: _compress(job, codec, folder))
    return replace(job, shards=str(shards), codec=codec)


def settle(job: Job) -> None:
    """Put every format of the workload into the page cache, in the same way."""
    prefix = Path(job.arrays).name.removesuffix("-arrays")
    read_afresh([path for path in Path(job.arrays).parent.glob(f"{prefix}*/*") if path.is_file()])


def _job(name: str, shards: Path, **settings) -> Job:
    job = Job(name, str(shards), arrays="", rows=0, **settings)
    arrays = kept(f"{shards.name}-arrays", lambda folder: _join(job, folder))
    job = replace(job, arrays=str(arrays))
    return replace(job, rows=len(Table.mapped(job)))


def _join(job: Job, folder: Path) -> None:
    tables = [Table.decoded(job, file) for file in job.files]
    np.save(folder / "values.npy", np.concatenate([table.values for table in tables]))
    if job.ragged:
        lengths = np.concatenate([[0], *(table.lengths for table in tables)])
        np.save(folder / "offsets.npy", np.cumsum(lengths))
    if tables[0].label is not None:
        np.save(folder / "label.npy", np.concatenate([table.label for table in tables]))


def _compress(job: Job, codec: str, folder: Path) -> None:
    for file in map(Path, job.files):
        if codec == "deflate":
            with np.load(file) as members:
                np.savez_compressed(folder / file.name, **members)
        else:
            table = Table.decoded(job, str(file))
            ids, label = RaggedColumn(table.values, table.offsets), DenseColumn(table.label)
            write_parquet(folder / f"{file.stem}.parquet", {job.field: ids, "label": label})
    index(str(folder))


def _unstack(job: Job, folder: Path) -> None:
    for file in map(Path, job.files):
        columns = Table.decoded(job, str(file)).values.T.copy()
        table = pa.table({f"c{number}": column for number, column in enumerate(columns)})
        pq.write_table(table, folder / f"{file.stem}.parquet")
    index(str(folder))


@cache
def _calibrated_loops(job: Job) -> int:
    trial, row = replace(job, loops=5_000), np.zeros(64, np.float32)
    seconds = min(timeit.repeat(lambda: trial.transform(row), number=1, repeat=300))
    return round(trial.loops * TRANSFORM_SECONDS / seconds)
