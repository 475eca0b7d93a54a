"""Seeds and shuffles that are the same on every NumPy version and in every process.

NumPy promises a fixed stream only for a bit generator's raw output, so nothing else is used.
"""

import hashlib
import itertools
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError

_plan: ContextVar[Iterator[int] | None] = ContextVar("shardloader_seeds", default=None)


def derive_seed(*parts: int | str) -> int:
    """A seed in [0, 2**64) that depends on all the parts and on their order."""
    plain = [str(part) if isinstance(part, str) else operator.index(part) for part in parts]
    return int.from_bytes(hashlib.blake2b(ascii(plain).encode(), digest_size=8).digest(), "little")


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
