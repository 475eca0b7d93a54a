"""What happened when: spans for the trace, and levels of buffers. Both are bounded in size."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardloader.execution.gauge import BufferStats

#: Shorter spans are counted but not kept: keeping one would cost more than it took.
SHORTEST_SPAN = 2e-4
MOST_SPANS = 200_000
_MOST_POINTS = 1024
# Reading a loader's buffers takes about 0.1 ms. A run's first readings come sooner.
_FIRST_INTERVAL, _INTERVAL = 0.002, 0.04


class TimeSpan(NamedTuple):
    name: str
    start: float
    seconds: float
    process: str
    pid: int
    thread: int


@dataclass
class Level:
    """A buffer's sizes as (time, size), and its latest statistics."""

    stage: str
    stats: BufferStats
    points: list[tuple[float, int]] = field(default_factory=list)


class EventLog:
    def __init__(self) -> None:
        self.spans: list[TimeSpan] = []
        self.spans_dropped = 0
        self.levels: dict[tuple[str, str], Level] = {}
        self.interval = _FIRST_INTERVAL
        self._readings = 0

    def span(self, span: TimeSpan) -> None:
        if len(self.spans) < MOST_SPANS:
            self.spans.append(span)
        else:
            self.spans_dropped += 1

    def read(self, now: float, buffers: Iterable[tuple[str, BufferStats]]) -> None:
        for stage, stats in buffers:
            level = self.levels.setdefault((stage, stats.name), Level(stage, stats))
            level.stats = stats
            level.points.append((now, stats.size))
        self._readings += 1
        self.interval = max(self.interval, min(2 * self.interval, _INTERVAL))
        if self._readings >= _MOST_POINTS:  # a longer run is read less often
            self._readings //= 2
            for level in self.levels.values():
                del level.points[1::2]
            spread = max(
                (level.points[-1][0] - level.points[0][0] for level in self.levels.values()),
                default=0.0,
            )
            self.interval = max(self.interval, spread / self._readings)
