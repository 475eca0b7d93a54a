"""Buckets of lengths: the keys that give the least padding, and the bucket of each row."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import Ints, whole_number
from shardloader.ordering import histogram

# Up to here, a table with an entry for every length stays in the CPU's cache.
_LONGEST_IN_TABLE = 1 << 20
# With several fields, keys are picked from a grid of this many points. The work is its square.
_GRID_POINTS = 1024
# Passes that try to move each key. Later ones rarely find anything.
_PASSES = 3


def assign_buckets(lengths: Ints, keys: Ints) -> NDArray[np.signedinteger[Any]]:
    """For each row, the key that fits it with least padding: the first on a tie, -1 for none.

    `lengths` is [rows, fields] and `keys` is [buckets, fields]. The result has the smallest type
    that will do, since NumPy's stable sort is a radix sort up to 16 bits.
    """
    dtype = np.min_scalar_type(-len(keys) - 1)
    tightest_first = np.argsort(keys.sum(axis=1), kind="stable")
    if keys.shape[1] == 1 and len(lengths):
        widths = keys[tightest_first, 0]
        choices = np.append(tightest_first, -1).astype(dtype)
        longest = int(lengths.max())
        if longest > min(_LONGEST_IN_TABLE, 8 * len(lengths)):
            return choices[np.searchsorted(widths, lengths[:, 0])]
        table = choices[np.searchsorted(widths, np.arange(longest + 1))]
        return table.take(lengths[:, 0])

    fields = np.ascontiguousarray(lengths.T)
    buckets = np.full(len(lengths), -1, dtype)
    for bucket in tightest_first[::-1]:
        np.putmask(buckets, (fields <= keys[bucket, :, None]).all(axis=0), bucket)
    return buckets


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
