"""Opens the windows of lanes, and joins from them what a rank delivers."""

import threading
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.parts import Span
from shardloader.collate.shard_window import ShardWindow
from shardloader.collate.step_window import (
    Request,
    Summary,
    find_undelivered,
    join_windows,
    measure_window,
    trace_batches,
)
from shardloader.columns import Ints, offsets_of
from shardloader.execution import Future, SharedValue
from shardloader.loader.engine.job import Opened, check_count
from shardloader.loader.engine.workers import DATASET, HERE, Workers
from shardloader.loader.steps.mixes import MixJob, MixPlanner, ScannedSource, layout_of
from shardloader.ordering import derive_seed
from shardloader.plan.recipes import Concat, Lines, Order
from shardloader.plan.steps import Steps
from shardloader.plan.steps.balance import balanced, leveled
from shardloader.plan.steps.cutting import Members
from shardloader.plan.steps.endless import LaneWindow, Mixture
from shardloader.plan.steps.lanes import Part, Segment
from shardloader.plan.steps.supply import Draw, Returned


class Planned(NamedTuple):
    window: SharedValue[ShardWindow]
    summary: Summary
    label: str
    nbytes: int


class StepPlanner(MixPlanner):
    def __init__(self, job: MixJob, workers: Workers) -> None:
        super().__init__(job, workers)
        assert job.options.steps
        self._steps: Steps = job.options.steps
        self._loading = threading.RLock()  # `trace` and the dispatcher may read at once
        self._source = cache(self._first_seen)

    @cached_property
    def mixture(self) -> Mixture:
        job = self._job
        self.identify()
        self._refuse_unknown_sizes()
        recipe, seed = job.context.form.recipe, job.options.seed
        return Mixture(self._source, recipe, self._steps, job.in_tokens, seed, job.shuffle)

    def _first_seen(self, number: int) -> ScannedSource:
        source = self.source(number)
        if self._job.shuffle:
            self._job.corpus.warn_if_unmixed(source.window)
        return source

    def plan(self, epoch: int, part: Part) -> Future[Planned]:
        """Start to read and plan a part's window."""
        read = self._request(epoch, part.window)

        def planned() -> Planned:
            request, name, nbytes = read()
            window = self._workers.submit(measure_window, request, label=name).result()
            check_count(name, window.summary.batches, part.batches)
            return Planned(window, window.summary, name, nbytes)

        return self._workers.later(planned)

    def order(self, epoch: int, part: Part, planned: Planned) -> Ints:
        """The numbers of a part's batches in their window, in the order of the lane."""
        first, (_, _, costs, by_source) = part.chosen.start, planned.summary
        own, amounts = slice(first, part.chosen.stop), None
        if by_source is not None and self._levels_shares:
            amounts = by_source[own, :, int(self._job.in_tokens)]
            amounts = amounts[:, amounts.any(axis=0)]
        seed = derive_seed(self._job.options.seed, epoch, "steps")
        if costs is not None:
            cells, widths, per_step = costs.cells[own], costs.widths[own], self._steps._per_lane
            return first + balanced(cells, widths, part.offset, per_step, seed, amounts)
        if amounts is not None and amounts.shape[1] > 1:
            return first + leveled(amounts, seed)
        return np.arange(first, part.chosen.stop)

    def join(
        self, epoch: int, segment: Segment, slots: range, plans: list[Planned], orders: list[Ints]
    ) -> Opened:
        """`plans` and `orders` are those of the segment's parts."""
        batch = segment.batches(orders)
        distinct = {plan.window: plan for plan in plans}
        places = {window: place for place, window in enumerate(distinct)}
        which = np.array([places[plan.window] for plan in plans])[segment.part]
        by_source = None
        if self._job.named:
            tables: Any = [plan.summary.by_source for plan in distinct.values()]
            by_source = np.concatenate(tables)[offsets_of(list(map(len, tables)))[which] + batch]
        ended = list(compress(zip(segment.parts, plans, strict=True), segment.ended))
        dropped = sum(part.dropped_rows for part, _ in ended) if self._drops_rows else 0
        # Several parts may share a window, and the one that has its first batch speaks for it.
        firsts = (plan for part, plan in ended if not (part.chosen.start or part.borrowed))
        problems = tuple(problem for plan in firsts for problem in plan.summary.problems)
        # A window that ends here is soon let go, so it does not count against those ahead.
        sizes = sorted(plan.nbytes for plan in distinct.values())
        nbytes = sum(sizes[-len({slot // self._steps._per_lane for slot in slots}) :])
        name = plans[0].label + " and more" * (len(distinct) > 1)
        steps = np.arange(segment.steps.start, segment.steps.stop)
        numbers = np.add.outer(steps * self._steps.batches_per_step, slots).reshape(-1)
        seed = derive_seed(self._job.options.seed, epoch, "draws")
        arguments = list(distinct), which, batch, numbers, seed
        # On threads it is too little work to be worth waiting behind the reading of other windows.
        tier = HERE if self._job.options.threads else DATASET
        window = self._workers.executor.submit(tier, join_windows, *arguments, label=name).result()
        return Opened(window, len(batch), nbytes, name, dropped, problems, by_source)

    def undelivered(self, part: Part) -> dict[int, Returned]:
        """Each source's rows that a change of mix leaves in a part's window."""
        window = part.window
        assert isinstance(window, LaneWindow)
        order = self.order(0, part, self.plan(0, part).result())
        request, name, _ = self._request(0, window)()
        delivered = order[: part.stop - part.offset]
        left = self._workers.submit(find_undelivered, request, delivered, label=name).result()
        firsts = offsets_of(np.subtract(window.stops, window.starts))
        bounds, found = left.rows.searchsorted(firsts), {}
        for place, source in enumerate(window.supplies):
            rows, skips, lengths = (column[bounds[place] : bounds[place + 1]] for column in left)
            found[source] = Returned(rows - firsts[place], skips, lengths)
        return found

    def trace(self, part: Part, places: Ints) -> list[Any]:
        """What `trace_batches` says of the batches at these places of a part."""
        planned = self.plan(0, part).result()
        arguments = planned.window, self.order(0, part, planned)[places]
        return list(self._workers.submit(trace_batches, *arguments, label=planned.label).result())

    @property
    def _balances(self) -> bool:
        job = self._job
        one_shape = isinstance(job.context.form.recipe, Lines) or not job.lengths_vary
        return self._steps.balance and job.shuffle and not one_shape

    @property
    def _levels_shares(self) -> bool:
        """Recipes that group rows by length make batches of mostly one source, and a shuffle of
        those would let the shares drift. Balanced lanes must keep their order to stay level."""
        job, recipe = self._job, self._job.context.form.recipe
        if len(job.names) == 1 or not job.shuffle:
            return False
        if self._balances:
            return self._steps.lanes == 1
        return bool(self._steps.total) and recipe._by_length and not isinstance(recipe, Concat)

    @property
    def _drops_rows(self) -> bool:
        """Rows that are too long and skipped are counted as such instead."""
        recipe = self._job.context.form.recipe
        return "drop" in (recipe.last, recipe.too_long)

    def _request(self, epoch: int, window: Hashable) -> Callable[[], tuple[Request, str, int]]:
        job = self._job
        with self._loading:
            if isinstance(window, LaneWindow):
                read = self._lane_request(window)
            else:
                assert isinstance(window, int)
                read = self.request(epoch, window)
        costs, counted = self._balances, job.named or self._levels_shares
        measured, sources = job.measured if costs or counted else None, counted * len(job.names)

        def finish() -> tuple[Request, str, int]:
            request, name, nbytes = read()
            return request._replace(measured=measured, costs=costs, sources=sources), name, nbytes

        return finish

    def _lane_request(self, window: LaneWindow) -> Callable[[], tuple[Request, str, int]]:
        draws = window.draws()
        reads = [
            self.load_spans(layout_of(draw.spans), self._source(source).scan, source)
            for source, draw in draws.items()
        ]

        def finish() -> tuple[Request, str, int]:
            spans: list[Span] = []
            expected: dict[int, Ints] = {}
            names, nbytes = [], 0
            for read in reads:
                loaded = read()
                expected |= {len(spans) + number: own for number, own in loaded[1].items()}
                spans, nbytes = spans + loaded[0], nbytes + loaded[3]
                names.append(loaded[2])
            shares = tuple(b - a for a, b in zip(window.starts, window.stops, strict=True) if a < b)
            order = Order(window.seed if self._job.shuffle else None, shares)
            request = Request(spans, expected, window.recipe, order, window.seed)
            request = request._replace(endless=True, members=_members(list(draws.values())))
            return request, ", ".join(names), nbytes + 8 * sum(shares)

        return finish


def _members(draws: list[Draw]) -> Members | None:
    if all(draw.members is None for draw in draws):
        return None
    rows, skips, first = [], [], 0
    for spans, members, skipped in draws:
        count = int((spans.stop - spans.start).sum())
        rows.append(first + (np.arange(count) if members is None else members))
        skips.append(np.zeros(count, np.int64) if skipped is None else skipped)
        first += count
    return Members(np.concatenate(rows), np.concatenate(skips))
