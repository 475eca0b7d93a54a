"""The settings of `load`, and its reader of windows."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardloader.arguments import copy_with
from shardloader.collate.labels import batch_label, source_label
from shardloader.collate.parts import Context
from shardloader.collate.shard_window import LengthsNeededError, plan_window
from shardloader.collate.step_window import find_undelivered, join_windows, trace_batches
from shardloader.columns.column import Ints, offsets_of
from shardloader.errors import CheckpointError, ConfigError
from shardloader.execution.task import Future
from shardloader.formats.info import collector_paused, some_of
from shardloader.loader.cache import FileVersions
from shardloader.loader.options import Options
from shardloader.loader.span_reader import Loaded, SpanReader
from shardloader.loader.spec import EPOCHS_COUNTED, LoaderSpec, Opened, WindowReader
from shardloader.loader.workers import DATASET, HERE, Workers
from shardloader.ordering import derive_seed, permutation
from shardloader.plan.position import (
    Fingerprint,
    Position,
    Rules,
    SourceIdentity,
)
from shardloader.plan.ranks import RankInfo
from shardloader.plan.recipes.base import LOSS_MASK, Recipe, Shuffle, Sizes
from shardloader.plan.requests import Cutting, JoinRequest, Shares, WindowRequest
from shardloader.plan.schedule import Counts, EpochSchedule, near
from shardloader.plan.steps.source_counts import SourceCounts
from shardloader.plan.steps.supply import Returned
from shardloader.plan.windows import (
    GROUPED,
    SCATTERED,
    SHARDS_TOGETHER,
    SHARE_DIGITS,
    Layout,
    MixedLayout,
    exact_shares,
    quotas,
    single,
)
from shardloader.sources.corpus import Corpus, describe_all
from shardloader.sources.cut_corpus import CutCorpus, StoredRanges, default_order, epoch_shares
from shardloader.sources.identity import data_fingerprint, source_identity
from shardloader.sources.in_memory import MemoryShard
from shardloader.sources.lengths import LengthScan, ScannedSource
from shardloader.sources.problems import Problem

if TYPE_CHECKING:
    from shardloader.plan.steps.endless import Mixture

# The most other windows that are opened to find a substitute for a batch.
_MOST_SPARES = 32
# A state tells of this many windows with guessed lengths, and of four more for each lane.
_GUESSES_KEPT = 64


@dataclass(eq=False)
class ShardSpec(LoaderSpec):
    """The settings of `load`, and what the loader has learned of its shards."""

    options: Options
    context: Context
    corpus: Corpus
    shuffle: bool
    window: int | None
    cache: bool
    #: How each source is shuffled: as a checkpoint or pickle says, or else by default.
    order: tuple[str, ...] | None = None
    #: Whether a mix carries fractions of rows from epoch to epoch. It is known with `order`.
    carries: bool = False
    #: Of all sources together under None, and of each that has been needed on its own.
    scans: dict[int | None, LengthScan] = field(default_factory=dict, repr=False)
    #: The recipe that the run began with, if it was another. The pieces are cut for that one.
    first_recipe: Recipe | None = None
    #: By their seeds, the latest windows whose plans guessed the lengths of these skipped shards.
    guessed: dict[int, list[str]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        batch, divides = self.context.batch_spec, self.options.ranks.tail == "split"
        # Rows that are skipped are not replaced, so with those the batches have no one shape.
        if divides and batch.recipe.last == "drop" and not self.context.skip:
            batch = replace(batch, recipe=batch.recipe._keeping_shape())
            self.context = replace(self.context, batch_spec=batch)
        if self.context.transform and batch.by and not self.context.datasets:
            from shardloader.collate.trial import with_trial_rows

            self.context = with_trial_rows(self.context, self.corpus)
        self.calls_user = self.context.calls_user
        if self.context.apart is None:
            self.context = replace(self.context, apart=self.calls_user)
        self.versions, self.shares = FileVersions(self.corpus), self._shares()
        self._identities: list[SourceIdentity] = []
        self.schedule = EpochSchedule()
        if steps := self.options.steps:
            from shardloader.plan.steps.schedule import StepSchedule

            recipe, seed = self.context.batch_spec.recipe, self.options.seed
            self.schedule = StepSchedule(steps, recipe, self.shares, seed, self.shuffle)

    @property
    def seeds_inline(self) -> bool:
        return self.calls_user and not self.options.workers[1]

    def fingerprint(self) -> Fingerprint:
        corpus, shares = self.corpus, self.shares
        if corpus.fingerprint is None and not corpus.unknown:
            corpus.fingerprint = data_fingerprint(corpus)
        if corpus.fingerprint and self.options.steps and not self._identities:
            self._identities = [source_identity(corpus, *own) for own in enumerate(shares.names)]
        settings: dict[str, Any] = {
            "batches": repr(self.context.batch_spec.recipe),
            "by": list(self.context.by),
            "shuffle": self.saved_order(),
            "seed": self.options.seed,
            "window": self.window,
            "tail": self.options.ranks.tail,
        }
        if corpus.mix:
            settings |= {"weights": [w for _, w in corpus.mix.sources], "rows": corpus.mix.rows}
        if shares.unit == "tokens":
            settings |= {"unit": shares.unit, "tokens": shares.tokens}
        return Fingerprint(corpus.fingerprint or {}, settings, self._identities)

    def known_order(self) -> tuple[str, ...]:
        """How each source is shuffled. Call it only once the headers of all shards are read."""
        if self.order is None:
            context, steps, corpus = self.context, self.options.steps, self.corpus
            epochs, order = not (steps and steps.total), (GROUPED,) * len(corpus.sources)
            if self.shuffle:
                by_length = bool(context.by) or (self.shares.in_tokens and not epochs)
                settings = corpus, context.batch_spec.recipe, self.window
                order = default_order(*settings, by_length=by_length, epochs=epochs)
            if corpus.mix and epochs:
                weights = [weight for _, weight in corpus.mix.sources]
                exact = exact_shares(weights, sum(epoch_shares(corpus)))
                fractions = (round(share, SHARE_DIGITS) % 1 for share in exact)
                self.carries = self.shares.in_tokens or any(fractions)
            self.order = order
        return self.order

    def mix_shares(self, weights: Sequence[float] | None = None) -> Sequence[Fraction | int]:
        """The rows that each source of the mix has in an epoch, on average. Unless it `carries`,
        they are rounded alike in every epoch, as they were up to release 0.2.0."""
        mix: Any = self.corpus.mix
        weights = weights or [weight for _, weight in mix.sources]
        rows = sum(epoch_shares(self.corpus))
        return exact_shares(weights, rows) if self.carries else quotas(weights, rows)

    def rules(self) -> Rules | None:
        context, steps = self.context, self.options.steps
        chunked, keeps = bool(self._open_chunked()), context.batch_spec.keeps_named
        rules = Rules(self.shuffle, chunks=chunked, fields=keeps, apart=bool(context.apart))
        if not (self.shuffle or self.corpus.mix):
            return rules
        if self.corpus.unknown and self.order is None:
            return None
        # A run with a total may gain sources, which must not be taken for grouped ones.
        named = set(self.known_order()) != {GROUPED} or (self.shuffle and steps and steps.total)
        return rules._replace(orders=self.known_order() if named else (), carry=self.carries)

    def following(self, rules: Rules) -> LoaderSpec:
        spec: Any = super().following(rules)
        if rules.fields != (batch := spec.context.batch_spec).keeps_named:
            batch = replace(batch, keeps_named=rules.fields)
            spec = copy_with(spec, context=replace(spec.context, batch_spec=batch))
        if not rules.chunks and (chunked := self._open_chunked()):
            shards = enumerate(self.corpus.shards)
            sliced = [chunked[n].sliced() if n in chunked else shard for n, shard in shards]
            corpus = copy_with(self.corpus, shards=sliced, fingerprint=None)
            spec = replace(spec, corpus=corpus, order=None, scans={})
        sources = len(self.corpus.sources)
        order = rules.orders or (GROUPED,) * sources
        possible = {*SHARDS_TOGETHER} if self.shuffle else {GROUPED}
        if (self.shuffle or self.corpus.mix) and len(order) <= sources and {*order} <= possible:
            if len(order) < sources:  # the mix has gained some
                order += spec.known_order()[len(order) :]
            known = spec.order if self.corpus.unknown else spec.known_order()
            if (order, rules.carry) != (known, spec.carries):
                spec = copy_with(spec, order=order, carries=rules.carry, scans={})
        return spec  # type: ignore[no-any-return]

    def _open_chunked(self) -> dict[int, MemoryShard]:
        firsts = {own.start: self.corpus.shards[own.start] for own in self.corpus.sources if own}
        held = {n: shard for n, shard in firsts.items() if isinstance(shard, MemoryShard)}
        return {n: shard for n, shard in held.items() if shard.info and not shard.info.sliceable}

    def unread(self) -> list[str] | None:
        """The `unmeasured` shards by name, and each that was `guessed` after its window's seed."""
        if not (self.context.skip and (self.context.by or self.options.steps)):
            return None
        guessed = (f"{seed}:{name}" for seed, own in list(self.guessed.items()) for name in own)
        return sorted({*self._unmeasured(), *guessed})

    def check_unread(
        self, then: list[str] | None, position: Position, rank: RankInfo, reader: Any
    ) -> None:
        """A state of several ranks, or of an earlier release, has no notes."""
        if self.schedule.is_over(position):
            return
        changed, noted = set[str](), set(then or ())
        next_up = next(self.schedule.assignments(position, rank, reader), None)
        if then is not None and rank.world_size == 1 and next_up and next_up.request:
            for window in next_up.request.begun(next_up.first):
                reader.open(window).result()
                prefix = f"{window.cutting.seed}:"
                before = {note.removeprefix(prefix) for note in noted if note.startswith(prefix)}
                changed |= before ^ set(self.guessed.get(window.cutting.seed, ()))
        if then is not None or GROUPED not in self.known_order():
            now = self._unmeasured()
            changed |= now - noted
            # Mixes and lanes meet some such shards only as they go, and may not know of all yet.
            if not (self.corpus.mix or self.options.steps) or {*self.known_order()} == {SCATTERED}:
                changed |= (noted - now) & {shard.name for shard in self.corpus.shards}
        if changed:
            raise CheckpointError(
                f"the lengths of the rows in {some_of(sorted(changed))} could be read either now "
                "or when the checkpoint was saved, but not both times, so the next batches would "
                "have other rows; put the files back as they were, or start the epoch afresh with "
                "set_epoch. After `shardloader index`, a bad shard loses only its rows"
            )

    def note_guesses(self, seed: int, names: set[str]) -> None:
        self.guessed.pop(seed, None)
        if names:
            self.guessed[seed], steps = sorted(names), self.options.steps
            for old in list(self.guessed)[: -_GUESSES_KEPT - 4 * (steps.lanes if steps else 0)]:
                self.guessed.pop(old, None)

    def _unmeasured(self) -> set[str]:
        shards = self.corpus.shards
        return {shards[n].name for scan in list(self.scans.values()) for n in list(scan.unmeasured)}

    def at(self, position: Position) -> "ShardSpec":
        if not (self.options.steps and (position.history or self.first_recipe)):
            return self
        from shardloader.plan.steps.earlier_recipes import first_recipe

        if (first := first_recipe(position, self.context.batch_spec.recipe)) == self.first_recipe:
            return self
        return copy_with(self, first_recipe=first, scans={})

    def new_scan(self, by: tuple[str, ...], source: int | None) -> LengthScan:
        """A new scan of one source, or with None of all. It has no lengths until its `take`."""
        recipe, steps = self.context.batch_spec.recipe, self.options.steps
        lanes = steps.lanes if steps and source is not None else 1
        with collector_paused():
            cut = CutCorpus(
                self.corpus,
                self.first_recipe or recipe,
                self.known_order(),
                window=self.window,
                by_length=bool(self.corpus.sized_by or by),
                source=source,
                lanes=lanes,
            )
        if cut.shares:
            cut.shares = self.mix_shares()
        return LengthScan(cut, recipe, by)

    def left_out(self) -> dict[str, Any]:
        names = "unused_tokens", "short_series"
        return {name: sum(getattr(s, name, 0) for s in self.corpus.shards) for name in names}

    def source_rows(self) -> dict[str, int]:
        names = self.shares.names if self.shares.named else ()
        return {name: self.corpus.pass_rows(number) for number, name in enumerate(names)}

    def reader(self, workers: Workers) -> WindowReader:
        return ShardReader(self, workers)

    def trace(self, position: Position, step: int, rank: RankInfo, reader: Any) -> dict[str, Any]:
        """The rows of all ranks at a step."""
        schedule: Any = self.schedule
        found = []
        for request in schedule.of_step(position, step, rank, reader):
            batch, *columns = reader.trace(request)
            found.append((request.places[batch], *columns))
        batch, source, file, row, index = map(np.concatenate, zip(*found, strict=True))
        source = np.array(self.shares.names)[source] if self.shares.named else source
        return {"batch": batch, "source": source, "file": file, "row": row, "_index": index}

    def tiers(self) -> list[tuple[str, str]]:
        steps = f", {self.options.steps}" if self.options.steps else ""
        return [
            ("plan", f"shuffle={self.shuffle}, seed={self.options.seed}{steps}"),
            ("load", source_label(self.corpus)),
            ("sample", repr(self.context.batch_spec.recipe)),
            ("batch", batch_label(self.context)),
        ]

    def _shares(self) -> Shares:
        mix, steps, types = self.corpus.mix, self.options.steps, self.context.column_types
        if mix and mix.schedules and not (steps and steps.total):
            raise ConfigError(
                "a schedule of weights needs one stream of numbered steps; pass "
                "steps=sl.Steps(batches_per_step, total=...) to sl.load"
            )
        by_length, tokens = self.context.batch_spec.recipe._by_length, None
        if not by_length:
            batch = self.context.batch_spec  # masks that only CausalLM asks for do not count
            masks = {LOSS_MASK, *(batch.fields.keys() - batch.named if batch.named else ())}
            ragged = [n for n, own in types.items() if own.kind == "ragged" and n not in masks]
            if "tokens" in ragged or ("tokens" in types and types["tokens"].shape):
                tokens = "tokens"
            elif len(ragged) == 1:
                tokens = ragged[0]
        if mix and mix.unit == "tokens" and not (by_length or tokens):
            raise ConfigError(
                'unit="tokens" cannot tell which field has them: with a number of rows a batch, '
                "the stored field `tokens` counts, or else the only ragged one; choose that one "
                "with fields=[...], or use sl.Buckets(size, by=...)"
            )
        weights = [weight for _, weight in mix.sources] if mix else [1.0]
        lengths_vary = types[tokens].kind == "ragged" if tokens else by_length
        return Shares(
            names=(mix and mix.names) or tuple(map(str, range(len(weights)))),
            named=bool(mix and mix.names),
            schedules=(mix and mix.schedules) or tuple(((0, weight),) for weight in weights),
            unit=mix.unit if mix else "rows",
            tokens=tokens,
            lengths_vary=lengths_vary,
            in_tokens=lengths_vary and mix is not None and mix.unit == "tokens",
        )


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

    def _read(self, request: WindowRequest) -> Callable[[], Loaded]:
        """Start to read a window's rows. The result waits for them."""
        layouts = [(self.scan(source), layout) for source, layout in request.layouts.items()]
        ranges = StoredRanges.joined([scan.cut.stored(layout) for scan, layout in layouts])
        wait = self._spans.read(ranges, request.epoch, layouts[0][0].lost)

        def loaded() -> Loaded:
            found = wait()
            return found._replace(rows=found.rows._replace(lengths=layouts[0][0].sizes(ranges)))

        return loaded

    def _cut(self, task: Any, request: WindowRequest, loaded: Loaded, *more: Any) -> Future[Any]:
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

    def _plan(self, request: WindowRequest, wait: Callable[[], Loaded]) -> Opened:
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
