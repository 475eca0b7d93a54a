"""What the settings of `load`, and those of the full form, mean for a profile."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardloader.collate.parts import Wanted, read_parts
from shardloader.collate.shard_window import plan_window
from shardloader.collate.step_window import join_windows
from shardloader.columns.column import Ints
from shardloader.debug.profiling.causes import (
    CONVERTING,
    HANDING_OVER,
    LARGER_BATCHES,
    Cause,
    TierStats,
    can_use_threads,
    find_cause,
)
from shardloader.debug.profiling.report import Lengths
from shardloader.execution.task import Future
from shardloader.loader.shard_reader import ShardSpec
from shardloader.loader.spec import LoaderSpec
from shardloader.loader.workers import BATCH, DATASET
from shardloader.ordering import histogram
from shardloader.plan.recipes.buckets import Buckets
from shardloader.plan.recipes.rows import Rows


class TaskShare(NamedTuple):
    """The part of a task that belongs to one tier. `functions` are the user's, with seconds."""

    tier: str
    seconds: float
    nbytes: int
    functions: Mapping[str, float]
    rows: int = 0  # that it has loaded


class WorkerPool(NamedTuple):
    """The workers that serve some tiers. With none, the tiers run in the training loop."""

    name: str
    workers: int
    tiers: tuple[str, ...]
    threads: bool = False


def setup_of(spec: LoaderSpec) -> "Setup":
    return _ShardSetup(spec) if isinstance(spec, ShardSpec) else _FileSetup(spec)


class Setup(ABC):
    """What a loader's settings mean for a profile. It holds no worker."""

    def __init__(self, spec: LoaderSpec) -> None:
        dataset, batch = spec.options.workers
        self.pools = (
            WorkerPool(DATASET, dataset, ("plan", "load", "sample"), spec.options.threads),
            WorkerPool(BATCH, batch, ("batch",), spec.options.threads),
        )
        #: Whether the tier "pin" has anything to do.
        self.converts = not spec.options.converter.identity

    @abstractmethod
    def shares(self, task: Future[Any]) -> Sequence[TaskShare]: ...

    def lengths(self) -> Sequence[Lengths]:
        return ()

    @abstractmethod
    def cause(self, work: TierStats) -> Cause: ...

    @abstractmethod
    def with_workers(self, counts: Mapping[str, int], waits: bool = False) -> str:
        """The argument that gives pools so many workers, as the user would write it."""

    def steadier(self, tier: str) -> str | None:
        """How to keep a tier's workers from standing idle, if a setting does that."""
        return None

    @abstractmethod
    def less_padding(self) -> str: ...


class _FileSetup(Setup):
    """Of the full form, in which one task loads a window and samples it."""

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(spec)
        self._names = dict(spec.tiers())

    def shares(self, task: Future[Any]) -> Sequence[TaskShare]:
        spent = dict(task.sections)
        if task.tier == BATCH:
            if "batchify_fn" in spent and self._names["batch"] != "default":
                spent[self._names["batch"]] = spent.pop("batchify_fn")
            return [TaskShare("batch", task.seconds, task.nbytes, spent)]
        sampling = spent.get("batch_sampler_fn", 0.0)
        loading = {self._names["load"]: spent.get("dataset_fn", 0.0)}
        return [
            TaskShare("load", task.seconds - sampling, task.nbytes, loading),
            TaskShare("sample", sampling, 0, {self._names["sample"]: sampling}),
        ]

    def cause(self, work: TierStats) -> Cause:
        if work.tier not in self._names or work.tier == "plan":
            return Cause(CONVERTING if work.tier == "pin" else HANDING_OVER, LARGER_BATCHES)
        doing = f"`{work.function or work.tier}`"
        if work.tier == "sample":
            return Cause(doing, None, "sample with a recipe such as `sl.Buckets`", None)
        if work.tier == "load":
            keep = "keep datasets between epochs with `dataset_cached=True`"
            return Cause(doing, None if work.cache_capacity else keep, "make it quicker", None)
        remedy = "do the work once, in `dataset_fn`, and use the built-in batchify functions"
        return Cause(doing, None, remedy, None)

    def with_workers(self, counts: Mapping[str, int], waits: bool = False) -> str:
        return ", ".join(f"num_{pool}_workers={count}" for pool, count in counts.items())

    def steadier(self, tier: str) -> str:
        pool = BATCH if tier == "batch" else DATASET
        return f"raise `{pool}_prefetch`, so that they work further ahead"

    def less_padding(self) -> str:
        return "sample with `sl.Buckets`"


class _ShardSetup(Setup):
    """Of `load`."""

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__(spec)
        self._spec = spec

    def shares(self, task: Future[Any]) -> Sequence[TaskShare]:
        tiers: dict[object, str] = {read_parts: "load"}
        tiers |= dict.fromkeys((plan_window, join_windows), "sample")
        tier = "batch" if task.tier == BATCH else tiers.get(task.fn, "plan")
        wanted: list[Wanted] = task.args[0] if task.fn is read_parts else []
        rows = sum(own.bounds[-1] for own in wanted)
        return [TaskShare(tier, task.seconds, task.nbytes, task.sections, rows)]

    def lengths(self) -> Sequence[Lengths]:
        """Of the fields that the recipe goes by; else of those that a manifest has counted."""
        scan, corpus = self._spec.sampler.scans.get(None), self._spec.corpus
        scans = (
            [scan] if scan else list(self._spec.sampler.scans.values())
        )  # lanes scan source by source
        scans = [each for each in scans if each.recipe.group is None]
        if known := [own for each in scans for own in each.known_histograms()]:
            scan = scans[0]
            table, counts = scan.joined(known)
            recipe, keys = scan.recipe, table[:0]
            if isinstance(recipe, Buckets) and len(scans) == 1:
                keys = recipe._keys
            found = [(f, table[:, n], counts, keys[:, n]) for n, f in enumerate(scan.by)]
        else:
            found = []
            counted = [s.info.lengths for s in corpus.shards if s.info and s.info.rows]
            for field in corpus.schema:
                if counted and all(field in lengths for lengths in counted):
                    blocks = [block for lengths in counted for block in lengths[field]]
                    values, counts = map(np.concatenate, zip(*blocks, strict=True))
                    found.append((field, values, counts, values[:0]))
        return [_lengths(*parts) for parts in found if len(parts[1])]

    def cause(self, work: TierStats) -> Cause:
        return find_cause(self._spec, work)

    def with_workers(self, counts: Mapping[str, int], waits: bool = False) -> str:
        if can_use_threads(self._spec) and not (waits or self._spec.options.threads):
            return 'workers="auto"'
        return f"workers={tuple(counts.get(pool.name, pool.workers) for pool in self.pools)}"

    def less_padding(self) -> str:
        recipe = self._spec.context.batch_spec.recipe
        if isinstance(recipe, Rows):
            buckets = f"batch rows of like length together with `sl.Buckets({recipe.size})`"
            if self._spec.context.datasets:
                return f"give the lengths, as in `sl.Items(dataset, ids_length=...)`, and {buckets}"
            return buckets
        if isinstance(recipe, Buckets):
            return "use more buckets, or for tokens `sl.Packed`"
        return "use a larger `window`, or a smaller `round_to` or `length`"


def _lengths(field: str, values: Ints, counts: Ints, keys: Ints) -> Lengths:
    distinct, totals = histogram(values.reshape(-1, 1), counts)
    return Lengths(field, distinct[:, 0], totals, tuple(np.unique(keys).tolist()))
