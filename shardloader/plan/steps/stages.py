"""A mix over time: the stretches of steps in which its shares stay the same."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

#: A source's (from step, weight) pairs, by rising step. Before the first its weight is 0.
WeightSchedule = Sequence[tuple[int, float]]
# Shares are whole parts of this, so that a checkpoint holds them exactly and in few digits.
_PARTS = 10**7


class Stage(NamedTuple):
    """The shares from step `start` on. They end with the last that is above 0, so that a source
    which is added later leaves them as they are."""

    start: int
    shares: tuple[int, ...]


class History(NamedTuple):
    """The stages of a run's steps before `until`, which override the schedules."""

    until: int = 0
    stages: tuple[Stage, ...] = ()


def weights_at(schedules: Iterable[WeightSchedule], step: int) -> list[float]:
    return [next((w for start, w in reversed(own) if start <= step), 0.0) for own in schedules]


def stages_of(schedules: Sequence[WeightSchedule], history: History) -> tuple[Stage, ...]:
    """All stages. Weights that are only repeated or scaled begin no new one."""
    stages = list(history.stages)
    later = {start for own in schedules for start, _ in own if start > history.until}
    for start in [history.until, *sorted(later)]:
        shares = _shares(weights_at(schedules, start))
        if not stages or stages[-1].shares != shares:
            stages.append(Stage(start, shares))
    return tuple(stages)


def history_until(stages: Iterable[Stage], step: int) -> History:
    return History(step, tuple(stage for stage in stages if stage.start < step))


def _shares(weights: list[float]) -> tuple[int, ...]:
    total = sum(map(Fraction, weights))
    shares = [max(round(Fraction(w) * _PARTS / total), 1) if w else 0 for w in weights]
    while not shares[-1]:
        shares.pop()
    return tuple(shares)
