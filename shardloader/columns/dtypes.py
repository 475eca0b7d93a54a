"""bfloat16, which NumPy has only through the package ml_dtypes."""

import importlib.util
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import ConfigError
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
