"""Dtypes, and changes of dtype that must not change a value."""

import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardloader.errors import ConfigError, DataError, RefusedError
from shardloader.wording import install_hint

try:  # kernel.py cannot be imported from here, since its twin needs this module
    _native: Any = importlib.import_module("shardloader.columns._kernel")
except ImportError:
    _native = None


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


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def kind_of(dtype: np.dtype[Any]) -> str:
    """`dtype.kind`, but "f" for bfloat16, which NumPy calls "V"."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) in "biufcmM"


def as_array(value: Any) -> NDArray[Any]:
    """`np.asarray`, but also for the tensors that refuse it, and never dropping a mask."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _of_tensor(value.detach() if value.requires_grad else value, torch)
    if type(value) is not np.ndarray and isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise DataError("an array has masked values; replace them with its filled()")
    return np.asarray(value)


def _of_tensor(tensor: Any, torch: Any) -> NDArray[Any]:
    try:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16)).view(bfloat16())
        return np.asarray(tensor)
    except (TypeError, RuntimeError) as error:
        raise RefusedError(
            f"NumPy cannot hold a tensor of {tensor.dtype} ({error}); convert it, as with "
            "to_dense() or float(), or batch a dataset's items with a collate_fn"
        ) from None


def nbytes_of(value: Any) -> int:
    """The bytes of an array or a tensor, and 0 for anything else."""
    try:
        nbytes = getattr(value, "nbytes", 0)
    except RuntimeError:  # a sparse tensor
        return 0
    return nbytes if type(nbytes) is int else 0


def join_alike(rows: Sequence[Any], ragged: bool) -> NDArray[Any] | None:
    """The rows stacked, or if they are `ragged`, end to end. It is None unless the C kernel is
    built, and all are contiguous NumPy arrays of numbers with one dtype and fitting shapes."""
    return _native.join(rows, ragged) if _native else None


def stack_alike(values: Sequence[Any]) -> NDArray[Any] | None:
    """Numbers of one type, or arrays or tensors of one type and shape, as the rows of a new array.
    With None they have to be looked at one by one."""
    if (joined := join_alike(values, ragged=False)) is not None:
        return joined
    if len(kinds := set(map(type, values))) != 1:
        return None
    kind, torch = kinds.pop(), sys.modules.get("torch")
    if torch and kind is torch.Tensor and len(set(map(attrgetter("dtype", "shape"), values))) == 1:
        with suppress(RuntimeError):  # sparse tensors, for one, cannot all be stacked
            return np.ascontiguousarray(as_array(torch.stack(tuple(values)).detach()))
    if kind in (bool, int, float) or issubclass(kind, np.generic):
        with suppress(OverflowError):  # Python's integers may need another type
            if (dtype := np.dtype(kind)).kind in "biufc":
                return np.array(values, dtype)
    return None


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


class LossyCastError(DataError):
    """A value does not fit a dtype, though others of its field may."""


def cast(array: NDArray[Any], dtype: DTypeLike, name: str) -> NDArray[Any]:
    """`array` as `dtype`. Floats may round to a narrower float; any other change is an error."""
    target = np.dtype(dtype)
    if array.dtype == target:
        return array
    try:
        with np.errstate(all="ignore"):
            result = _converted(array, target)
            lost = _lost(array, result)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"field {name!r} cannot be cast to {target}: {error}") from None
    if lost is not None and lost.any():
        raise LossyCastError(
            f"field {name!r} holds {array[lost].flat[0]}, which {target} cannot hold; "
            "choose a wider dtype"
        )
    return result


def as_flags(array: NDArray[Any], name: str) -> NDArray[np.bool_]:
    """A loss mask as booleans."""
    flags: NDArray[np.bool_] = array != 0
    if (others := array[flags & (array != 1)]).size:
        if name.endswith("attention_mask"):
            raise DataError(
                f"field {name!r} holds {others[0]}, but it may have only 1 for a token and 0 for "
                "padding; if it numbers packed documents, store one in each row, or to let them "
                f"attend to each other, give a transform that returns row[{name!r}] > 0 for it"
            )
        raise DataError(
            f"field {name!r} holds {others[0]}, but a loss mask has 1 for a token that counts and "
            "0 for any other; name another field as loss_mask, or pass loss_mask=False"
        )
    return flags


def cast_lossily(array: NDArray[Any], dtype: DTypeLike) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """`array` as `dtype`, and the values that have changed. For an array that `cast` refused."""
    with np.errstate(all="ignore"):
        result = _converted(array, np.dtype(dtype))
        return result, _lost(array, result)


def _converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Without NumPy's warning about imaginary parts, which no thread can turn off for itself."""
    return (array.real if array.dtype.kind == "c" != dtype.kind else array).astype(dtype)


def _lost(before: NDArray[Any], after: NDArray[Any]) -> Any:
    old, new = before.dtype, after.dtype
    kinds = kind_of(old) + kind_of(new)
    if kinds in ("MM", "mm"):  # A time overflows when its unit gets finer.
        return after.astype(old).view(np.int64) != before.view(np.int64)
    # NumPy calls int64 to float64 safe, though it rounds above 2**53.
    if np.can_cast(old, new) and not (kinds in ("if", "uf", "ic", "uc") and old.itemsize == 8):
        return None
    if kinds in ("ff", "fc", "cc"):
        return np.isfinite(before) & ~np.isfinite(after)
    lost = _converted(after, old) != before
    if set(kinds) <= set("iuf"):
        lost |= ((before < 0) != (after < 0)) | ~np.isfinite(after) | ~np.isfinite(before)
    return np.asarray(lost)


def pad_value(value: Any, dtype: DTypeLike, name: str) -> NDArray[Any]:
    """`value` as a 0-d array of `dtype`."""
    if np.ndim(value) != 0:
        raise ConfigError(f"the pad value of field {name!r} must be one value, not {value!r}")
    if isinstance(value, int) and value == 0:
        return np.zeros((), dtype)
    try:
        return cast(np.asarray(value).reshape(1), dtype, name).reshape(())
    except DataError:
        raise ConfigError(
            f"field {name!r} is {np.dtype(dtype)}, which cannot hold the pad value {value!r}; "
            "give it a wider dtype, or another pad value"
        ) from None
