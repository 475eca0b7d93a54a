"""The settings of `load`, and its reader, which counts and opens the windows of a corpus."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardloader.arguments import copy_with
from shardloader.collate.labels import batch_label, source_label
from shardloader.collate.parts import Context
from shardloader.collate.shard_window import LengthsNeededError, plan_window
from shardloader.collate.step_window import find_undelivered, join_windows, trace_batches
from shardloader.columns.column import Ints, offsets_of
from shardloader.execution.task import Future
from shardloader.loader.cache import FileVersions
from shardloader.loader.span_reader import LoadedRows, SpanReader
from shardloader.loader.spec import LoaderSpec, Options
from shardloader.loader.window_reader import Opened, WindowReader
from shardloader.loader.workers import DATASET, HERE, Workers
from shardloader.ordering import derive_seed, permutation
from shardloader.plan.position import Fingerprint, Position, Rules
from shardloader.plan.ranks import RankInfo
from shardloader.plan.recipes.base import Shuffle, Sizes
from shardloader.plan.requests import Cutting, JoinRequest, WindowRequest
from shardloader.plan.schedule import Counts, EpochSchedule, near
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.plan.steps.supply import Returned
from shardloader.plan.windows import Layout, MixedLayout, single
from shardloader.sources.corpus import Corpus, describe_all
from shardloader.sources.corpus_sampler import CorpusSampler
from shardloader.sources.cut_corpus import StoredRanges
from shardloader.sources.lengths import LengthScan, ScannedSource

if TYPE_CHECKING:
    from shardloader.collate.user_objects import UserObjects
    from shardloader.plan.steps.endless import Mixture

# The most other windows that are opened to find a substitute for a batch.
_MOST_SPARES = 32


class ShardSpec(LoaderSpec):
    """The spec of `load`. It finishes the context with what depends on the options."""

    def __init__(
        self, options: Options, context: Context, corpus: Corpus, cache: bool, **sampling: Any
    ) -> None:
        """`sampling` has `shuffle` and `window`, and for a pickle what its sampler had learned."""
        batch, divides = context.batch_spec, options.ranks.tail == "split"
        # Rows that are skipped are not replaced, so with those the batches have no one shape.
        if divides and batch.recipe.last == "drop" and not context.skip:
            batch = replace(batch, recipe=batch.recipe._keeping_shape())
        apart = context.calls_user if context.apart is None else context.apart
        context = replace(context, batch_spec=batch, apart=apart)
        if context.transform and batch.by and context.stored_fields:
            from shardloader.collate.trial import with_trial_rows

            context = with_trial_rows(context, corpus)
        self.options, self.context, self.cache = options, context, cache
        self.versions, steps, tokens = FileVersions(), options.steps, context.tokens
        ragged = (
            context.column_types[tokens].kind == "ragged" if tokens else batch.recipe._by_length
        )
        self.sampler = sampler = CorpusSampler(
            corpus=corpus,
            recipe=batch.recipe,
            by=context.by,
            tokens=tokens,
            lengths_vary=ragged,
            seed=options.seed,
            steps=steps,
            **sampling,
        )
        self.shuffle, self.schedule = sampler.shuffle, EpochSchedule()
        if steps:
            from shardloader.plan.steps.schedule import StepSchedule

            settings = batch.recipe, sampler.shares, options.seed, self.shuffle
            self.schedule = StepSchedule(steps, *settings)

    @property
    def corpus(self) -> Corpus:
        return self.sampler.corpus

    @property
    def seeds_inline(self) -> bool:
        return self.context.calls_user and not self.options.workers[1]

    def fingerprint(self) -> Fingerprint:
        return self.sampler.fingerprint(self.saved_order(), self.options.ranks.tail)

    def rules(self) -> Rules | None:
        rules, keeps = self.sampler.rules(), self.context.batch_spec.keeps_named
        return rules and rules._replace(fields=keeps, apart=bool(self.context.apart))

    def following(self, rules: Rules) -> LoaderSpec:
        spec = super().following(rules)
        if rules.fields != (batch := spec.context.batch_spec).keeps_named:
            batch = replace(batch, keeps_named=rules.fields)
            spec = copy_with(spec, context=replace(spec.context, batch_spec=batch))
        sampler = self.sampler.following(rules)
        return spec if sampler is self.sampler else copy_with(spec, sampler=sampler)

    def at(self, position: Position) -> "ShardSpec":
        sampler = self.sampler.at(position)
        return self if sampler is self.sampler else copy_with(self, sampler=sampler)

    def unread(self) -> list[str] | None:
        return self.sampler.unread()

    def check_unread(
        self, then: list[str] | None, position: Position, rank: RankInfo, reader: Any
    ) -> None:
        if self.schedule.is_over(position):
            return
        next_up, begun = next(self.schedule.assignments(position, rank, reader), None), []
        if then is not None and rank.world_size == 1 and next_up and next_up.request:
            for window in (begun := next_up.request.begun(next_up.first)):
                reader.open(window).result()
        self.sampler.check_unread(then, begun)

    def user_objects(self) -> "UserObjects | None":
        arrays = [array for shard in self.corpus.in_memory() for array in shard.arrays()]
        weights = [own.weights for own in self.corpus.choices if own and own.weights is not None]
        if not (arrays or weights or self.context.has_user_objects):
            return None
        from shardloader.collate.user_objects import UserObjects

        ahead, copied = self.options.workers[1] > 0, self.options.executor == "processes"
        return UserObjects(self.context, arrays, weights, ahead=ahead, copied=copied)

    def left_out(self) -> dict[str, Any]:
        names = "unused_tokens", "short_series"
        return {name: sum(getattr(s, name, 0) for s in self.corpus.shards) for name in names}

    def source_rows(self) -> dict[str, int]:
        return self.sampler.source_rows()

    def tiers(self) -> list[tuple[str, str]]:
        steps = f", {self.options.steps}" if self.options.steps else ""
        return [
            ("plan", f"shuffle={self.shuffle}, seed={self.options.seed}{steps}"),
            ("load", source_label(self.corpus)),
            ("sample", repr(self.sampler.recipe)),
            ("batch", batch_label(self.context)),
        ]


class ShardReader(WindowReader):
    """Lays out and counts the windows of `load`, and opens them on the dataset workers."""

    def __init__(self, spec: ShardSpec, workers: Workers) -> None:
        super().__init__(workers)
        self._spec, self._sampler = spec, spec.sampler
        workers.counters.cache.capacity = workers.window_budget if spec.cache else 0
        self._scanning = threading.RLock()  # the trainer and the prefetcher may ask at once
        self._arranging = threading.Lock()
        self._layouts: dict[int, Layout | MixedLayout] = {}
        self._joined: dict[WindowRequest, Future[Opened]] = {}  # those of the latest join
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
        sampler, layout = self._sampler, self._layout(epoch).window(window)
        seed, shares = derive_seed(sampler.seed, epoch, window), sampler.shares
        rows = np.bincount(layout.source, layout.stop - layout.start).astype(np.int64).tolist()
        order = Shuffle(seed if sampler.shuffle else None, tuple(rows))
        cutting = Cutting(self.scan(None).recipe, order, seed)
        if shares.named:
            cutting = cutting._replace(sources=len(shares.names), tokens=shares.tokens)
        first = sampler.corpus.skip and window == (self.counts(epoch).batches > 0).argmax()
        problems = self.counts(epoch).problems if first else ()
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

        own, source = self._sampler, cache(self._source)
        assert own.steps
        self.identify()
        self._refuse_unknown_sizes()
        return Mixture(source, own.recipe, own.steps, own.shares.in_tokens, own.seed, own.shuffle)

    def undelivered(self, request: WindowRequest, delivered: Callable[[Any], Ints]) -> Returned:
        batches = delivered(self.open(request).result())
        return self._cut(find_undelivered, request, self._read(request)(), batches).result()  # type: ignore[no-any-return]

    def trace(self, position: Position, step: int, rank: RankInfo) -> dict[str, Any]:
        """The rows of all ranks at a step, as `DatasetLoader.trace` gives them."""
        schedule: Any = self._spec.schedule
        found, shares = [], self._sampler.shares
        for request in schedule.of_step(position, step, rank, self):
            opened = self._join(request, list(map(self.open, request.windows)))
            traced = self._workers.submit(trace_batches, opened.window, label=opened.label)
            batch, *columns = traced.result()
            found.append((request.places[batch], *columns))
        batch, source, file, row, index = map(np.concatenate, zip(*found, strict=True))
        source = np.array(shares.names)[source] if shares.named else source
        return {"batch": batch, "source": source, "file": file, "row": row, "_index": index}

    def _count(self, epoch: int) -> Counts:
        counts = self.scan(None).counts(self._layout(epoch), self._workers)
        if not counts.batches.any():  # so that the stream can say why
            self._workers.counters.log(counts.problems)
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
            self._sampler.note_guesses(request.cutting.seed, guessed)
        return future

    @cached_property
    def _spans(self) -> SpanReader:
        corpus, order = self._sampler.corpus, self._sampler.known_order()
        return SpanReader(corpus, order, self._spec.versions, self._workers)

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
        if (layout := self._layouts.get(epoch)) is None:
            self.scan(None)
            self._refuse_unknown_sizes()
            layout = self._sampler.layout(epoch, self._source)
            self._layouts = near(self._layouts, epoch, layout, 2)
        return layout

    def _source(self, number: int) -> ScannedSource:
        return ScannedSource(self._sampler.shares.names[number], self.scan(number), self._workers)

    def scan(self, source: int | None) -> LengthScan:
        if source not in self._sampler.scans:
            with self._scanning:
                self._sampler.take_scan(source, self._workers)
        return self._sampler.scans[source]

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
