"""The lanes of a run with a `total`: window after window, begun anew at each stage."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from shardloader.errors import ConfigError
from shardloader.ordering import derive_seed, histogram
from shardloader.plan.recipes.base import Recipe, Shuffle
from shardloader.plan.recipes.rows import Rows
from shardloader.plan.requests import Cutting, Members, WindowRequest
from shardloader.plan.steps.chain import Chain, LaneDivision, SourceLengths, joined
from shardloader.plan.steps.earlier_recipes import recipe_from
from shardloader.plan.steps.lanes import LaneRange
from shardloader.plan.steps.settings import Steps
from shardloader.plan.steps.stages import Stage
from shardloader.plan.steps.supply import Draw, Returned, Supply

# A window is made smaller so that no source has more than a pass in it, but not below this many
# steps or batches: it could not be balanced, and too many of its batches would be short.
_FEWEST_STEPS, _FEWEST_BATCHES = 32, 128


def _equal_rows(recipe: Recipe) -> int | None:
    """The rows of a batch, if a window's batches follow from its number of rows alone."""
    return recipe.size if isinstance(recipe, Rows) and recipe.group is None else None


class Fit(NamedTuple):
    """The fitted recipe, the window's size and the mean rows of a batch, for the sources that have
    a share."""

    recipe: Recipe
    window: int
    rows_a_batch: Fraction


class Mixture:
    """What all lanes of a run have in common. A source is looked at when it first has a share."""

    def __init__(
        self,
        source: Callable[[int], SourceLengths],
        recipe: Recipe,
        steps: Steps,
        in_tokens: bool,
        seed: int,
        shuffle: bool,
    ) -> None:
        self.lanes, self.in_tokens, self.seed, self.shuffle = steps.lanes, in_tokens, seed, shuffle
        self.source = source
        #: The recipe that has this text.
        self.recipe = cache(
            lambda text: recipe if text == repr(recipe) else recipe_from(text, recipe)
        )
        self.division, self.fit = cache(self._division), cache(self._fit)

    def _division(self, source: int, text: str) -> LaneDivision:
        recipe = self.recipe(text)
        by_items = not hasattr(recipe, "size")  # a batch's rows then follow from their lengths
        return LaneDivision(self.source(source), recipe, self.lanes, by_items, self.seed)

    def _fit(self, sources: tuple[int, ...], text: str) -> Fit:
        scanned, recipe = [self.source(number) for number in sources], self.recipe(text)
        window = min(own.window for own in scanned)
        if size := _equal_rows(recipe):
            return Fit(recipe, window, Fraction(size))
        lengths, counts = histogram(*joined([own.possible for own in scanned]))
        recipe = recipe._fitted(lengths, counts)
        batches = max(recipe._count(lengths, counts)[0], 1)
        return Fit(recipe, window, Fraction(int(counts.sum()), batches))


@dataclass(frozen=True)
class LaneWindow:
    """A window of a lane. It has the places `starts` to `stops` of its sources' supplies."""

    seed: int
    per_step: int  # the lane's batches in a step
    recipe: Recipe = field(compare=False)
    supplies: dict[int, Supply] = field(compare=False)
    starts: list[int] = field(compare=False)
    stops: list[int] = field(compare=False)

    def request(self, shuffle: bool) -> WindowRequest:
        ranges = zip(self.supplies.items(), self.starts, self.stops, strict=True)
        draws = {number: supply.draw(a, b) for (number, supply), a, b in ranges if a < b}
        shares = tuple(b - a for a, b in zip(self.starts, self.stops, strict=True) if a < b)
        order, members = (
            Shuffle(self.seed if shuffle else None, shares),
            _members([*draws.values()]),
        )
        return WindowRequest(
            {source: draw.fragments for source, draw in draws.items()},
            Cutting(self.recipe, order, self.seed, in_lane=True, members=members),
        )


def _members(draws: list[Draw]) -> Members | None:
    if all(draw.members is None for draw in draws):
        return None
    rows, skips, first = [], [], 0
    for fragments, members, skipped in draws:
        count = int((fragments.stop - fragments.start).sum())
        rows.append(first + (np.arange(count) if members is None else members))
        skips.append(np.zeros(count, np.int64) if skipped is None else skipped)
        first += count
    return Members(np.concatenate(rows), np.concatenate(skips))


#: Plans a part's window, and gives each source's rows that come after the part's `stop`.
Undelivered = Callable[[LaneRange], dict[int, Returned]]


class EndlessLane:
    """Each stage numbers the lane's places as if all steps before it had its own size. So step s
    always begins at s times that size."""

    def __init__(
        self, mixture: Mixture, lane: int, stages: Sequence[Stage], undelivered: Undelivered
    ) -> None:
        self._mixture, self._lane, self._stages = mixture, lane, stages
        self._undelivered = undelivered
        # Only the latest stage is kept, since each holds up to a window of returned rows.
        self._latest: tuple[int, dict[int, Supply], _Windows] | None = None

    def part_at(self, wanted: int, place: int) -> LaneRange:
        """The part that has this place in the stage of the `wanted` number."""
        if self._latest is None or self._latest[0] > wanted:
            self._latest = self._begin(0, {})
        while self._latest[0] < wanted:
            number, supplies, windows = self._latest
            self._latest = self._begin(number + 1, supplies | self._left(windows, number))
        return self._part(self._latest[2], wanted, place)

    def _part(self, windows: "_Windows", stage: int, place: int) -> LaneRange:
        part = windows.part_at(place)
        if stage + 1 < len(self._stages) and part.stop > (end := self._end(stage)):
            return part._replace(stop=end, dropped_rows=0)
        return part

    def _end(self, stage: int) -> int:
        return self._stages[stage + 1].start * self._stages[stage].batches // self._mixture.lanes

    def _begin(
        self, number: int, supplies: dict[int, Supply]
    ) -> tuple[int, dict[int, Supply], "_Windows"]:
        mixture, stage = self._mixture, self._stages[number]
        shares = {source: share for source, share in enumerate(stage.shares) if share}
        for source in shares:
            if (supply := supplies.get(source)) is None:
                supplies[source] = Supply(self._chain(source, stage))
            elif supply.chain.recipe is not mixture.division(source, stage.recipe).recipe:
                supplies[source] = supply.on(self._chain(source, stage))
        own = {source: supplies[source] for source in shares}
        seed = derive_seed(mixture.seed, "lane", self._lane, stage.start)
        return number, supplies, _Windows(mixture, own, stage, seed)

    def _chain(self, source: int, stage: Stage) -> Chain:
        """A lane keeps the rows that the run's first recipe gives it."""
        mixture, lane = self._mixture, self._lane
        rows = mixture.division(source, self._stages[0].recipe).rows_of(lane)
        seed = mixture.seed if mixture.shuffle else None
        return Chain(mixture.division(source, stage.recipe), lane, rows, seed)

    def _left(self, windows: "_Windows", stage: int) -> dict[int, Supply]:
        """The supplies at the end of a stage."""
        part = self._part(windows, stage, self._end(stage) - 1)
        window = part.window
        assert isinstance(window, LaneWindow)
        left = self._undelivered(part) if part.stop - part.offset < part.batches else {}
        ranges = zip(window.supplies.items(), window.starts, window.stops, strict=True)
        return {number: supply.after(a, b, left.get(number)) for (number, supply), a, b in ranges}


class _Windows:
    """A lane's windows in one stage. They are counted from histograms, as far as is asked."""

    def __init__(
        self, mixture: Mixture, supplies: dict[int, Supply], stage: Stage, seed: int
    ) -> None:
        self._shares = shares = [share for share in stage.shares if share]
        self._supplies, self._seed, self._per_step = supplies, seed, stage.batches // mixture.lanes
        fit = mixture.fit(tuple(supplies), stage.recipe)
        self._recipe = recipe = fit.recipe
        chains = [supply.chain for supply in supplies.values()]
        in_tokens = mixture.in_tokens and len(chains) > 1
        self._row_shares = shares
        if in_tokens:
            for number, chain in zip(supplies, chains, strict=True):
                if not chain.items:
                    raise ConfigError(
                        f"source {mixture.source(number).name!r} has no tokens in a "
                        'lane, so unit="tokens" cannot give it a share; set its weight to 0'
                    )
            pairs = zip(shares, chains, strict=True)
            self._row_shares = [(share * c.rows << 40) // c.items for share, c in pairs]
        self._rows = sum(chain.rows for chain in chains)
        self._size = self._sized(fit, chains, self._per_step)
        self._exact_tokens = in_tokens and recipe._by_length

        self._cuts, self._dropped = [[0] * len(chains)], [0]
        self._offsets = [stage.start * self._per_step]
        first = next(iter(supplies.values()))
        whole_passes = len(chains) == 1 and self._size == self._rows and first.at_start_of_pass
        # Windows that all count the same need no list, however far a seek goes.
        self._alike = _equal_rows(recipe) or (whole_passes and not first.chain.resampled)

    def _sized(self, fit: Fit, chains: list[Chain], per_step: int) -> int:
        total = sum(self._row_shares)
        one_pass = min(c.rows * total // s for c, s in zip(chains, self._row_shares, strict=True))
        fewest = int(max(_FEWEST_STEPS * per_step, _FEWEST_BATCHES) * fit.rows_a_batch)
        size = min(fit.window, self._rows, max(one_pass, fewest))
        if not (rows := _equal_rows(fit.recipe)):
            return size
        unit = rows * (per_step if size >= fewest else 1)  # so that no batch is short
        return max(size // unit, 1) * unit

    def part_at(self, place: int) -> LaneRange:
        if self._alike:
            self._count_until(self._offsets[0])
            batches = self._offsets[1] - self._offsets[0]
            number = (place - self._offsets[0]) // batches
            offset, dropped = self._offsets[0] + number * batches, self._dropped[1]
            starts, stops = self._cut(number), self._cut(number + 1)
        else:
            self._count_until(place)
            number = bisect_right(self._offsets, place) - 1
            offset = self._offsets[number]
            batches = self._offsets[number + 1] - offset
            # Windows without a batch have their dropped rows counted with the next.
            earliest = bisect_right(self._offsets, offset - 1)
            dropped = self._dropped[number + 1] - self._dropped[earliest]
            starts, stops = self._cuts[number : number + 2]
        seed = derive_seed(self._seed, number)
        window = LaneWindow(seed, self._per_step, self._recipe, self._supplies, starts, stops)
        return LaneRange(window, batches, range(batches), offset, offset + batches, False, dropped)

    def _count_until(self, place: int) -> None:
        fruitless = 0
        while self._offsets[-1] <= place:
            starts = self._cuts[-1]
            stops = list(map(max, starts, self._cut(len(self._cuts))))
            batches, dropped = self._count(starts, stops)
            fruitless = 0 if batches else fruitless + sum(stops) - sum(starts)
            if fruitless > 2 * self._rows:
                raise ConfigError(
                    f"{self._recipe!r} drops every row of a lane's windows, so no step can be "
                    "filled; use smaller batches, a larger window or fewer lanes"
                )
            self._cuts.append(stops)
            self._offsets.append(self._offsets[-1] + batches)
            self._dropped.append(self._dropped[-1] + dropped)

    def _count(self, starts: list[int], stops: list[int]) -> tuple[int, int]:
        if rows := _equal_rows(self._recipe):
            return self._size // rows, 0
        ranges = zip(self._supplies.values(), starts, stops, strict=True)
        found = [part for supply, a, b in ranges for part in supply.histograms(a, b)]
        return self._recipe._count(*joined(found)) if found else (0, 0)

    def _cut(self, number: int) -> list[int]:
        """Where the window of this number begins in each supply."""
        rows, supplies = number * self._size, list(self._supplies.values())
        if len(supplies) == 1 and not _equal_rows(self._recipe):
            return [supplies[0].fragment_start(rows)]
        rest = sum(self._row_shares)
        if self._exact_tokens:
            pairs = zip(supplies, self._shares, strict=True)
            return [supply.place_after((rows * share << 40) // rest) for supply, share in pairs]
        cuts = []
        for share in self._row_shares:  # each takes its part of what is left, so the sum is exact
            cuts.append(rows * share // rest)
            rows, rest = rows - cuts[-1], rest - share
        return cuts
