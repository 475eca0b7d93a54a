"""`gluonnlp.data.sampler`."""

from shardloader.samplers import (
    BoundedBudgetSampler,
    ConstWidthBucket,
    ExpWidthBucket,
    FixedBucketSampler,
    LinearWidthBucket,
    ShardedIterator,
    SortedBucketSampler,
    SortedSampler,
    SplitSampler,
)

__all__ = [
    "BoundedBudgetSampler",
    "ConstWidthBucket",
    "ExpWidthBucket",
    "FixedBucketSampler",
    "LinearWidthBucket",
    "ShardedIterator",
    "SortedBucketSampler",
    "SortedSampler",
    "SplitSampler",
]
