"""The figures of a profile, and which stage they blame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardloader.columns.column import Ints
from shardloader.debug.profiling.events import Level
from shardloader.pipes import Graph

LOOP, WAITING = "training loop", "waiting for data"
#: Waiting for less than this share of the time is not worth a change.
NOTICEABLE = 0.1


@dataclass(frozen=True)
class Stage:
    """One line of a profile: a stage of a pipe, a tier of a loader, or the training loop."""

    name: str
    """Its name in the graph, such as "iter.Mapper_2" or "iter.Loader/batch"."""
    detail: str
    own_seconds: float
    """Its own work, without that of its inputs, summed over its workers."""
    wait_seconds: float
    """Waiting for its inputs and its workers. For a tier, the time that its workers were idle."""
    delay_seconds: float
    """How much of the training loop's waiting is due to it."""
    items: int
    nbytes: int
    """Of its output; estimated from a sample of the items."""
    workers: int = 0
    busy: float = 0.0
    """The share of its workers' time that they worked; without workers, the share of the run."""
    functions: Mapping[str, float] = field(default_factory=dict)
    """Seconds in each of the user's functions, where they are timed apart."""
    computing: float | None = None
    """The share of its own time that needed a core, and was not blocked. None if unknown."""
    queued: float = 0.0
    """The share of its own time in which it was ready to run, but had no core."""

    def __str__(self) -> str:
        return f"{self.name}({self.detail})" if self.detail else self.name


class Lengths(NamedTuple):
    """How many rows have each length in a field, and the widths of its buckets."""

    field: str
    values: Ints
    counts: Ints
    keys: tuple[int, ...]


@dataclass(frozen=True)
class Report:
    """`seconds` are those of the loop, of its waiting, and of the workers' start, together."""

    graph: Graph
    stages: Sequence[Stage]
    loop: Stage
    live: bool
    began: float
    ended: float
    startup_seconds: float
    levels: Sequence[Level]
    lengths: Sequence[Lengths]
    padding_share: float
    restarts: int
    #: Stages that work while the loop does: in workers, or behind a prefetch.
    concurrent: frozenset[str]

    @property
    def steps(self) -> int:
        return self.loop.items

    @property
    def seconds(self) -> float:
        return self.loop.own_seconds + self.loop.wait_seconds

    @property
    def steady_seconds(self) -> float:
        """The run without the workers' start, which a longer run would make small."""
        return self.seconds - self.startup_seconds

    @property
    def waiting_seconds(self) -> float:
        """The loop's waiting once workers have started."""
        return self.loop.wait_seconds - self.startup_seconds

    @property
    def rows(self) -> list[Stage]:
        return [*self.stages, self.loop] if self.live else list(self.stages)

    def share(self, seconds: float) -> float:
        return ratio(seconds, self.steady_seconds)

    def cost(self, stage: Stage) -> float:
        """The share of the run that went to this stage."""
        return self.share(stage.own_seconds if stage is self.loop else stage.delay_seconds)

    @property
    def slowest(self) -> Stage:
        return max(self.stages, key=lambda stage: stage.delay_seconds)

    @property
    def bottleneck(self) -> Stage | None:
        if not self.steps:
            return None
        slowest = self.slowest
        # Work that runs beside the loop and still keeps it waiting sets the pace by itself.
        sets_pace = slowest.name in self.concurrent and self.cost(slowest) >= NOTICEABLE
        if self.live and not sets_pace and self.loop.own_seconds > self.waiting_seconds:
            return self.loop
        return slowest


def ratio(part: float, whole: float) -> float:
    return min(max(part / whole, 0.0), 1.0) if whole > 0 else 0.0
