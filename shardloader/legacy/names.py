"""What each name in a released pickle stands for today."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from shardloader import pickles
from shardloader.legacy.loaders import Record, upgraded_job


def _upgraded(value: Any, upgrade: Callable[[dict[str, Any]], None]) -> Any:
    """`value`, which will have the attributes that the pickle sets on it changed by `upgrade`."""

    def set_state(state: dict[str, Any]) -> None:
        del value.__setstate__
        upgrade(state)
        vars(value).update(state)

    value.__setstate__ = set_state
    return value


class _Job:
    def __new__(cls) -> Any:
        job = object.__new__(pickles.find("Job"))
        return _upgraded(job, lambda state: state.update(state=state.pop("standing")))


def _blank(cls: type) -> Any:
    pipe = pickles.rebuild("pipe", 1, cls)
    if cls.__name__ == "Loader" and cls is pickles.find("iter.Loader"):
        return _upgraded(pipe, lambda state: state.update(job=upgraded_job(state["job"])))
    return pipe


def _public(package: str, name: str) -> Any:
    return getattr(importlib.import_module(package), name)


def _stage(kind: str, name: str) -> Any:
    return type(pickles.rebuild("pipe", 1, f"{kind}.{name}"))


def _same(value: Any) -> Any:
    return value


# For each module: the names that it held, and the function from such a name to today's object.
_top = partial(_public, "shardloader")
_KEPT: dict[str, tuple[str, Callable[[str], Any]]] = {
    "batchify.arrays": ("Pad Stack", partial(_public, "shardloader.batchify")),
    "batchify.structures": ("Dict List NamedTuple Tuple", partial(_public, "shardloader.batchify")),
    "columns.column": ("FieldType", pickles.find),
    "columns.datasets": ("ArrayDataset SimpleDataset", _top),
    "formats.histograms": ("PackedHistograms", pickles.find),
    "formats.info": ("ReadOptions ShardInfo", pickles.find),
    "formats.numpy_dataset": ("NumpyDataset", _top),
    "loader.dataset_loader": ("DatasetLoader", _top),
    "loader.engine.feed": ("Portion", pickles.find),
    "loader.engine.runs": ("Problem", pickles.find),
    "loader.engine.stats": (
        "LoaderStats SourceStats",
        partial(_public, "shardloader.loader.stats"),
    ),
    "loader.fields": ("Field", _top),
    "loader.pipe": ("Loader Part", partial(_stage, "iter")),
    "loader.plan.position": ("Fingerprint", pickles.find),
    "loader.plan.ranks": ("Ranks", _top),
    "loader.recipes.buckets": ("Buckets", _top),
    "loader.recipes.budget": ("Budget", _top),
    "loader.recipes.packed": ("Packed", _top),
    "loader.recipes.rows": ("Rows", _top),
    "loader.shards.corpus": ("Corpus", pickles.find),
    "loader.shards.shard": ("FileShard PairedShard TokenShard", pickles.find),
    "loader.sources": ("Mix Tokens", _top),
    "pipes.blame": ("BufferFullError", partial(_public, "shardloader.pipes")),
    "pipes.runs": ("Parallelism", pickles.find),
    "pipes.stages.batching": ("Batcher Bucketer", partial(_stage, "iter")),
    "pipes.stages.combining": ("Concater Multiplexer Zipper", partial(_stage, "iter")),
    "pipes.stages.flattening": ("FlatMapper Unbatcher", partial(_stage, "iter")),
    "pipes.stages.forking": ("Child Demux Fork", partial(_stage, "iter")),
    "pipes.stages.selecting": ("Filter Repeater Sharder Taker", partial(_stage, "iter")),
    "pipes.stages.chunked": ("Chunks", partial(_stage, "iter")),
    "pipes.stages.indexed": ("Batcher Mapper Source Table", partial(_stage, "map")),
    "pipes.stages.sampling": ("Lookup Reader", partial(_stage, "iter")),
    "pipes.stages.source": ("Source", partial(_stage, "iter")),
    "samplers.optimal": ("OptimalBuckets", _top),
    "samplers.sorting": ("SortedBucketSampler SortedSampler", _top),
    "service.policy": ("ShardingPolicy", partial(_public, "shardloader.service")),
    "service.reading": ("Remote", partial(_stage, "iter")),
}
# Their names in `pickles.HOMES`.
_RENAMED = {
    "formats.manifest._damaged": "damaged manifest",
    "gluon.loading._GivenBarePath": "given bare path",
    "gluon.mode._adopt": "MXNet mode",
    "gluon.twins._Marked": "marked",
    "gluon.twins._MarkedList": "marked list",
    "loader.files.opening.open_numpy_files": "default dataset_fn",
    "loader.plan.ranks.Place": "Place",
    "pipes.blame.blame": "note_stage",
    "pipes.cursor._restore": "cursor",
    "pipes.packing._unpack": "packed",
    "pipes.pipe._empty_cache": "empty cache",
    "pipes.stages.batching.stack": "stack",
    "pipes.stages.flattening.rows_of": "rows_of",
    "service.actors.jobs.Standing": "JobState",
    "service.parcels.Parcel": "Payload",
    "workers.failures._arrive": "error",
    "workers.failures._bare": "bare error",
    "workers.pickling._array": "array",
    "workers.pickling._tensor": "tensor",
}
_CONVERTED: dict[str, Any] = {
    "gluon.loading._after": lambda mode, context: context,
    "loader.engine.job.Options": Record,
    "loader.files.planner.FileJob": Record,
    "loader.files.window.Context": Record,
    "loader.plan.position.Position": Record,
    "loader.plan.windows.Pieces": Record,
    "loader.shards.assembly.Form": Record,
    "loader.shards.census.Census": Record,
    "loader.shards.loading.Context": Record,
    "loader.shards.planner.ShardJob": Record,
    "pipes.pipe._blank": _blank,
    "pipes.blame._revive": _same,
    "service.actors.jobs.Job": _Job,
}


def was_module(module: str) -> bool:
    """Whether released pickles name this module, or one inside it."""
    prefix = module.removeprefix("shardloader.") + "."
    return any(f"{path}.".startswith(prefix) for path in (*_KEPT, *_RENAMED, *_CONVERTED))


def today(module: str, name: str) -> Any:
    """The class or function, or None if released pickles hold no such name."""
    module = module.removeprefix("shardloader.")
    names, lookup = _KEPT.get(module, ("", _same))
    if name in names.split():
        return lookup(name)
    path = f"{module}.{name}"
    return pickles.find(_RENAMED[path]) if path in _RENAMED else _CONVERTED.get(path)
