"""Memory for the arrays of a batch that Python makes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.allocator import LARGE_BYTES, UNPOOLED, Pool
from shardloader.execution.task import current_task


def batch_memory(nbytes: int, pool: Pool = UNPOOLED) -> NDArray[np.uint8]:
    """A worker process sends it to the trainer without a copy, and reuses it after its task, so no
    function of the user's may see it. Elsewhere the pool saves the faults of fresh pages."""
    if nbytes < LARGE_BYTES:
        return np.empty(nbytes, np.uint8)
    in_arena = current_task().empty
    return in_arena(nbytes) if in_arena else pool.empty((nbytes,), np.dtype(np.uint8), nbytes)


def batch_array(shape: tuple[int, ...], dtype: np.dtype[Any], pool: Pool | None) -> NDArray[Any]:
    """Without a `pool`, it is the caller's to keep."""
    if pool is None:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, batch_memory(math.prod(shape) * dtype.itemsize, pool))
