"""Waiting, with a 10 ms training step."""

import time
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.figures import against
from benchmarks.probes import workers_cpu_seconds
from benchmarks.settings import scaled
from benchmarks.workloads import images, sentences

STEP_SECONDS = 0.01
SLOW_SECONDS = 0.0003  # more than handing over a batch that is there
STEPS = scaled(800, 20)
IDLE_SECONDS = scaled(3, 0.2)


def measure(work: Path) -> list[tuple[str, str]]:
    cases = {
        "sentences": (sentences(work), sl.Buckets(64), None),
        "sentences, in windows of 6,400 rows": (sentences(work), sl.Buckets(64), 6_400),
        "images": (images(work), 64, None),
    }
    rows = []
    for name, (shards, recipe, window) in cases.items():
        with sl.load(shards, recipe, shuffle=True, window=window) as loader:
            rows.append((f"{name}: time spent waiting", waiting(loader)))
            rows.append((f"{name}: CPU that idle workers use", idle_cpu()))
    return rows


def waiting(loader: sl.DatasetLoader) -> str:
    batches = chain.from_iterable(repeat(loader))
    # A long epoch is joined near its end, so that the steps cross into the next.
    for _ in islice(batches, max(len(loader) - STEPS // 2, 1)):
        pass
    waits, first_epoch, start = [], loader.epoch, time.perf_counter()
    for _ in range(STEPS):
        time.sleep(STEP_SECONDS)  # as a step on an accelerator, which leaves the CPU free
        asked = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - asked)
        consume([batch], next(iter(batch)))
    share = sum(waits) / (time.perf_counter() - start)
    slow = [wait for wait in waits if wait > SLOW_SECONDS]
    figure = (
        f"{share:.2%} (steps: {STEPS}, epoch borders: {loader.epoch - first_epoch}, "
        f"median wait: {median(waits) * 1e3:.2f} ms, longest: {max(waits) * 1e3:.1f} ms; "
        f"{len(slow)} over {SLOW_SECONDS * 1e3} ms make {sum(slow) / sum(waits):.0%} of it)"
    )
    return against(figure, "under 1%", share < 0.01)


def idle_cpu() -> str:
    time.sleep(IDLE_SECONDS / 3)  # The prefetch fills.
    before = workers_cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return f"{(workers_cpu_seconds() - before) * 1e3:.0f} ms in {IDLE_SECONDS} s"
