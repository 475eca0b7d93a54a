"""A loader as a profile sees it. `debug.profiling.probe` says what each part is for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardloader.collate.parts import read_parts
from shardloader.collate.shard_window import plan_window
from shardloader.collate.step_window import join_windows, measure_window
from shardloader.columns import Ints
from shardloader.debug.profiling.probe import Lengths, Pool, Setup, Share
from shardloader.execution import Future
from shardloader.loader.engine.cursor import LoaderCursor
from shardloader.loader.engine.job import Job
from shardloader.loader.engine.stats import LoaderStats
from shardloader.loader.engine.workers import BATCH, DATASET
from shardloader.loader.shards.planner import ShardJob
from shardloader.plan.recipes import Buckets, Rows
from shardloader.samplers.ordering import histogram

_LARGER_BATCHES = "this cost comes with each batch, so only larger batches would lower it"
_LIGHTER = {"": _LARGER_BATCHES, "pin": "choose fewer or narrower fields, or larger batches"}


class LoaderProbe:
    def __init__(self, cursor: LoaderCursor) -> None:
        job, self._cursor = cursor.job, cursor
        self.setup: Setup = _ShardSetup(job) if isinstance(job, ShardJob) else _FileSetup(job)
        self.observers: list[Callable[[Future[Any]], None]] = cursor.counters.observers

    def totals(self) -> LoaderStats:
        return self._cursor.stats()

    def ready(self) -> int:
        return len(self._cursor.current.ready)


class _Setup:
    def __init__(self, job: Job) -> None:
        dataset, batch = job.options.workers
        self.pools = (
            Pool(DATASET, dataset, ("plan", "load", "sample"), job.options.threads),
            Pool(BATCH, batch, ("batch",), job.options.threads),
        )
        self.converts = not job.options.converter.identity


class _FileSetup(_Setup):
    """Of the full form, in which one task loads a window and samples it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._names = dict(job.tiers())

    def shares(self, task: Future[Any]) -> Sequence[Share]:
        spent = dict(task.sections)
        if task.tier == BATCH:
            if "batchify_fn" in spent and self._names["batch"] != "default":
                spent[self._names["batch"]] = spent.pop("batchify_fn")
            return [Share("batch", task.seconds, task.nbytes, spent)]
        sampling = spent.get("batch_sampler_fn", 0.0)
        loading = {self._names["load"]: spent.get("dataset_fn", 0.0)}
        return [
            Share("load", task.seconds - sampling, task.nbytes, loading),
            Share("sample", sampling, 0, {self._names["sample"]: sampling}),
        ]

    def lengths(self) -> Sequence[Lengths]:
        return ()

    def with_workers(self, pool: str, workers: int) -> str:
        return f"num_{pool}_workers={workers}"

    def lighter(self, tier: str) -> str:
        remedies = {
            "load": "keep datasets between epochs with `dataset_cached=True`",
            "sample": "sample with a recipe such as `sl.Buckets`",
            "batch": "do the work once, in `dataset_fn`, and use the built-in batchify functions",
        }
        return (_LIGHTER | remedies).get(tier, "make it cheaper")

    def steadier(self, tier: str) -> str:
        pool = BATCH if tier == "batch" else DATASET
        return f"raise `{pool}_prefetch`, so that they work further ahead"

    def less_padding(self) -> str:
        return "sample with `sl.Buckets`"


class _ShardSetup(_Setup):
    """Of `load`."""

    def __init__(self, job: ShardJob) -> None:
        super().__init__(job)
        self._job = job

    def shares(self, task: Future[Any]) -> Sequence[Share]:
        tiers: dict[object, str] = {read_parts: "load"}
        tiers |= dict.fromkeys((plan_window, measure_window, join_windows), "sample")
        tier = "batch" if task.tier == BATCH else tiers.get(task.fn, "plan")
        return [Share(tier, task.seconds, task.nbytes, task.sections)]

    def lengths(self) -> Sequence[Lengths]:
        """Of the fields that the recipe goes by; else of those that a manifest has counted."""
        scan, corpus = self._job.scan, self._job.corpus
        if scan and (known := [own for own in scan.histograms if own]):
            table, counts = scan.joined(known)
            keys = scan.recipe._keys if isinstance(scan.recipe, Buckets) else table[:0]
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

    def with_workers(self, pool: str, workers: int) -> str:
        counts = tuple(workers if p.name == pool else p.workers for p in self.pools)
        return f"workers={counts}"

    def lighter(self, tier: str) -> str:
        context = self._job.context
        remedies = {
            "plan": "write a manifest with `shardloader index`, so that no shard is scanned",
            "load": "read fewer `fields`, or rewrite the data with `shardloader prep` as shards "
            "that need no decoding",
            "sample": "use a smaller `window`",
            "batch": "choose fewer or narrower `fields`",
        }
        if context.transform:
            remedies["batch"] = "move the work from `transform` to a vectorised `batch_transform`"
        elif context.batch_transform:
            remedies["batch"] = "make `batch_transform` cheaper, or do its work on the accelerator"
        return (_LIGHTER | remedies)[tier]

    def steadier(self, tier: str) -> str:
        if tier in ("load", "sample"):
            return f"use a smaller `window`, which is ready sooner, or {self.lighter('load')}"
        return self.lighter(tier)

    def less_padding(self) -> str:
        recipe = self._job.context.form.recipe
        if isinstance(recipe, Rows):
            return f"batch rows of like length together with `sl.Buckets({recipe.size})`"
        if isinstance(recipe, Buckets):
            return "use more buckets, or `sl.Packed`"
        return "use a larger `window`, or a smaller `round_to` or `length`"


def _lengths(field: str, values: Ints, counts: Ints, keys: Ints) -> Lengths:
    distinct, totals = histogram(values.reshape(-1, 1), counts)
    return Lengths(field, distinct[:, 0], totals, tuple(np.unique(keys).tolist()))
