"""Which part of an image or an array is kept. The sizes of images are (height, width)."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import add, sub
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import DataError, RefusedError

_LEAST_AREA, _GREATEST_ASPECT = 0.08, 4 / 3
_TRIES = 10


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float


class Crop(NamedTuple):
    """For each axis of a `shape`: where the part that is kept starts, its length, and its `size` in
    a batch. It is `resized` to that size, as an image's is, or else padded to it. All but `axes`
    are kept whole, and the last of those may be `mirrored`. `orientation` is the EXIF orientation
    that turned an image whose field leaves `exif` open, or else 0."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    starts: tuple[float, ...]
    lengths: tuple[float, ...]
    size: tuple[int, ...]
    resized: bool = False
    mirrored: bool = False
    orientation: int = 0

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape of the row."""
        return self.size if self.resized else self.lengths  # type: ignore[return-value]

    @property
    def least(self) -> tuple[int, ...]:
        """The shape below which no batch goes."""
        padded = () if self.resized else self.axes
        return tuple(side * (axis in padded) for axis, side in enumerate(self.size))

    @property
    def touched(self) -> tuple[Any, Any]:
        """For each axis, the first item that the part touches, and how many it does."""
        if not self.resized:
            return self.starts, self.lengths
        firsts = tuple(map(int, self.starts))
        stops = map(min, map(math.ceil, map(add, self.starts, self.lengths)), self.shape)
        return firsts, tuple(map(sub, stops, firsts))

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(first, first + n) for first, n in zip(*self.touched, strict=True))

    def resampled(self, part: NDArray[Any]) -> NDArray[Any]:
        """The row, from the items of `box`, by nearest neighbour."""
        for axis in self.axes if self.resized else ():
            start, size = self.starts[axis], self.size[axis]
            places = start - int(start) + (np.arange(size) + 0.5) * (self.lengths[axis] / size)
            step = -1 if self.mirrored and axis == self.axes[-1] else 1
            part = part.take(places.astype(np.int64)[::step], axis, mode="clip")
        return part

    def applied_to(
        self, shape: tuple[int, ...], axis: int, field: str, orientation: int = 0
    ) -> "Crop":
        """The same crop of a row of another `shape`. That has the sides that are cropped here,
        perhaps with other axes before or after them. If they fit in several places, they begin at
        `axis`. `field` is the one that this crop belongs to."""
        if self.axes and bool(orientation) != bool(self.orientation):
            self._check_turn(shape, field, orientation)
        if shape == self.shape or not self.axes:
            return self if self.axes else Crop(shape, (), (0,) * len(shape), shape, shape)
        shift = self._shift(shape, axis, field)
        starts, lengths, size = list[float]([0] * len(shape)), list[float](shape), list(shape)
        for own in self.axes:
            scale = shape[own + shift] / self.shape[own] if self.resized else 1
            starts[own + shift] = self.starts[own] * scale
            lengths[own + shift], size[own + shift] = self.lengths[own] * scale, self.size[own]
        axes = tuple(own + shift for own in self.axes)
        return Crop(shape, axes, tuple(starts), tuple(lengths), tuple(size), *self[-3:])

    def _check_turn(self, shape: tuple[int, ...], field: str, orientation: int) -> None:
        """One of the two rows was turned. The other must not fit the way that it is stored."""
        turn = orientation or self.orientation
        step = -1 if turn > 4 else 1  # these orientations exchange the sides
        stored = self if orientation else self._replace(shape=self.shape[::step])
        if stored._fitting(shape[::step] if orientation else shape):
            turned, other = "this field", f"field {field!r}"
            turned, other = (turned, other) if orientation else (other, turned)
            raise RefusedError(
                f"the image of {turned} is turned by its EXIF orientation {turn}, and {other} may "
                f"match the pixels as they are stored; if so, give {turned} exif=False, and if it "
                "matches the upright image, exif=True"
            )

    def _fitting(self, shape: tuple[int, ...]) -> list[int]:
        """The shifts of the cropped axes at which `shape` has their sides."""
        sides = tuple(self.shape[own] for own in self.axes)
        shifts = range(-self.axes[0], len(shape) - self.axes[-1])
        found = {shift: tuple(shape[own + shift] for own in self.axes) for shift in shifts}
        fitting = [shift for shift in shifts if found[shift] == sides]
        return fitting or [s for s in shifts if self.resized and _same_aspect(found[s], sides)]

    def _shift(self, shape: tuple[int, ...], axis: int, field: str) -> int:
        sides = tuple(self.shape[own] for own in self.axes)
        if not (fitting := self._fitting(shape)):
            raise DataError(
                f"it has the shape {shape}, which lacks the sides {sides} of field {field!r}, so "
                "the same crop would show something else; correct the file"
            )
        same_axes = 0 if len(shape) == len(self.shape) else None
        for shift in (*fitting[: len(fitting) == 1], same_axes, axis % len(shape) - self.axes[0]):
            if shift in fitting:
                return shift
        raise RefusedError(
            f"it has the shape {shape}, in which the sides {sides} of field {field!r} fit in "
            "several places; say where they begin, with axis="
        )


def _same_aspect(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether one image is the other at another scale, but for the rounding of its sides."""
    error = abs(one[0] * other[1] - one[1] * other[0])
    return min(one) > 0 and error < max(*one, *other) and 20 * error < one[0] * other[1]


def starts_of(spares: Sequence[int], seed: int | None) -> tuple[int, ...]:
    """Where a crop starts on each axis, of which it leaves out so many items: at random, or with no
    seed in the center. No file has so many places that the 64 bits of a seed would favour some."""
    if seed is None:
        return tuple(spare // 2 for spare in spares)
    starts = []
    for spare in spares:
        seed, start = divmod(seed, spare + 1)
        starts.append(start)
    return tuple(starts)


def short_side_to(height: int, width: int, side: int) -> tuple[int, int]:
    """The size that torchvision's `Resize(side)` gives."""
    return max(side, side * height // width), max(side, side * width // height)


@lru_cache(4096)
def center_box(height: int, width: int, size: tuple[int, int], resize: int | None = None) -> Box:
    """What torchvision's `Resize` of the short side and `CenterCrop` keep, with their rounding.
    The image is made as large as `resize` says, but always covers `size`."""
    rows, columns = short_side_to(height, width, resize or 0)
    if rows < size[0] or columns < size[1]:
        rows = max(size[0], size[1] * height // width)
        columns = max(size[1], size[0] * width // height)
    down, across = height / rows, width / columns
    top, left = round((rows - size[0]) / 2), round((columns - size[1]) / 2)
    return Box(top * down, left * across, size[0] * down, size[1] * across)


def random_box(height: int, width: int, draws: Random) -> Box:
    """A box with the distribution of torchvision's `RandomResizedCrop`. It uses only
    `Random.random`, whose sequence is the one that Python promises not to change."""
    for _ in range(_TRIES):
        area = height * width * (_LEAST_AREA + (1 - _LEAST_AREA) * draws.random())
        aspect = _GREATEST_ASPECT ** (2 * draws.random() - 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top = int(draws.random() * (height - rows + 1))
            return Box(top, int(draws.random() * (width - columns + 1)), rows, columns)
    rows = min(height, round(width * _GREATEST_ASPECT))
    columns = min(width, round(height * _GREATEST_ASPECT))
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)
