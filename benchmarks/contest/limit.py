"""What no loader can beat: the workload's one unavoidable step, alone, on every core."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from benchmarks.conditions import cores
from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table
from shardloader.columns.allocator import Pool
from shardloader.columns.column import DenseColumn, RaggedColumn
from shardloader.columns.gather import FieldSpec, Gather
from shardloader.columns.layout import Selection

# One call's output stays in the core's cache, unless a single batch is larger.
_CALL_BYTES = 512 << 10
_POOL_BYTES = 64 << 20


def describe_limit(job: Job) -> str:
    return "bare decoding" if job.codec else "bare transform" if job.loops else "bare kernel"


def measure_limit(job: Job, seconds: float) -> float:
    """Rows a second."""
    if job.loops:  # Threads would share the GIL, so one core is timed.
        row = Table.mapped(job).values[0]
        return cores() * 200 / timeit.timeit(lambda: job.transform(row), number=200)
    shares = [(_decoding if job.codec else _gathering)(job, core) for core in range(cores())]

    def rate(work: Callable[[], int]) -> float:
        start, rows = perf_counter(), 0
        while perf_counter() - start < seconds:
            rows += work()
        return rows / (perf_counter() - start)

    with ThreadPoolExecutor(len(shares)) as threads:
        list(threads.map(lambda work: work(), shares))  # maps the pages
        return sum(threads.map(rate, shares))


def _decoding(job: Job, core: int) -> Callable[[], int]:
    files = job.files[core :: cores()] or job.files
    return lambda: sum(len(Table.decoded(job, file)) for file in files)


def _gathering(job: Job, core: int) -> Callable[[], int]:
    """Batches that are already planned, of the main field only, into memory that is reused."""
    table = Table.mapped(job)
    planned = table.plan(0)
    planned = planned[core :: cores()] or planned
    sizes = np.array([len(batch) for batch in planned])
    every = Selection(np.concatenate(planned), np.cumsum(sizes) - sizes, sizes)
    column = RaggedColumn(table.values, table.offsets) if job.ragged else DenseColumn(table.values)
    gather, pool = Gather([FieldSpec(job.field, column)]), Pool(_POOL_BYTES)
    step = max(_CALL_BYTES * job.rows // (table.values.nbytes * int(sizes.mean())), 1)
    runs = [every.part(first, first + step) for first in range(0, len(sizes), step)]

    def work() -> int:
        for run in runs:
            gather(run, pool)
        return len(every.rows)

    return work
