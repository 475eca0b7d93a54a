"""What the inner modules and names in released pickles stand for today.

Most are from release 0.1.0, whose pickles named every class by its module.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from shardloader import pickles
from shardloader.legacy import stand_ins, version_1
from shardloader.legacy.stand_ins import Attributes, same


def _public(package: str, name: str) -> Any:
    return getattr(importlib.import_module(package), name)


def _stage(kind: str, name: str) -> Any:
    return type(pickles.rebuild("pipe", 1, f"{kind}.{name}"))


# For each module: the names that it held, and the function from such a name to today's object.
_top = partial(_public, "shardloader")
_stats = partial(_public, "shardloader.loader.stats")
_KEPT: dict[str, tuple[str, Callable[[str], Any]]] = {
    "batchify.arrays": ("Pad Stack", partial(_public, "shardloader.batchify")),
    "batchify.structures": ("Dict List NamedTuple Tuple", partial(_public, "shardloader.batchify")),
    "columns.column": ("FieldType", version_1.find),
    "columns.datasets": ("ArrayDataset SimpleDataset", _top),
    "formats.histograms": ("PackedHistograms", version_1.find),
    "formats.info": ("ReadOptions ShardInfo", version_1.find),
    "formats.numpy_dataset": ("NumpyDataset", _top),
    "loader.dataset_loader": ("DatasetLoader", _top),
    "loader.engine.feed": ("Portion", version_1.find),
    "loader.engine.runs": ("Problem", version_1.find),
    "loader.engine.stats": ("LoaderStats SourceStats", _stats),
    "loader.fields": ("Field", _top),
    "loader.pipe": ("Loader Part", partial(_stage, "iter")),
    "loader.plan.position": ("Fingerprint", version_1.find),
    "loader.plan.ranks": ("Ranks", _top),
    "loader.recipes.buckets": ("Buckets", _top),
    "loader.recipes.budget": ("Budget", _top),
    "loader.recipes.packed": ("Packed", _top),
    "loader.recipes.rows": ("Rows", _top),
    "loader.shards.corpus": ("Corpus", version_1.find),
    "loader.shards.shard": ("FileShard PairedShard TokenShard", version_1.find),
    "loader.sources": ("Mix Tokens", _top),
    "outputs.converter": ("Converter", pickles.find),
    "pipes.blame": ("BufferFullError", partial(_public, "shardloader.pipes")),
    "pipes.runs": ("Parallelism", version_1.find),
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
# Their names in version 1 of `pickles`.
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
    "pipes.pipe._blank": "pipe",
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
    "loader.engine.job.Options": Attributes,
    "loader.files.planner.FileJob": Attributes,
    "loader.files.window.Context": Attributes,
    "loader.plan.position.Position": Attributes,
    "loader.plan.windows.Pieces": Attributes,
    "loader.shards.assembly.Form": Attributes,
    "loader.shards.census.Census": Attributes,
    "loader.shards.loading.Context": Attributes,
    "loader.shards.planner.ShardJob": Attributes,
    "pipes.blame._revive": same,
    "service.actors.jobs.Job": stand_ins.Job,
}


def was_module(module: str) -> bool:
    """Whether released pickles name this module, or one inside it."""
    prefix = module.removeprefix("shardloader.") + "."
    return any(f"{path}.".startswith(prefix) for path in (*_KEPT, *_RENAMED, *_CONVERTED))


def today(module: str, name: str) -> Any:
    """The class or function, or None if released pickles hold no such name."""
    module = module.removeprefix("shardloader.")
    names, lookup = _KEPT.get(module, ("", same))
    if name in names.split():
        return lookup(name)
    path = f"{module}.{name}"
    return version_1.find(_RENAMED[path]) if path in _RENAMED else _CONVERTED.get(path)
