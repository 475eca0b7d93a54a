"""The full form at work: which files make each window, and the cache of their datasets."""

import glob
import itertools
import numbers
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from shardloader.collate.file_window import Context, FileWindow
from shardloader.errors import ConfigError, DataError
from shardloader.execution import Held, Task, call_seeded, generators_kept
from shardloader.loader.engine.cache import Cache
from shardloader.loader.engine.errands import Steps, in_turn, result_of
from shardloader.loader.engine.job import Counts, Job, Opened, Options, Planner
from shardloader.loader.engine.staff import Staff
from shardloader.loader.files.opening import Unreadable, open_numpy_files, open_window
from shardloader.plan.position import Fingerprint, digest
from shardloader.plan.recipes import Recipe
from shardloader.samplers import Sampler
from shardloader.samplers.randomness import derive_seed
from shardloader.sources.problems import Problem

_MOST_FILES_AN_EPOCH = 1 << 24
_MOST_REPLAYS = 10_000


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
class FileJob(Job):
    options: Options
    context: Context
    files: list[str]
    file_sampler: Iterable[int]
    circle_length: int
    most_cached: int
    _orders: dict[int, list[int]] = field(default_factory=dict, repr=False)

    _passes: int = 0

    calls_user = counts_by_opening = True

    def __post_init__(self) -> None:
        ours = self.context.dataset_fn is open_numpy_files
        self.opaque = not (ours and isinstance(self.context.batch_sampler_fn, Recipe))
        root = os.path.commonpath([os.path.dirname(path) for path in self.files])
        self.names = [os.path.relpath(path, root) for path in self.files]
        self.sizes = [os.path.getsize(p) if os.path.isfile(p) else 0 for p in self.files]
        self.part_index = getattr(self.file_sampler, "part_index", 0)

    def planner(self, staff: Staff) -> Planner:
        return FilePlanner(self, staff)

    def tiers(self) -> list[tuple[str, str]]:
        context = self.context
        functions = (context.dataset_fn, context.batch_sampler_fn, context.batchify_fn or "default")
        names = [getattr(fn, "__name__", None) or str(fn) for fn in functions]
        plan = type(self.file_sampler).__name__
        return list(zip(("plan", "load", "sample", "batch"), (plan, *names), strict=True))

    @cached_property
    def first_order(self) -> str:
        """Tells one foreign file sampler from another."""
        return digest(self.order(0))

    def order(self, epoch: int) -> list[int]:
        """The epoch's files. It is remembered, as a foreign sampler may never give it again."""
        if epoch not in self._orders:
            # One that keeps a state of its own reaches an epoch only through those before it.
            stateful = not isinstance(self.file_sampler, Sequence | np.ndarray)
            stateful = stateful and not hasattr(self.file_sampler, "set_epoch")
            first = self._passes if stateful and self._passes <= epoch < _MOST_REPLAYS else epoch
            for turn in range(first, epoch + 1):
                with generators_kept():
                    seed = derive_seed(self.options.seed, turn, "files")
                    order = self._checked(call_seeded(seed, self._draw, turn))
                kept = {e: known for e, known in self._orders.items() if abs(e - turn) < 3 or not e}
                self._orders, self._passes = {**kept, turn: order}, self._passes + 1
        return self._orders[epoch]

    def _checked(self, order: list[Any]) -> list[int]:
        for index in order:
            if not isinstance(index, numbers.Integral) or not 0 <= int(index) < len(self.files):
                raise ConfigError(
                    f"file_sampler gave {index!r}, but {len(self.files):,} files match; "
                    "it must yield their numbers, from 0"
                )
        return list(map(int, order))

    def _draw(self, epoch: int) -> list[Any]:
        sampler = self.file_sampler
        if isinstance(sampler, Sampler):
            return sampler.for_epoch(epoch, self.options.seed)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        order = list(itertools.islice(sampler, _MOST_FILES_AN_EPOCH + 1))
        if len(order) > _MOST_FILES_AN_EPOCH:
            raise ConfigError(f"file_sampler gave over {_MOST_FILES_AN_EPOCH:,} files; it must end")
        return order


class FilePlanner(Planner):
    def __init__(self, job: FileJob, staff: Staff) -> None:
        self._job, self._staff = job, staff
        self.concurrency = max(staff.dataset_workers, 1)
        staff.ledger.cache.capacity = staff.window_budget if job.most_cached else 0
        self._cache: Cache[Held[FileWindow]] = Cache(staff.ledger.cache, job.most_cached)
        self._loading: dict[tuple[int, ...], Task[Any]] = {}

    def fingerprint(self) -> Steps[Fingerprint]:
        job, context = self._job, self._job.context
        sampler = job.file_sampler
        settings = {
            "file_sampler": repr(sampler) if isinstance(sampler, Sampler) else None,
            "file order": job.first_order,
            "part_index": job.part_index,
            "dataset": _setting(partial(context.dataset_fn, **context.dataset_params)),
            "batches": _setting(partial(context.batch_sampler_fn, **context.batch_sampler_params)),
            "circle_length": job.circle_length,
            "dataset_cached": job.most_cached > 0,
            "seed": job.options.seed,
            "tail": job.options.ranks.tail,
        }
        data = {"shards": len(job.files), "names and sizes": digest([job.names, job.sizes])}
        yield from ()
        return Fingerprint(data, settings)

    def windows(self, epoch: int) -> Steps[int]:
        yield from ()
        return -(-len(self._job.order(epoch)) // self._job.circle_length)

    def count(self, epoch: int) -> Steps[Counts]:
        def count(window: int) -> Steps[tuple[int, int]]:
            opened = yield from self.open(epoch, window)
            if opened.problems and (refusal := self._staff.lost_step(opened.problems)):
                raise refusal
            self._staff.ledger.skip(opened.problems)
            return opened.batches, opened.dropped_rows

        windows = range((yield from self.windows(epoch)))
        counts = yield from in_turn(map(count, windows), self.concurrency)
        batches, dropped = np.array(counts, np.int64).reshape(-1, 2).T
        return Counts(batches, int(dropped.sum()))

    def open(self, epoch: int, window: int) -> Steps[Opened]:
        job, staff = self._job, self._staff
        key = tuple(job.order(epoch)[window * job.circle_length : (window + 1) * job.circle_length])
        paths, names = [job.files[i] for i in key], [job.names[i] for i in key]
        label = ", ".join(paths)
        cached = yield from self._cached(key)
        staff.ledger.totals["cache_hits" if cached else "cache_misses"] += 1
        seed = derive_seed(job.options.seed, epoch, window, job.part_index, *names)
        # A cached dataset must equal one that is loaded anew, so only its files may seed it.
        seeds = derive_seed(job.options.seed, *names) if job.most_cached else seed, seed
        task = staff.submit(open_window, paths, cached, seeds, label=label)
        if job.most_cached and not cached:
            self._loading[key] = task
        try:
            held = yield from result_of(task)
        except DataError as error:
            self._cache.remove(key)
            if not (job.context.skip and (cached or isinstance(error, Unreadable))):
                raise
            problems = tuple(Problem(str(error), shard=path) for path in paths)
            return Opened(None, 0, 0, label, problems=problems)
        finally:
            self._finish_loading()
        batches, dropped, nbytes, problems = held.summary
        staff.ledger.totals["bytes_read"] += 0 if cached else max(nbytes, task.nbytes)
        return Opened(held, batches, max(nbytes, task.nbytes), label, dropped, problems)

    def _cached(self, key: tuple[int, ...]) -> Steps[Held[FileWindow] | None]:
        if (task := self._loading.get(key)) is not None:
            yield task
            self._finish_loading()
            with suppress(Exception):  # its own window reports it; this one tries for itself
                held: Held[FileWindow] = task.result()
                return held
        return self._cache.get(key)

    def _finish_loading(self) -> None:
        for key in [key for key, task in self._loading.items() if task.done]:
            task = self._loading.pop(key)
            with suppress(Exception):
                held = task.result()
                self._cache.put([key], held, max(held.summary.nbytes, task.nbytes))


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
