"""`workers="auto"` against the best fixed setting."""

from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.conditions import cores
from benchmarks.contest.jobs import WORKLOADS, make_job, settle
from benchmarks.entrants.job import Job
from benchmarks.entrants.ours import loader_of
from benchmarks.figures import against, with_spread
from benchmarks.settings import chosen, scaled
from benchmarks.timing import epochs_a_second, interleaved

FINALISTS = 2


def measure(work: Path) -> list[tuple[str, str]]:
    rows = []
    for name in chosen("workloads", list(WORKLOADS)):
        settle(work, job := make_job(work, name))
        rows.append((name, compare(job)))
    return rows


def compare(job: Job) -> str:
    """Every fixed setting is tried once, and the best are then timed afresh beside "auto"."""

    def speed(workers) -> float:
        return job.rows * epochs_a_second(partial(loader_of, job, workers=workers), job.field)

    most = cores()
    pairs = [(1, 0), (1, 1), (1, most), (most, 1), (most, most), (most, 2 * most)]
    fixed = dict.fromkeys([0, *scaled(pairs, pairs[1:2])])
    finalists = sorted(fixed, key=speed, reverse=True)[:FINALISTS]
    speeds = interleaved({str(w): partial(speed, w) for w in ["auto", *finalists]})
    auto = speeds.pop("auto")
    best = max(speeds, key=lambda workers: median(speeds[workers]))
    with loader_of(job) as loader:
        picked = f"{loader.stats().workers} {loader.stats().executor}"
    share = median(auto) / median(speeds[best])
    figure = (
        f"auto is {picked}: {with_spread(auto)} rows/s, {share:.0%} of "
        f"`workers={best}` at {with_spread(speeds[best])}"
    )
    return against(figure, "85%", share >= 0.85)
