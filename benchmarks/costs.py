"""Where a row's CPU time goes."""

import threading
from collections import Counter
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.conditions import cores
from benchmarks.contest.consumer import consume
from benchmarks.contest.jobs import WORKLOADS, make_job, settle
from benchmarks.contest.limit import describe_limit, measure_limit
from benchmarks.entrants import numpy_loop
from benchmarks.entrants.job import Job
from benchmarks.entrants.ours import loader_of
from benchmarks.figures import compact
from benchmarks.probes import cpu_seconds, thread_seconds
from benchmarks.settings import chosen, rounds, scaled

SECONDS = scaled(1, 0.02)
_PARTS = {"MainThread": "trainer", "shardloader-dataset": "dataset", "shardloader-batch": "batch"}


def measure(work: Path) -> list[tuple[str, str]]:
    rows = []
    for name in chosen("workloads", list(WORKLOADS)):
        settle(work, job := make_job(work, name))
        samples = [costs(job) for _ in range(rounds())]
        nanoseconds = {key: compact(median(s[key] for s in samples) * 1e9) for key in samples[0]}
        ours = ", ".join(
            f"{key} {nanoseconds.pop(key)}" for key in ("trainer", "dispatch", "dataset", "batch")
        )
        others = ", ".join(f"{key} {figure}" for key, figure in nanoseconds.items())
        rows.append((f"{name}: ns a row", f"{ours}; {others}"))
    return rows


def costs(job: Job) -> dict[str, float]:
    """Seconds of one core for each row, in later epochs."""
    with loader_of(job) as loader:
        for _ in range(3):
            consume(loader, job.field)
        workers = loader._cursor.engine.workers
        pids, split = getattr(workers.executor, "pids", []), workers.dataset_workers

        def used() -> Counter:
            seconds = Counter(
                dataset=sum(map(cpu_seconds, pids[:split])),
                batch=sum(map(cpu_seconds, pids[split:])),
            )
            for thread in threading.enumerate():
                seconds[_PARTS.get(thread.name, "dispatch")] += thread_seconds(thread)
            return seconds

        before, start, rows = used(), perf_counter(), 0
        while perf_counter() - start < SECONDS:
            rows += consume(loader, job.field)
        found = {part: (seconds - before[part]) / rows for part, seconds in used().items()}
    found[describe_limit(job)] = cores() / measure_limit(job, SECONDS / 4)
    batches = numpy_loop.batches(job)
    consume(batches, job.field, job.rows)
    start = perf_counter()
    rows = consume(batches, job.field, seconds=SECONDS / 2)
    return found | {"NumPy loop": (perf_counter() - start) / rows}
