"""shardloader feeds a training loop from files or data in memory. Start with `load`.

Names are imported at first use, so that a worker loads only what its tasks need.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from shardloader.legacy import ImportHook

if TYPE_CHECKING:
    from shardloader import batchify, debug, pipes, service
    from shardloader.collate.causal import CausalLM
    from shardloader.collate.decoders.array import Array
    from shardloader.collate.decoders.audio import Audio
    from shardloader.collate.decoders.image import Image
    from shardloader.collate.spec import Field
    from shardloader.columns.datasets import ArrayDataset, SimpleDataset
    from shardloader.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        ShardloaderError,
        WorkerError,
    )
    from shardloader.formats.numpy_dataset import NumpyDataset
    from shardloader.formats.write.writer import ShardWriter
    from shardloader.loader.dataset_loader import DatasetLoader
    from shardloader.loader.load import load
    from shardloader.plan.ranks import Ranks
    from shardloader.plan.recipes.buckets import Buckets
    from shardloader.plan.recipes.budget import Budget
    from shardloader.plan.recipes.concat import Concat
    from shardloader.plan.recipes.packed import Packed
    from shardloader.plan.recipes.rows import Rows
    from shardloader.plan.steps.settings import Steps
    from shardloader.prep.api import prepare
    from shardloader.samplers import (
        BoundedBudgetSampler,
        ConstWidthBucket,
        DistributedRandomSampler,
        DistributedSequentialSampler,
        ExpWidthBucket,
        FixedBucketSampler,
        LinearWidthBucket,
        OptimalBuckets,
        RandomSampler,
        SequentialSampler,
        ShardedIterator,
        SortedBucketSampler,
        SortedSampler,
        SplitSampler,
    )
    from shardloader.sources.documents import Documents
    from shardloader.sources.files import Files
    from shardloader.sources.items import Items
    from shardloader.sources.mix import Mix
    from shardloader.sources.select import Select, Weighted, split
    from shardloader.sources.sliding import Sliding
    from shardloader.sources.tokens import Tokens

__version__ = "0.3.0"
__all__ = [
    "Array",
    "ArrayDataset",
    "Audio",
    "BoundedBudgetSampler",
    "Buckets",
    "Budget",
    "CausalLM",
    "CheckpointError",
    "Concat",
    "ConfigError",
    "ConstWidthBucket",
    "DataError",
    "DatasetLoader",
    "DistributedRandomSampler",
    "DistributedSequentialSampler",
    "Documents",
    "ExpWidthBucket",
    "Field",
    "Files",
    "FixedBucketSampler",
    "Image",
    "Items",
    "LinearWidthBucket",
    "Mix",
    "NumpyDataset",
    "OptimalBuckets",
    "Packed",
    "RandomSampler",
    "Ranks",
    "Rows",
    "Select",
    "SequentialSampler",
    "ShardWriter",
    "ShardedIterator",
    "ShardloaderError",
    "SimpleDataset",
    "Sliding",
    "SortedBucketSampler",
    "SortedSampler",
    "SplitSampler",
    "Steps",
    "Tokens",
    "Weighted",
    "WorkerError",
    "batchify",
    "debug",
    "load",
    "pipes",
    "prepare",
    "service",
    "split",
]

_PACKAGES = ("batchify", "debug", "pipes", "service")
# The modules of the other names. What is not listed is a sampler.
_HOMES = {
    "collate.causal": "CausalLM",
    "collate.decoders.array": "Array",
    "collate.decoders.audio": "Audio",
    "collate.decoders.image": "Image",
    "collate.spec": "Field",
    "columns.datasets": "ArrayDataset SimpleDataset",
    "errors": "CheckpointError ConfigError DataError ShardloaderError WorkerError",
    "formats.numpy_dataset": "NumpyDataset",
    "formats.write.writer": "ShardWriter",
    "loader.dataset_loader": "DatasetLoader",
    "loader.load": "load",
    "plan.ranks": "Ranks",
    "plan.recipes.buckets": "Buckets",
    "plan.recipes.budget": "Budget",
    "plan.recipes.concat": "Concat",
    "plan.recipes.packed": "Packed",
    "plan.recipes.rows": "Rows",
    "plan.steps.settings": "Steps",
    "prep.api": "prepare",
    "sources.select": "Select Weighted split",
    "sources.items": "Items",
    "sources.documents": "Documents",
    "sources.files": "Files",
    "sources.mix": "Mix",
    "sources.sliding": "Sliding",
    "sources.tokens": "Tokens",
}

sys.meta_path.append(ImportHook())


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names.split()), "samplers")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
    if home not in ("errors", "samplers"):  # those two are public themselves
        _publish_imported()
    return value


def _publish_imported() -> None:
    """A loader makes a `Field` or a `Rows` itself, though the user may never have named them."""
    from shardloader.pickles import publish

    for home, names in _HOMES.items():
        if home != "errors" and (module := sys.modules.get(f"{__name__}.{home}")):
            publish(__name__, map(vars(module).get, names.split()))


def __dir__() -> list[str]:
    return sorted(__all__)
