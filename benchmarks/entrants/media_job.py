"""What shardloader and its peers are all asked to do in the topic `media`."""

import os
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from time import perf_counter

from benchmarks.settings import scaled

HEIGHT, WIDTH, SIZE, BATCH = 375, 500, 224, scaled(64, 4)
RATE = 16_000
BUDGET = 200 * RATE
CORES = len(os.sched_getaffinity(0))
_SECONDS = scaled(2.5, 0.05)


def steady_rate(sizes: Generator[int, None, None]) -> float:
    """Items a second of an endless stream of batches, once its workers have started. Workers end
    their batches at about the same time, so whole turns of them are counted."""
    with closing(sizes):
        sum(islice(sizes, scaled(4, 1) * CORES))
        start, items = perf_counter(), 0
        while perf_counter() - start < _SECONDS:
            items += sum(islice(sizes, CORES))
        return items / (perf_counter() - start)
