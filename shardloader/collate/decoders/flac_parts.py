"""Finds the frames of a FLAC file that hold a part of its sound, and reads only those.

Each frame begins with a sync code and its own number, so it can be searched for. The frames are
then decoded as a file of their own, which is quicker than libsndfile's seek, and works wherever a
range of bytes can be read.
"""

from collections.abc import Iterator
from contextlib import suppress

from shardloader.collate.decoders.base import RowFile
from shardloader.collate.decoders.sound_files import Header, Samples, check_samples, read_mono
from shardloader.errors import DataError

_SYNC = b"\xff\xf8"  # of a frame in a stream whose frames are equally long
_LONGEST_FRAME_HEADER = 16
# The first tries go where the frame would be at an even bit rate. The others halve the range.
_GUESSES, _TRIES = 4, 48
_FRAMES_A_READ = 4
_MOST_METADATA_BLOCKS = 64


def _crc_table() -> bytes:
    table = list(range(256))
    for _ in range(8):
        table = [(crc << 1 ^ 7 * (crc >> 7)) & 0xFF for crc in table]
    return bytes(table)


_CRC = _crc_table()


def flac_part(file: RowFile, head: bytes, header: Header, first: int, count: int) -> Samples | None:
    """`count` mono samples from `first` on, or None if the file is unusual or looks damaged. `head`
    is the file's beginning."""
    check_samples(count * header.channels)
    least, most = int.from_bytes(head[8:10]), int.from_bytes(head[10:12])
    if least != most or not most or not (start := _first_frame(file, head)):
        return None
    total = -(-header.frames // most)
    frames = _Frames(file, {0: start, total: file.size()})
    low, high = first // most, min(-(-(first + count) // most), total)
    if not ((begin := frames.find(low)) and (end := frames.find(high))):
        return None
    length = min(high * most, header.frames) - low * most
    info = int.from_bytes(head[18:26]) - header.frames + length
    data = b"fLaC\x80" + head[5:18] + info.to_bytes(8) + bytes(16) + file.read(begin, end - begin)
    try:
        samples = read_mono(data, header._replace(frames=length), length)
    except DataError:
        return None
    return samples[first - low * most :][:count]


def _first_frame(file: RowFile, head: bytes) -> int | None:
    place = 4
    for _ in range(_MOST_METADATA_BLOCKS):
        block = head[place : place + 4] if place + 4 <= len(head) else file.read(place, 4)
        place += 4 + int.from_bytes(block[1:])
        if block[:1] >= b"\x80":  # the last one
            return place
    return None


class _Frames:
    """`known` has the offset of some frames by their numbers, and the file's end as a last one."""

    def __init__(self, file: RowFile, known: dict[int, int]) -> None:
        self._file, self._known = file, known
        self._reach = max(_FRAMES_A_READ * known[max(known)] // max(known), 1 << 12)

    def find(self, wanted: int) -> int | None:
        known, reach = self._known, self._reach
        for tries in range(_TRIES):
            if wanted in known:
                return known[wanted]
            low, high = max(n for n in known if n < wanted), min(n for n in known if n > wanted)
            share = (wanted - low) / (high - low) if tries < _GUESSES else 0.5
            guess = known[low] + int(share * (known[high] - known[low]))
            start, count = max(guess - reach // 2, known[low] + 1), len(known)
            is_last_read = known[high] - known[low] < 2 * reach
            for number, place in _frames_in(self._file.read(start, reach)):
                if low < number < high and start + place < known[high]:
                    known[number] = start + place
                    low = number
                    is_far = wanted - number >= _FRAMES_A_READ and not is_last_read
                    if number >= wanted or is_far:
                        break
            if len(known) == count:
                if reach > 2 * (known[high] - known[low]) or reach > 1 << 24:
                    return None
                reach *= 2
        return None


def _frames_in(data: bytes) -> Iterator[tuple[int, int]]:
    """The number and place of everything that has the form and checksum of a frame's header."""
    place = data.find(_SYNC)
    while place >= 0:
        header, number = data[place : place + _LONGEST_FRAME_HEADER], None
        with suppress(IndexError):
            number = _number_in(header)
        if number is not None:
            yield number, place
        place = data.find(_SYNC, place + 2)


def _number_in(header: bytes) -> int | None:
    """It is coded as a character is in UTF-8, and may be followed by a block size and a rate."""
    ones = 8 - (header[4] ^ 0xFF).bit_length()
    if ones in (1, 7, 8) or header[3] & 1:
        return None
    number, end = header[4] & (0x7F >> ones), 4 + max(ones, 1)
    for byte in header[5:end]:
        if byte >> 6 != 2:
            return None
        number = number << 6 | byte & 0x3F
    end += {6: 1, 7: 2}.get(header[2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(header[2] & 15, 0)
    crc = 0
    for byte in header[:end]:
        crc = _CRC[crc ^ byte]
    return number if crc == header[end] else None
