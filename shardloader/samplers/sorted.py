"""Samplers that sort rows by a key."""

from itertools import pairwise
from typing import Any

import numpy as np

from shardloader.arguments import Ints, is_finite, one_per_row, whole_number
from shardloader.errors import ConfigError
from shardloader.ordering import (
    dense_ranks,
    derive_seed,
    permutation,
    reorder_batches,
    stable_order,
)
from shardloader.samplers.base import BatchSampler, IndexSampler


class SortedSampler(IndexSampler):
    """Indices in the order of their keys. Rows with equal keys stay in order.

    Args:
        sort_keys: A key for each row, such as its length.
        reverse: Whether the largest key comes first.

    Raises:
        ConfigError: The keys cannot be compared with each other.

    Example:
        >>> list(sl.SortedSampler([5, 9, 7]))
        [1, 2, 0]
    """

    def __init__(self, sort_keys: Any, reverse: bool = True) -> None:
        super().__init__(0)
        self._order = stable_order(_ranks(sort_keys, reverse))

    def __len__(self) -> int:
        return len(self._order)

    def _indices(self, seed: int) -> Ints:
        return self._order

    def _settings(self) -> dict[str, Any]:
        return {"rows": len(self), "order": self._order}


class SortedBucketSampler(BatchSampler[list[int]]):
    """Batches of indices with similar keys, made by sorting `mult * batch_size` rows at a time.

    Args:
        sort_keys: A key for each row, such as its length.
        batch_size: The rows in a batch.
        mult: How many batches are sorted together. More gives less padding and less randomness.
        reverse: Whether the largest key comes first.
        shuffle: Whether to shuffle the rows before sorting, and each sorted group's batches after.
        seed: Decides the order. With None, a loader supplies one, or else it is random.

    Raises:
        ConfigError: The keys cannot be compared, or `batch_size` or `mult` is below 1.

    Example:
        >>> list(sl.SortedBucketSampler([2, 9, 3, 8], batch_size=2))
        [[1, 3], [2, 0]]
    """

    def __init__(
        self,
        sort_keys: Any,
        batch_size: int,
        mult: float = 100,
        reverse: bool = True,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self.batch_size = whole_number(batch_size, "batch_size")
        if not is_finite(mult) or mult < 1:
            raise ConfigError(f"mult must be a number of 1 or more, not {mult!r}")
        self.shuffle = bool(shuffle)
        self._ranks = _ranks(sort_keys, reverse)
        rows = len(self._ranks)
        self._stretch = min(int(mult * self.batch_size), max(rows, 1))
        within = np.arange(0, self._stretch, self.batch_size)
        starts = (np.arange(0, rows, self._stretch)[:, None] + within).ravel()
        self._bounds = np.append(starts[starts < rows], rows).astype(np.int64)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _batches(self, seed: int) -> tuple[Ints, Ints]:
        places = np.arange(len(self._ranks), dtype=np.int64)
        rows = permutation(derive_seed(seed, "rows"), len(places)) if self.shuffle else places
        keys = places // self._stretch * (self._ranks.max(initial=0) + 1) + self._ranks[rows]
        rows = rows[stable_order(keys)]
        if not self.shuffle:
            return rows, self._bounds.copy()
        order = permutation(derive_seed(seed, "batches"), len(self))
        order = order[stable_order(self._bounds[order] // self._stretch)]
        return reorder_batches(rows, self._bounds, order)

    def _settings(self) -> dict[str, Any]:
        return {
            "rows": len(self._ranks),
            "sort_keys": self._ranks,
            "batch_size": self.batch_size,
            "stretch": self._stretch,
            "shuffle": self.shuffle,
        }


def _ranks(sort_keys: Any, reverse: bool) -> Ints:
    """Small integers that sort as the keys do, equal for equal keys."""
    keys = one_per_row(sort_keys, "sort_keys")
    table = _as_numbers(keys)
    if table is not None:
        ranks = dense_ranks(table if table.ndim == 2 else table[:, None])
    else:
        try:
            order = sorted(range(len(keys)), key=keys.__getitem__)
            rises = [bool(keys[a] < keys[b]) for a, b in pairwise(order)]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"sort_keys cannot be compared with each other: {error}") from None
        ranks = np.empty(len(keys), np.int64)
        ranks[order] = np.cumsum([0, *rises])
    return ranks.max(initial=0) - ranks if reverse else ranks


def _as_numbers(keys: Any) -> Any:
    """Numbers or even tuples of them as an array. None for what only Python can sort."""
    if isinstance(keys, list) and keys:
        nested = isinstance(keys[0], tuple | list | np.ndarray)
        try:
            if isinstance(keys[0], str | bytes) or (nested and len(set(map(len, keys))) > 1):
                return None
            keys = np.array(keys)
        except (TypeError, ValueError):
            return None
    table = np.asarray(keys)
    return table if table.dtype.kind in "biuf" and table.ndim <= 2 else None
