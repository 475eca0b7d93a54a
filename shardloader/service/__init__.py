"""The data service: batches prepared on a Ray cluster, each delivered exactly once."""

from shardloader.pickles import publish
from shardloader.service.cluster import Cluster, start, status
from shardloader.service.datasets import distribute, from_dataset_id, register_dataset
from shardloader.service.remote import ShardingPolicy
from shardloader.service.target import ServiceError

__all__ = [
    "Cluster",
    "ServiceError",
    "ShardingPolicy",
    "distribute",
    "from_dataset_id",
    "register_dataset",
    "start",
    "status",
]
publish(__name__, map(globals().get, __all__))
