"""`load` at work: counts each epoch's batches, and opens windows through the cache."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.parts import Bundle, Context, Span, read_parts
from shardloader.collate.shard_window import plan_window
from shardloader.columns import Ints
from shardloader.errors import DataError
from shardloader.execution import Future, SharedValue
from shardloader.formats.info import some_of
from shardloader.loader.engine.cache import Cache
from shardloader.loader.engine.job import Counts, Job, Opened, Planner
from shardloader.loader.engine.options import Options
from shardloader.loader.engine.workers import DATASET, HERE, Workers
from shardloader.loader.shards.describing import describe_all, label, stamp_all
from shardloader.loader.shards.labels import batch_label, source_label
from shardloader.loader.shards.length_scan import LengthScan
from shardloader.memory import FileStamp, guard, stamps
from shardloader.ordering import derive_seed
from shardloader.plan.choices import digest_of
from shardloader.plan.position import Fingerprint, checksums, digest
from shardloader.plan.recipes import Order
from shardloader.plan.windows import Layout, MixedLayout
from shardloader.sources.corpus import Corpus
from shardloader.sources.problems import skippable
from shardloader.sources.shard import PairedShard, Shard

PartKey = tuple[int, int, int]  # shard, start, stop
# Small parts share a task, so that a thousand tiny files do not cost a thousand messages.
_BUNDLE_BYTES, _BUNDLE_PARTS = 2 << 20, 256
# Parts that follow each other in a mapped shard are read as one range, up to this size.
_RANGE_BYTES = 32 << 20
# The Python objects of a cached part, in each worker.
_PART_OVERHEAD = 8 << 10
# The cache stays well within the 65,530 mappings that Linux allows a process.
_MOST_MAPPINGS = 16_384
# With more shards than this, a rank looks only at those that it reads, if a manifest lists them.
_STAMPED_AT_ONCE = 1024


@dataclass(eq=False)
class ShardJob(Job):
    options: Options
    context: Context
    corpus: Corpus
    shuffle: bool
    window: int | None
    cache: bool
    scan: LengthScan | None = field(default=None, repr=False)

    opaque = counts_by_opening = False

    def __post_init__(self) -> None:
        self.calls_user = self.context.calls_user
        #: The files of each shard, as they must stay from the time that the job was `made`.
        self.stamps: dict[int, list[FileStamp]] = {}
        self.made = time.time_ns()

    @property
    def seeds_inline(self) -> bool:
        return self.calls_user and not self.options.workers[1]

    def fingerprint(self) -> Fingerprint:
        corpus = self.corpus
        if corpus.fingerprint is None and not corpus.unknown:
            corpus.fingerprint = data_fingerprint(corpus)
        settings = {
            "batches": repr(self.context.form.recipe),
            "by": list(self.context.by),
            "shuffle": self.shuffle,
            "seed": self.options.seed,
            "window": self.window,
            "tail": self.options.ranks.tail,
        }
        if corpus.mix:
            settings |= {"weights": [w for _, w in corpus.mix.sources], "rows": corpus.mix.rows}
        return Fingerprint(corpus.fingerprint or {}, settings)

    def planner(self, workers: Workers) -> Planner:
        return ShardPlanner(self, workers)

    def tiers(self) -> list[tuple[str, str]]:
        return [
            ("plan", f"shuffle={self.shuffle}, seed={self.options.seed}"),
            ("load", source_label(self.corpus)),
            ("sample", repr(self.context.form.recipe)),
            ("batch", batch_label(self.context)),
        ]


class _Loaded(NamedTuple):
    """A bundle of parts, or why it could not be read."""

    bundle: SharedValue[Bundle] | None
    places: dict[PartKey, int]
    problem: str | None = None


class ShardPlanner(Planner):
    def __init__(self, job: ShardJob, workers: Workers) -> None:
        self._job, self._workers = job, workers
        workers.counters.cache.capacity = workers.window_budget if job.cache else 0
        self._cache: Cache[Future[_Loaded]] = Cache(workers.counters.cache)
        self._scanning = threading.RLock()  # the trainer and the dispatcher may ask at once
        self._faults = guard.faults()
        self._layouts: dict[int, Layout | MixedLayout] = {}
        # A block that must be decoded whole may go on in the next window, cache or no cache.
        self._carried: dict[tuple[Hashable, PartKey], Future[_Loaded]] = {}
        self._reading: dict[PartKey, Future[_Loaded]] = {}
        self._caching = threading.RLock()  # over those two and the cache

    def identify(self) -> None:
        job = self._job
        if job.corpus.fingerprint is None and job.corpus.unknown:
            with self._scanning:
                describe_all(job.corpus, len(job.context.by) == 1, self._workers)

    def windows(self, epoch: int) -> int:
        return len(self._layout(epoch)[1])

    def count(self, epoch: int) -> Counts:
        scan, layout = self._layout(epoch)
        recipe = scan.recipe
        if scan.by and scan.redraws:
            each = (layout.window(window) for window in range(len(layout)))
            parts = (scan.span_histograms(spans, self._workers) for spans in each)
            counts = [recipe._count(*scan.joined(part)) for part in parts]
        elif scan.by:
            spans, repeats = layout.tallied()
            found, bounds = scan.span_histograms(spans, self._workers), spans.bounds.tolist()
            for place in np.flatnonzero(repeats > 1).tolist():
                found[place] = found[place][0], found[place][1] * repeats[place]
            parts = (found[bounds[w] : bounds[w + 1]] for w in range(len(layout)))
            counts = [recipe._count(*scan.joined(part)) for part in parts]
        else:
            rows = layout.sizes.tolist()
            table = np.empty((1, 0), np.int64)
            known = {count: recipe._count(table, np.array([count])) for count in set(rows)}
            counts = [known[count] for count in rows]
        batches, dropped = np.array(counts, np.int64).T
        # Rows too long for the recipe that are skipped are counted as such, window by window.
        return Counts(batches, int(dropped.sum()) if self._drops(scan) else 0)

    def open(self, epoch: int, window: int) -> Future[Opened]:
        job = self._job
        scan, whole = self._layout(epoch)
        layout = whole.window(window)
        read = self.load_spans(layout, scan, epoch)
        seed = derive_seed(job.options.seed, epoch, window)
        shares = np.bincount(layout.source, layout.stop - layout.start)
        order = Order(seed if job.shuffle else None, tuple(shares.astype(np.int64).tolist()))

        def opened() -> Opened:
            spans, expected, name, nbytes = read()
            arguments = spans, expected, scan.recipe, order, seed
            future = self._workers.submit(plan_window, *arguments, label=name)
            batches, problems = (shared := future.result()).summary
            plan_bytes = future.nbytes or 8 * int(shares.sum())
            return Opened(shared, batches, nbytes + plan_bytes, name, problems=problems)

        return self._workers.later(opened)

    def load_spans(
        self, layout: Layout, scan: LengthScan, carry: Hashable
    ) -> Callable[[], tuple[list[Span], dict[int, Ints], str, int]]:
        """Start to read a window. The result waits for its spans, their `expected` histograms, its
        label and its bytes. Its last block is kept for the next window with the same `carry`."""
        job, ranges = self._job, list(scan.ranges(layout))
        shards, keys = job.corpus.shards, [(rows.shard, *rows.part) for rows in ranges]
        wait = self._load(carry, keys)

        def finish() -> tuple[list[Span], dict[int, Ints], str, int]:
            loaded, spans = wait(), []
            for key, rows in zip(keys, ranges, strict=True):
                (bundle, places, problem), (_, shard, _, part, start, stop, picks) = (
                    loaded[key],
                    rows,
                )
                where = shards[shard].path, stop - start, start, int(scan.first_rows[shard]) + start
                chosen = job.corpus.source_of(shard), picks, scan.sizes(rows)
                spans.append(Span(*where, bundle, places[key], start - part[0], problem, *chosen))
            expected: dict[int, Ints] = {}
            if job.context.skip and job.context.by:
                found = scan.range_histograms(ranges, layout, self._workers)
                expected = {n: np.column_stack(scan.joined([h])) for n, h in enumerate(found)}
            name = label([shards[shard] for shard in dict.fromkeys(key[0] for key in keys)])
            nbytes = sum(bundle.summary[0] for bundle in {span.bundle for span in spans} if bundle)
            return spans, expected, name, nbytes

        return finish

    @staticmethod
    def _drops(scan: LengthScan) -> bool:
        return scan.recipe.last == "drop" or scan.recipe.too_long == "drop"

    def _scanned(self) -> LengthScan:
        job = self._job
        if job.scan is None:
            with self._scanning:
                settings = job.context.form.recipe, job.context.by, job.window
                if job.scan is None:
                    job.scan = LengthScan.take(job.corpus, *settings, self._workers)
                    if job.shuffle:
                        job.corpus.warn_if_unmixed(job.scan.window)
        return job.scan

    def _refuse_unknown_sizes(self) -> None:
        """Ranks plan without talking, so they cannot agree to leave out a shard of unknown size."""
        problems = self._job.corpus.problems
        if problems and (refusal := self._workers.lost_step(problems)):
            refusal.add_note("With a manifest (`shardloader index`), only its rows are lost.")
            raise refusal
        self._workers.counters.log(problems)

    def _layout(self, epoch: int) -> tuple[LengthScan, Layout | MixedLayout]:
        job, scan = self._job, self._scanned()
        if (layout := self._layouts.get(epoch)) is None:
            self._refuse_unknown_sizes()
            layout = scan.layout(epoch, job.options.seed if job.shuffle else None)
            near = {e: known for e, known in self._layouts.items() if abs(e - epoch) < 2}
            self._layouts = near | {epoch: layout}
        return scan, layout

    def _load(self, carry: Hashable, keys: list[PartKey]) -> Callable[[], dict[PartKey, _Loaded]]:
        """Start to read the parts that are neither cached nor being read for another window."""
        counters, distinct = self._workers.counters, dict.fromkeys(keys)
        with self._caching:
            if self._faults != (faults := guard.faults()):  # a cached mapping may now hold zeros
                self._faults, self._carried = faults, {}
                self._cache.clear()
            self._cache_finished()
            found = {key: hit for key in distinct if (hit := self._find(carry, key))}
            missing = sorted(distinct.keys() - found.keys())
            self._stamp(key[0] for key in missing)
            self._cache.make_room(sum(map(self._estimate, [*self._reading, *missing])))
            for bundle in self._bundles(missing):
                if (future := self._read(bundle)).inline:  # it cannot be shared before it has run
                    future.result()
                self._reading.update(dict.fromkeys(bundle, future))
            found.update((key, self._reading[key]) for key in missing)
            counters.cache_hits += len(distinct) - len(missing)
            counters.cache_misses += len(missing)
            self._carried = {(carry, keys[-1]): found[keys[-1]]}

        def wait() -> dict[PartKey, _Loaded]:
            loaded = {key: future.result() for key, future in found.items()}
            with self._caching:
                self._cache_finished()
            return loaded

        return wait

    def _find(self, carry: Hashable, key: PartKey) -> Future[_Loaded] | None:
        return self._cache.get(key) or self._reading.get(key) or self._carried.get((carry, key))

    def _cache_finished(self) -> None:
        """A read that has failed is forgotten, so that asking again reads again."""
        finished = dict.fromkeys(future for future in self._reading.values() if future.done)
        self._reading = {k: future for k, future in self._reading.items() if future not in finished}
        for future in finished:
            try:
                bundle, places, _ = future.outcome()
            except Exception:
                self._carried = {}
                continue
            if bundle:
                nbytes, mappings = bundle.summary
                self._workers.counters.bytes_read += nbytes
                least = self._workers.window_budget * (mappings + 1) // _MOST_MAPPINGS
                cost = max(nbytes + _PART_OVERHEAD * len(places), least)
                self._cache.put(list(places), future, cost)

    def _stamp(self, numbers: Iterable[int]) -> None:
        job, shards = self._job, self._job.corpus.shards
        files = {n: shards[n].stamps() for n in numbers if n not in job.stamps}
        if not job.stamps:  # the first time, all that could not be checked later
            few = len(shards) <= _STAMPED_AT_ONCE
            unlisted = (n for n, s in enumerate(shards) if few or not (s.info and s.info.checksum))
            files |= {n: shards[n].stamps() for n in unlisted}
        if files:
            every = [file for own in files.values() for file in own]
            whole = sum(file.size for file in every if not file.checksum) <= stamps.WHOLE_BYTES
            found = stamp_all(every, whole, job.made, self._workers)
            job.stamps.update({n: [next(found) for _ in own] for n, own in files.items()})

    def _estimate(self, key: PartKey) -> int:
        info = self._job.corpus.shards[key[0]].info
        assert info
        return info.data_bytes * (key[2] - key[1]) // info.rows

    def _bundles(self, keys: list[PartKey]) -> Iterator[list[PartKey]]:
        bundle: list[PartKey] = []
        nbytes = 0
        for key in keys:
            # A bundle fails as one; and downloads should overlap.
            ends = [self._job.corpus.shards[own[0]] for own in (*bundle[:1], key)]
            apart = self._job.context.skip or ends[-1].remote or any(s.in_memory for s in ends)
            follows = bundle and self._follows(bundle[-1], key) and not self._job.context.skip
            most = min(_RANGE_BYTES, self._workers.window_budget // 32) if follows else 0
            full = nbytes >= max(most, _BUNDLE_BYTES) or len(bundle) >= _BUNDLE_PARTS
            if bundle and (full or (apart and bundle[0][0] != key[0])):
                yield bundle
                bundle, nbytes = [], 0
            bundle.append(key)
            nbytes += self._estimate(key)
        if bundle:
            yield bundle

    def _follows(self, before: PartKey, key: PartKey) -> bool:
        """Whether one mapping can serve both."""
        shard = self._job.corpus.shards[key[0]]
        mapped = shard.info is not None and shard.info.sliceable and not shard.remote
        return mapped and (before[0], before[2]) == key[:2]

    def _read(self, keys: list[PartKey]) -> Future[_Loaded]:
        ranges: list[tuple[int, list[int]]] = []
        for before, key in zip([None, *keys], keys, strict=False):
            if not (before and self._follows(before, key)):
                ranges.append((key[0], [key[1]]))
            ranges[-1][1].append(key[2])
        corpus = self._job.corpus
        shards = [corpus.shards[number].light() for number, _ in ranges]
        wanted = [
            (shard, bounds, self._job.stamps[number], corpus.taken(number, bounds[0], bounds[-1]))
            for shard, (number, bounds) in zip(shards, ranges, strict=True)
        ]
        places, skip = {key: place for place, key in enumerate(keys)}, self._job.context.skip

        def loaded(future: Future[Any]) -> _Loaded:
            try:
                return _Loaded(future.outcome(), places)
            except DataError as error:
                if not skippable(error, skip):
                    raise
                return _Loaded(None, places, str(error))

        # Read here, data in memory is shared with worker processes once, and not sent to each.
        tier = HERE if shards[0].in_memory and not self._job.options.threads else DATASET
        return self._workers.executor.submit(
            tier, read_parts, wanted, label=label(shards), then=loaded
        )


def data_fingerprint(corpus: Corpus) -> dict[str, int | str]:
    """Names, rows, and the sizes and blocks from which windows are laid out."""
    shards: list[object] = [[source.stop for source in corpus.sources]]
    files: list[Shard] = []
    for shard in corpus.shards:
        assert shard.info
        members = shard.members.values() if isinstance(shard, PairedShard) else [shard]
        files += sorted(members, key=lambda member: member.name)
        shards.append([shard.name, shard.info.data_bytes, shard.info.blocks, shard.info.sliceable])
        shards += shard.identity()
    bad = {problem.shard for problem in corpus.problems}
    unreadable = some_of([shard.name for shard in corpus.shards if shard.path in bad], 3)
    chosen = [choice and choice.digest for choice in corpus.choices]
    return {
        **({"chosen rows": digest(chosen)} if chosen else {}),
        **({"values of by": digest_of(corpus.sizes)} if corpus.sized_by else {}),
        "shards": len(corpus.shards),
        "rows": sum(corpus.rows),
        "names and sizes": digest(shards),
        **checksums([file.info.checksum for file in files if file.info]),
        **({"unreadable, and in no manifest": unreadable} if unreadable else {}),
    }
