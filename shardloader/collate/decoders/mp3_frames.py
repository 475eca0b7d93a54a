"""The info frame of an MP3: a first frame that holds no sound, but the length and the delay."""

import re

from shardloader.collate.decoders.base import undecodable

_LAYER_3 = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", re.DOTALL)
# What follows an MP3 to which another was appended: perhaps its ID3v1 tag, then a tag or a frame.
_NEXT_FILE = re.compile(rb"(TAG.{125})?(ID3[\2-\4]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])", re.DOTALL)
_RATES = (44_100, 48_000, 32_000)
_KBITS_MPEG_1 = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_KBITS_MPEG_2 = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_HAS_COUNT_AND_BYTES = 3
# A whole tag, with the most that can come before it in its frame.
_ROOM_FOR_TAG = 36 + 156
# Writers differ in whether the stated size includes the info frame, which is never this large.
_SIZE_SLACK = 2048


def mended_mp3(data: bytes, tags_end: int) -> bytes:
    """The file in a form that miniaudio decodes rightly. Its ID3 tags end at `tags_end`."""
    if not (header := _LAYER_3.search(data, tags_end, tags_end + _SIZE_SLACK)):
        return data
    start, (_, kind, speed, mode) = header.start(), header[0]
    version, bit_rate, rate = kind >> 3 & 3, speed >> 4, speed >> 2 & 3
    mpeg_1, mono = version == 3, mode >> 6 == 3
    tag = header.end() + ((17 if mono else 32) if mpeg_1 else (9 if mono else 17))
    if not (data.startswith((b"Xing", b"Info"), tag) and 0 < bit_rate < 15 and rate < 3):
        return data

    flags, stated = (int.from_bytes(data[tag + at : tag + at + 4]) for at in (4, 12))
    if flags & _HAS_COUNT_AND_BYTES == _HAS_COUNT_AND_BYTES and stated:
        end = start + stated
        if len(data) > end + _SIZE_SLACK and _NEXT_FILE.match(data, end):
            raise undecodable("the MP3 file is several that were joined", "encode it as one")
        if data.startswith(b"APETAGEX", end):  # it would lose the frame before such a tag
            data = data[:end]

    # MPEG 2 has half the samples in a frame at half the rate, and MPEG 2.5 at a quarter of it.
    factor, kbits = 144_000 * (1 if version else 2), _KBITS_MPEG_1 if mpeg_1 else _KBITS_MPEG_2
    size = factor * kbits[bit_rate - 1] // _RATES[rate] + (speed >> 1 & 1)
    if size >= _ROOM_FOR_TAG:
        return data
    # Some writers cut the tag off, and it would then take this frame for sound.
    frame = bytearray(data[start : start + size])
    frame[2] = len(kbits) << 4 | speed & 0b1101  # the highest rate, with no padding
    return bytes(frame.ljust(factor * kbits[-1] // _RATES[rate], b"\0")) + data[start + size :]
