"""Chooses the C kernel, or its twin where the package was installed without a compiler."""

import importlib
import warnings
from typing import Any

from shardloader.columns import twin

try:
    kernel: Any = importlib.import_module("shardloader.columns._kernel")
except ImportError:
    kernel = twin
NATIVE = kernel is not twin


def warn_if_slow() -> None:
    """Called where a loader is made, so that workers do not each repeat it."""
    if not NATIVE:
        warnings.warn(
            "shardloader's C kernel is not built, so batches are made by slower NumPy code; "
            "install a C compiler and reinstall shardloader",
            RuntimeWarning,
            stacklevel=4,
        )


class Pool:
    """The kernel's memory for batches. It keeps up to `idle_bytes` of dropped arrays for reuse.
    With `lock` its pages stay in RAM."""

    def __init__(self, idle_bytes: int = 0, lock: bool = False) -> None:
        self.handle = kernel.pool(idle_bytes, lock) if NATIVE else None

    @property
    def used_bytes(self) -> int:
        return int(kernel.pool_state(self.handle)[0]) if NATIVE else 0

    @property
    def lock_refused(self) -> bool:
        return not NATIVE or bool(kernel.pool_state(self.handle)[1])

    def close(self) -> None:
        """Keep no idle memory from now on. Arrays in use stay as they are."""
        if NATIVE:
            kernel.pool_close(self.handle)


#: Allocates each array anew, and frees it when it dies.
UNPOOLED = Pool()
