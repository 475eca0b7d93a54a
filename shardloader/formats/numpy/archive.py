"""The directory of a zip archive. Unlike `zipfile`, it tells where each member's bytes lie."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from shardloader.errors import DataError
from shardloader.formats.storage.content import Content, damaged

STORED, DEFLATED = 0, 8
MAX_DIRECTORY_BYTES = 16 << 20

_END = struct.Struct("<4s8xIIH")
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s36xQQ")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_IN_ZIP64 = 0xFFFFFFFF
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Member(NamedTuple):
    name: str
    method: int
    crc: int
    packed_size: int
    size: int
    offset: int
    """Where the packed bytes begin in the archive."""


def read_directory(content: Content) -> tuple[list[Member], bytes]:
    """An archive's members, each known to lie inside the file, and its comment."""
    offset, size, comment = _find_directory(content)
    if size > MAX_DIRECTORY_BYTES:
        raise damaged(
            f"the zip directory claims {size:,} bytes, and the limit is {MAX_DIRECTORY_BYTES:,}"
        )
    directory = content.read(offset, size, "the zip directory")
    try:
        return list(_members(content, directory)), comment
    except (struct.error, UnicodeDecodeError) as error:
        raise damaged(f"the zip directory is damaged ({error})") from None


def _find_directory(content: Content) -> tuple[int, int, bytes]:
    count = min(content.size, _LOCATOR.size + _END.size + 0xFFFF)
    tail = content.read(content.size - count, count, "the zip directory")
    end = tail.rfind(b"PK\x05\x06", 0, max(count - _END.size + 4, 0))
    if end < 0:
        raise damaged(
            f"the archive is cut short: its {content.size:,} bytes do not end in a zip directory"
        )
    _, size, offset, comment_size = _END.unpack_from(tail, end)
    if end >= _LOCATOR.size:
        signature, place = _LOCATOR.unpack_from(tail, end - _LOCATOR.size)
        if signature == b"PK\x06\x07":
            signature, size, offset = _END64.unpack(
                content.read(place, _END64.size, "the zip64 directory")
            )
            if signature != b"PK\x06\x06":
                raise damaged("the zip64 directory is damaged")
    return offset, size, tail[end + _END.size :][:comment_size]


def _members(content: Content, directory: bytes) -> Iterator[Member]:
    at = 0
    while at < len(directory):
        signature, flags, method, crc, packed, size, name_size, extra_size, note_size, place = (
            _ENTRY.unpack_from(directory, at)
        )
        if signature != b"PK\x01\x02":
            raise damaged("the zip directory is damaged (an entry has no signature)")
        name_at = at + _ENTRY.size
        extra_at = name_at + name_size
        at = extra_at + extra_size + note_size
        name = directory[name_at:extra_at].decode("utf-8" if flags & _UTF8_NAME else "cp437")
        what = f"member {name!r}"
        if flags & _ENCRYPTED:
            raise DataError(f"{what} is encrypted; save the archive without a password")
        if _IN_ZIP64 in (size, packed, place):
            extra = directory[extra_at : extra_at + extra_size]
            size, packed, place = _widen(extra, [size, packed, place])
        signature, name_size, extra_size = _LOCAL.unpack(content.read(place, _LOCAL.size, what))
        if signature != b"PK\x03\x04" or (method == STORED and packed != size):
            raise damaged(f"{what} does not match its entry in the zip directory")
        offset = place + _LOCAL.size + name_size + extra_size
        content.require(offset, packed, what)
        yield Member(name, method, crc, packed, size, offset)


def _widen(extra: bytes, numbers: list[int]) -> list[int]:
    """Replace the numbers that did not fit in 32 bits by those of the zip64 record."""
    at = 0
    while True:
        kind, size = struct.unpack_from("<HH", extra, at)
        at += 4
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at))
            return [next(wide) if n == _IN_ZIP64 else n for n in numbers]
        at += size
