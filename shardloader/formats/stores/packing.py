"""Integers that stand for floats, by the CF conventions that netCDF and xarray follow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Packing:
    """A stored value means `value * scale + offset`, or NaN if it is one of `missing`."""

    scale: float
    offset: float
    missing: tuple[float, ...]
    #: The type in which the stored bits are meant, and that of the result.
    stored: np.dtype[Any]
    dtype: np.dtype[Any]

    @classmethod
    def of(
        cls, stored: np.dtype[Any], attributes: Mapping[str, Any], fill: Any = None
    ) -> "Packing | None":
        """None for an array that is not packed. `fill` is a further value that means missing."""
        if stored.kind not in "iu":
            return None
        scale, offset = (_numbers(attributes.get(key)) for key in ("scale_factor", "add_offset"))
        if (scale == 1).all() and (offset == 0).all():
            return None
        marks = fill, attributes.get("_FillValue"), attributes.get("missing_value")
        missing = tuple(value for own in marks for value in _numbers(own).tolist())
        if attributes.get("_Unsigned") in ("true", b"true"):
            stored = np.dtype(f"u{stored.itemsize}")
        dtype = np.result_type(np.float32, stored, *(own for own in (scale, offset) if own.size))
        return cls(_one(scale, 1), _one(offset, 0), missing, stored, dtype)

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        rows: NDArray[Any] = values.astype(self.stored, copy=False).astype(self.dtype)
        rows *= self.scale
        rows += self.offset
        rows[np.isin(values, self.missing)] = np.nan
        return rows


def _numbers(attribute: Any) -> NDArray[Any]:
    values = np.ravel(attribute)
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _one(values: NDArray[Any], default: float) -> float:
    """It is NaN if there are several, which the conventions do not allow."""
    return np.nan if values.size > 1 else float(values[0]) if values.size else default
