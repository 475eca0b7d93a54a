"""What no loader can beat: the workload's one unavoidable step, alone, on every core."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from benchmarks.conditions import cores
from benchmarks.entrants.job import Job
from benchmarks.entrants.table import Table
from shardloader.columns.kernel import kernel

# One call's output stays in the core's cache, unless a single batch is larger.
_CALL_BYTES = 512 << 10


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
    """Batches that are already planned, of the main field only, into one reused buffer."""
    table = Table.mapped(job)
    planned = table.plan(0)
    planned = planned[core :: cores()] or planned
    rows, sizes = np.concatenate(planned), np.array([len(batch) for batch in planned])
    bounds, item = np.cumsum([0, *sizes]), table.values[0].nbytes
    widths = np.ones(len(sizes), np.int64)
    if job.ragged:
        widths = np.maximum.reduceat(table.lengths[rows], bounds[:-1])
    values = table.values.reshape(-1).view(np.uint8)
    source = kernel.source([(values, table.offsets, len(table.values), item)], item)
    nbytes = sizes * widths * item
    step = max(int(_CALL_BYTES / nbytes.mean()), 1)
    firsts = range(0, len(sizes), step)
    totals = np.add.reduceat(nbytes, firsts)
    out = np.empty(totals.max(), np.uint8)
    calls = [
        (bounds[first : first + step + 1], widths[first : first + step], out[:total])
        for first, total in zip(firsts, totals, strict=True)
    ]

    def work() -> int:
        for some_bounds, some_widths, buffer in calls:
            kernel.gather(source, rows, some_bounds, some_widths, False, b"\0", buffer)
        return len(rows)

    return work
