"""Medians, spreads and ratios from a workload's saved result."""

from statistics import median

from benchmarks.contest.jobs import WORKLOADS
from benchmarks.contest.roster import OURS, TORCH_ROWS, TORCH_VECTORISED
from benchmarks.storage import load_result


class Standings:
    def __init__(self, name: str, result: dict) -> None:
        self.name, self.description, self.result = name, WORKLOADS[name], result
        self.entrants = result["entrants"]
        self.limit = median(result["limit"]["samples"])

    def samples(self, entrant: str, epoch: str = "later") -> list[float]:
        return [sample[epoch] for sample in self.entrants[entrant]["samples"]]

    def speed(self, entrant: str, epoch: str = "later") -> float:
        return median(self.samples(entrant, epoch))

    def extrapolated(self, entrant: str) -> bool:
        return not all(sample["whole"] for sample in self.entrants[entrant]["samples"])

    def ranking(self, epoch: str = "later") -> list[str]:
        return sorted(self.entrants, key=lambda entrant: -self.speed(entrant, epoch))

    def best_peer(self, epoch: str = "later") -> str | None:
        return next((entrant for entrant in self.ranking(epoch) if entrant != OURS), None)

    def over(self, peer: str | None, epoch: str = "later") -> str:
        if peer not in self.entrants or OURS not in self.entrants:
            return "not run"
        ratio = self.speed(OURS, epoch) / self.speed(peer, epoch)
        return (
            f"{ratio:.0f}x" if ratio >= 100 else f"{ratio:.1f}x" if ratio >= 10 else f"{ratio:.2f}x"
        )

    def ratios(self) -> dict[str, str]:
        return {
            "over the best peer": self.over(self.best_peer()),
            "over torch with 2 workers, per row": self.over(TORCH_ROWS),
            "the same, vectorised": self.over(TORCH_VECTORISED),
            "first epoch, over the best peer's": self.over(self.best_peer("first"), "first"),
        }


def saved_standings() -> list[Standings]:
    results = {name: load_result(f"peers-{name}") for name in WORKLOADS}
    return [Standings(name, result) for name, result in results.items() if result]
