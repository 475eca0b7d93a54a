"""Medians, spreads and ratios from a workload's saved result."""

from statistics import median

from benchmarks.contest.jobs import WORKLOADS
from benchmarks.contest.roster import OURS


class Standings:
    def __init__(self, name: str, result: dict) -> None:
        self.name, self.description, self.result = name, WORKLOADS[name], result
        self.entrants = result["entrants"]

    def samples(self, entrant: str, epoch: str = "later") -> list[float]:
        return [sample[epoch] for sample in self.entrants[entrant]["samples"]]

    def speed(self, entrant: str, epoch: str = "later") -> float:
        return median(self.samples(entrant, epoch))

    def extrapolated(self, entrant: str) -> bool:
        return not all(sample["whole"] for sample in self.entrants[entrant]["samples"])

    def ranking(self, epoch: str = "later") -> list[str]:
        return sorted(self.entrants, key=lambda entrant: -self.speed(entrant, epoch))

    def best_peer(self, epoch: str = "later") -> str:
        """shardloader itself, if it ran alone."""
        return next((entrant for entrant in self.ranking(epoch) if entrant != OURS), OURS)

    def lead(self, epoch: str = "later") -> float:
        """Our speed over the best peer's."""
        return self.speed(OURS, epoch) / self.speed(self.best_peer(epoch), epoch)
