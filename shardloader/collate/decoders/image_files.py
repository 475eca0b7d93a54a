"""Reads an image file upright: JPEG with libjpeg-turbo, and the rest with Pillow."""

import io
import re
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.collate.decoders.base import damaged, decoding, undecodable
from shardloader.collate.decoders.crops import Box
from shardloader.collate.decoders.jpeg_headers import JPEG, jpeg_header
from shardloader.collate.decoders.masks import is_signed_tiff, one_channel, stored_numbers
from shardloader.errors import DataError, ran_out

Pixels = NDArray[np.uint8]  # [height, width, 3]

#: Pillow's own default, past which it suspects a decompression bomb.
MAX_PIXELS = 89_478_485
# Pillow knows more, but it would hand an EPS file to Ghostscript, which runs it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_ORIENTATION, _UPRIGHT = 0x0112, (False, 1, 1)
# For each EXIF orientation: whether stored rows are columns, then the steps down and across.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_INVERSES = {6: 8, 8: 6}  # every other turn undoes itself
# libjpeg's warnings that mean wrong pixels. Its others are about oddities of a header, and about
# spare bytes, which many cameras write.
_LOST_DATA = re.compile(
    "[Pp]remature end|bad Huffman|bad arithmetic|instead of RST|Inconsistent progression"
)


class ImageFile:
    """Making one reads and checks the header. The image is turned upright if `exif` says so,
    and `height` and `width` are those of the result. `orientation` is 0 if it needs no turn."""

    height: int
    width: int

    def __init__(self, data: bytes, exif: bool = True) -> None:
        self._data, self._image, self._turn, self.orientation = data, None, _UPRIGHT, 0
        with decoding("image"):
            self._header = jpeg_header(data)
            if self._header and self._header.is_plain:
                size = self._header.width, self._header.height
            else:
                self._image = _opened(data)
                size = self._image.size
            if size[0] * size[1] > MAX_PIXELS:
                raise too_large()
            if image := self._image:
                self._tiles = list(image.tile)  # which loading empties
                if image.format == "PNG":
                    _check_png(data)
                    image.load()  # its EXIF may follow the pixels
                if image.info or image.format != "PNG":  # all metadata of a PNG is in `info`
                    self.orientation = turn = _orientation_of(image)
                    if image.format == "TIFF":  # which Pillow turns by itself
                        turn, exif = _INVERSES.get(turn, turn), not exif
                    self._turn = _TURNS.get(turn * exif, _UPRIGHT)
        self._size = size
        self.width, self.height = size[::-1] if self._turn[0] else size

    @property
    def has_palette(self) -> bool:
        return self._image is not None and self._image.mode in ("P", "PA")

    def labels(self) -> NDArray[Any]:
        """The numbers that a mask stores, as [height, width]."""
        with decoding("image"):
            if self._data.startswith(JPEG):
                return one_channel(self.pixels(Box(0, 0, 0, 0), 1)[0])
            return self._upright(stored_numbers(self._image, self._tiles, self._data))

    def for_device(self) -> bytes | None:
        """The file as a device's decoder is to get it, or None if that cannot take it."""
        header = self._header
        return header.baseline(self._data) if header and self._turn is _UPRIGHT else None

    def pixels(self, box: Box, shrink: int) -> tuple[Pixels, Box]:
        """The pixels, and where a box of the image lies in them. Their sides are `shrink` (1, 2, 4
        or 8) times as short as the image's, where the format can save work by that."""
        with decoding("image"):
            pixels = self._of_jpeg(shrink) if self._data.startswith(JPEG) else None
            if pixels is None:
                pixels, shrink = _rgb(self._image or _opened(self._data)), 1
        if shrink == 1:
            return self._upright(pixels), box
        pixels, (_, down, across) = self._upright(pixels), self._turn
        # The last pixel of a shrunken side reaches past the image, and a turn may put it first.
        top = box.top + (-self.height % shrink if down < 0 else 0)
        left = box.left + (-self.width % shrink if across < 0 else 0)
        return pixels, Box(*(side / shrink for side in (top, left, box.height, box.width)))

    def _upright(self, values: NDArray[Any]) -> NDArray[Any]:
        swap, down, across = self._turn
        return (values.swapaxes(0, 1) if swap else values)[::down, ::across]

    def _of_jpeg(self, shrink: int) -> Pixels | None:
        """None if the file is unusual, and so left to Pillow."""
        import simplejpeg

        data, cmyk = self._data, self._image and self._image.mode == "CMYK"
        if header := self._header:
            data = header.ended(data)
        width, height = (-(-side // shrink) for side in self._size)
        least = {"min_height": height, "min_width": width} if shrink > 1 else {}
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(data, "CMYK" if cmyk else "RGB", **least)
        except (ValueError, KeyError) as error:
            blank = "extraneous" in str(error) and header and header.has_blank_sector(data)
            if blank or _LOST_DATA.search(str(error)):
                raise damaged("image", error) from error
            return None
        if pixels.shape[:2] != (height, width):  # a tiny image can be shrunk further
            return None
        if cmyk:
            import PIL.Image

            return _rgb(PIL.Image.frombytes("CMYK", (width, height), pixels, "raw", "CMYK;I"))
        return pixels


def _opened(data: bytes) -> Any:
    import PIL.Image

    try:
        return PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise too_large() from None
    except PIL.UnidentifiedImageError:
        raise undecodable(
            f"the file, which begins with {data[:16]!r}, has a damaged header or is not a JPEG, "
            "PNG, WebP, GIF, BMP, TIFF, PPM, JPEG 2000 or AVIF image"
        ) from None


def _check_png(data: bytes) -> None:
    """Compare the checksums, which decoding does not. Pillow's `verify` takes a second opening."""
    place, view = 8, memoryview(data)
    while (name := data[place + 4 : place + 8]) != b"IEND":
        end = place + 8 + int.from_bytes(data[place : place + 4])
        if end + 4 > len(data):
            raise damaged("image", "it ends before its last chunk")
        if zlib.crc32(view[place + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise damaged("image", f"its chunk {name!r} has a wrong checksum")
        place = end + 4


def _orientation_of(image: Any) -> int:
    """EXIF that cannot be parsed turns nothing, as in a browser."""
    try:
        return int(found) if (found := image.getexif().get(_ORIENTATION)) in _TURNS else 0
    except Exception as error:
        if ran_out(error):
            raise
        return 0


def too_large(what: str = "image") -> DataError:
    return undecodable(f"the {what} has over the limit of {MAX_PIXELS:,} pixels", "make it smaller")


def _rgb(image: Any) -> Pixels:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # The high byte, which is what Pillow keeps of 16-bit color. It would clip grey at 255.
        grey = (np.asarray(image) >> 8).astype(np.uint8)
        return np.repeat(grey[:, :, None], 3, axis=2)
    if image.mode in ("I", "F") or is_signed_tiff(image):
        raise undecodable(
            "the image has signed, 32-bit or floating-point values, which have no set range",
            "save it with 8 or 16 bits and no sign",
        )
    image.load()
    image.info.pop("transparency", None)  # or Pillow warns that it is lost
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
