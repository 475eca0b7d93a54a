"""The lanes of a run with a `total`: window after window, begun anew at each stage."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from math import ceil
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
        # Runs that release 0.2.0 could make keep its windows, which take no notice of passes.
        resized = len({(each.batches, each.recipe) for each in self._stages[: number + 1]}) > 1
        interleaved = any(mixture.source(source).interleaved for source in shares)
        # Another source's pass would cut a source of a few large pieces into stretches of one kind.
        by_passes = interleaved or (resized and len(shares) == 1)
        return number, supplies, _Windows(mixture, own, stage, seed, by_passes)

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


class _Grid(NamedTuple):
    """Where a stage's windows begin and end, in rows of all sources together.

    A window is shuffled as a whole. If it held the end of one pass and the start of the next, a run
    that stopped in it would repeat some rows and miss others. So windows end with each of the
    `passes`, rounded up to a `unit`, and share the rows between two such ends evenly."""

    size: int  # the most rows of a window; without `passes`, the rows of each
    unit: int = 1
    #: For some sources: where the first pass ends, and the distance to each later end.
    passes: Sequence[tuple[Fraction, Fraction]] = ()

    def around(self, row: int) -> tuple[int, int]:
        """The start and stop of the window that has this row."""
        if not self.passes:
            return (start := row - row % self.size), start + self.size
        place, unit = row // self.unit, self.unit
        befores, afters = [0], []
        for first, apart in self.passes:
            ended = max((place * unit - first) // apart + 1, 0)
            befores.append(ceil((first + (ended - 1) * apart) / unit) if ended else 0)
            afters.append(ceil((first + ended * apart) / unit))
        span = min(afters) - (before := max(befores))
        count = -(-span // max(self.size // unit, 1))
        number = ((place - before + 1) * count - 1) // span
        start, stop = (unit * (before + span * n // count) for n in (number, number + 1))
        return start, stop


class _Windows:
    """A lane's windows in one stage. They are counted from histograms, as far as is asked."""

    def __init__(
        self,
        mixture: Mixture,
        supplies: dict[int, Supply],
        stage: Stage,
        seed: int,
        by_passes: bool,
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
        self._exact_tokens = in_tokens and recipe._by_length
        first, grid = next(iter(supplies.values())), self._grid_of(fit, by_passes)
        whole_passes = len(chains) == 1 and grid.size >= self._rows and not first.end_of_pass
        #: Whether each window is one pass, so that all count the same.
        self._alike = whole_passes and not first.chain.resampled
        self._grid, self._end = grid, 0  # the end of the last window that has been counted
        # For each window that has been counted, and for the next: its start in each supply, the
        # rows dropped before it, and its first place in the lane.
        self._cuts, self._dropped = [[0] * len(chains)], [0]
        self._offsets = [stage.start * self._per_step]

    def _grid_of(self, fit: Fit, by_passes: bool) -> _Grid:
        supplies, rows = self._supplies.values(), _equal_rows(fit.recipe)
        scales = [Fraction(sum(self._row_shares), share) for share in self._row_shares]
        pairs = zip(supplies, scales, strict=True)
        passes = [(own.end_of_pass * scale, own.chain.rows * scale) for own, scale in pairs]
        fewest = int(max(_FEWEST_STEPS * self._per_step, _FEWEST_BATCHES) * fit.rows_a_batch)
        one_pass = int(min(apart for _, apart in passes))
        size = min(fit.window, self._rows, max(one_pass, fewest))
        if len(passes) > 1:
            passes = [own for own in passes if own[1] >= fewest]
        if by_passes and passes:
            # Two passes that end close together must not leave a window of only short batches.
            unit = rows or (1 if len(supplies) == 1 else max(min(size, fewest) // 8, 1))
            return _Grid(min(size + unit, fit.window), unit, passes)
        unit = rows * (self._per_step if size >= fewest else 1) if rows else 1
        return _Grid(max(size // unit, 1) * unit)  # so that no batch is short

    def part_at(self, place: int) -> LaneRange:
        """Where the batches of earlier windows need no counting, it is as quick for any place."""
        first = self._offsets[0]
        if rows := _equal_rows(self._recipe):
            start, stop = self._grid.around((place - first) * rows)
            number = start if self._grid.passes else start // self._grid.size
            offset, batches, dropped = first + start // rows, (stop - start) // rows, 0
            starts, stops = self._cut(start), self._cut(stop)
        elif self._alike:
            self._count_until(first)
            batches, dropped = self._offsets[1] - first, self._dropped[1]
            number = (place - first) // batches
            offset = first + number * batches
            starts, stops = (self._cut(n * self._rows) for n in (number, number + 1))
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
            starts, (_, end) = self._cuts[-1], self._grid.around(self._end)
            stops = list(map(max, starts, self._cut(end)))
            batches, dropped = self._count(starts, stops)
            fruitless = 0 if batches else fruitless + sum(stops) - sum(starts)
            if fruitless > 2 * self._rows:
                raise ConfigError(
                    f"{self._recipe!r} drops every row of a lane's windows, so no step can be "
                    "filled; use smaller batches, a larger window or fewer lanes"
                )
            self._cuts.append(stops)
            self._end = end
            self._offsets.append(self._offsets[-1] + batches)
            self._dropped.append(self._dropped[-1] + dropped)

    def _count(self, starts: list[int], stops: list[int]) -> tuple[int, int]:
        ranges = zip(self._supplies.values(), starts, stops, strict=True)
        found = [part for supply, a, b in ranges for part in supply.histograms(a, b)]
        return self._recipe._count(*joined(found)) if found else (0, 0)

    def _cut(self, rows: int) -> list[int]:
        """The place in each supply after this many rows of all."""
        supplies = list(self._supplies.values())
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
