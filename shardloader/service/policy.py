"""How a dataset is shared out among the workers."""

import enum

from shardloader.errors import ConfigError


class ShardingPolicy(enum.Enum):
    """How a service divides a dataset among its workers. A member's string works in its place.

    Attributes:
        OFF: `"parallel_epochs"`. Each worker sends the whole dataset.
        DYNAMIC: `"distributed_epoch"`. Workers take parts as they become free, and each element
            arrives once.

    Example:
        >>> service.ShardingPolicy("distributed_epoch").name
        'DYNAMIC'
    """

    OFF = "parallel_epochs"
    DYNAMIC = "distributed_epoch"


def checked_policy(mode: object) -> ShardingPolicy:
    try:
        return ShardingPolicy(mode)
    except ValueError:
        raise ConfigError(
            'processing_mode must be a ShardingPolicy, "parallel_epochs" or "distributed_epoch", '
            f"not {mode!r:.80}"
        ) from None
