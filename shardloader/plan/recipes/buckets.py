"""Batches of rows of similar length."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import copy_with, whole_number
from shardloader.columns.column import Ints
from shardloader.errors import ConfigError
from shardloader.plan.recipes.base import (
    Batches,
    By,
    Last,
    Recipe,
    Shuffle,
    TooLong,
    count_groups,
    cut_groups,
)
from shardloader.samplers.buckets import assign_buckets, optimal_keys


@dataclass(frozen=True, repr=False)
class Buckets(Recipe):
    """Batches of a fixed number of rows of similar length, which need little padding.

    Rows are grouped into buckets by length, and each batch comes from one bucket. The buckets are
    chosen to give the whole source the least padding.

    Args:
        size: The rows in a batch.
        num_buckets: The most buckets to make.
        by: The field, or tuple of fields, whose lengths count; by default the only ragged one. It
            may also be a numeric field or a column function, as for `Select`.
        widths: The buckets' greatest lengths, in place of `num_buckets`. Batches are padded to
            exactly these. For several fields in `by`, a width may be a tuple.
        round_to: Padded lengths are multiples of this.
        last: What happens to the short batch that each bucket may leave in each window: `"keep"`,
            `"drop"`, or `"pad"` with empty rows.
        too_long: What happens to a row over the largest width: `"error"`, `"truncate"` or `"drop"`.

    Raises:
        ConfigError: A number is not a positive integer, a width is no multiple of `round_to`, or
            `by` is a function while `widths` or `"truncate"` is given.

    Example:
        >>> loader = sl.load("shards", sl.Buckets(32, widths=[4, 16], last="pad"), shuffle=True)
        >>> sorted({batch["ids"].shape for batch in loader})
        [(32, 4), (32, 16)]
    """

    size: int
    num_buckets: int = 10
    _: KW_ONLY
    by: By = None
    widths: Sequence[int | Sequence[int]] | None = None
    round_to: int = 1
    last: Last = "keep"
    too_long: TooLong = "error"
    _keys: Any = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._check_settings("size", "num_buckets", "round_to")
        if self.widths is not None:
            object.__setattr__(self, "widths", self._checked_widths(self.widths))

    def _checked_widths(self, widths: Any) -> tuple[Any, ...]:
        fields = len(self.by) if isinstance(self.by, tuple) else 1
        if not hasattr(widths, "__len__") or len(widths) == 0:
            raise ConfigError(f"widths must be a list of one width or more, not {widths!r}")
        keys = set()
        for width in widths:
            key = tuple(width) if np.ndim(width) else (width,) * fields
            keys.add(key := tuple(whole_number(part, "a width") for part in key))
            if len(key) != fields:
                raise ConfigError(f"the width {width!r} needs one int for each field in by")
            if any(part % self.round_to for part in key):
                raise ConfigError(f"the width {width!r} is no multiple of round_to={self.round_to}")
        return tuple(key if fields > 1 else key[0] for key in sorted(keys))

    def _needs_items(self) -> str | None:
        return super()._needs_items() if self.widths is None else "widths"

    def _fitted(self, lengths: Ints, counts: Ints) -> Self:
        if self.widths is not None:
            return copy_with(self, _keys=self._given_keys())
        return copy_with(self, _keys=optimal_keys(lengths, counts, self.num_buckets, self.round_to))

    def _given_keys(self) -> Ints:
        keys = np.array(self.widths, np.int64)
        return keys.reshape(len(keys), -1)

    def _limit(self, fields: int) -> Ints | None:
        if self.widths is None:
            return None
        keys = self._given_keys()
        return np.asarray(keys[keys.sum(axis=1).argmax()])

    def _exceeds(self, lengths: Ints) -> NDArray[np.bool_] | None:
        if self.widths is None or lengths.shape[1] == 1:
            return super()._exceeds(lengths)
        return assign_buckets(lengths, self._given_keys()) < 0

    def _room_of_long(self, lengths: Ints) -> Ints:
        keys = self._given_keys()
        return np.asarray(keys[assign_buckets(self._fitting(lengths)[0], keys)])

    def _groups(self, lengths: Ints) -> NDArray[Any]:
        """The last key's bucket comes first, as in FixedBucketSampler."""
        buckets = assign_buckets(lengths, self._keys)
        # A row fits no key only if its shard changed after it was measured.
        return np.asarray(len(self._keys) - 1 - np.maximum(buckets, 0))

    def _count_batches(self, lengths: Ints, counts: Ints) -> tuple[int, int]:
        sizes = np.bincount(self._groups(lengths), counts).astype(np.int64)
        return count_groups(sizes, self.size, self.last)

    def _arrange(self, lengths: Ints, shuffle: Shuffle) -> Batches:
        rows, counts = shuffle.grouped(self._groups(lengths), len(self._keys))
        starts, sizes, group = cut_groups(counts, self.size, self.last)
        widths = None if self.widths is None else self._keys[::-1][group]
        batches = Batches(rows, starts, sizes, widths)
        return batches.pick(shuffle.of("batches", len(batches)))

    def _room(self, batches: Batches, field: int) -> Ints | None:
        return None if batches.widths is None else batches.widths[:, field]
