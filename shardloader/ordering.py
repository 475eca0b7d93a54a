"""Seeds, shuffles and sorts, which give one order on every NumPy version and in every process.

NumPy promises a fixed stream only for a bit generator's raw output, so nothing else is used.
"""

import hashlib
import itertools
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import Ints
from shardloader.errors import ConfigError

_plan: ContextVar[Iterator[int] | None] = ContextVar("shardloader_seeds", default=None)


def derive_seed(*parts: int | str) -> int:
    """A seed in [0, 2**64) that depends on all the parts and on their order."""
    plain = [str(part) if isinstance(part, str) else operator.index(part) for part in parts]
    return int.from_bytes(hashlib.blake2b(ascii(plain).encode(), digest_size=8).digest(), "little")


def kept_apart(seed: int, apart: bool | None = True) -> int:
    """A derived seed, as `call_seeded` takes it to give `random` other numbers than `np.random`.

    Both start a Mersenne Twister from the seed's 32-bit words, and bit 64 adds a word for `random`
    alone. Runs that began in releases up to 0.2.0 are not `apart`, and keep their draws."""
    return seed | 1 << 64 if apart else seed


def random_bits(seed: int, n: int) -> NDArray[np.uint64]:
    """`n` uniform 64-bit words."""
    return np.random.PCG64(seed).random_raw(n)


def permutation(seed: int, n: int) -> NDArray[np.int64]:
    """A shuffle of `range(n)`."""
    # Each index rides in the low bits of its random key. Sorting values is several times faster
    # than argsort, and as no two keys are equal, every sorting algorithm agrees.
    low = (1 << int(n).bit_length()) - 1
    keys = random_bits(seed, n)
    keys &= ~np.uint64(low)
    keys |= np.arange(n, dtype=np.uint64)
    keys.sort()
    keys &= np.uint64(low)
    return keys.view(np.int64)


@contextmanager
def planned_seeds(seed: int) -> Iterator[None]:
    """Within the block, samplers with `seed=None` take seeds that follow from `seed`, in turn."""
    token = _plan.set(derive_seed(seed, "sampler", turn) for turn in itertools.count())
    try:
        yield
    finally:
        _plan.reset(token)


def in_plan() -> bool:
    """Whether a `planned_seeds` block is open."""
    return _plan.get() is not None


def resolve_seed(seed: int | None) -> int:
    """The given seed, else the plan's next, else a new one. No global generator is touched."""
    if seed is None:
        plan = _plan.get()
        return int.from_bytes(os.urandom(8), "little") if plan is None else next(plan)
    try:
        return operator.index(seed)
    except TypeError:
        raise ConfigError(f"seed must be an integer or None, not {seed!r}") from None


def narrowed(values: Ints) -> NDArray[Any]:
    """Integers of 0 or more in their smallest type, which is faster to sort and to look up in."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def stable_order(keys: NDArray[Any]) -> Ints:
    """The indices that sort integers of 0 or more, equal ones in their old order."""
    largest = int(keys.max(initial=0))
    index_bits = len(keys).bit_length()
    if largest < 1 << 16:
        return np.argsort(keys.astype(np.uint16), kind="stable")  # a radix sort
    if largest.bit_length() + index_bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys.astype(np.int64) << index_bits | np.arange(len(keys))
    packed.sort()
    return packed & ((1 << index_bits) - 1)


def distinct(*arrays: Any) -> Ints:
    """The integers that are in any of them, rising. `np.unique` hashes, and takes far longer."""
    values: Ints = np.sort(np.concatenate(arrays))
    return values[np.diff(values, prepend=values[:1] - 1) > 0]


def dense_ranks(table: NDArray[Any]) -> Ints:
    """Number the distinct rows of [rows, fields] from 0, in order of field after field."""
    ranks = np.zeros(len(table), np.int64)
    for place, field in enumerate(table.T):
        values, within, _ = unique(field)
        ranks = unique(ranks * len(values) + within)[1] if place else within
    return ranks


def unique(values: NDArray[Any]) -> tuple[NDArray[Any], Ints, Ints]:
    """As `np.unique` with the inverse and the counts, but small integers need no sort."""
    small = values.dtype.kind == "i" and len(values) and values.min() >= 0
    if not (small and values.max() <= 4 * len(values)):
        return np.unique(values, return_inverse=True, return_counts=True)
    counts = np.bincount(values)
    ranks = np.cumsum(counts > 0, dtype=np.int64) - 1
    return np.flatnonzero(counts), ranks.take(values), counts[counts > 0]


def histogram(table: Ints, counts: Ints | None = None) -> tuple[Ints, Ints]:
    """The distinct rows of [rows, fields], sorted, and the number (or summed counts) of each."""
    values = table[:, 0] if table.shape[1] == 1 and counts is None and len(table) else None
    if values is not None and values.min() >= 0 and values.max() <= 16 * len(values):
        totals = np.bincount(values)  # a scan of one field's lengths spends its time here
        present = np.flatnonzero(totals)
        return present[:, None], totals[present]
    ranks = dense_ranks(table)
    totals = np.bincount(ranks, counts).astype(np.int64)
    lines = np.empty((len(totals), table.shape[1]), np.int64)
    lines[ranks] = table
    return lines, totals


def reorder_batches(rows: Ints, bounds: Ints, order: Ints) -> tuple[Ints, Ints]:
    """The same batches in another order. Batch b is `rows[bounds[b]:bounds[b + 1]]`."""
    sizes = np.diff(bounds)[order]
    moved = np.concatenate([[0], np.cumsum(sizes)])
    return rows[np.repeat(bounds[order] - moved[:-1], sizes) + np.arange(moved[-1])], moved
