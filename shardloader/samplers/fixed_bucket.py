"""Batches of rows of like length, from buckets with fixed keys."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardloader.arguments import MOST_PARTS, Ints, is_finite, length_table, whole_number
from shardloader.errors import ConfigError
from shardloader.ordering import derive_seed, permutation, reorder_batches, stable_order
from shardloader.samplers.base import BatchSampler
from shardloader.samplers.buckets import assign_buckets
from shardloader.samplers.schemes import ConstWidthBucket, Key, OptimalBuckets

Scheme = Callable[[Any, Any, int], Sequence[Key]]
_EQUAL_WIDTHS = ConstWidthBucket()


class FixedBucketSampler(BatchSampler[list[int]]):
    """Batches of indices, each from one bucket of rows of similar length.

    A bucket's key is the greatest length that it takes, and each row goes to the bucket that pads
    it least. Print the sampler to see the keys, the rows and the batch size of each bucket.

    Args:
        lengths: Each row's length, or a tuple of lengths, such as of source and target.
        batch_size: The rows in a batch. The last batch of a bucket may be short.
        num_buckets: How many keys to ask `bucket_scheme` for.
        bucket_keys: The keys, in place of `num_buckets` and `bucket_scheme`.
        ratio: Gives buckets of shorter rows larger batches, of
            `batch_size * ratio * largest key / key` rows, but at least `batch_size`.
        shuffle: Whether rows and batches come in a new order each epoch.
        use_average_length: Whether `batch_size` counts tokens. It is then divided by the mean
            plus the standard deviation of a bucket's lengths, and `ratio` is not used.
        bucket_scheme: What chooses the keys: `ConstWidthBucket()`, `LinearWidthBucket()`,
            `ExpWidthBucket()` or `OptimalBuckets()`.
        seed: Decides the order. With None, a loader supplies one, or else it is random.

    Raises:
        ConfigError: A length is not a whole number, a row fits no key, or a number is out of range.

    Example:
        >>> list(sl.FixedBucketSampler([2, 9, 3, 8], batch_size=2, bucket_keys=[4, 10]))
        [[1, 3], [0, 2]]
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        num_buckets: int | None = 10,
        bucket_keys: Sequence[Key] | None = None,
        ratio: float = 0,
        shuffle: bool = False,
        use_average_length: bool = False,
        bucket_scheme: Scheme = _EQUAL_WIDTHS,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        batch_size = whole_number(batch_size, "batch_size")
        if not is_finite(ratio) or ratio < 0:
            raise ConfigError(f"ratio must be a number of 0 or more, not {ratio!r}")
        self.shuffle = bool(shuffle)
        table, self._tuples = length_table(lengths)
        if bucket_keys is None:
            count = whole_number(num_buckets, "num_buckets", most=MOST_PARTS)
            bucket_keys = self._keys_from(bucket_scheme, table, count)
        keys, buckets = _sort_into_buckets(table, bucket_keys)

        # Rows are kept bucket after bucket, the last key's first.
        counts = np.bincount(buckets, minlength=len(keys))
        self._keys, self._counts = keys[counts > 0], counts[counts > 0]
        self._place_of_row = len(keys) - 1 - buckets
        self._rows = stable_order(self._place_of_row)
        ends = np.cumsum(self._counts[::-1])[::-1]
        spans = list(zip((ends - self._counts).tolist(), ends.tolist(), strict=True))

        if use_average_length:
            members = (table[self._rows[start:end]] for start, end in spans)
            self._sizes = [max(int(batch_size / max(m.mean() + m.std(), 1)), 1) for m in members]
        else:
            totals = [max(total, 1) for total in self._keys.sum(axis=1).tolist()]
            largest = max(totals, default=1)
            self._sizes = [max(int(largest / t * ratio * batch_size), batch_size) for t in totals]
        starts = [np.arange(*span, size) for span, size in zip(spans, self._sizes, strict=True)]
        self._bounds = np.concatenate([*reversed(starts), [len(table)]]).astype(np.int64)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _keys_from(self, scheme: Scheme, table: Ints, count: int) -> Sequence[Key]:
        if isinstance(scheme, type) or not callable(scheme):
            raise ConfigError(f"bucket_scheme must be like ConstWidthBucket(), not {scheme!r}")
        if not len(table):
            return []
        lengths = table if self._tuples else table[:, 0]
        longest, shortest = lengths.max(axis=0), lengths.min(axis=0)
        if isinstance(scheme, OptimalBuckets):
            return scheme(longest, shortest, count, lengths=lengths)
        return scheme(longest, shortest, count)

    def _batches(self, seed: int) -> tuple[Ints, Ints]:
        if not self.shuffle:
            return self._rows.copy(), self._bounds.copy()
        rows = permutation(derive_seed(seed, "rows"), len(self._rows))
        rows = rows[stable_order(self._place_of_row[rows])]
        order = permutation(derive_seed(seed, "batches"), len(self))
        return reorder_batches(rows, self._bounds, order)

    def _settings(self) -> dict[str, Any]:
        return {
            "rows": len(self._rows),
            "buckets": self._place_of_row,
            "batch sizes": self._bounds,
            "shuffle": self.shuffle,
        }

    def __repr__(self) -> str:
        keys = [tuple(key) if self._tuples else key[0] for key in self._keys.tolist()]
        return (
            f"{type(self).__name__}(\n"
            f"  sample_num={len(self._rows)}, batch_num={len(self)}\n"
            f"  key={keys}\n"
            f"  cnt={self._counts.tolist()}\n"
            f"  batch_size={self._sizes}\n)"
        )


def _sort_into_buckets(table: Ints, bucket_keys: Sequence[Key]) -> tuple[Ints, Any]:
    """The keys, distinct and sorted, and each row's place among them."""
    if not len(table):
        return table, np.empty(0, np.int8)
    keys, _ = length_table(bucket_keys, "bucket_keys")
    if not len(keys):
        raise ConfigError("bucket_keys is empty; give at least one key, or leave it out")
    if keys.shape[1] != table.shape[1]:
        raise ConfigError(
            f"bucket_keys have {keys.shape[1]} lengths each, but rows have {table.shape[1]}"
        )
    keys = np.unique(keys, axis=0)
    buckets = assign_buckets(table, keys)
    if buckets.min() < 0:
        row = int(buckets.argmin())
        raise ConfigError(
            f"row {row} has length {table[row].squeeze().tolist()}, which fits no bucket (the "
            f"last key is {keys[-1].squeeze().tolist()}); add a larger key, or shorten the row"
        )
    return keys, buckets
