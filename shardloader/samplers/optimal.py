"""Bucket keys chosen from the lengths themselves, for the least padding."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.samplers.arguments import Ints, length_table, whole_number
from shardloader.samplers.buckets import assign_buckets
from shardloader.samplers.ordering import histogram
from shardloader.samplers.schemes import ConstWidthBucket, Key

# With several fields, keys are picked from a grid of this many points. The work is its square.
_GRID_POINTS = 1024
# Passes that try to move each key. Later ones rarely find anything.
_PASSES = 3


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


def optimal_keys(lengths: Ints, counts: Ints, num_buckets: int, round_to: int = 1) -> Ints:
    """At most `num_buckets` sorted keys, [keys, fields], such that every row fits one.

    `counts[i]` rows have the lengths `lengths[i]`.
    """
    num_buckets = whole_number(num_buckets, "num_buckets")
    seen = counts > 0
    widths, counts = histogram(-(-lengths[seen] // round_to) * round_to, counts[seen])
    if len(widths) <= num_buckets:
        return widths
    if widths.shape[1] == 1:
        return _exact_keys(widths[:, 0], counts, num_buckets)[:, None]
    return _searched_keys(widths, counts, num_buckets)


def _exact_keys(widths: Ints, counts: Ints, num_buckets: int) -> Ints:
    """Dynamic programming over rising widths, one more bucket a round."""
    width = np.concatenate([[0], widths])
    rows = np.concatenate([[0], np.cumsum(counts)])
    cost = width * rows  # cost[j]: padded size of the rows of the first j widths
    splits = []
    for _ in range(min(num_buckets, len(widths)) - 1):
        split = _best_splits(cost, width, rows)
        cost = cost[split] + width * (rows - rows[split])
        splits.append(split)
    ends = [len(widths)]
    for split in reversed(splits):
        ends.append(int(split[ends[-1]]))
    return width[sorted(set(ends) - {0})]


def _best_splits(cost: Ints, width: Ints, rows: Ints) -> Ints:
    """For each j, the first i < j with the least `cost[i] - width[j] * rows[i]`.

    That i never falls as j rises, so the answers for a j's neighbours bound its search. Halving
    the distance between the solved j takes log2(k) array passes of O(k), in place of k squared.
    """
    k = len(width) - 1
    split = np.zeros(k + 2, np.int64)
    split[k + 1] = k
    for level in reversed(range(k.bit_length())):
        step = 1 << level
        ends = np.arange(step, k + 1, 2 * step)
        first = split[ends - step]
        tries = np.minimum(split[np.minimum(ends + step, k + 1)], ends - 1) - first + 1
        starts = np.cumsum(tries) - tries
        tried = np.repeat(first - starts, tries)
        tried += np.arange(len(tried))
        costs = cost[tried] - np.repeat(width[ends], tries) * rows[tried]
        best = np.flatnonzero(costs == np.repeat(np.minimum.reduceat(costs, starts), tries))
        split[ends] = tried[best[np.searchsorted(best, starts)]]
    return split[:-1]


def _searched_keys(widths: Ints, counts: Ints, num_buckets: int) -> Ints:
    """Add the grid point that saves most, key after key; then try to move each of them."""
    points, cells, weights = _grid(widths, counts)
    size = points.sum(axis=1)
    fits = (cells <= points[:, None]).all(axis=2)
    padded = np.where(fits, size[:, None], size[-1])  # [point, cell]

    def best_beside(others: list[int]) -> int:
        return int((np.minimum(padded, padded[others].min(axis=0)) @ weights).argmin())

    chosen = [len(points) - 1]  # the far corner stays, so that every row fits
    while len(chosen) < num_buckets and (point := best_beside(chosen)) not in chosen:
        chosen.append(point)
    for _ in range(_PASSES):
        for i in range(1, len(chosen)):
            chosen[i] = best_beside(chosen[:i] + chosen[i + 1 :])

    # Shrink each key to the rows that it got.
    buckets = assign_buckets(widths, points[chosen])
    keys = np.array([widths[buckets == bucket].max(axis=0) for bucket in np.unique(buckets)])
    return histogram(keys)[0]


def _grid(widths: Ints, counts: Ints) -> tuple[Ints, Ints, Ints]:
    """Candidate keys from each field's own best keys, and the histogram rounded up to them."""
    fields = widths.shape[1]
    per_field = int(_GRID_POINTS ** (1 / fields) + 1e-9)
    axes = [optimal_keys(field[:, None], counts, per_field)[:, 0] for field in widths.T]
    rounded = [axis[np.searchsorted(axis, f)] for axis, f in zip(axes, widths.T, strict=True)]
    points = np.array(list(itertools.product(*axes)), np.int64)
    return points, *histogram(np.stack(rounded, axis=1), counts)
