"""Side by side with other loaders."""

from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.contest.jobs import WORKLOADS
from benchmarks.contest.process import EntrantProcess
from benchmarks.contest.roster import ENTRANTS, OURS
from benchmarks.contest.rounds import hold_contest
from benchmarks.contest.standings import Standings
from benchmarks.contest.tables import workload_table
from benchmarks.settings import chosen
from benchmarks.storage import save_result


def measure(work: Path) -> list[tuple[str, str]]:
    """Each workload's result is saved by itself, so that one can be measured again alone."""
    names = dict.fromkeys([OURS, *chosen("peers", list(ENTRANTS))])
    rows, failed = [], []
    with ExitStack() as stack:
        libraries = {
            module: stack.enter_context(closing(EntrantProcess(module, work)))
            for module in {ENTRANTS[name].module for name in names}
        }
        processes = {name: libraries[ENTRANTS[name].module] for name in names}
        for workload in chosen("workloads", list(WORKLOADS)):
            result = hold_contest(work, workload, processes)
            save_result(f"peers-{workload}", result)
            standings = Standings(workload, result)
            print(workload_table(standings), flush=True)
            rows += [(f"{workload}: {label}", text) for label, text in standings.ratios().items()]
            failed += [f"{name} on {workload}" for name in result["failures"]]
    if failed:
        raise SystemExit(f"left out of the results, having failed: {', '.join(failed)}")
    return rows
