"""Reads the header of a JPEG file without Pillow, which would hold the GIL for far longer."""

import re
from typing import NamedTuple

import numpy as np

JPEG = b"\xff\xd8\xff"
_END, _START_OF_SCAN, _BASELINE_FRAME = b"\xff\xd9", 0xDA, 0xC0
_HUFFMAN_TABLES, _QUANTIZATION_TABLES, _RESTART_INTERVAL = 0xC4, 0xDB, 0xDD
# The segments of JFIF and Adobe say how the colors are stored.
_JFIF, _ADOBE, _COLOR_PROFILE, _COMMENT = 0xE0, 0xEE, 0xE2, 0xFE
_FIRST_RESTART = 0xD0
_BLANK = re.compile(rb"\0{512,}")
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

    def ended(self, data: bytes) -> bytes:
        """A baseline file that lacks its end marker gets one, in place of any zeros. The decoder
        then tells whether pixels are missing too."""
        if data.endswith(_END) or data.find(_END, self.scan) >= 0:
            return data
        is_baseline = any(marker == _BASELINE_FRAME for marker, _, _ in self.segments)
        return data.rstrip(b"\0").removesuffix(b"\xff") + _END if is_baseline else data

    def has_blank_sector(self, data: bytes) -> bool:
        """Whether 512 zeros lie within the scan. Those before a marker are padding."""
        runs = _BLANK.finditer(data, self.scan, data.find(_END, self.scan))
        return any(not data.startswith(b"\xff", run.end()) for run in runs)

    def baseline(self, data: bytes) -> bytes | None:
        """The file without its metadata, if it looks whole and is of the kind that a GPU's JPEG
        engine takes. That engine's library would otherwise act on an orientation by itself."""
        markers = {marker for marker, _, _ in self.segments}
        usual = self.colors in ("YCbCr", "Gray") and self.subsampling in _USUAL_SUBSAMPLINGS
        if not (usual and _REQUIRED <= markers - _METADATA <= _USED):
            return None
        if not self._looks_whole(data, _RESTART_INTERVAL in markers):
            return None
        if markers <= _USED:
            return data
        used = [data[start:end] for marker, start, end in self.segments if marker in _USED]
        return b"".join([data[:2], *used, memoryview(data)[self.scan :]])

    def _looks_whole(self, data: bytes, restarts: bool) -> bool:
        """What shows without decoding: the scan has no markers but restarts in their order and the
        end, and no sector of zeros. A GPU's decoder need not report any of this."""
        start = self.scan + 2 + int.from_bytes(data[self.scan + 2 : self.scan + 4])
        if not (start <= len(data) - 2 and data.endswith(_END)):
            return False
        scan = np.frombuffer(data, np.uint8)[start:-1]
        found = scan[np.flatnonzero(scan[:-1] == 0xFF) + 1]
        if (found := found[found != 0]).size and not (
            restarts and np.array_equal(found, _FIRST_RESTART + np.arange(found.size) % 8)
        ):
            return False
        # Any 512 zeros cover one of these words. A flat image may have such a run too.
        return bool(scan[: scan.size // 8 * 8].view(np.uint64)[::32].all())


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
