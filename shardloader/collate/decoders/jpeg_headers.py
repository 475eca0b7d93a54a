"""Reads the header of a JPEG file without Pillow, which would hold the GIL for far longer."""

from typing import NamedTuple

JPEG = b"\xff\xd8\xff"
_END, _START_OF_SCAN, _BASELINE_FRAME = b"\xff\xd9", 0xDA, 0xC0
_HUFFMAN_TABLES, _QUANTIZATION_TABLES, _RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
# The segments of JFIF and Adobe say how the colors are stored.
_JFIF, _ADOBE, _COLOR_PROFILE, _COMMENT = 0xE0, 0xEE, 0xE2, 0xFE
_REQUIRED = {_BASELINE_FRAME, _HUFFMAN_TABLES, _QUANTIZATION_TABLES}
_USED = _REQUIRED | {_RESTART_INTERVAL, _JFIF, _ADOBE}
_METADATA = {*range(0xE0, 0xF0), _COMMENT} - _USED
_WITHOUT_ORIENTATION = _USED | {0xC1, 0xC2, _COLOR_PROFILE, _COMMENT}  # with two other frames
_USUAL_SUBSAMPLINGS = ("444", "422", "420", "Gray")


class JpegHeader(NamedTuple):
    """`segments` has the marker, start and end of each one before the scan, which is at `scan`."""

    height: int
    width: int
    colors: str
    subsampling: str
    segments: list[tuple[int, int, int]]
    scan: int

    @property
    def is_plain(self) -> bool:
        """Whether it is not CMYK, and has no segment in which an orientation could be."""
        markers = {marker for marker, _, _ in self.segments}
        return markers <= _WITHOUT_ORIENTATION and self.colors not in ("CMYK", "YCCK")

    def baseline(self, data: bytes) -> bytes | None:
        """The file without its metadata, if it ends properly and is of the kind that a GPU's JPEG
        engine takes. That engine's library would otherwise act on an orientation by itself."""
        markers = {marker for marker, _, _ in self.segments}
        usual = self.colors in ("YCbCr", "Gray") and self.subsampling in _USUAL_SUBSAMPLINGS
        if not (usual and _REQUIRED <= markers - _METADATA <= _USED and data.endswith(_END)):
            return None
        if markers <= _USED:
            return data
        used = [data[start:end] for marker, start, end in self.segments if marker in _USED]
        return b"".join([data[:2], *used, memoryview(data)[self.scan :]])


def jpeg_header(data: bytes) -> JpegHeader | None:
    """None for another format, and for a header that is damaged or has stray bytes."""
    import simplejpeg

    if not data.startswith(JPEG):
        return None
    place, segments = 2, []
    try:
        while data[place] == 0xFF and (marker := data[place + 1]) != _START_OF_SCAN:
            end = place + 2 + (data[place + 2] << 8 | data[place + 3])
            segments.append((marker, place, end))
            place = end
        if data[place] != 0xFF:
            return None
        height, width, colors, subsampling = simplejpeg.decode_jpeg_header(data)
    except (IndexError, ValueError, KeyError):
        return None
    return JpegHeader(height, width, colors, subsampling, segments, place)
