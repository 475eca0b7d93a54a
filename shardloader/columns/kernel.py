"""Chooses the C kernel, or its twin where the package was installed without a compiler."""

import importlib
from typing import Any

from shardloader.columns import twin

try:
    kernel: Any = importlib.import_module("shardloader.columns._kernel")
except ImportError:
    kernel = twin
NATIVE = kernel is not twin
