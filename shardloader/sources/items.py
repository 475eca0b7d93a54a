"""Any dataset with a length and row numbers, as a source."""

from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardloader.errors import ConfigError
from shardloader.sources.in_memory import MemoryShard, instance_of
from shardloader.sources.shard import Shard, ShardSource

#: A known column that every dataset has, so that its shard has rows.
PLACEHOLDER = "_item"
_STREAMS = "torch.utils.data.IterableDataset", "datasets.IterableDataset"


class Items(ShardSource):
    """The rows `dataset[i]` of any dataset, fetched in the batch workers.

    `sl.load` also takes a bare dataset. Tensors, arrays, numbers, strings, dicts and tuples are
    batched as in torch, and arrays of unlike length are padded.

    Args:
        dataset: Anything with `__len__` and `__getitem__` that pickles. Its `__getitems__` is used
            if it has one.
        **columns: A value for each row that is known without fetching it, for `by`, `where`,
            `weight`, `group` and `stratify`. `<field>_length` gives the lengths of an item's field.

    Raises:
        ConfigError: The dataset can only be iterated, or a column has another length.

    Example:
        >>> dataset = [{"ids": [4, 9, 2], "label": 0}, {"ids": [7], "label": 1}]
        >>> items = sl.Items(dataset, ids_length=[len(row["ids"]) for row in dataset])
        >>> loader = sl.load(items, sl.Buckets(64), shuffle=True)
    """

    def __init__(self, dataset: Any, /, **columns: Any) -> None:
        if not is_dataset(dataset):
            raise no_length(dataset)
        for name, values in columns.items():
            if not isinstance(values, Sized) or len(values) != len(dataset):
                raise ConfigError(
                    f"the column {name!r} needs a value for each of the dataset's "
                    f"{len(dataset):,} rows, not {values!r:.60}"
                )
        self.dataset, self.columns = dataset, columns

    def __repr__(self) -> str:
        return f"Items({', '.join([type(self.dataset).__name__, *self.columns])})"

    def _shards(self) -> list[Shard]:
        rows = np.broadcast_to(np.uint8(0), len(self.dataset))
        known = MemoryShard.of({**self.columns, PLACEHOLDER: rows}, type(self.dataset).__name__)
        assert known.info
        # Known columns may come and go without changing the rows, so checkpoints leave them out.
        plain = MemoryShard.of({PLACEHOLDER: rows}).info
        info = plain and replace(plain, schema=known.info.schema, listing_only=True)
        return [ItemShard(known.path, "items", info, known.memory, None, self.dataset)]


@dataclass(frozen=True)
class ItemShard(MemoryShard):
    """Its stored fields are the known columns."""

    dataset: Any = None


def is_dataset(source: Any) -> bool:
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_stream(source)


def is_stream(source: Any) -> bool:
    return any(instance_of(source, name) for name in _STREAMS)


def no_length(source: Any) -> ConfigError:
    return ConfigError(
        f"this {type(source).__name__} has no rows by number, which sl.load plans from; give it "
        "__len__ and __getitem__, or read it as a stream with sl.pipes, as in "
        "sl.pipes.iterable(data).batch(64)"
    )
