"""Start-up, a cold disk and memory, on large inputs."""

import csv
import gc
import io
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import perf_counter

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.figures import with_spread
from benchmarks.probes import evict, peak_pss
from benchmarks.settings import CHECKOUT, rounds, scaled
from benchmarks.storage import kept, scratch
from benchmarks.workloads import NOVELS, SHARDS, copies, images, sentences, tabular

MIB = 1 << 20
BUDGET = scaled(1_024, 16) * MIB
MANY_SHARDS, TINY_SHARDS = scaled(10_000, 1_100), scaled(100_000, 300)
FILES, FILES_A_CLASS = scaled(1_000_000, 2_000), 1_000
PREP_MEGABYTES = scaled((100, 1000), (0.1, 1))
load = partial(sl.load, shuffle=True)

FIRST_BATCH = """
import time, numpy, shardloader as sl
start = time.perf_counter()
with sl.load({arguments}, shuffle=True) as loader:
    if state := {state}:
        loader.load_state_dict(state)
    next(iter(loader))
    print(time.perf_counter() - start)
"""
# The kernel's own peak for this program. getrusage would count the parent's memory too.
PEAK_OF_COMMAND = """
import re, sys
from shardloader.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def parts() -> dict[str, Callable]:
    return {"start": start_up, "cold": cold_disk, "memory": loader_memory, "prep": prep_memory}


def python(*arguments) -> str:
    return subprocess.check_output([sys.executable, *arguments], cwd=CHECKOUT, text=True)


def first_batch(source: str, arguments: str, state: dict | None = None) -> dict:
    """In a new interpreter, where nothing is imported or cached yet."""
    program = FIRST_BATCH.format(arguments=arguments, state=state)
    seconds = [float(python("-c", program)) for _ in range(rounds())]
    return {"source": source, "seconds to the first batch": with_spread(seconds)}


def start_up() -> Iterator[dict]:
    yield first_batch("*sentences*", f"{str(sentences())!r}, sl.Buckets(64)")
    many = copies(sentences(), MANY_SHARDS, link=True)
    arguments = f"{str(many)!r}, sl.Buckets(64), ranks=sl.Ranks(517, 1024)"
    yield first_batch(f"{MANY_SHARDS:,} such shards, on one of 1,024 ranks", arguments)
    with load(many, sl.Buckets(64), ranks=sl.Ranks(517, 1024)) as loader:
        consume(islice(loader, len(loader) * 95 // 100), "ids")
        state = loader.state_dict()
    yield first_batch("the same, resumed at 95% of the epoch", arguments, state)
    tiny = copies(sentences(16, 64), TINY_SHARDS)
    yield first_batch(f"{TINY_SHARDS:,} shards of 16 sentences", f"{str(tiny)!r}, sl.Buckets(64)")
    indexed, unlisted = kept(f"files-{FILES}", write_files), scratch() / "unlisted"
    unlisted.mkdir()
    for folder in indexed.glob("n*"):
        (unlisted / folder.name).symlink_to(folder)
    for title, root in (f"`sl.Files` of {FILES:,} files", unlisted), ("the same, indexed", indexed):
        yield first_batch(title, f"sl.Files({str(root)!r}, label='folder'), 256")


def write_files(root: Path) -> None:
    """Named as in ImageNet. A class's files are hard links to one, which takes little disk."""
    for number in range(FILES // FILES_A_CLASS):
        name = f"n{number:08}"
        (root / name).mkdir()
        first, *others = (f"{root}/{name}/{name}_{n}.JPEG" for n in range(FILES_A_CLASS))
        Path(first).write_bytes(bytes(1000))
        for other in others:
            os.link(first, other)
    python("-m", "shardloader", "index", root)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.npz"))


def mib(nbytes: float) -> str:
    return f"{nbytes / MIB:,.0f} MiB"


def cold_disk() -> Iterator[str]:
    def gigabytes_a_second() -> float:
        gc.collect()  # Pages that an earlier loader still maps could not be evicted.
        evict(images().glob("*.npz"))
        start = perf_counter()
        with load(images(), 64) as loader:
            consume(loader, "image")
            return size_of(images()) / (perf_counter() - start) / 1e9

    speed = with_spread([gigabytes_a_second() for _ in range(rounds())], "GB/s")
    yield f"With an empty page cache, a first epoch of *images* is read at {speed}."


def loader_memory() -> Iterator[dict]:
    folder = copies(tabular(), 10 * SHARDS)
    for workers in "auto", (2, 2):
        gc.collect()  # so that nothing of an earlier loader is counted
        with load(folder, 256, workers=workers, memory_budget=BUDGET) as loader:
            peak, own = peak_pss(chain(loader, loader), "x")
        yield {
            "program": f"{mib(size_of(folder))} of *tabular*, a budget of {mib(BUDGET)}, "
            f"`workers={workers!r}`",
            "peak memory": f"{mib(peak)}, or {mib(own)} without mapped files",
        }


def write_csv(path: Path, megabytes: float) -> None:
    """The text over and over, with a label for each line."""
    lines, buffer = NOVELS.read_text("utf-8").splitlines(), io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows((t, f"class{len(t) % 10}") for t in lines)
    data = buffer.getvalue().encode()
    whole, rest = divmod(int(megabytes * 1e6), len(data))
    with path.open("wb") as file:
        file.writelines([b"text,label\n", *[data] * whole, data[: data.rfind(b"\n", 0, rest) + 1]])


def prep_memory() -> Iterator[dict]:
    source, out = scratch() / "input.csv", scratch() / "shards"
    flags = ["--classes", "label", "--shuffle", "--split", "train=0.9,val=0.1", "--quiet"]
    for megabytes in PREP_MEGABYTES:
        write_csv(source, megabytes)
        kibibytes = int(python("-c", PEAK_OF_COMMAND, "prep", source, "--out", out, *flags))
        shutil.rmtree(out)
        program = f"`prep --shuffle --split` of a CSV of {megabytes:,} MB"
        yield {"program": program, "peak memory": mib(1024 * kibibytes)}
