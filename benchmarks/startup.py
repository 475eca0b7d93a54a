"""Starting, resuming, and many ranks."""

import json
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.figures import with_spread
from benchmarks.probes import opened_shards
from benchmarks.settings import CHECKOUT, scaled
from benchmarks.timing import interleaved
from benchmarks.workloads import SENTENCE_ROWS, SHARDS, copies, sentences

MANY = scaled(10_000, 1_100)
RANK = (517, 1_024)

# In a new interpreter, where nothing is imported or cached yet.
FIRST_BATCH = """
import json, sys, time
import numpy, shardloader as sl
folder, rank, state = json.loads(sys.argv[1])
start = time.perf_counter()
with sl.load(folder, sl.Buckets(64), shuffle=True, ranks=sl.Ranks(*rank)) as loader:
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    print(time.perf_counter() - start)
"""


def measure(work: Path) -> list[tuple[str, str]]:
    few = sentences(work)
    many = copies(work, few, MANY, link=True)
    [alone] = interleaved({"alone": partial(first_batch_seconds, few, (0, 1))}).values()
    rows = [("sentences: first batch after `load`", with_spread(alone, "s"))]
    start = partial(first_batch_seconds, many, RANK)
    times = interleaved({"start": start, "resume": partial(start, late_state(many, RANK))})
    ratio = median(times["resume"]) / median(times["start"])
    label = f"{MANY:,} shards, rank {RANK[0]} of {RANK[1]:,}"
    resumed = f"{with_spread(times['resume'], 's')}, {ratio:.2f}x the start"
    rows += [
        (f"{label}: first batch", with_spread(times["start"], "s")),
        (f"{label}: first batch on resuming at 95%", resumed),
        (f"{label}: shards opened in an epoch", shards_opened(many, RANK)),
    ]
    return [*rows, ("4 ranks of ten windows each: bytes that all read", read_by_all(few, 4))]


def load(folder: Path, rank: tuple[int, int], **options) -> sl.DatasetLoader:
    return sl.load(folder, sl.Buckets(64), shuffle=True, ranks=sl.Ranks(*rank), **options)


def first_batch_seconds(folder: Path, rank: tuple[int, int], state: dict | None = None) -> float:
    command = [sys.executable, "-c", FIRST_BATCH, json.dumps([str(folder), rank, state])]
    return float(subprocess.check_output(command, cwd=CHECKOUT))


def late_state(folder: Path, rank: tuple[int, int]) -> dict:
    with load(folder, rank) as loader:
        consume(islice(loader, len(loader) * 95 // 100), "ids")
        return loader.state_dict()


def shards_opened(folder: Path, rank: tuple[int, int]) -> str:
    """Without workers, which would also open the next epoch's first shards."""
    with opened_shards(folder) as opened, load(folder, rank, index=True, workers=0) as loader:
        rows = np.concatenate([batch["_index"] for batch in loader])
    numbers = {int(Path(name).stem.removeprefix("shard-")) for name in opened}
    foreign = numbers - set(np.unique(rows[rows >= 0] // SENTENCE_ROWS).tolist())
    return f"{len(opened):,}, {len(foreign):,} without a row of its"


def read_by_all(folder: Path, ranks: int) -> str:
    total = 0
    for rank in range(ranks):
        window = SHARDS * SENTENCE_ROWS // (10 * ranks)
        with load(folder, (rank, ranks), window=window, workers=0) as loader:
            consume(loader, "ids")
            total += loader.stats().bytes_read
    ratio = total / sum(path.stat().st_size for path in folder.glob("*.npz"))
    return f"{ratio:.2f}x the corpus"
