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
