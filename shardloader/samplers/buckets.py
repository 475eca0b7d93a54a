"""Which bucket each row belongs to."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.samplers.arguments import Ints

# Up to here, a table with an entry for every length stays in the CPU's cache.
_LONGEST_IN_TABLE = 1 << 20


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
