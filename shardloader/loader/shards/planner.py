"""`load` at work: counts each epoch's batches, and opens windows through the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardloader.collate.parts import Bundle, Context, Span, read_parts
from shardloader.collate.shard_window import plan_window
from shardloader.columns import Ints
from shardloader.errors import DataError
from shardloader.execution import Held
from shardloader.formats.info import some_of
from shardloader.loader.engine.cache import Cache
from shardloader.loader.engine.errands import Errand, Steps, in_turn, result_of
from shardloader.loader.engine.job import Counts, Job, Opened, Options, Planner
from shardloader.loader.engine.staff import Staff
from shardloader.loader.shards.census import Census, describe_all, label
from shardloader.plan.position import Fingerprint, digest
from shardloader.plan.recipes import Order
from shardloader.plan.windows import Layout
from shardloader.samplers.randomness import derive_seed
from shardloader.sources.corpus import Corpus
from shardloader.sources.problems import skippable
from shardloader.sources.shard import TokenShard
from shardloader.wording import counted

PartKey = tuple[int, int, int]  # shard, start, stop
# Small parts share a task, so that a thousand tiny files do not cost a thousand messages.
_BUNDLE_BYTES, _BUNDLE_PARTS = 2 << 20, 256
# The Python objects of a cached part, in each worker.
_PART_OVERHEAD = 8 << 10
# The cache stays well within the 65,530 mappings that Linux allows a process.
_MOST_MAPPINGS = 16_384


@dataclass(eq=False)
class ShardJob(Job):
    options: Options
    context: Context
    corpus: Corpus
    shuffle: bool
    window: int | None
    cache: bool
    census: Census | None = field(default=None, repr=False)

    opaque = counts_by_opening = False

    def __post_init__(self) -> None:
        self.calls_user = bool(self.context.transform or self.context.batch_transform)

    def planner(self, staff: Staff) -> Planner:
        return ShardPlanner(self, staff)

    def tiers(self) -> list[tuple[str, str]]:
        functions = (self.context.transform, self.context.batch_transform)
        names = [getattr(fn, "__name__", type(fn).__name__) for fn in functions if fn]
        return [
            ("plan", f"shuffle={self.shuffle}, seed={self.options.seed}"),
            ("load", counted(len(self.corpus.shards), "shard")),
            ("sample", repr(self.context.form.recipe)),
            ("batch", ", ".join(names) or "kernel"),
        ]


class _Loaded(NamedTuple):
    """A bundle of parts, or why it could not be read."""

    held: Held[Bundle] | None
    places: dict[PartKey, int]
    problem: str | None = None


class ShardPlanner(Planner):
    def __init__(self, job: ShardJob, staff: Staff) -> None:
        self._job, self._staff = job, staff
        staff.ledger.cache.capacity = staff.window_budget if job.cache else 0
        self._cache: Cache[_Loaded] = Cache(staff.ledger.cache)
        self._taking: Errand[Census] | None = None
        self._layouts: dict[int, Layout] = {}
        # A block that must be decoded whole may go on in the next window, cache or no cache.
        self._carried: dict[tuple[int, PartKey], _Loaded] = {}

    def fingerprint(self) -> Steps[Fingerprint]:
        job, corpus = self._job, self._job.corpus
        if corpus.fingerprint is None:
            yield from describe_all(corpus, len(job.context.by) == 1, self._staff)
            corpus.fingerprint = _data_fingerprint(corpus)
        settings = {
            "batches": repr(job.context.form.recipe),
            "by": list(job.context.by),
            "shuffle": job.shuffle,
            "seed": job.options.seed,
            "window": job.window,
            "tail": job.options.ranks.tail,
        }
        if corpus.mix:
            settings |= {"weights": [w for _, w in corpus.mix.sources], "rows": corpus.mix.rows}
        return Fingerprint(corpus.fingerprint, settings)

    def windows(self, epoch: int) -> Steps[int]:
        return len((yield from self._layout(epoch))[1])

    def count(self, epoch: int) -> Steps[Counts]:
        census, layout = yield from self._layout(epoch)
        recipe = census.recipe
        if census.by:
            found = yield from census.span_histograms(layout, range(len(layout.piece)), self._staff)
            bounds = layout.bounds.tolist()
            parts = (found[bounds[w] : bounds[w + 1]] for w in range(len(layout)))
            counts = [recipe._count(*census.joined(part)) for part in parts]
        else:
            rows = np.add.reduceat(layout.stop - layout.start, layout.bounds[:-1]).tolist()
            table = np.empty((1, 0), np.int64)
            known = {count: recipe._count(table, np.array([count])) for count in set(rows)}
            counts = [known[count] for count in rows]
        batches, dropped = np.array(counts, np.int64).T
        # Rows too long for the recipe that are skipped are counted as such, window by window.
        return Counts(batches, int(dropped.sum()) if self._drops(census) else 0)

    def open(self, epoch: int, window: int) -> Steps[Opened]:
        job, staff = self._job, self._staff
        census, layout = yield from self._layout(epoch)
        here = slice(*layout.bounds[window : window + 2])
        pieces = layout.piece[here]
        shards = census.pieces.shard[pieces].tolist()
        keys = [
            (s, *part) for s, part in zip(shards, census.pieces.part[pieces].tolist(), strict=True)
        ]
        loaded = yield from self._load(epoch, keys)
        spans = []
        starts, stops = layout.start[here].tolist(), layout.stop[here].tolist()
        for key, start, stop in zip(keys, starts, stops, strict=True):
            held, places, problem = loaded[key]
            path, index = job.corpus.shards[key[0]].path, int(census.first_rows[key[0]]) + start
            spans.append(
                Span(path, stop - start, start, index, held, places[key], start - key[1], problem)
            )
        expected: dict[int, Ints] = {}
        if job.context.skip and census.by:
            found = yield from census.span_histograms(layout, layout.spans(window), staff)
            expected = {
                number: np.column_stack(census.joined([h])) for number, h in enumerate(found)
            }
        seed = derive_seed(job.options.seed, epoch, window)
        shares = np.bincount(layout.source[here], layout.stop[here] - layout.start[here])
        order = Order(seed if job.shuffle else None, tuple(shares.astype(np.int64).tolist()))
        name = label([job.corpus.shards[shard] for shard in dict.fromkeys(shards)])
        task = staff.submit(plan_window, spans, expected, census.recipe, order, seed, label=name)
        held = yield from result_of(task)
        batches, problems = held.summary
        nbytes = sum(bundle.summary[0] for bundle in {span.bundle for span in spans} if bundle)
        return Opened(held, batches, nbytes + task.nbytes, name, problems=problems)

    @staticmethod
    def _drops(census: Census) -> bool:
        return census.recipe.last == "drop" or census.recipe.too_long == "drop"

    def _layout(self, epoch: int) -> Steps[tuple[Census, Layout]]:
        job, staff = self._job, self._staff
        if job.census is None:
            if self._taking is None or self._taking.error:
                settings = job.context.form.recipe, job.context.by, job.window
                self._taking = Errand(Census.take(job.corpus, *settings, staff))
            job.census = yield from self._taking.follow()
        if epoch not in self._layouts:
            # Ranks plan without talking, so they cannot agree to leave out a shard of unknown size.
            if job.corpus.problems and (refusal := staff.lost_step(job.corpus.problems)):
                refusal.add_note("With a manifest (`shardloader index`), only its rows are lost.")
                raise refusal
            staff.ledger.skip(job.corpus.problems)
            self._layouts = {e: known for e, known in self._layouts.items() if abs(e - epoch) < 2}
            self._layouts[epoch] = job.census.layout(
                epoch, job.options.seed if job.shuffle else None
            )
        return job.census, self._layouts[epoch]

    def _load(self, epoch: int, keys: list[PartKey]) -> Steps[dict[PartKey, _Loaded]]:
        staff, distinct = self._staff, dict.fromkeys(keys)
        found = {
            key: hit
            for key in distinct
            if (hit := self._cache.get(key) or self._carried.get((epoch, key)))
        }
        missing = sorted(distinct.keys() - found.keys())
        self._cache.make_room(sum(map(self._estimate, missing)))
        # All are sent at once: a slow trainer is not here to send the next when one is done.
        for loaded in (yield from in_turn(map(self._read, self._bundles(missing)), len(missing))):
            found.update(dict.fromkeys(loaded.places, loaded))
        staff.ledger.totals.update(
            cache_hits=len(distinct) - len(missing), cache_misses=len(missing)
        )
        self._carried = {(epoch, keys[-1]): found[keys[-1]]}
        return found

    def _estimate(self, key: PartKey) -> int:
        info = self._job.corpus.shards[key[0]].info
        assert info
        return info.data_bytes * (key[2] - key[1]) // info.rows

    def _bundles(self, keys: list[PartKey]) -> Iterator[list[PartKey]]:
        bundle: list[PartKey] = []
        nbytes = 0
        for key in keys:
            # A bundle fails as one; and downloads should overlap.
            apart = self._job.context.skip or self._job.corpus.shards[key[0]].remote
            full = nbytes >= _BUNDLE_BYTES or len(bundle) >= _BUNDLE_PARTS
            if bundle and (full or (apart and bundle[0][0] != key[0])):
                yield bundle
                bundle, nbytes = [], 0
            bundle.append(key)
            nbytes += self._estimate(key)
        if bundle:
            yield bundle

    def _read(self, keys: list[PartKey]) -> Steps[_Loaded]:
        staff = self._staff
        parts = [(self._job.corpus.shards[s].light(), start, stop) for s, start, stop in keys]
        task = staff.submit(read_parts, parts, label=label([part[0] for part in parts]))
        places = {key: place for place, key in enumerate(keys)}
        try:
            loaded = _Loaded((held := (yield from result_of(task))), places)
        except DataError as error:
            if not skippable(error, self._job.context.skip):
                raise
            return _Loaded(None, places, str(error))
        nbytes, mappings = held.summary
        staff.ledger.totals["bytes_read"] += nbytes
        least = staff.window_budget * (mappings + 1) // _MOST_MAPPINGS
        self._cache.put(keys, loaded, max(nbytes + _PART_OVERHEAD * len(keys), least))
        return loaded


def _data_fingerprint(corpus: Corpus) -> dict[str, int | str]:
    """Names, rows, and the sizes and blocks from which windows are laid out."""
    shards: list[object] = [[source.stop for source in corpus.sources]]
    for shard in corpus.shards:
        assert shard.info
        shards.append([shard.name, shard.info.data_bytes, shard.info.blocks, shard.info.sliceable])
        if isinstance(shard, TokenShard):
            shards.append([shard.tokens.length, shard.tokens.stride])
    bad = {problem.shard for problem in corpus.problems}
    unreadable = some_of([shard.name for shard in corpus.shards if shard.path in bad], 3)
    return {
        "shards": len(corpus.shards),
        "rows": sum(corpus.rows),
        "names and sizes": digest(shards),
        **({"unreadable, and in no manifest": unreadable} if unreadable else {}),
    }
