"""The sources of `load` that are more than files of rows."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shardloader.columns.dtypes import bfloat16
from shardloader.errors import ConfigError
from shardloader.samplers.arguments import whole_number

Files: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Tokens:
    """Long 1-D token files, seen as rows of `length` in the field `tokens`.

    A row starts every `stride` tokens (by default `length`); what is left at the end of a file is
    not used. Raw files need `dtype`, and `header_bytes` are passed over.
    """

    source: Files
    length: int
    stride: int | None = None
    dtype: Any = None
    header_bytes: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number(self.length, "length"))
        stride = self.length if self.stride is None else self.stride
        object.__setattr__(self, "stride", whole_number(stride, "stride"))
        object.__setattr__(self, "header_bytes", whole_number(self.header_bytes, "header_bytes", 0))
        object.__setattr__(self, "dtype", checked_dtype(self.dtype))


@dataclass(frozen=True)
class Mix:
    """Rows from several sources, in the shares of their weights. An epoch has `rows` of them: by
    default as many as the weighted sources hold together. Each source is cycled as needed, and
    goes on in the next epoch from where it stopped."""

    sources: Sequence[tuple[Files | Mapping[str, Files] | Tokens, float]]
    rows: int | None = None

    def __post_init__(self) -> None:
        pairs = tuple(self.sources) if isinstance(self.sources, Sequence) else ()
        if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
            raise ConfigError(f"Mix takes a list of (source, weight), not {self.sources!r:.80}")
        for source, weight in pairs:
            if isinstance(source, Mix):
                raise ConfigError("a Mix cannot hold another; list all sources in one")
            if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
                raise ConfigError(f"the weight of {source} must be 0 or more, not {weight!r}")
        if not any(weight for _, weight in pairs):
            raise ConfigError("every weight of this Mix is 0; at least one must be above it")
        object.__setattr__(self, "sources", tuple((s, float(weight)) for s, weight in pairs))
        if self.rows is not None:
            object.__setattr__(self, "rows", whole_number(self.rows, "rows"))


Source: TypeAlias = Files | Mapping[str, Files] | Tokens | Mix


def checked_dtype(dtype: Any) -> np.dtype[Any] | None:
    if str(dtype) in ("bfloat16", "torch.bfloat16"):
        return bfloat16()
    try:
        return None if dtype is None else np.dtype(dtype)
    except TypeError:
        raise ConfigError(f"dtype must be a NumPy dtype or its name, not {dtype!r}") from None
