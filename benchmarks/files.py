"""A million files.

Each figure comes from a new interpreter that makes a shuffled loader of `sl.Files` with labels, and
takes one batch of 256 files' bytes. The file system's caches are warm. Memory is the peak resident
size up to then, less that of the same program on a folder of 2,000 files.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.figures import with_spread
from benchmarks.settings import CHECKOUT, scaled
from benchmarks.storage import kept
from benchmarks.timing import interleaved
from shardloader.prep.listed_files import index_files

FILES, FEW, FILES_A_CLASS = scaled(1_000_000, 4_000), 2_000, 1_000

FIRST_BATCH = """
import json, sys, time
import numpy, shardloader as sl
start = time.perf_counter()
with sl.load(sl.Files(sys.argv[1], label="folder"), 256, shuffle=True) as loader:
    assert len(next(iter(loader))["data"]) == 256
    seconds = time.perf_counter() - start
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
print(json.dumps([seconds, 1024 * peak]))
"""


def measure(work: Path) -> list[tuple[str, str]]:
    many = kept(work, f"files-{FILES}", partial(build, FILES))
    few = kept(work, f"files-{FEW}", partial(build, FEW))
    # The same class folders behind links, in a folder that has no saved listing.
    unlisted = work / "unlisted"
    unlisted.mkdir()
    for folder in many.glob("n*"):
        (unlisted / folder.name).symlink_to(folder)

    sources = {"indexed": many, "glob": many / "*/*.jpeg", "unlisted": unlisted, "few": few}
    runs = interleaved({name: partial(first_batch, source) for name, source in sources.items()})
    seconds = {name: [run[0] for run in own] for name, own in runs.items()}
    base = median(peak for _, peak in runs["few"])
    memory = [(peak - base) / (FILES - FEW) for _, peak in runs["indexed"]]
    label, start = f"{FILES:,} files", seconds["indexed"]
    return [
        (
            f"{label}: first batch, indexed",
            (with_spread(start, "s")),
        ),
        (f"{label}: first batch, indexed, chosen by a glob", with_spread(seconds["glob"], "s")),
        (f"{label}: first batch, not indexed", with_spread(seconds["unlisted"], "s")),
        (
            f"{label}: peak memory a file, indexed",
            (with_spread(memory, "bytes")),
        ),
    ]


def build(files: int, root: Path) -> None:
    """Named as in ImageNet. A class's files are hard links to one, which takes little disk."""
    for number in range(files // FILES_A_CLASS):
        name = f"n{number:08}"
        (root / name).mkdir()
        first, *others = (f"{root}/{name}/{name}_{n}.JPEG" for n in range(FILES_A_CLASS))
        Path(first).write_bytes(bytes(1000))
        for other in others:
            os.link(first, other)
    index_files(str(root))


def first_batch(source: Path) -> list[float]:
    command = [sys.executable, "-c", FIRST_BATCH, str(source)]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT))
