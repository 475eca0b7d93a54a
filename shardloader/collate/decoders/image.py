"""`Image`: decodes, crops, resizes and flips."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from random import Random
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import whole_number
from shardloader.collate.decoders.base import Decoder
from shardloader.collate.decoders.crops import Box, center_box, random_box
from shardloader.collate.decoders.image_files import MAX_PIXELS, ImageFile, Pixels
from shardloader.columns.column import FieldType
from shardloader.errors import ConfigError

# A JPEG is decoded at a smaller scale only while the crop stays this many times as large as the
# result. From there on the result is hardly different.
_LEAST_REDUCTION = 2


@dataclass(slots=True)
class EncodedRow:
    """One row with `on_device`: a JPEG file and the draws for it, or else its finished `pixels`."""

    data: bytes
    seed: int
    sides: tuple[int, int]
    box: Box
    mirrored: bool
    pixels: NDArray[np.uint8] | None
    name: str  # for an error


@dataclass(frozen=True)
class Image(Decoder):
    """A field of image files, decoded to `uint8` RGB, as a value in the `fields` of `sl.load`.

    The image is turned upright by its EXIF orientation, and resized with an antialiased bilinear
    filter. It needs the `image` extra.

    Args:
        stored_name: The field of bytes, or the Hugging Face `Image` column, to read; by default
            the one of the same name.
        size: The side of the result, or its (height, width).
        crop: `"center"` brings the short side to `size` and keeps the middle. `"random"` keeps
            8% to 100% of the area, at an aspect ratio of 3/4 to 4/3. None stretches the whole.
        flip: Whether to mirror half of the images, chosen at random, from left to right.
        channels_first: Whether a row is (3, height, width), or (height, width, 3).
        on_device: Whether JPEG files stay encoded until they reach the loader's `device`, and are
            decoded there, with the same crops and flips. Pixels differ by a few levels. It needs
            `output="torch"`, no transform of either kind, and the `device-image` extra.

    Raises:
        ConfigError: An argument cannot work.

    Example:
        >>> fields = {"image": sl.Image("data", crop="random", flip=True), "label": "label"}
        >>> loader = sl.load(sl.Files("train", label="folder"), 64, fields=fields, shuffle=True)
    """

    _: KW_ONLY
    size: int | tuple[int, int] = 224
    crop: Literal["center", "random"] | None = "center"
    flip: bool = False
    channels_first: bool = True
    on_device: bool = False

    _extra = "image"
    _libraries = ("PIL.Image", "simplejpeg")

    def __post_init__(self) -> None:
        super().__post_init__()
        size: Any = self.size
        if isinstance(size, tuple | list) and len(size) == 2:
            size = tuple(whole_number(side, "a side of size") for side in size)
        else:
            size = whole_number(size, "size, unless it is (height, width),")
        object.__setattr__(self, "size", size)
        if math.prod(self._sides) > MAX_PIXELS:
            raise ConfigError(f"size={size} is over the limit of {MAX_PIXELS:,} pixels")
        if self.crop not in ("center", "random", None):
            raise ConfigError(f'crop must be "center", "random" or None, not {self.crop!r}')
        for name in ("flip", "channels_first", "on_device"):
            if (value := getattr(self, name)) not in (True, False):
                raise ConfigError(f"{name} must be True or False, not {value!r}")

    @property
    def _sides(self) -> tuple[int, int]:
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @property
    def _type(self) -> FieldType:
        shape = (3, *self._sides) if self.channels_first else (*self._sides, 3)
        return FieldType("dense", np.dtype(np.uint8), shape)

    def _decode(self, data: bytes, seed: int, out: NDArray[Any]) -> tuple[NDArray[Any], int]:
        file = ImageFile(data)
        self._fill(out, file, *self._drawn(file, seed))
        return out, 0

    def _encoded(self, data: bytes, seed: int, name: str) -> EncodedRow:
        """What a worker does in place of `_decode` with `on_device`."""
        file, pixels = ImageFile(data), None
        box, mirrored = self._drawn(file, seed)
        if not (data := file.for_device() or b""):
            pixels = np.empty(self._type.shape, np.uint8)
            self._fill(pixels, file, box, mirrored)
        return EncodedRow(data, seed, (file.height, file.width), box, mirrored, pixels, name)

    def _drawn(self, file: ImageFile, seed: int) -> tuple[Box, bool]:
        """The part of the image to keep, and whether to mirror it."""
        draws = Random(seed)
        mirrored = draws.random() < 0.5 and self.flip
        if self.crop == "random":
            return random_box(file.height, file.width, draws), mirrored
        if self.crop == "center":
            return center_box(file.height, file.width, self._sides), mirrored
        return Box(0, 0, file.height, file.width), mirrored

    def _fill(self, out: NDArray[Any], file: ImageFile, box: Box, mirrored: bool) -> None:
        size = self._sides
        spare = min(box.height / size[0], box.width / size[1]) / _LEAST_REDUCTION
        shrink = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        result = _resized(*file.pixels(box, shrink), size)
        source = (result[:, ::-1] if mirrored else result).transpose(2, 0, 1)
        if self.channels_first:
            out[:] = source
        elif mirrored:  # NumPy is slow to copy three bytes at a time
            for channel, plane in enumerate(source):
                out[:, :, channel] = plane
        else:
            out[:] = result


def _resized(pixels: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
    """What Pillow's bilinear `resize` makes of the box, to within rounding."""
    rows, top, height = _reach(box.top, box.height, size[0], pixels.shape[0])
    columns, left, width = _reach(box.left, box.width, size[1], pixels.shape[1])
    part = pixels[rows, columns]
    if not (resizing := _fast_resizer()):
        import PIL.Image

        region, smooth = (left, top, left + width, top + height), PIL.Image.Resampling.BILINEAR
        return np.asarray(PIL.Image.fromarray(part).resize(size[::-1], smooth, region))
    rgb = resizing.PixelType.U8x3
    source = resizing.ImageData(part.shape[1], part.shape[0], rgb, part.tobytes())
    result = resizing.ImageData(size[1], size[0], rgb)
    bilinear = resizing.ResizeAlg.convolution(resizing.FilterType.bilinear)
    options = resizing.ResizeOptions(bilinear, crop_box=resizing.CropBox(left, top, width, height))
    resizing.Resizer().resize(source, result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(*size, 3)


@cache
def _fast_resizer() -> Any:
    """None where it is not installed, as on Linux on ARM, for which it has no wheel."""
    return import_module("cykooz_resizer") if find_spec("cykooz_resizer") else None


def _reach(start: float, length: float, size: int, whole: int) -> tuple[slice, float, float]:
    """Along one axis: the pixels that the filter reads, and the box's start and length in them."""
    margin = length / size + 1
    first, last = max(int(start - margin), 0), min(math.ceil(start + length + margin), whole)
    # The resizer refuses a box that passes the edge by a rounding error.
    return slice(first, last), start - first, min(length, last - start - 1e-9)
