"""`ShardReader`: the reader of windows for `load`."""

import threading
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardloader.collate.shard_window import LengthsNeededError, plan_window
from shardloader.collate.step_window import find_undelivered, join_windows, trace_batches
from shardloader.columns.column import Ints, offsets_of
from shardloader.execution.task import Future
from shardloader.loader.shard_spec import ShardSpec
from shardloader.loader.span_reader import LoadedRows, SpanReader
from shardloader.loader.window_reader import EPOCHS_COUNTED, Opened, WindowReader
from shardloader.loader.workers import DATASET, HERE, Workers
from shardloader.ordering import derive_seed, permutation
from shardloader.plan.recipes.base import Shuffle, Sizes
from shardloader.plan.requests import Cutting, JoinRequest, WindowRequest
from shardloader.plan.schedule import Counts, near
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.plan.steps.supply import Returned
from shardloader.plan.windows import (
    Layout,
    MixedLayout,
    single,
)
from shardloader.sources.corpus import describe_all
from shardloader.sources.cut_corpus import StoredRanges
from shardloader.sources.lengths import LengthScan, ScannedSource
from shardloader.sources.problems import Problem

if TYPE_CHECKING:
    from shardloader.plan.steps.endless import Mixture

# The most other windows that are opened to find a substitute for a batch.
_MOST_SPARES = 32


class ShardReader(WindowReader):
    """Lays out and counts the windows of `load`, and opens them on the dataset workers."""

    def __init__(self, spec: ShardSpec, workers: Workers) -> None:
        super().__init__(workers)
        self._spec = spec
        workers.counters.cache.capacity = workers.window_budget if spec.cache else 0
        self._scanning = threading.RLock()  # the trainer and the prefetcher may ask at once
        self._arranging = threading.Lock()
        self._layouts: dict[int, Layout | MixedLayout] = {}
        self._joined: dict[WindowRequest, Future[Opened]] = {}  # those of the latest join
        #: For each epoch, the skipped rows that no window's plan tells of.
        self._unplanned: dict[int, list[Problem]] = {}
        self._spare: tuple[WindowRequest, int, Opened] | None = None  # the latest, and its turn

    def open(self, request: WindowRequest | JoinRequest) -> Future[Opened]:
        if isinstance(request, WindowRequest):
            return self._workers.later(partial(self._read, request), partial(self._plan, request))
        known = self._joined
        self._joined = plans = {own: known.get(own) or self.open(own) for own in request.windows}
        return self._workers.later(plans.values, partial(self._join, request))

    def identify(self) -> None:
        corpus = self._spec.corpus
        if corpus.fingerprint is None and corpus.unknown:
            with self._scanning:
                describe_all(corpus, len(self._spec.context.by) == 1, self._workers)

    def number(self, epoch: int) -> int:
        return len(self._layout(epoch))

    def request(self, epoch: int, window: int) -> WindowRequest:
        spec, layout = self._spec, self._layout(epoch).window(window)
        seed = derive_seed(spec.options.seed, epoch, window)
        rows = np.bincount(layout.source, layout.stop - layout.start).astype(np.int64).tolist()
        order = Shuffle(seed if spec.shuffle else None, tuple(rows))
        cutting = Cutting(self.scan(None).recipe, order, seed)
        if spec.shares.named:
            cutting = cutting._replace(sources=len(spec.shares.names), tokens=spec.shares.tokens)
        first = spec.context.skip and window == (self.counts(epoch).batches > 0).argmax()
        problems = tuple(self._unplanned.get(epoch, ())) if first else ()
        return WindowRequest({None: layout}, cutting, epoch, problems)

    def spares(self, request: Any, opened: Opened, batch: int) -> Iterator[Opened]:
        """The batch's own window, and then other stretches of that window's first source. With
        steps they are the same on every world size."""
        if isinstance(request, JoinRequest):
            number = request.which[batch]
            request, opened = request.windows[number], opened.joined[number]
        yield opened
        source, layout = next(iter(request.layouts.items()))
        cut, cutting = self.scan(source).cut, request.cutting
        shards = cut.corpus.sources[cut.sources[cut.source_places(layout.piece)[0]]]
        others = single(cut.pieces, shards, cut.window, True, None)
        numbers = permutation(cutting.seed, len(others))[:_MOST_SPARES].tolist()
        latest = self._spare if self._spare and self._spare[0] is request else None
        if latest:
            yield latest[2]
        for turn in range(latest[1] + 1 if latest else 0, len(numbers)):
            plain = Cutting(cutting.recipe, Shuffle(cutting.shuffle.seed), cutting.seed)
            spare = self.open(WindowRequest({source: others.window(numbers[turn])}, plain)).result()
            self._spare = request, turn, spare
            yield spare

    def sizes(self, epoch: int, window: int) -> Sizes:
        scan, request = self.scan(None), self.request(epoch, window)
        order = request.cutting.shuffle
        lengths = np.empty((sum(order.shares), 0), np.int64)
        if scan.by:
            lengths = scan.expected(request.layouts[None], self._workers)
        return scan.recipe._sizes(lengths, order.seed)

    @cached_property
    def mixture(self) -> "Mixture":
        from shardloader.plan.steps.endless import Mixture

        spec, steps = self._spec, self._spec.options.steps
        assert steps
        self.identify()
        self._refuse_unknown_sizes()
        recipe, in_tokens = spec.context.batch_spec.recipe, spec.shares.in_tokens
        source = cache(self._source)
        return Mixture(source, recipe, steps, in_tokens, spec.options.seed, spec.shuffle)

    def undelivered(self, request: WindowRequest, delivered: Callable[[Any], Ints]) -> Returned:
        batches = delivered(self.open(request).result())
        return self._cut(find_undelivered, request, self._read(request)(), batches).result()  # type: ignore[no-any-return]

    def trace(self, request: JoinRequest) -> list[Any]:
        """What `trace_batches` says of the batches of a join."""
        opened = self._join(request, list(map(self.open, request.windows)))
        return list(self._workers.submit(trace_batches, opened.window, label=opened.label).result())

    def _count(self, epoch: int) -> Counts:
        counts, problems = self.scan(None).counts(self._layout(epoch), self._workers)
        self._unplanned = near(self._unplanned, epoch, problems, EPOCHS_COUNTED)
        if not counts.batches.any():  # so that the stream can say why
            self._workers.counters.log(problems)
        return counts

    def _read(self, request: WindowRequest) -> Callable[[], LoadedRows]:
        """Start to read a window's rows. The result waits for them."""
        layouts = [(self.scan(source), layout) for source, layout in request.layouts.items()]
        ranges = StoredRanges.joined([scan.cut.stored(layout) for scan, layout in layouts])
        wait = self._spans.read(ranges, request.epoch, layouts[0][0].lost)

        def loaded() -> LoadedRows:
            found = wait()
            return found._replace(rows=found.rows._replace(lengths=layouts[0][0].sizes(ranges)))

        return loaded

    def _cut(
        self, task: Any, request: WindowRequest, loaded: LoadedRows, *more: Any
    ) -> Future[Any]:
        """A finished task that has cut the window's rows into batches."""
        submit = partial(self._workers.submit, task, request.cutting, label=loaded.label)
        guessed: set[str] = set()
        try:
            (future := submit(loaded.rows, *more)).result()
        except LengthsNeededError as error:
            lost = set(error.args), request.cutting.tokens, self._workers
            each = [self.scan(n).for_lost(own, *lost) for n, own in request.layouts.items()]
            expected = np.concatenate([lengths for lengths, _ in each])
            guessed = guessed.union(*(names for _, names in each))
            (future := submit(loaded.rows._replace(expected=expected), *more)).result()
        if request.epoch is not None or request.cutting.in_lane:  # or else it is a spare
            self._spec.note_guesses(request.cutting.seed, guessed)
        return future

    @cached_property
    def _spans(self) -> SpanReader:
        spec = self._spec
        return SpanReader(spec.versions, spec.context, spec.known_order(), self._workers)

    def _plan(self, request: WindowRequest, wait: Callable[[], LoadedRows]) -> Opened:
        future = self._cut(plan_window, request, loaded := wait())
        batches, problems, by_source, costs = (window := future.result()).summary
        nbytes = loaded.nbytes + (future.nbytes or 8 * sum(request.cutting.shuffle.shares))
        problems += request.problems
        return Opened(window, batches, nbytes, loaded.label, 0, problems, by_source, costs)

    def _join(self, request: JoinRequest, plans: Any) -> Opened:
        windows: list[Opened] = [plan.result() for plan in plans]
        for opened, count in zip(windows, request.counts, strict=True):
            opened.check_count(count)
        with self._arranging:  # joins that share a window also share the work of ordering it
            batch = request.arrange(windows)
        by_source = None
        if request.by_source:
            tables: Any = [opened.by_source for opened in windows]
            starts = offsets_of([opened.batches for opened in windows])
            by_source = SourceCounts.joined(tables).pick(starts[request.which] + batch)
        name = windows[0].label + " and more" * (len(windows) > 1)
        arguments = [opened.window for opened in windows], request.which, batch
        # On threads it is too little work to be worth waiting behind the reading of other windows.
        tier, executor = HERE if self._spec.options.threads else DATASET, self._workers.executor
        future = executor.submit(
            tier, join_windows, *arguments, request.places, request.seed, label=name
        )
        # A window that ends here is soon let go, so it does not count against those ahead.
        nbytes = sum(sorted(opened.nbytes for opened in windows)[-request.held :])
        problems = tuple(own for number in request.reported for own in windows[number].problems)
        kept = tuple(windows) if self._spec.context.skip else ()
        return Opened(future.result(), len(batch), nbytes, name, 0, problems, by_source, None, kept)

    def _layout(self, epoch: int) -> Layout | MixedLayout:
        spec, scan = self._spec, self.scan(None)
        if (layout := self._layouts.get(epoch)) is None:
            self._refuse_unknown_sizes()
            if spec.shares.in_tokens and not self._layouts:
                scan.cut.shares = spec.mix_shares(self._weights_of_rows())
            layout = scan.cut.layout(epoch, spec.options.seed if spec.shuffle else None)
            self._layouts = near(self._layouts, epoch, layout, 2)
        return layout

    def _weights_of_rows(self) -> list[float]:
        """For a mix whose weights are of tokens, from the mean length of each source's rows."""
        mix: Any = self._spec.corpus.mix
        return [w and w / self._source(n).mean_length() for n, (_, w) in enumerate(mix.sources)]

    def _source(self, number: int) -> ScannedSource:
        return ScannedSource(self._spec.shares.names[number], self.scan(number), self._workers)

    def scan(self, source: int | None) -> LengthScan:
        spec, shares = self._spec, self._spec.shares
        if source not in spec.scans:
            with self._scanning:
                if source not in spec.scans:
                    counts_tokens = source is not None and shares.in_tokens
                    by = (shares.tokens,) if shares.tokens and counts_tokens else spec.context.by
                    describe_all(spec.corpus, len(by) == 1, self._workers)
                    scan = spec.new_scan(by, source)
                    scan.take(self._workers)
                    if spec.shuffle:
                        spec.corpus.warn_if_unmixed(scan.cut.window)
                    spec.scans[source] = scan
        return spec.scans[source]

    def _refuse_unknown_sizes(self) -> None:
        """Ranks plan without talking, so they cannot agree to leave out a shard of unknown size."""
        problems = self._spec.corpus.problems
        if problems and (refusal := self._workers.lost_step(problems)):
            refusal.add_note(
                "Repair the file, or leave it out. Ranks can skip a shard only if a manifest tells "
                "its rows, and the lengths that the recipe goes by."
            )
            raise refusal
        self._workers.counters.log(problem for problem in problems if problem.shard)
