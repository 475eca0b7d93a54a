"""The bytes of samples that a WAV, AIFF, CAF or AU file states, beside those that it has.

A recorder writes that size last. If it is killed, or writes to a pipe, the header is left with 0 or
with the size of an earlier moment, and libsndfile would read only so much.
"""

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

#: Gives the bytes of a file from an offset on, up to a count.
Read = Callable[[int, int], bytes]

# By a file's first bytes: where its chunks begin, the form of their sizes, and that of the samples.
_CHUNKED = {
    b"RIFF": (12, struct.Struct("<I"), b"data"),
    b"RF64": (12, struct.Struct("<I"), b"data"),
    b"RIFX": (12, struct.Struct(">I"), b"data"),
    b"FORM": (12, struct.Struct(">I"), b"SSND"),
    b"caff": (8, struct.Struct(">Q"), b"data"),
}
_AU_SIZE, _RF64_SIZE = struct.Struct(">I"), struct.Struct("<Q")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TAGS = b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 "
# Some programs end a file with a line or two of text, or fill its last sector with zeros.
_STRAY_BYTES, _MOST_PADDING = 128, 4096


class StatedSize(NamedTuple):
    """The header has the number `stated` at `place`, in that `form`. It counts from `start`, after
    which the file has `found` bytes."""

    stated: int
    found: int
    start: int
    place: int
    form: struct.Struct


def stated_size(head: bytes, file_size: int, read: Read | None = None) -> StatedSize | None:
    """None for another format. `read` is for the chunks that lie beyond the file's `head`."""
    if head.startswith(b".snd") and len(head) >= 12:
        start, stated = struct.unpack_from(">II", head, 4)
        return StatedSize(stated, file_size - start, start, 8, _AU_SIZE)
    if not (chunked := _CHUNKED.get(head[:4])):
        return None
    place, form, wanted = chunked
    while (start := place + 4 + form.size) <= (file_size if read else len(head)):
        chunk = read(place, start - place) if read and start > len(head) else head[place:start]
        if len(chunk) < start - place or not any(chunk[:4]):
            break
        (size,) = form.unpack_from(chunk, 4)
        if chunk.startswith(wanted):
            if head.startswith(b"RF64") and head.startswith(b"ds64", 12) and len(head) >= 36:
                place, form, (size,) = 24, _RF64_SIZE, _RF64_SIZE.unpack_from(head, 28)
            return StatedSize(size, file_size - start, start, place + 4, form)
        place = start + size + (size % 2 if form.size == 4 else 0)
    return None


def unfinished(head: bytes, file_size: int, read: Read) -> StatedSize | None:
    """The stated size, if more samples follow it. Chunks, tags and padding are no samples."""
    if head[36:40] == b"data" and 44 + int.from_bytes(head[40:44], "little") == file_size:
        return None  # the usual WAV file, for which the search below would be a notable cost
    size = stated_size(head, file_size, read)
    if not size or (spare := size.found - size.stated) < (_STRAY_BYTES if size.stated else 1):
        return None
    rest = read(size.start + size.stated, _MOST_PADDING)
    if size.stated and spare <= _MOST_PADDING and not any(rest):
        return None
    form = _CHUNKED.get(head[:4], (0, _AU_SIZE))[1]
    for after in (rest.lstrip(b"\0"), rest[size.stated % 2 :]):  # the second passes a pad byte
        is_named = len(after) >= 4 + form.size and _CHUNK_NAME.match(after)
        if after.startswith(_TAGS) or (is_named and form.unpack_from(after, 4)[0] < spare):
            return None
    return size


def finished(data: bytes) -> bytes:
    """The file with a header that counts all of its samples."""
    if not (size := unfinished(data, len(data), lambda at, count: data[at : at + count])):
        return data
    field = size.form.pack(min(size.found, 256**size.form.size - 1))
    return data[: size.place] + field + data[size.place + len(field) :]
