"""Which part of an image is kept. Sizes are (height, width)."""

import math
from random import Random
from typing import NamedTuple

_LEAST_AREA, _GREATEST_ASPECT = 0.08, 4 / 3
_TRIES = 10


class Box(NamedTuple):
    top: float
    left: float
    height: float
    width: float


def center_box(height: int, width: int, size: tuple[int, int]) -> Box:
    """What torchvision's `Resize` of the short side and `CenterCrop` keep, with their rounding."""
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
