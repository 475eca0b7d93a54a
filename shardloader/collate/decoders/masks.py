"""The numbers that a mask stores, which Pillow changes for display or drops in some files."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import RefusedError

_SUBFILE_TYPE, _SAMPLES_PER_PIXEL, _SAMPLE_FORMAT = 254, 277, 339  # tags of TIFF
_OVERVIEW_OR_TRANSPARENCY = 0b101
# The start of a JPEG 2000 codestream, and how far behind it the depth of a sample is.
_CODESTREAM, _DEPTH = b"\xff\x4f\xff\x51", 42


def stored_numbers(image: Any, tiles: list[Any], data: bytes) -> NDArray[Any]:
    """As [height, width]. `tiles` are those that Pillow's `image` had before it was loaded."""
    values = np.asarray(image)
    codec, _, _, settings = tiles[0] if tiles else ("", None, None, "")
    raw_mode, *rest = settings if isinstance(settings, tuple) else [settings]
    full = 255 if values.itemsize == 1 else 65535
    greatest: Any = {"L;2": 3, "L;4": 15}.get(str(raw_mode)[:3])  # which Pillow stretches to `full`
    if codec in ("ppm", "ppm_plain") and image.mode != "1":
        greatest = rest[0]
    is_rescaled = (greatest or 0) > full or (values.ndim == 3 and ";1" in str(raw_mode))
    if codec == "jpeg2k":
        is_rescaled = data[data.index(_CODESTREAM) + _DEPTH] + 1 != 8 * values.itemsize
    if is_rescaled:
        raise RefusedError(
            "the mask has a bit depth or sign that Pillow rescales, as with 16-bit color or alpha; "
            "save it as a grey PNG of 8 or 16 bits without alpha, or for sl.Array"
        )
    if image.mode == "F" and not ((abs(values) < 2**63) & (values == np.rint(values))).all():
        raise RefusedError("the mask has floats that are no labels; save it for sl.Array")
    if image.format == "TIFF" and re.match("[1L];[24]?I", raw_mode):  # 0 is white
        values = ~values if image.mode == "L" else values == 0
    elif image.format == "TIFF" and image.mode in ("L", "I"):
        values = values.view(f"{'i' if is_signed_tiff(image) else 'u'}{values.itemsize}")
    if _has_more_planes(image, data):
        raise RefusedError(
            "the mask has several pages, frames or bands, and no one number for each pixel; save "
            "one of them, or all as a .npy file for sl.Array"
        )
    if values.ndim == 3:
        values = one_channel(values, has_alpha=image.mode[-1] in "Aa")
    return np.rint(values * (greatest / full)) if greatest else values


def one_channel(values: NDArray[Any], has_alpha: bool = False) -> NDArray[Any]:
    """The grey of [height, width, channels]."""
    if (values[:, :, : -1 if has_alpha else None] != values[:, :, :1]).any():
        raise RefusedError(
            "the mask has colors, and no one number for each pixel; save it as a grey or "
            "palette image, or give it size=None in place of labels=True and "
            "look the colors up in a transform"
        )
    if has_alpha and np.ptp(values[:, :, -1]) and not np.ptp(values[:, :, 0]):
        raise RefusedError(
            "the mask has one color, and is drawn in its alpha channel; save that as a grey image, "
            'as Pillow\'s getchannel("A") gives it'
        )
    return values[:, :, 0]


def is_signed_tiff(image: Any) -> bool:
    """Pillow's mode does not tell: it reads 8 bits as unsigned, and 32 bits as signed."""
    return image.format == "TIFF" and 2 in image.tag_v2.get(_SAMPLE_FORMAT, ())


def _has_more_planes(image: Any, data: bytes) -> bool:
    """The image must be loaded, since a TIFF is left with the tags of its second page."""
    if image.format != "TIFF":
        return getattr(image, "is_animated", False)
    tags, file = image.tag_v2, io.BytesIO(data)
    if tags.get(_SAMPLES_PER_PIXEL, 1) > len(image.getbands()):
        return True
    if not file.seek(tags.next):
        return False
    tags.load(file)  # Pillow's `seek` fails on a GeoTIFF's page of transparency
    return not tags.get(_SUBFILE_TYPE, 0) & _OVERVIEW_OR_TRANSPARENCY
