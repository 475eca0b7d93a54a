"""The speed of the default order beside that of release 0.2.0, and a large window's memory."""

import gc
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.figures import compact, with_spread
from benchmarks.probes import evict
from benchmarks.scale import files_of, mib, size_of
from benchmarks.settings import CHECKOUT, scaled
from benchmarks.timing import interleaved
from benchmarks.workloads import copies, images, sentences
from shardloader.plan.position import digest

SHARD_COUNTS = scaled((8, 400), (2, 20))
SENTENCES, SMALL_SENTENCE_WINDOW = scaled(8_000_000, 8_000), scaled(65_536, 1_000)
IMAGES, SMALL_IMAGE_WINDOW = scaled(18_000, 160), scaled(512, 64)
LARGE_IMAGE_WINDOW = IMAGES * 8 // 5

FIRST_BATCH = """
import json, sys
import numpy
from shardloader import load

def status():
    with open("/proc/self/status") as lines:
        return {line.split(":")[0]: 1024 * int(line.split()[1]) for line in lines if " kB" in line}

files, window = json.loads(sys.argv[1])
before = status()
with load(files, 64, shuffle=True, window=window) as loader:
    next(batches := iter(loader))
    after = status()
print(json.dumps([after["RssAnon"] - before["RssAnon"], after["VmHWM"] - before["VmRSS"]]))
"""


def corpus(work: Path, workload: Callable, rows: int, shards: int) -> Path:
    """Copies of one shard. Links would share their pages, and so be neither cold nor large."""
    return copies(work, workload(work, rows // shards, 1), shards)


def speed(work: Path) -> Iterator[tuple[str, str]]:
    cases = [
        (sentences, SENTENCES, sl.Buckets(64), "ids", None),
        (sentences, SENTENCES // 4, sl.Buckets(64), "ids", SMALL_SENTENCE_WINDOW),
        (images, IMAGES, 64, "image", None),
        (images, IMAGES, 64, "image", SMALL_IMAGE_WINDOW),
    ]
    for workload, rows, recipe, field, window in cases:
        setting = f"`window={window}`" if window else "the default window"
        for shards in SHARD_COUNTS:
            folder = corpus(work, workload, rows, shards)
            label = f"speed: {rows:,} {workload.__name__} in {shards} shards, {setting}"
            make = partial(sl.load, folder, recipe, shuffle=True, window=window)
            yield label, over_earlier_order(make, files_of(folder), field)


def in_earlier_order(state: dict) -> dict:
    """No argument selects the order of release 0.2.0, but a checkpoint of that release does."""
    content = {key: value for key, value in state.items() if key != "check"}
    content["settings"] = state["settings"] | {"shuffle": True}
    return content | {"check": digest(content)}


def over_earlier_order(make_loader: Callable, files: list[Path], field: str) -> str:
    def cold_and_warm(state: dict) -> tuple[float, float]:
        gc.collect()  # Pages that an earlier loader still maps could not be evicted.
        evict(files)
        start = perf_counter()
        with make_loader() as loader:
            loader.load_state_dict(state)
            cold = consume(loader, field) / (perf_counter() - start)
            start, rows = perf_counter(), 0
            while perf_counter() - start < scaled(0.5, 0.01):
                rows += consume(loader, field)
            return cold, rows / (perf_counter() - start)

    with make_loader() as loader:
        state = loader.state_dict()
    states = {"default": state, "earlier": in_earlier_order(state)}
    rates = interleaved({name: partial(cold_and_warm, each) for name, each in states.items()})
    default, earlier = np.transpose(rates["default"]), np.transpose(rates["earlier"])
    return "; ".join(
        f"{cache} {with_spread(new / old, 'times')} {compact(median(old))} rows/s"
        for cache, new, old in zip(("cold", "warm"), default, earlier, strict=True)
    )


def memory(work: Path) -> Iterator[tuple[str, str]]:
    folders = [corpus(work, images, IMAGES, shards) for shards in SHARD_COUNTS]
    files = [path for folder in folders for path in files_of(folder)]
    stored = size_of(files)
    for window in LARGE_IMAGE_WINDOW, 2 * IMAGES:
        evict(files)
        command = [sys.executable, "-c", FIRST_BATCH, json.dumps([list(map(str, files)), window])]
        anonymous, resident = json.loads(subprocess.check_output(command, cwd=CHECKOUT))
        yield (
            f"memory: a window over {mib(stored * window / (2 * IMAGES))} of {mib(stored)}",
            f"{mib(anonymous)} anonymous, {mib(resident)} resident",
        )
