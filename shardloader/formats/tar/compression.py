"""Tells a tar by its first bytes, and decodes a compressed one."""

import tarfile
from collections.abc import Callable
from typing import Any

from shardloader.errors import DataError
from shardloader.formats.compression import decompressor
from shardloader.formats.info import ReadOptions
from shardloader.formats.storage.content import Content, ContentFile, MemoryContent, damaged

_CHUNK_BYTES = 16 << 20
_NO_DAMAGE = (DataError, MemoryError, ImportError)


def is_tar(content: Content, named_so: bool) -> bool:
    """`named_so` decides for a file that is empty of members, or too damaged to tell."""
    start = content.head(tarfile.BLOCKSIZE)
    if opener := _opener(start):
        try:
            with opener(ContentFile(content)) as stream:
                start = stream.read(tarfile.BLOCKSIZE)
        except _NO_DAMAGE:
            raise
        except Exception:  # Each decoder has errors of its own.
            return named_so
    likely = start[257:262] == b"ustar" or (bool(start) and not any(start))
    return _is_header(start) or (named_so and likely)


def is_compressed(content: Content) -> bool:
    return _opener(content.head(tarfile.BLOCKSIZE)) is not None


def decoded(content: Content, options: ReadOptions) -> Content:
    """The plain tar: the file itself, or all of it in memory if it is compressed."""
    if not (opener := _opener(content.head(tarfile.BLOCKSIZE))):
        return content
    data = bytearray()
    try:
        with opener(ContentFile(content)) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                check_budget(len(data) + len(chunk), options)
                data += chunk
    except _NO_DAMAGE:
        raise
    except Exception as error:
        raise damaged(f"the compressed tar is damaged or cut short ({error})") from error
    return MemoryContent(data)


def check_budget(nbytes: int, options: ReadOptions) -> None:
    remedy = "decompress it, since a plain tar is read by offset, or pass a larger memory_budget"
    options.check_budget("the compressed tar, or its beginning alone,", nbytes, remedy)


def _opener(start: bytes) -> Callable[[Any], Any] | None:
    # A plain tar begins with a member's name, which may be like any magic string.
    return None if _is_header(start) else decompressor(start)


def _is_header(block: bytes) -> bool:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    # tarfile also takes an empty checksum, if the bytes happen to add up to 0 as signed numbers.
    return header.chksum > 0
