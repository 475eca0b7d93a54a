"""The caches of loaded data: of the full form's datasets, and of the blocks of shards."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardloader.collate.parts import Bundle, Wanted, read_parts
from shardloader.errors import DataError
from shardloader.execution.gauge import Gauge
from shardloader.execution.task import Future, SharedValue
from shardloader.loader.workers import DATASET, HERE, Workers
from shardloader.memory import stamps
from shardloader.memory.mapping import FileStamp, guard_faults
from shardloader.sources.corpus import Corpus
from shardloader.sources.problems import skippable
from shardloader.sources.shard import Shard, label

T = TypeVar("T")
#: A shard, and the start and stop of one range of its rows, or of several that are read end to end.
PartKey = tuple[int, ...]
# Small parts share a task, so that a thousand tiny files do not cost a thousand messages.
_BUNDLE_BYTES, _BUNDLE_PARTS = 2 << 20, 256
# Parts that follow each other in a mapped shard are read as one range, up to this size.
_RANGE_BYTES = 32 << 20
# The Python objects of a cached part, in each worker.
_PART_OVERHEAD = 8 << 10
# To map a whole shard takes about as long as to read this much.
_WHOLE_SHARD_BYTES = 128 << 10
#: The cache stays well within the 65,530 mappings that Linux allows a process.
MOST_MAPPINGS = 16_384
# With more shards than this, a rank looks only at those that it reads, if a manifest lists them.
_STAMPED_AT_ONCE = 1024
_STAMPS_A_TASK = 256


class Cache(Generic[T]):
    """The least recently used goes out first.

    One value may be found under several keys. The gauge holds the bytes, and their bound."""

    def __init__(self, gauge: Gauge, max_entries: int | None = None) -> None:
        self._gauge, self._max_entries = gauge, max_entries
        self._first_key: dict[Hashable, Hashable] = {}
        self._entries: OrderedDict[Hashable, tuple[T, Sequence[Hashable], int]] = OrderedDict()
        gauge.set(0)

    def get(self, key: Hashable) -> T | None:
        if key not in self._first_key:
            return None
        self._entries.move_to_end(self._first_key[key])
        return self._entries[self._first_key[key]][0]

    def put(self, keys: Sequence[Hashable], value: T, nbytes: int) -> None:
        for key in keys:
            self.remove(key)
        if nbytes > (self._gauge.capacity or 0):
            return
        self.make_room(nbytes)
        if len(self._entries) == self._max_entries:
            self.remove(next(iter(self._entries)))
        self._entries[keys[0]] = value, keys, nbytes
        self._first_key.update(dict.fromkeys(keys, keys[0]))
        self._gauge.set(self._gauge.size + nbytes)

    def make_room(self, nbytes: int) -> None:
        while self._entries and self._gauge.size + nbytes > (self._gauge.capacity or 0):
            self.remove(next(iter(self._entries)))

    def clear(self) -> None:
        for key in list(self._entries):
            self.remove(key)

    def remove(self, key: Hashable) -> None:
        if key in self._first_key:
            _, keys, nbytes = self._entries.pop(self._first_key[key])
            for other in keys:
                del self._first_key[other]
            self._gauge.set(self._gauge.size - nbytes)


class FileVersions:
    """The files of each shard, as they must stay from the time that the loader was made."""

    def __init__(self) -> None:
        self._made = time.time_ns()
        self.of_shard: dict[int, list[FileStamp]] = {}

    def record(self, shards: Sequence[Shard], numbers: Iterable[int], workers: Workers) -> None:
        """Look at those shards' files, unless that has been done."""
        if not self.of_shard:  # the first time, all that could not be checked later
            few = len(shards) <= _STAMPED_AT_ONCE
            unlisted = (n for n, s in enumerate(shards) if few or not (s.info and s.info.checksum))
            numbers = chain(numbers, unlisted)
        new = [number for number in dict.fromkeys(numbers) if number not in self.of_shard]
        files = {number: shards[number].stamps() for number in new}
        every = [file for own in files.values() for file in own]
        whole = sum(file.size for file in every if not file.checksum) <= stamps.WHOLE_BYTES

        def start(first: int) -> Future[list[FileStamp]]:
            chunk = every[first : first + _STAMPS_A_TASK]
            return workers.submit(_stamp, chunk, whole, self._made, label=chunk[0].path)

        found = chain.from_iterable(workers.map(start, range(0, len(every), _STAMPS_A_TASK)))
        self.of_shard.update({n: [next(found) for _ in own] for n, own in files.items()})


def _stamp(context: object, *arguments: Any) -> list[FileStamp]:
    return stamps.stamp_files(*arguments)


def _is_scattered(key: PartKey) -> bool:
    return len(key) > 3


class _Loaded(NamedTuple):
    """A bundle of parts, or why it could not be read."""

    bundle: SharedValue[Bundle] | None
    places: dict[PartKey, int]
    problem: str | None = None


#: A part's bundle and its place there, or else why it could not be read.
Found = tuple[SharedValue[Bundle] | None, int, str | None]


class BlockCache:
    """Reads parts of shards on the dataset workers, and keeps what the cache's gauge allows."""

    def __init__(self, corpus: Corpus, versions: FileVersions, workers: Workers) -> None:
        self._corpus, self._skip = corpus, corpus.skip
        self._versions, self._workers = versions, workers
        self._cache: Cache[Future[_Loaded]] = Cache(workers.counters.cache)
        self._faults = guard_faults()
        self._reading: dict[PartKey, Future[_Loaded]] = {}
        # A block that must be decoded whole may go on in the next window, cache or no cache.
        self._carried: dict[tuple[Hashable, PartKey], Future[_Loaded]] = {}
        self._whole: set[PartKey] = set()
        self._caching = threading.RLock()  # over those three and the cache

    def read(
        self, keys: list[PartKey], whole: Set[PartKey], ahead: bool, carry: Hashable
    ) -> Callable[[], list[Found]]:
        """Start to read the parts that are neither cached nor being read for another window. The
        result waits for them all. The last is kept for the next call with the same `carry`.

        Mapped parts are read from their files with `ahead`, except those in `whole`: they are
        shards of which a window takes little, so they count only with what they copy."""
        counters, distinct = self._workers.counters, dict.fromkeys(keys)
        with self._caching:
            if self._faults != (faults := guard_faults()):  # a cached mapping may now hold zeros
                self._faults, self._carried = faults, {}
                self._cache.clear()
            self._cache_finished()
            found = {key: hit for key in distinct if (hit := self._find(carry, key))}
            missing = sorted(distinct.keys() - found.keys())
            self._versions.record(self._corpus.shards, (key[0] for key in missing), self._workers)
            self._whole |= whole
            self._cache.make_room(sum(map(self._estimate, [*self._reading, *missing])))
            for are_whole in (False, True):
                for bundle in self._bundles([k for k in missing if (k in whole) == are_whole]):
                    self._start(bundle, ahead and not are_whole)
            found.update((key, self._reading[key]) for key in missing)
            counters.cache_hits += len(distinct) - len(missing)
            counters.cache_misses += len(missing)
            self._carried = {(carry, keys[-1]): found[keys[-1]]}

        def wait() -> list[Found]:
            loaded = {key: future.result() for key, future in found.items()}
            # A bundle fails as one, so its parts are read again, each alone.
            shared = [key for key, own in loaded.items() if own.problem and len(own.places) > 1]
            for key in shared if self._skip else ():
                with self._caching:
                    future = self._start([key], ahead and key not in whole)
                loaded[key] = future.result()
            with self._caching:
                self._cache_finished()
            return [(loaded[k].bundle, loaded[k].places[k], loaded[k].problem) for k in keys]

        return wait

    def forget_whole(self) -> None:
        with self._caching:
            for key in self._whole:
                self._cache.remove(key)
            self._whole, self._carried = set(), {}

    def ask(self, question: Callable[..., T], number: int) -> T:
        """Call a function where a shard would be read, with the shard, its files, and whether
        batch workers share its memory."""
        self._versions.record(self._corpus.shards, [number], self._workers)
        shard, executor = self._corpus.shards[number].light(), self._workers.executor
        shares_memory = shard.in_memory and executor.kind != "processes"
        arguments = shard, self._versions.of_shard[number], shares_memory
        future = executor.submit(self._tier(shard), question, *arguments, label=shard.path)
        return future.result()  # type: ignore[no-any-return]

    def _tier(self, shard: Shard) -> str:
        # Read here, data in memory is shared with worker processes once, and not sent to each.
        return HERE if shard.in_memory and not self._workers.options.threads else DATASET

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
                nbytes, mapped_bytes, mappings = bundle.summary
                nbytes -= mapped_bytes * (next(iter(places)) in self._whole)
                self._workers.counters.bytes_read += nbytes
                least = self._workers.window_budget * (mappings + 1) // MOST_MAPPINGS
                cost = max(nbytes + _PART_OVERHEAD * len(places), least)
                if not any(map(_is_scattered, places)):  # No other window has the same ranges.
                    self._cache.put(list(places), future, cost)

    def _estimate(self, key: PartKey) -> int:
        info = self._corpus.shards[key[0]].info
        assert info
        if key in self._whole:
            return _WHOLE_SHARD_BYTES
        return info.data_bytes * (sum(key[2::2]) - sum(key[1::2])) // info.rows

    def _bundles(self, keys: list[PartKey]) -> Iterator[list[PartKey]]:
        bundle: list[PartKey] = []
        shards, nbytes = self._corpus.shards, 0
        for key in keys:
            # A bundle fails as one; and downloads should overlap.
            first, shard = shards[(bundle[0] if bundle else key)[0]], shards[key[0]]
            apart = self._skip or shard.remote or shard.in_memory or first.in_memory
            follows = bundle and self._follows(bundle[-1], key) and not self._skip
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
        if (before[0], *before[2:]) != key[:-1] or _is_scattered(key):
            return False
        shard = self._corpus.shards[key[0]]
        return shard.info is not None and shard.info.sliceable and not shard.remote

    def _wanted(self, keys: list[PartKey]) -> Wanted:
        """Of one key, or of several that follow each other."""
        number, start, stop = keys[0][0], keys[0][1], keys[-1][2]
        shard, files = self._corpus.shards[number], self._versions.of_shard[number]
        shard = shard if self._workers.options.threads else shard.light()
        if _is_scattered(keys[0]):
            ranges = np.reshape(keys[0][1:], (-1, 2))
            return Wanted(shard, files, ranges, [0, int(np.diff(ranges).sum())], None)
        bounds = [0, *(key[2] - start for key in keys)]
        subset = self._corpus.taken(number, start, stop)
        return Wanted(shard, files, np.array([[start, stop]]), bounds, subset)

    def _start(self, keys: list[PartKey], ahead: bool) -> Future[_Loaded]:
        groups: list[list[PartKey]] = []
        for key in keys:
            if not (groups and self._follows(groups[-1][-1], key)):
                groups.append([])
            groups[-1].append(key)
        wanted = list(map(self._wanted, groups))
        shards = [own.shard for own in wanted]
        places, skip = {key: place for place, key in enumerate(keys)}, self._skip

        def loaded(future: Future[Any]) -> _Loaded:
            try:
                return _Loaded(future.outcome(), places)
            except DataError as error:
                # Scattered ranges are then read one by one, which finds the row that is at fault.
                if not (skippable(error, skip) or any(map(_is_scattered, keys))):
                    raise
                return _Loaded(None, places, str(error))

        submit, tier = self._workers.executor.submit, self._tier(shards[0])
        future = submit(tier, read_parts, wanted, ahead, label=label(shards), then=loaded)
        if future.inline:  # it cannot be shared before it has run
            future.result()
        self._reading.update(dict.fromkeys(keys, future))
        return future
