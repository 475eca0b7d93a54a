"""Index arithmetic in NumPy: no I/O, no processes."""

from shardloader.pickles import publish
from shardloader.samplers.base import BatchSampler, Sampler
from shardloader.samplers.bounded_budget import BoundedBudgetSampler
from shardloader.samplers.fixed_bucket import FixedBucketSampler
from shardloader.samplers.ranges import (
    DistributedRandomSampler,
    DistributedSequentialSampler,
    RandomSampler,
    SequentialSampler,
)
from shardloader.samplers.schemes import (
    ConstWidthBucket,
    ExpWidthBucket,
    LinearWidthBucket,
    OptimalBuckets,
)
from shardloader.samplers.sorted import SortedBucketSampler, SortedSampler
from shardloader.samplers.split import ShardedIterator, SplitSampler

__all__ = [
    "BatchSampler",
    "BoundedBudgetSampler",
    "ConstWidthBucket",
    "DistributedRandomSampler",
    "DistributedSequentialSampler",
    "ExpWidthBucket",
    "FixedBucketSampler",
    "LinearWidthBucket",
    "OptimalBuckets",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardedIterator",
    "SortedBucketSampler",
    "SortedSampler",
    "SplitSampler",
]
publish(__name__, map(globals().get, __all__))
