"""A run over time: the stretches of steps that have the same shares, step size and recipe."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from shardloader.errors import ConfigError
from shardloader.plan.position import Position
from shardloader.plan.steps.settings import Steps, StepSizes

#: A source's (from step, weight) pairs, by rising step. Before the first its weight is 0.
WeightSchedule = Sequence[tuple[int, float]]
# Shares are whole parts of this, so that a checkpoint holds them exactly and in few digits.
_PARTS = 10**7


class Stage(NamedTuple):
    """The settings from step `start` on. The `shares` end with the last that is above 0, so that a
    source which is added later leaves them as they are. `recipe` is its text."""

    start: int
    shares: tuple[int, ...]
    #: A position may leave these two out, if they are the loader's own.
    batches: int = 0
    recipe: str = ""


class History(NamedTuple):
    """The stages of a run's steps before `until`, which override the schedules."""

    until: int = 0
    stages: tuple[Stage, ...] = ()


class Schedules(NamedTuple):
    """What a loader's own settings say of each step."""

    weights: Sequence[WeightSchedule]
    steps: Steps
    recipe: str

    def history(self, position: Position) -> History:
        until, stages = history_of(position)
        size, recipe = self.steps._sizes.at(0), self.recipe
        whole = (s._replace(batches=s.batches or size, recipe=s.recipe or recipe) for s in stages)
        return History(until, tuple(whole))

    def stages(self, history: History) -> tuple[Stage, ...]:
        """All stages. Weights that are only repeated or scaled begin no new one."""
        stages, sizes = list(history.stages), self.steps._sizes
        starts = {start for own in (*self.weights, sizes.pairs) for start, _ in own}
        for start in [history.until, *sorted(own for own in starts if own > history.until)]:
            shares = _shares(weights_at(self.weights, start))
            stage = Stage(start, shares, sizes.at(start), self.recipe)
            if not stages or stages[-1][1:] != stage[1:]:
                stages.append(stage)
        return tuple(stages)


def weights_at(schedules: Iterable[WeightSchedule], step: int) -> list[float]:
    return [next((w for start, w in reversed(own) if start <= step), 0.0) for own in schedules]


def sizes_of(position: Position, steps: Steps) -> StepSizes:
    """Of the run that the position is in."""
    own = steps._sizes
    if not position.history:
        return own
    until, stages = history_of(position)
    past = [(stage.start, stage.batches or own.at(0)) for stage in stages]
    later = [pair for pair in own.pairs if pair[0] > until]
    return StepSizes.of([*past, (until, own.at(until)), *later])


def step_of(position: Position, steps: Steps) -> tuple[int, int]:
    """The first step that is not wholly delivered, and the batches of it that each rank has had."""
    step, extra = sizes_of(position, steps).locate(sum(a * b for a, b in position.splits))
    return step, extra and extra // position.splits[-1][0]


def at_step(position: Position, steps: Steps, step: int) -> Position:
    return replace(position, splits=sizes_of(position, steps).stretches(step))


def check_one_size(position: Position, steps: Steps) -> None:
    """For a framework that makes each update of the same number of batches."""
    sizes = sizes_of(position, steps).between(step_of(position, steps)[0], steps.total)
    if sizes[1:]:
        raise ConfigError(
            f"the loader's steps go from {sizes[0]} to {sizes[1]} batches, but the framework makes "
            "every update of the same number; write the loop yourself, or train with "
            f"sl.Steps({sizes[0]}, total=...), and then resume with allow_changes=True, "
            f"sl.Steps({sizes[1]}, total=...) and the accumulation to match"
        )


def history_until(stages: Iterable[Stage], step: int) -> History:
    return History(step, tuple(stage for stage in stages if stage.start < step))


def history_of(position: Position) -> History:
    until, stages = position.history or History()
    return History(until, tuple(Stage(*stage) for stage in stages))


def _shares(weights: list[float]) -> tuple[int, ...]:
    total = sum(map(Fraction, weights))
    shares = [max(round(Fraction(w) * _PARTS / total), 1) if w else 0 for w in weights]
    while not shares[-1]:
        shares.pop()
    return tuple(shares)
