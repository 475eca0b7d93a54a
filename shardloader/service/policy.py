"""How a dataset is shared out among the workers."""

import enum

from shardloader.errors import ConfigError


class ShardingPolicy(enum.Enum):
    """With `OFF`, each worker sends the whole dataset. With `DYNAMIC`, workers take windows as they
    become free, and each element arrives once."""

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
