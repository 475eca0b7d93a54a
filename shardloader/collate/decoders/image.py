"""`Image`: decodes, crops, resizes and flips."""

import math
import os
import threading
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from random import Random
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from shardloader.arguments import whole_number
from shardloader.collate.batch_memory import batch_array
from shardloader.collate.decoders.base import Decoder, PendingRow, for_each
from shardloader.collate.decoders.crops import Box, Crop, center_box, random_box, short_side_to
from shardloader.collate.decoders.image_files import MAX_PIXELS, ImageFile, Pixels, too_large
from shardloader.collate.decoders.local_files import read_whole
from shardloader.collate.decoders.padded import padded_rows
from shardloader.columns.allocator import Pool
from shardloader.columns.column import Column, DenseColumn, FieldType, ObjectColumn
from shardloader.errors import ConfigError, RefusedError

# A JPEG is decoded at a smaller scale only while the crop stays this many times as large as the
# result. From there on the result is hardly different.
_LEAST_REDUCTION = 2
# Such images are decoded in less time than it takes to pass the GIL on, so threads take turns.
_TINY_PIXELS, _TINY_BYTES = 64 * 64, 4096


@dataclass(slots=True)
class EncodedRow:
    """One row with `on_device`: a JPEG file and its crop, or else its finished `pixels`."""

    data: bytes
    crop: Crop
    pixels: NDArray[np.uint8] | None
    name: str  # for an error


@dataclass(frozen=True, repr=False)
class Image(Decoder):
    """A field of image files, decoded to `uint8` RGB, as a value in the `fields` of `sl.load`.

    The image is turned upright by its EXIF orientation, and resized with an antialiased bilinear
    filter. It needs the `image` extra.

    Args:
        stored_name: The field of bytes, or the Hugging Face `Image` column, to read; by default
            the one of the same name.
        root: A folder or URL. With it, the stored field has the files' paths below it.
        size: The side of the result, or its (height, width). With None an image keeps its own, a
            batch is padded with zeros, and `<field>_shape` has each row's shape.
        crop: `"center"` brings the short side to `size` and keeps the middle. `"random"` keeps
            8% to 100% of the area, at an aspect ratio of 3/4 to 4/3. None stretches the whole.
        resize: What the short side is brought to before a center crop, or with `size=None`.
        flip: Whether to mirror half of the images, chosen at random, from left to right.
        like: The name of an `sl.Image` or `sl.Array` in `fields`, whose size, crop and flip this
            field gets.
        labels: True for a mask: a row is its stored numbers as `int64`, (height, width), resized
            by nearest neighbour. False says that palette images hold colors, which beside another
            image field is not taken for granted.
        exif: False leaves the pixels as they are stored. True turns them upright, as None does, and
            says that fields linked by `like` match the upright image where their sides cannot tell.
        channels_first: Whether a row is (3, height, width), or (height, width, 3).
        on_device: Whether JPEG files stay encoded until they reach the loader's `device`, and are
            decoded there, with the same crops and flips. Pixels differ by a few levels. It needs
            `output="torch"`, no transform of either kind, and the `device-image` extra.

    Raises:
        ConfigError: An argument cannot work.

    Example:
        >>> fields = {"image": sl.Image("data", crop="random", flip=True), "label": "label"}
        >>> loader = sl.load(sl.Files("train", label="folder"), 64, fields=fields, shuffle=True)
        >>> mask = sl.Image("mask_path", root="data", like="image", labels=True)
    """

    _: KW_ONLY
    size: int | tuple[int, int] | None = 224
    crop: Literal["center", "random"] | None = "center"
    resize: int | None = None
    flip: bool = False
    like: str | None = None
    labels: bool | None = None
    exif: bool | None = None
    channels_first: bool = True
    on_device: bool = False

    _extra = "image"
    _libraries = ("PIL.Image", "simplejpeg")
    #: Another field of images, beside which a palette image is likely to be a mask.
    _beside: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        size: Any = self.size
        if isinstance(size, tuple | list) and len(size) == 2:
            size = tuple(whole_number(side, "a side of size") for side in size)
        elif size is not None:
            size = whole_number(size, "size, unless it is (height, width),")
        object.__setattr__(self, "size", size)
        if math.prod(self._sides) > MAX_PIXELS:
            raise ConfigError(f"size={size} is over the limit of {MAX_PIXELS:,} pixels")
        if self.crop not in ("center", "random", None):
            raise ConfigError(f'crop must be "center", "random" or None, not {self.crop!r}')
        for name in ("flip", "labels", "exif", "channels_first", "on_device"):
            value = getattr(self, name)
            if value not in (True, False) and (value is not None or name not in ("labels", "exif")):
                raise ConfigError(f"{name} must be True or False, not {value!r}")
        if self.resize is not None:
            self._check_resize()
        if size is None and self.crop == "random":
            raise ConfigError('crop="random" needs the size of the result')
        if self.on_device and size is None:
            raise ConfigError("on_device=True needs a size; with size=None, leave it out")
        if self.on_device and self.labels:
            raise ConfigError(
                "a mask is decoded by the workers, so leave on_device out; it can still be like= "
                "an image that has on_device=True"
            )

    def _check_resize(self) -> None:
        object.__setattr__(self, "resize", resize := whole_number(self.resize, "resize"))
        if self.size is not None and self.crop != "center":
            raise ConfigError(f"resize comes before a center crop, and not with crop={self.crop!r}")
        if resize < min(self._sides) and not self.like:
            raise ConfigError(
                f"resize={resize} is less than size={self.size}, which is cropped from the result; "
                "give a smaller size, or size=None for no crop"
            )

    @property
    def _sides(self) -> tuple[int, int]:
        """Zeros, if rows differ in size."""
        return self.size if isinstance(self.size, tuple) else (self.size or 0, self.size or 0)

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64 if self.labels else np.uint8)

    @property
    def _type(self) -> FieldType:
        if self.size is None:
            return FieldType("object")
        return FieldType("dense", self._dtype, self._shape(self._sides))

    @property
    def _padding(self) -> tuple[Any, int] | None:
        return (0, 0) if self.size is None else None

    def _shape(self, sides: tuple[int, ...]) -> tuple[int, ...]:
        return sides if self.labels else (3, *sides) if self.channels_first else (*sides, 3)

    def _column(self, name: str, rows: list[PendingRow], pool: Pool | None) -> Column:
        is_dense = self.size is not None and not self.on_device
        batch = batch_array((len(rows) * is_dense, *self._shape(self._sides)), self._dtype, pool)

        def decode(row: PendingRow) -> None:
            file, row.value = ImageFile(row.value, self.exif in (True, None)), None
            row.crop = crop = self._crop_of(file, row)
            if self.on_device and (data := file.for_device()):
                row.value = EncodedRow(data, crop, None, row.field())
                return
            shape = self._shape(crop.sides)
            out = batch[row.place] if is_dense else np.empty(shape, self._dtype)
            self._fill(out, file, crop)
            row.value = EncodedRow(b"", crop, out, row.field()) if self.on_device else out

        read_whole(rows)
        most_bytes = max(len(row.value or b"") for row in rows)
        is_tiny = 0 < math.prod(self._sides) <= _TINY_PIXELS and most_bytes <= _TINY_BYTES
        with _turn_lock(os.getpid()) if is_tiny else nullcontext():
            for_each(rows, decode)
        if is_dense:
            return DenseColumn(batch)
        values = [None if row.error else row.value for row in rows]
        if self.on_device:
            return ObjectColumn(values)
        least = next((self._shape(r.crop.least) for r in rows if r.crop and not r.error), None)
        return padded_rows(name, values, 0, 0, least, pool)

    def _crop_of(self, file: ImageFile, row: PendingRow) -> Crop:
        sides = file.height, file.width
        orientation = file.orientation if self.exif is None else 0
        crop = (
            row.like.applied_to(sides, 0, str(self._leader), orientation)
            if row.like
            else self._new_crop(sides, orientation, row)
        )
        if self._beside and file.has_palette and (self.size or crop.sides != crop.lengths):
            raise RefusedError(
                f"it is a palette image beside field {self._beside!r}, as a mask is, and resizing "
                "it as colors would blend its classes; for a mask write sl.Image(..., labels=True, "
                f"like={self._beside!r}), and for a picture, labels=False"
            )
        return crop

    def _new_crop(self, sides: tuple[int, int], orientation: int, row: PendingRow) -> Crop:
        size, box, mirrored = self._sides, Box(0, 0, *sides), False
        if self.flip or self.crop == "random":  # to seed takes as long as to decode a small image
            draws = Random(row.seed)
            mirrored = draws.random() < 0.5 and self.flip
        if self.size is None:
            size = short_side_to(*sides, self.resize) if self.resize else sides
            if math.prod(size) > MAX_PIXELS:
                raise too_large("resized image")
        elif self.crop == "random":
            box = random_box(*sides, draws)
        elif self.crop == "center":
            box = center_box(*sides, size, self.resize)
        return Crop(sides, (0, 1), box[:2], box[2:], size, True, mirrored, orientation)

    def _fill(self, out: NDArray[Any], file: ImageFile, crop: Crop) -> None:
        if self.labels:
            out[:] = crop.resampled(file.labels()[crop.box])
            return
        box, mirrored, size = Box(*crop.starts, *crop.lengths), crop.mirrored, crop.sides
        spare = min(box.height / size[0], box.width / size[1]) / _LEAST_REDUCTION
        shrink = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
        result = _resized(*file.pixels(box, shrink), size)
        source = (result[:, ::-1] if mirrored else result).transpose(2, 0, 1)
        if self.channels_first:
            out[:] = source
        elif mirrored:  # NumPy is slow to copy three bytes at a time
            for channel, plane in enumerate(source):
                out[:, :, channel] = plane
        else:
            out[:] = result


def _resized(pixels: Pixels, box: Box, size: tuple[int, ...]) -> Pixels:
    """What Pillow's bilinear `resize` makes of the box, to within rounding."""
    if box[2:] == size and box.top % 1 == box.left % 1 == 0:
        return pixels[int(box.top) :, int(box.left) :][: size[0], : size[1]]
    rows, top, height = _filter_range(box.top, box.height, size[0], pixels.shape[0])
    columns, left, width = _filter_range(box.left, box.width, size[1], pixels.shape[1])
    part = pixels[rows, columns]
    if not (resizing := _fast_resizer()):
        import PIL.Image

        region, smooth = (left, top, left + width, top + height), PIL.Image.Resampling.BILINEAR
        return np.asarray(PIL.Image.fromarray(part).resize((size[1], size[0]), smooth, region))
    rgb = resizing.PixelType.U8x3
    source = resizing.ImageData(part.shape[1], part.shape[0], rgb, part.tobytes())
    result = resizing.ImageData(size[1], size[0], rgb)
    bilinear = resizing.ResizeAlg.convolution(resizing.FilterType.bilinear)
    options = resizing.ResizeOptions(bilinear, crop_box=resizing.CropBox(left, top, width, height))
    resizing.Resizer().resize(source, result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(*size, 3)


@cache
def _turn_lock(pid: int) -> threading.Lock:
    """A fork needs its own, since it may have copied one that was held."""
    return threading.Lock()


@cache
def _fast_resizer() -> Any:
    """None where it is not installed, as on Linux on ARM, for which it has no wheel."""
    return import_module("cykooz_resizer") if find_spec("cykooz_resizer") else None


def _filter_range(start: float, length: float, size: int, whole: int) -> tuple[slice, float, float]:
    """Along one axis: the pixels that the filter reads, and the box's start and length in them."""
    margin = length / size + 1
    first, last = max(int(start - margin), 0), min(math.ceil(start + length + margin), whole)
    # The resizer refuses a box that passes the edge by a rounding error.
    return slice(first, last), start - first, min(length, last - start - 1e-9)
