"""One workload's contest: convert, find each loader's best setting, check it, and time it."""

import math
from dataclasses import replace
from pathlib import Path

from benchmarks.contest.jobs import make_job, settle
from benchmarks.contest.process import EntrantProcess
from benchmarks.contest.roster import ENTRANTS, OURS, settings
from benchmarks.entrants.job import Job
from benchmarks.settings import rounds, scaled
from benchmarks.storage import kept

STRETCH_SECONDS, PATIENCE_SECONDS = scaled(1, 0.02), scaled(0.8, 0.05)


class Contestant:
    def __init__(self, name: str, process: EntrantProcess) -> None:
        self.name, self._process = name, process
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
        return replace(job, own=str(kept(name, convert)))


def hold_contest(workload: str, processes: dict[str, EntrantProcess]) -> dict:
    job, small = make_job(workload), make_job(workload, small=True)
    contestants = [Contestant(name, process) for name, process in processes.items()]
    for contestant in contestants:
        contestant.prepare(job, small)
    settle(job)
    for number in range(rounds()):
        for contestant in contestants:
            if number:
                contestant.take_turn()
            else:
                contestant.audition()
        contestants.reverse()
    return {"rows": job.rows, "entrants": {c.name: c.result for c in contestants}}
