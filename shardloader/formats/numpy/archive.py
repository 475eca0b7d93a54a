"""The members of a zip archive, and where their bytes lie, so that they can be mapped."""

import io
import struct
import zipfile
from typing import NamedTuple

from shardloader.errors import DataError
from shardloader.formats.storage.content import (
    SMALL_BYTES,
    Content,
    ContentFile,
    damaged,
    refuse_joined,
)

MAX_DIRECTORY_BYTES = 16 << 20

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 0x1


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
    small = content.size < SMALL_BYTES  # zipfile's many seeks are quicker in memory.
    file = io.BytesIO(content.read(0, content.size, "the file")) if small else _Directory(content)
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise damaged(
            f"the archive of {content.size:,} bytes is cut short, or its zip directory is "
            f"damaged ({error})"
        ) from error
    entries = archive.infolist()
    if entries and (start := min(entry.header_offset for entry in entries)) > len(b"PK00"):
        refuse_joined(content, b"PK\x05\x06", start)
    return [_member(content, entry) for entry in entries], archive.comment


class _Directory(ContentFile):
    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise damaged(
                f"the zip directory claims {size:,} bytes, and the limit is {MAX_DIRECTORY_BYTES:,}"
            )
        return super().read(size)


def _member(content: Content, entry: zipfile.ZipInfo) -> Member:
    what = f"member {entry.filename!r}"
    if entry.flag_bits & _ENCRYPTED:
        raise DataError(f"{what} is encrypted; save the archive without a password")
    method, packed, size = entry.compress_type, entry.compress_size, entry.file_size
    header = content.read(entry.header_offset, _LOCAL_HEADER.size, what)
    signature, name_size, extra_size = _LOCAL_HEADER.unpack(header)
    if signature != b"PK\x03\x04" or (method == zipfile.ZIP_STORED and packed != size):
        raise damaged(f"{what} does not match its entry in the zip directory")
    offset = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
    content.require(offset, packed, what)
    return Member(entry.filename, method, entry.CRC, packed, size, offset)
