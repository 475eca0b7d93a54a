"""The settings of the full form, and its reader: which files make each window, and their cache."""

import glob
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.file_dataset import Unreadable, open_numpy_files, open_window
from shardloader.collate.file_window import FileContext, FileWindow
from shardloader.errors import ConfigError, DataError
from shardloader.execution.dispatch import ordered_map
from shardloader.execution.epochs import division_of
from shardloader.execution.task import Future, SharedValue
from shardloader.formats.manifest import read_manifest
from shardloader.loader.cache import Cache
from shardloader.loader.spec import LoaderSpec, Options
from shardloader.loader.window_reader import Opened, WindowReader
from shardloader.loader.workers import Workers
from shardloader.memory.host import processes, refuse_copies
from shardloader.ordering import derive_seed
from shardloader.plan.position import (
    UNKNOWN,
    Fingerprint,
    checksums,
    digest,
    with_order,
)
from shardloader.plan.recipes.base import Recipe, Sizes
from shardloader.plan.schedule import Counts, EpochSchedule, near
from shardloader.samplers import Sampler, SequentialSampler
from shardloader.sources.file_order import FileOrder
from shardloader.sources.problems import Problem, skippable


def find_files(patterns: Any) -> list[str]:
    """The matches of globs that are joined by commas, sorted as plain strings."""
    if isinstance(patterns, os.PathLike):
        patterns = os.fspath(patterns)
    if not isinstance(patterns, str):
        raise ConfigError(f"file_patterns must be globs joined by commas, not {patterns!r:.80}")
    expanded = (os.path.expanduser(pattern.strip()) for pattern in patterns.split(","))
    files = sorted(path for pattern in expanded for path in glob.glob(pattern))
    if not files:
        raise ConfigError(f"no files match {patterns!r}")
    return [os.path.abspath(path) for path in files]


@dataclass(eq=False)
class FileSpec(LoaderSpec):
    """The spec of the full form. Each window is `circle_length` files, in the sampler's order."""

    options: Options
    context: FileContext
    files: list[str]
    file_sampler: Iterable[int]
    circle_length: int
    most_cached: int

    def __post_init__(self) -> None:
        shuffles = self.context.batch_sampler_params.get("shuffle")
        in_order = isinstance(self.file_sampler, SequentialSampler) and not shuffles
        ranks = self.options.ranks._by_default("split" if in_order else "repeat")
        self.options = replace(self.options, ranks=ranks)
        ours = self.context.dataset_fn is open_numpy_files
        opaque = not (ours and isinstance(self.context.batch_sampler_fn, Recipe))
        self.schedule = EpochSchedule(counts_by_opening=True, opaque=opaque)
        root = os.path.commonpath([os.path.dirname(path) for path in self.files])
        self.names = [os.path.relpath(path, root) for path in self.files]
        self.sizes = [os.path.getsize(p) if os.path.isfile(p) else 0 for p in self.files]
        self.file_order = FileOrder(self.file_sampler, len(self.files), self.options.seed)
        self.part_index = getattr(self.file_sampler, "part_index", 0)
        plain = self.file_order.fixed and isinstance(self.context.batch_sampler_fn, Recipe)
        self.shuffle, self.division = not plain or bool(shuffles), division_of(self.file_sampler)

    @property
    def seeds_inline(self) -> bool:
        return not (all(self.options.workers) and self.file_order.plain)

    @cached_property
    def _checksums(self) -> dict[str, str]:
        listed: dict[str, str | None] = {}
        for folder in {os.path.dirname(path) for path in self.files}:
            with suppress(DataError, OSError):  # the full form does not need a manifest
                for name, info in (read_manifest(folder) or {}).items():
                    listed[os.path.join(folder, name)] = info.checksum
        return checksums([listed.get(path) for path in self.files])

    def fingerprint(self) -> Fingerprint:
        context, sampler, order = self.context, self.file_sampler, self.file_order
        settings = {
            "file_sampler": repr(sampler) if isinstance(sampler, Sampler) else None,
            "file order": digest(order.of(0)) if 0 in order.known else UNKNOWN,
            "part_index": self.part_index,
            "dataset": _setting(partial(context.dataset_fn, **context.dataset_params)),
            "batches": _setting(partial(context.batch_sampler_fn, **context.batch_sampler_params)),
            "circle_length": self.circle_length,
            "dataset_cached": self.most_cached > 0,
            "seed": self.options.seed,
            "tail": self.options.ranks.tail,
        }
        data = {"shards": len(self.files), "names and sizes": digest([self.names, self.sizes])}
        return Fingerprint(data | self._checksums, with_order(settings, self.saved_order()))

    def tiers(self) -> list[tuple[str, str]]:
        context = self.context
        functions = (context.dataset_fn, context.batch_sampler_fn, context.batchify_fn or "default")
        names = [getattr(fn, "__name__", None) or str(fn) for fn in functions]
        plan = type(self.file_sampler).__name__
        return list(zip(("plan", "load", "sample", "batch"), (plan, *names), strict=True))


class _Request(NamedTuple):
    epoch: int
    window: int
    boundaries: tuple[int, ...] = ()

    @property
    def key(self) -> object:
        return self

    def divided(self, boundaries: tuple[int, ...]) -> "_Request":
        return self._replace(boundaries=boundaries)


class FileReader(WindowReader):
    """Has dataset workers call the user's functions. To count batches it must open the windows."""

    def __init__(self, spec: FileSpec, workers: Workers) -> None:
        if spec.options.ranks._assumed and processes() > 1 and not spec.file_order.divides:
            refuse_copies(
                "the loader",
                'to divide it, pass ranks="auto"; if each process is to read all that its '
                "arguments name, pass ranks=None",
            )
        super().__init__(workers)
        self._spec = spec
        self.concurrency = max(workers.dataset_workers, 1)
        workers.counters.cache.capacity = workers.window_budget if spec.most_cached else 0
        self._cache: Cache[SharedValue[FileWindow]] = Cache(
            workers.counters.cache, spec.most_cached
        )
        self._loading: dict[tuple[int, ...], Future[Opened]] = {}
        self._orders: dict[int, list[int] | Exception] = {}
        self._lock = threading.RLock()  # over the cache, since len() opens windows too

    def prepare(self, epoch: int) -> bool:
        """The file sampler is the user's code, and may draw from the global generators."""
        if isinstance(self._orders.get(epoch), list):
            return True
        try:
            order: list[int] | Exception = self._spec.file_order.of(epoch)
        except Exception as error:  # it is raised at its place in the stream
            order = error
        self._orders = near(self._orders, epoch, order, 3)
        return True

    def ready(self, epoch: int) -> bool:
        return epoch in self._orders

    def identify(self) -> None:
        self._spec.file_order.of(0)

    def number(self, epoch: int) -> int:
        return -(-len(self._order(epoch)) // self._spec.circle_length)

    def request(self, epoch: int, window: int) -> _Request:
        return _Request(epoch, window)

    def sizes(self, epoch: int, window: int) -> Sizes:
        return Sizes(self.open(self.request(epoch, window)).result().costs)

    def _count(self, epoch: int) -> Counts:
        batches, dropped = [], 0
        windows = (self.request(epoch, n) for n in range(self.number(epoch)))
        for opened in ordered_map(self.open, windows, self.concurrency - 1):
            if opened.problems and (refusal := self._workers.lost_step(opened.problems)):
                raise refusal
            self._workers.counters.log(opened.problems)
            batches.append(opened.batches)
            dropped += opened.dropped_rows
        return Counts(np.array(batches, np.int64), dropped)

    def open(self, request: _Request) -> Future[Opened]:
        spec, (epoch, window, _) = self._spec, request
        key = tuple(
            self._order(epoch)[window * spec.circle_length : (window + 1) * spec.circle_length]
        )
        if (loading := self._loading.get(key)) is None or loading.done:
            return self._start(key, request)

        def when_cached(loading: Future[Opened]) -> Opened:
            with suppress(Exception):  # its own window reports it; this one tries for itself
                loading.result()
            return self._start(key, request).result()

        return self._workers.later(lambda: loading, when_cached)

    def _start(self, key: tuple[int, ...], request: _Request) -> Future[Opened]:
        spec, counters, (epoch, window, boundaries) = self._spec, self._workers.counters, request
        paths, names = [spec.files[i] for i in key], [spec.names[i] for i in key]
        with self._lock:
            cached = self._cache.get(key)
        counters.cache_hits += bool(cached)
        counters.cache_misses += not cached
        seed = derive_seed(spec.options.seed, epoch, window, spec.part_index, *names)
        # A cached dataset must equal one that is loaded anew, so only its files may seed it.
        seeds = derive_seed(spec.options.seed, *names) if spec.most_cached else seed, seed
        then = partial(self._opened, key, paths, bool(cached))
        future = self._workers.submit(
            open_window, paths, cached, seeds, boundaries, label=", ".join(paths), then=then
        )
        if spec.most_cached and not cached:
            self._loading = {k: f for k, f in self._loading.items() if not f.done} | {key: future}
        return future

    def _order(self, epoch: int) -> list[int]:
        if isinstance(order := self._orders[epoch], Exception):
            raise order
        return order

    def _opened(
        self, key: tuple[int, ...], paths: list[str], cached: bool, future: Future[Any]
    ) -> Opened:
        try:
            window = future.outcome()
        except DataError as error:
            with self._lock:
                self._cache.remove(key)
            skip = skippable(error, self._spec.context.skip)
            if not (skip and (cached or isinstance(error, Unreadable))):
                raise
            problems = tuple(Problem(str(error), shard=path) for path in paths)
            return Opened(None, 0, 0, future.label, problems=problems)
        sizes, dropped, nbytes, problems = window.summary
        nbytes = max(nbytes, future.nbytes)
        if not cached:
            with self._lock:
                self._workers.counters.bytes_read += nbytes
                if self._spec.most_cached:
                    self._cache.put([key], window, nbytes)
        return Opened(window, len(sizes), nbytes, future.label, dropped, problems, costs=sizes)


def _setting(value: Any) -> str:
    """The numbers and recipes in a value. Paths and functions' names may well differ between two
    runs of the same job, and show as "_"."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, partial):
        named = (f"{name}={_setting(item)}" for name, item in sorted(value.keywords.items()))
        return f"{_setting(value.func)}({', '.join([*map(_setting, value.args), *named])})"
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(_setting, value))}]"
        return text if len(text) <= 40 else digest(text)
    return repr(value) if isinstance(value, Recipe | int | float) else "_"
