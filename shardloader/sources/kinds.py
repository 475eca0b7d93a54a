"""The types of what sources are given."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from shardloader.columns.dtypes import bfloat16
from shardloader.errors import ConfigError

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
#: Paths, data in memory, anything with a length and items, or one of our source classes.
SourceLike: TypeAlias = Any


def checked_dtype(dtype: Any) -> np.dtype[Any] | None:
    if str(dtype) in ("bfloat16", "torch.bfloat16"):
        return bfloat16()
    try:
        return None if dtype is None else np.dtype(dtype)
    except TypeError:
        raise ConfigError(f"dtype must be a NumPy dtype or its name, not {dtype!r}") from None
