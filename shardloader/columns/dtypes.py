"""What NumPy's dtypes lack: bfloat16, and a promotion of integers that does not round them."""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError, DataError
from shardloader.wording import install_hint


def bfloat16() -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ModuleNotFoundError:
        raise ConfigError(
            f"NumPy needs the package ml_dtypes to hold bfloat16; {install_hint('bfloat16')}"
        ) from None
    return dtype


def dtype_of(descr: Any) -> np.dtype[Any]:
    """The dtype that a header names. NumPy saves bfloat16 as "<V2", and plain bytes as "|V2"."""
    if descr == "<V2" and importlib.util.find_spec("ml_dtypes"):
        return bfloat16()
    return np.lib.format.descr_to_dtype(descr)


def kind_of(dtype: np.dtype[Any]) -> str:
    """`dtype.kind`, but "f" for bfloat16, which NumPy calls "V"."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) in "biufcmM"


def as_array(value: Any) -> NDArray[Any]:
    """`np.asarray`, but for torch's bfloat16 tensors too, which refuse it."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return np.asarray(value.view(torch.int16)).view(bfloat16())
    return np.asarray(value)


def unrounded(joined: NDArray[Any], parts: Sequence[Any], name: str) -> NDArray[Any]:
    """`joined`, which NumPy made of the values of `parts`, with their integers as they were.

    NumPy makes floats of integers that are beside a float, and of int64 beside uint64. Python's
    integers are uint64 from 2**63 on."""
    if joined.dtype.char not in "dD" or not joined.size:
        return joined
    kinds = {part.dtype.kind if isinstance(part, np.ndarray) else "?" for part in parts}
    if kinds != {"i", "u"}:
        sizes = np.abs(joined) if kinds - {"f", "c"} else np.zeros(0)
        if not ((sizes >= 2**53) & (sizes < np.inf)).any():
            return joined
    values = list(_numbers_in(parts))
    integers = [value for value in values if isinstance(value, int)]
    if len(integers) == len(values) and (min(integers) >= 0 or max(integers) < 2**63):
        return np.array(values, np.uint64 if min(integers) >= 0 else np.int64).reshape(joined.shape)
    if rounded := [value for value in integers if float(value) != value]:
        others = "floats" if len(integers) < len(values) else "negative numbers"
        raise DataError(
            f"field {name!r} holds {rounded[0]} beside {others}, and no dtype holds both; give all "
            "its values one type"
        )
    return joined


def _numbers_in(values: Any) -> Iterator[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, list | tuple):
        for value in values:
            yield from _numbers_in(value)
    else:
        yield values
