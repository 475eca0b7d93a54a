"""Waiting, and what the loader takes from a 10 ms training step."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, product, repeat
from pathlib import Path
from statistics import mean, median

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.probes import thread_seconds, workers_cpu_seconds
from benchmarks.settings import scaled
from benchmarks.workloads import images, sentences

STEP_SECONDS = 0.01
STEPS, TURNS = scaled(100, 5), scaled(6, 2)
IDLE_SECONDS = scaled(1.5, 0.1)


def measure(work: Path) -> list[tuple[str, str]]:
    cases = {
        "sentences": (sentences(work), sl.Buckets(64)),
        "images": (images(work), 64),
    }
    rows = []
    for (name, (shards, recipe)), workers in product(cases.items(), ("auto", "processes")):
        with sl.load(shards, recipe, shuffle=True, workers=workers) as loader:
            label = f"{name}, on {loader.stats().executor}"
            batches = chain.from_iterable(repeat(loader))
            # A long epoch is joined near its end, so that the steps cross into the next.
            deque(islice(batches, max(len(loader) - STEPS * TURNS // 2, 1)), maxlen=0)
            rows += [(f"{label}: {what}", figure) for what, figure in figures(batches)]
    return rows


def figures(batches: Iterator[dict]) -> Iterator[tuple[str, str]]:
    # A step on an accelerator leaves the CPU free; one in Python holds the GIL throughout.
    sleeping, busy = partial(time.sleep, STEP_SECONDS), busy_step()
    yield "waiting, with a sleeping step", waiting(*train(batches, sleeping, STEPS * TURNS))
    waits, steps, slowdowns = [], [], []
    for _ in range(TURNS):
        alone = train(repeat({}), busy, STEPS)[1]
        more_waits, beside = train(batches, busy, STEPS)
        waits, steps = waits + more_waits, steps + beside
        slowdowns.append(mean(beside) / mean(alone) - 1)
    yield "waiting, with a busy step", waiting(waits, steps)
    slowdown, spread = median(slowdowns), f"{min(slowdowns):.1%} to {max(slowdowns):.1%}"
    yield (
        "slowdown of that step",
        (f"{slowdown:.1%} ({spread})"),
    )
    yield "CPU while idle", idle_cpu()


def busy_step() -> Callable[[], None]:
    def count(loops: int) -> None:
        total = 0
        for number in range(loops):
            total += number & 3

    seconds = min(train(repeat({}), partial(count, 100_000), 30)[1])
    return partial(count, round(100_000 * STEP_SECONDS / seconds))


def train(batches: Iterator[dict], step: Callable[[], None], steps: int) -> tuple[list, list]:
    """The seconds of each wait, which includes dropping the batch before, and of each step."""
    waits, durations, batch = [], [], None
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)
        got = time.perf_counter()
        step()
        durations.append(time.perf_counter() - got)
        waits.append(got - asked)
        if batch:
            consume([batch], next(iter(batch)))
    return waits, durations


def waiting(waits: list[float], steps: list[float]) -> str:
    share = sum(waits) / (sum(waits) + sum(steps))
    return f"{share:.2%} (median {median(waits) * 1e6:.0f} us, longest {max(waits) * 1e3:.1f} ms)"


def idle_cpu() -> str:
    def used() -> float:
        return workers_cpu_seconds() + sum(map(thread_seconds, threading.enumerate()[1:]))

    time.sleep(IDLE_SECONDS / 2)  # The prefetch fills.
    before = used()
    time.sleep(IDLE_SECONDS)
    return f"{(used() - before) * 1e3:.1f} ms in {IDLE_SECONDS} s"
