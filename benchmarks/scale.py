"""Cold disks, more data, and memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import shardloader as sl
from benchmarks.contest.consumer import consume
from benchmarks.figures import compact, with_spread
from benchmarks.probes import PeakMemory, evict, read_afresh
from benchmarks.settings import scaled
from benchmarks.timing import epochs_a_second, interleaved
from benchmarks.workloads import SHARDS, TABULAR_ROWS, copies, images, sentences, tabular

MIB = 1 << 20
BUDGET = scaled(1_024, 16) * MIB
TINY_SHARDS, TINY_ROWS = scaled(100_000, 300), 16
load = partial(sl.load, shuffle=True)


def measure(work: Path) -> list[tuple[str, str]]:
    table, text = tabular(work), sentences(work)
    tables, texts = (copies(work, shards, 10 * SHARDS) for shards in (table, text))
    return [
        ("cold page cache: images", cold(images(work), 64, "image")),
        ("cold page cache: ten times tabular", cold(tables, 256, "x")),
        ("ten times the data: sentences", tenfold(text, texts, sl.Buckets(64), "ids")),
        ("ten times the data: tabular", tenfold(table, tables, 256, "x")),
        *memory(work, files_of(tables)),
        *one_large_shard(work),
        (f"{TINY_SHARDS:,} shards of {TINY_ROWS} sentences", tiny_shards(work)),
    ]


def files_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.npz"))


def size_of(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def mib(nbytes: float) -> str:
    return f"{nbytes / MIB:,.0f} MiB"


def cold(folder: Path, size: int, field: str) -> str:
    files, buffer = files_of(folder), bytearray(MIB)

    def read() -> float:
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return perf_counter()

    def epoch() -> float:
        with load(folder, size) as loader:
            consume(loader, field)
            return perf_counter()

    def speed(until_done: Callable[[], float], cold: bool = True) -> float:
        if cold:
            evict(files)
        start = perf_counter()
        return size_of(files) / (until_done() - start)

    speeds = interleaved(
        {
            "read": partial(speed, read),
            "epoch": partial(speed, epoch),
            "warm": partial(speed, epoch, cold=False),
        }
    )
    share = median(speeds["epoch"]) / median(speeds["read"])
    return (
        f"{with_spread(speeds['epoch'])} bytes/s from `load` on, {share:.0%} of a sequential read "
        f"at {with_spread(speeds['read'])}; from a warm cache {with_spread(speeds['warm'])}"
    )


def tenfold(once: Path, ten_times: Path, recipe, field: str) -> str:
    read_afresh(files_of(once) + files_of(ten_times))
    makers = {"once": partial(load, once, recipe), "ten": partial(load, ten_times, recipe)}
    rates = interleaved({n: partial(epochs_a_second, make, field) for n, make in makers.items()})
    share = 10 * median(rates["ten"]) / median(rates["once"])
    return f"{share:.0%} of the rows a second"


def peak_pss(source, **options) -> int:
    with load(source, 256, **options) as loader:
        memory = PeakMemory()
        for _ in range(2):
            consume(memory.watch(loader), "x")
    return memory.peak


def memory_used(work: Path, source, budget: int, **options) -> str:
    """The budget is for data. What the same processes hold with next to none is set aside."""
    idle = peak_pss(tabular(work, 256), **options)
    peak = peak_pss(source, memory_budget=budget, **options)
    return f"{mib(peak)}, of which {mib(peak - idle)} are data; budget {mib(budget)}"


def memory(work: Path, files: list[Path]) -> list[tuple[str, str]]:
    cases = [(files[: times * SHARDS], "auto") for times in (1, 5, 10)]
    cases += [(files, workers) for workers in ((2, 2), (4, 8))]
    window = scaled(None, TABULAR_ROWS)
    return [
        (
            f"peak PSS: {mib(size_of(some))} of tabular, `workers={workers!r}`",
            memory_used(work, some, BUDGET, workers=workers, window=window),
        )
        for some, workers in cases
    ]


def one_large_shard(work: Path) -> list[tuple[str, str]]:
    rows, budget = 40 * TABULAR_ROWS, BUDGET // 4
    folder, window = tabular(work, rows, 1), rows // 32
    make = partial(load, folder, 256, memory_budget=budget, window=window)
    label = f"one shard of {mib(size_of(files_of(folder)))}, `window={window}`"
    return [
        (f"{label}: peak PSS", memory_used(work, folder, budget, window=window)),
        (f"{label}: rows a second", compact(rows * epochs_a_second(make, "x"))),
    ]


def tiny_shards(work: Path) -> str:
    folder = copies(work, sentences(work, TINY_ROWS, 64), TINY_SHARDS)
    start, memory = perf_counter(), PeakMemory(every=scaled(500, 1))
    with load(folder, sl.Buckets(64)) as loader:
        batches = iter(loader)
        rows = consume(batches, "ids", 1)
        opening = perf_counter() - start
        rows += consume(memory.watch(batches), "ids")
        seconds = perf_counter() - start
    return (
        f"{rows:,} of {TINY_SHARDS * TINY_ROWS:,} rows in {seconds:.1f} s; "
        f"peak PSS {mib(memory.peak)}; first batch in {opening:.1f} s"
    )
