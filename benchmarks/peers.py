"""Side by side with other loaders."""

import atexit
from collections.abc import Callable, Iterator
from functools import cache, partial

from benchmarks.contest.jobs import WORKLOADS
from benchmarks.contest.process import EntrantProcess
from benchmarks.contest.roster import ENTRANTS, OURS
from benchmarks.contest.rounds import hold_contest
from benchmarks.contest.standings import Standings
from benchmarks.contest.tables import summary_row, workload_table
from benchmarks.settings import chosen
from benchmarks.storage import scratch


def parts() -> dict[str, Callable]:
    return {workload: partial(contest, workload) for workload in WORKLOADS}


@cache
def process_of(module: str) -> EntrantProcess:
    process = EntrantProcess(module, scratch())
    atexit.register(process.close)
    return process


def contest(workload: str) -> Iterator[dict]:
    names = [OURS, *chosen("peers", list(ENTRANTS))]
    result = hold_contest(workload, {name: process_of(ENTRANTS[name].module) for name in names})
    standings = Standings(workload, result)
    print(workload_table(standings), flush=True)
    yield summary_row(standings) | {"_result": result}
