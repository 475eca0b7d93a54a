"""Stored numbers that stand for others, by the CF conventions that netCDF and xarray follow."""

import base64
from collections.abc import Mapping
from contextlib import suppress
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
        """None for an array whose values mean themselves. `fill` is the store's own fill value,
        where that means missing too."""
        if stored.kind not in "iuf" or not attributes:
            return None
        scale, offset = (_numbers(attributes.get(key)) for key in ("scale_factor", "add_offset"))
        scaled = (scale != 1).any() or (offset != 0).any()
        # Zarr's default fill value is 0, which alone does not make every zero a missing value.
        marks = [fill] if scaled or fill else []
        marks += _decoded(attributes.get("_FillValue")), attributes.get("missing_value")
        missing = [value for own in marks for value in _numbers(own).tolist() if value == value]
        meant = stored
        if stored.kind == "f":
            with np.errstate(over="ignore"):  # The mark of float32 values may be a float64.
                missing = np.array(missing, stored).tolist()
        elif attributes.get("_Unsigned") in ("true", b"true"):
            meant = np.dtype(f"u{stored.itemsize}")
        if not (scaled or missing):
            return None if meant.kind == stored.kind else cls(1, 0, (), meant, meant)
        dtype = np.result_type(np.float32, meant, *(own for own in (scale, offset) if own.size))
        return cls(_one(scale, 1), _one(offset, 0), tuple(missing), meant, dtype)

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        rows: NDArray[Any] = values.astype(self.stored, copy=False).astype(self.dtype)
        if self.missing:
            rows[np.isin(values, self.missing)] = np.nan
        if (self.scale, self.offset) != (1, 0):
            rows *= self.scale
            rows += self.offset
        return rows

    def changes(self, values: NDArray[Any]) -> bool:
        """Whether these stored values may mean other numbers than they are."""
        if (self.scale, self.offset) != (1, 0) or np.isin(values, self.missing).any():
            return True
        return values.dtype.kind != self.stored.kind and bool((values < 0).any())

    def rounds(self, rows: NDArray[Any]) -> bool:
        """Whether these results are integers that became floats only to have NaN, and are too
        large for that."""
        plain = (self.scale, self.offset) == (1, 0) and self.stored.kind != self.dtype.kind
        return plain and self.stored.itemsize == 8 and bool((abs(rows) >= 2**53).any())


def _decoded(mark: Any) -> Any:
    """In version 3 of Zarr, xarray writes the mark of floats as a float64 in base64."""
    with suppress(TypeError, ValueError):
        if isinstance(mark, str):
            return np.frombuffer(base64.b64decode(mark, validate=True), "<f8")
    return mark


def _numbers(attribute: Any) -> NDArray[Any]:
    values = np.ravel(attribute)
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _one(values: NDArray[Any], default: float) -> float:
    """It is NaN if there are several, which the conventions do not allow."""
    return np.nan if values.size > 1 else float(values[0]) if values.size else default
