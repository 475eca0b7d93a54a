"""The schemes by which a `FixedBucketSampler` chooses its keys. The first three are GluonNLP's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.arguments import MOST_PARTS, is_finite, length_table, whole_number
from shardloader.errors import ConfigError
from shardloader.ordering import histogram
from shardloader.samplers.buckets import optimal_keys

Key = int | tuple[int, ...]


class RangeScheme(ABC):
    """A scheme that needs only the range of each field's lengths."""

    def __call__(self, max_lengths: Any, min_lengths: Any, num_buckets: int) -> list[Key]:
        """`num_buckets` keys: ints for one length a row, else tuples with one int a field."""
        count = whole_number(num_buckets, "num_buckets", most=MOST_PARTS)
        if np.ndim(max_lengths) == 0:
            return list(self._keys(int(min_lengths), int(max_lengths), count))
        ranges = zip(min_lengths, max_lengths, strict=True)
        return list(zip(*(self._keys(int(lo), int(hi), count) for lo, hi in ranges), strict=True))

    @abstractmethod
    def _keys(self, lo: int, hi: int, n: int) -> list[int]:
        """One field's keys. The order of the float operations decides ties, so it is fixed."""


@dataclass(frozen=True)
class ConstWidthBucket(RangeScheme):
    """A `bucket_scheme` for `FixedBucketSampler` in which all buckets are equally wide.

    Example:
        >>> sl.ConstWidthBucket()(max_lengths=100, min_lengths=1, num_buckets=4)
        [100, 75, 50, 25]
    """

    def _keys(self, lo: int, hi: int, n: int) -> list[int]:
        width = max((1 + hi - lo) // n, 1)
        return [max(hi - i * width, lo) for i in range(n)]


@dataclass(frozen=True)
class LinearWidthBucket(RangeScheme):
    """A `bucket_scheme` for `FixedBucketSampler` in which widths grow by a fixed amount.

    Example:
        >>> sl.LinearWidthBucket()(max_lengths=100, min_lengths=0, num_buckets=4)
        [11, 31, 61, 100]
    """

    def _keys(self, lo: int, hi: int, n: int) -> list[int]:
        growth = 2 * (hi - lo - n) / (n * (n + 1))
        keys = [round(lo + growth * (j * (j + 1) / 2) + j) for j in range(1, n + 1)]
        return [*keys[:-1], max(keys[-1], hi)]


@dataclass(frozen=True)
class ExpWidthBucket(RangeScheme):
    """A `bucket_scheme` for `FixedBucketSampler` in which widths grow by a fixed factor.

    Args:
        bucket_len_step: How many times wider each bucket is than the one before.

    Raises:
        ConfigError: `bucket_len_step` is 1, or is not a positive number.

    Example:
        >>> sl.ExpWidthBucket(2)(max_lengths=150, min_lengths=0, num_buckets=4)
        [10, 30, 70, 150]
    """

    bucket_len_step: float = 1.1

    def __post_init__(self) -> None:
        step = self.bucket_len_step
        if not is_finite(step) or step <= 0 or step == 1:
            raise ConfigError(
                f"bucket_len_step must be a positive number other than 1, not {step!r}; "
                "for equal widths use ConstWidthBucket()"
            )

    def _keys(self, lo: int, hi: int, n: int) -> list[int]:
        step = float(self.bucket_len_step)
        try:
            width = (hi - lo) * (step - 1) / (step**n - 1)
        except OverflowError:
            raise ConfigError(f"num_buckets={n} is too many for bucket_len_step={step}") from None
        keys = [round(lo + width * (step**j - 1) / (step - 1)) for j in range(1, n + 1)]
        return [*keys[:-1], max(keys[-1], hi)]


@dataclass(frozen=True)
class OptimalBuckets:
    """A `bucket_scheme` for `FixedBucketSampler` that chooses the keys with the least padding.

    The choice is exact for one length a row. For tuples of lengths it is a local search.

    Args:
        round_to: Makes every key a multiple of this.

    Raises:
        ConfigError: `round_to` is not a positive integer.

    Example:
        >>> scheme = sl.OptimalBuckets()
        >>> list(sl.FixedBucketSampler([2, 3, 30, 90], 4, num_buckets=3, bucket_scheme=scheme))
        [[3], [2], [0, 1]]
    """

    round_to: int = 1

    def __post_init__(self) -> None:
        whole_number(self.round_to, "round_to")

    def __call__(
        self, max_lengths: Any, min_lengths: Any, num_buckets: int, *, lengths: Any = None
    ) -> list[Key]:
        """At most `num_buckets` keys. Without `lengths` they are taken to be evenly spread."""
        if lengths is None:
            lengths = ConstWidthBucket()(max_lengths, min_lengths, num_buckets)
        distinct, counts = histogram(length_table(lengths)[0])
        keys = optimal_keys(distinct, counts, num_buckets, self.round_to).tolist()
        return [tuple(key) if np.ndim(max_lengths) else key[0] for key in keys]
