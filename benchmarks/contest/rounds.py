"""One workload's contest: convert, find each loader's best setting, check it, and time it."""

import math
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.conditions import conditions
from benchmarks.contest.jobs import make_job, settle
from benchmarks.contest.limit import describe_limit, measure_limit
from benchmarks.contest.process import EntrantFailed, EntrantProcess
from benchmarks.contest.roster import ENTRANTS, OURS, settings
from benchmarks.entrants.job import Job
from benchmarks.settings import rounds, scaled
from benchmarks.storage import kept

STRETCH_SECONDS, PATIENCE_SECONDS = scaled(1, 0.02), scaled(0.8, 0.05)


class Contestant:
    def __init__(self, name: str, process: EntrantProcess, work: Path) -> None:
        self.name, self._process, self._work = name, process, work
        self.result: dict = {"samples": [], "rejected": []}

    def prepare(self, job: Job, small: Job) -> None:
        self.result["version"] = self._process.ask("version", package=ENTRANTS[self.name].package)
        self._job, self._small = self._converted(job), self._converted(small)

    def audition(self) -> None:
        """The first round tries every setting, and checks the rows of the best."""
        trials = [(self._turn(setting), setting) for setting in settings(self.name, self._job)]
        (sample, setting), *others = sorted(trials, key=lambda trial: -trial[0]["later"])
        self._process.ask("check", self._small, setting=setting)
        rejected = [(other, sample["later"]) for sample, other in others]
        self.result |= {"setting": setting, "samples": [sample], "rejected": rejected}

    def take_turn(self) -> None:
        self.result["samples"].append(self._turn(self.result["setting"]))

    def _turn(self, setting: dict) -> dict:
        # Ours is never extrapolated, and the transform's epochs are too few batches for it.
        patience = math.inf if self.name == OURS or self._job.loops else PATIENCE_SECONDS
        clock = {"stretch": STRETCH_SECONDS, "patience": patience}
        return self._process.ask("time", self._job, setting=setting, **clock)

    def _converted(self, job: Job) -> Job:
        if not ENTRANTS[self.name].converts:
            return job

        def convert(folder: Path) -> None:
            self._process.ask("convert", replace(job, own=str(folder)))

        name = f"{Path(job.shards).name}-{self.name}-{self.result['version']}"
        return replace(job, own=str(kept(self._work, name, convert)))


def hold_contest(work: Path, workload: str, processes: dict[str, EntrantProcess]) -> dict:
    job, small = make_job(work, workload), make_job(work, workload, small=True)
    contestants = [Contestant(name, process, work) for name, process in processes.items()]
    failures: dict[str, str] = {}

    def everyone(step, *arguments) -> None:
        for contestant in contestants:
            if contestant.name not in failures:
                try:
                    step(contestant, *arguments)
                except EntrantFailed as error:
                    failures[contestant.name] = str(error)
                    print(f"{workload}: {error}", file=sys.stderr)

    everyone(Contestant.prepare, job, small)
    settle(work, job)
    limits = []
    for number in range(rounds()):
        everyone(Contestant.take_turn if number else Contestant.audition)
        limits.append(measure_limit(job, STRETCH_SECONDS / 2))
        contestants.reverse()
    return {
        "rows": job.rows,
        "entrants": {c.name: c.result for c in contestants if c.name not in failures},
        "failures": failures,
        "limit": {"kind": describe_limit(job), "samples": limits},
        "conditions": conditions(),
    }
