"""A saved NumPy array, in an .npy file or as a member of an .npz: its header and its bytes.

Versions 1 to 3 of the format are read. An array that is not compressed is mapped where it lies.
"""

import importlib
import io
import json
import math
import pickle
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.dtypes import dtype_of
from shardloader.errors import DataError
from shardloader.formats.storage.content import (
    SMALL_BYTES,
    Content,
    ContentFile,
    damaged,
    refuse_joined,
)

MAGIC = b"\x93NUMPY"
# Enough for some 40,000 structured fields, and still quick to parse.
MAX_HEADER_BYTES = 1 << 20
MAX_DIMENSIONS = 32
# An array with an axis of 0 takes no bytes, so the file's size does not bound its other axes.
MAX_EMPTY_ITEMS = 1 << 31
MAX_DIRECTORY_BYTES = 16 << 20

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 0x1
# Small enough that a piece is still in the CPU's cache when it is summed and put in its place.
_PIECE_BYTES = 256 << 10
_BEST_DEFLATE_RATIO = 1032
_USUAL_HEADER_BYTES = 128
# Where a header differs from JSON: text, Python 2's 3L, a last comma, tuples and constants.
_TOKEN = re.compile(
    r"""u?(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<number>\d)L|,(?=\s*+[]})])"""
    r"|[()]|True|False|None"
)
_JSON_OF = {"(": '{"": [', ")": "]}", "True": "true", "False": "false", "None": "null"}


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int
    """The header's own bytes; the data follow."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(first_bytes: Callable[[int], bytes], what: str) -> Header:
    """Parse a header, given a function that returns exactly the first n bytes or raises."""
    start = first_bytes(12)
    if not start.startswith(MAGIC):
        raise damaged(f"{what} does not begin as a NumPy array does")
    version = start[6]
    if version not in (1, 2, 3):
        raise DataError(
            f"{what} has .npy format version {version}, and versions 1 to 3 are known; "
            "upgrade shardloader, or save the array again"
        )
    text_at = 10 if version == 1 else 12
    length = int.from_bytes(start[8:text_at], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(
            f"the header of {what} claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
        )
    text = first_bytes(text_at + length)[text_at:]
    try:
        return _parse(text, version)
    except Exception as error:  # the parser and np.dtype raise a dozen kinds between them
        raise damaged(f"the header of {what} cannot be parsed ({str(error)[:200]})") from error


def check_dimensions(name: str, dimensions: int) -> None:
    if dimensions > MAX_DIMENSIONS:
        raise DataError(
            f"field {name!r} is nested too deeply: an array may have {MAX_DIMENSIONS} "
            "dimensions, rows included; flatten it, store it as JSON text, or leave it out"
        )


@lru_cache(maxsize=64)  # Shards of one corpus mostly share their headers.
def _parse(raw: bytes, version: int) -> Header:
    entries = _literal(raw.decode("utf-8" if version == 3 else "latin-1"))
    if not isinstance(entries, dict) or entries.keys() != {"descr", "shape", "fortran_order"}:
        raise ValueError("it must have the keys descr, fortran_order and shape")
    shape, fortran = entries["shape"], entries["fortran_order"]
    if not isinstance(shape, tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError("its shape is not a tuple of sizes")
    if not isinstance(fortran, bool):
        raise ValueError("its fortran_order is neither True nor False")
    dtype = dtype_of(entries["descr"])
    if dtype.shape:
        raise ValueError(f"no saved array has the dtype {dtype}")
    _check_dtype(dtype, len(shape))
    if 0 in shape and math.prod(n or 1 for n in shape) > MAX_EMPTY_ITEMS:
        raise ValueError(f"the shape {shape} is too large for an array without data")
    return Header(dtype, shape, fortran, len(raw) + (10 if version == 1 else 12))


def _literal(text: str) -> Any:
    """The value of a Python literal, by way of JSON. `ast.literal_eval` cannot be used: on
    Python 3.11, it can break any parse that another thread is in, or be broken by it."""

    def as_json(token: re.Match[str]) -> str:
        if quoted := token["text"]:
            escaped = quoted[1:-1].encode("latin-1", "backslashreplace")
            return json.dumps(escaped.decode("unicode_escape"))
        return token["number"] or _JSON_OF.get(token[0], "")

    def as_tuple(entries: dict[str, Any]) -> Any:
        return tuple(entries[""]) if entries.keys() == {""} else entries

    return json.loads(_TOKEN.sub(as_json, text), object_hook=as_tuple)


def _check_dtype(dtype: np.dtype[Any], dimensions: int) -> None:
    if dtype.itemsize <= 0 or dtype.kind not in "biufcmMOSUV":
        raise ValueError(f"the dtype {dtype} is of no size, or of an unknown kind")
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(f"it has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}")
    if dtype.shape:
        if dtype.base.shape:
            raise ValueError(f"the dtype {dtype} nests arrays directly")
        _check_dtype(dtype.base, dimensions + len(dtype.shape))
    for name in dtype.names or ():
        _check_dtype(dtype[name], dimensions)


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


class StoredArray:
    """Reads the header at once, and checks it against the bytes that are there."""

    def __init__(self, content: Content, member: Member | None = None) -> None:
        self.what = f"field {member.name.removesuffix('.npy')!r}" if member else "the array"
        self._content = content
        self._member = member or Member("", ZIP_STORED, 0, content.size, content.size, 0)
        self._decoded: NDArray[Any] | None = None
        self._start = b""  # as much as has been read of it
        if self._member.method != ZIP_STORED:
            self._check_deflated()
        self.header = read_header(self._first_bytes, self.what)
        self.pickled = self.header.dtype.hasobject
        self.mappable = self._member.method == ZIP_STORED and not self.pickled
        has = self._member.size - self.header.size
        self.nbytes = has if self.pickled else self.header.nbytes
        if self.nbytes > has:
            raise damaged(f"{self.what} is cut short (needs {self.nbytes:,} bytes, has {has:,})")
        self.spare_bytes = has - self.nbytes

    @property
    def decoded_bytes(self) -> int:
        """The memory it takes to get at any one row."""
        return 0 if self.mappable else self._member.size

    def view(self, start: int, stop: int) -> NDArray[Any]:
        """Rows for use while the file is open. The caller has checked the budget and pickling."""
        dtype, shape, fortran, header_size = self.header
        if not self.mappable or (fortran and len(shape) > 1):
            return self.whole()[start:stop]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        offset = self._member.offset + header_size + start * row_bytes
        raw = self._content.view(offset, (stop - start) * row_bytes, self.what)
        return np.ndarray((stop - start, *shape[1:]), dtype, raw)

    def keep(self, part: NDArray[Any]) -> NDArray[Any]:
        """A part of a view as an array that stays valid after the file is closed."""
        return self._content.keep(part) if self.mappable else np.ascontiguousarray(part)

    def whole(self) -> NDArray[Any]:
        if self._decoded is None:
            dtype, shape, fortran, header_size = self.header
            raw = self._unpack()[header_size:]
            if self.pickled:
                self._decoded = self._unpickle(raw)
            else:
                self._decoded = np.ndarray(shape, dtype, raw, order="F" if fortran else "C")
        return self._decoded

    def _check_deflated(self) -> None:
        member = self._member
        if member.method != ZIP_DEFLATED:
            raise DataError(
                f"{self.what} is packed with zip method {member.method}, which NumPy never "
                "writes; save it again with np.savez or np.savez_compressed"
            )
        if member.size > member.packed_size * _BEST_DEFLATE_RATIO:
            raise damaged(
                f"{self.what} claims {member.size:,} bytes, more than its "
                f"{member.packed_size:,} packed bytes can hold"
            )

    def _first_bytes(self, count: int) -> bytes:
        if count > len(self._start):
            member, what = self._member, f"the header of {self.what}"
            if count > member.size:
                raise damaged(f"{what} is cut short (needs {count:,} bytes, has {member.size:,})")
            most = max(count, min(_USUAL_HEADER_BYTES, member.size))
            if member.method == ZIP_STORED:
                self._start = self._content.read(member.offset, most, what)
            else:
                self._start = b"".join(self._inflate(most, step=4096))
        return self._start[:count]

    def _unpack(self) -> NDArray[np.uint8]:
        member = self._member
        if member.method == ZIP_STORED:
            return self._content.view(member.offset, member.size, self.what)
        raw = np.empty(member.size, np.uint8)
        zlib = _zlib()
        target, at, crc = raw.data, 0, 0
        for piece in self._inflate(member.size, step=_PIECE_BYTES // 4):
            target[at : at + len(piece)] = piece
            at += len(piece)
            crc = zlib.crc32(piece, crc)
        if crc != member.crc:
            raise damaged(f"{self.what} is damaged (its CRC does not match)")
        return raw

    def _inflate(self, count: int, step: int) -> Iterator[bytes]:
        """Exactly `count` bytes, however many the stream would give."""
        zlib = _zlib()
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        at, end = self._member.offset, self._member.offset + self._member.packed_size
        while count:
            packed = inflater.unconsumed_tail
            if not packed:
                packed = self._content.read(at, min(step, end - at), self.what)
                at += len(packed)
            try:
                piece = inflater.decompress(packed, min(count, _PIECE_BYTES))
            except zlib.error as error:
                raise damaged(f"{self.what} cannot be inflated ({error})") from None
            if not piece and (inflater.eof or not packed):
                raise damaged(f"{self.what} is cut short (it inflates {count:,} bytes too few)")
            count -= len(piece)
            yield piece

    def _unpickle(self, raw: NDArray[np.uint8]) -> NDArray[Any]:
        file = io.BytesIO(raw.data)
        try:
            # latin-1 is the one encoding that leaves the bytes of Python 2's arrays intact.
            array = _Unpickler(file, encoding="latin1").load()
        except Exception as error:
            raise damaged(f"{self.what} cannot be unpickled ({error!r})") from error
        if not isinstance(array, np.ndarray) or array.shape != self.header.shape:
            raise damaged(f"{self.what} does not hold the array that its header describes")
        self.spare_bytes = len(raw) - file.tell()
        return array


def spare_bytes_warning(count: int, what: str) -> str:
    return (
        f"{count:,} bytes after the end of {what} are not read; if several arrays were saved to "
        "one open file, save each to a file of its own"
    )


@cache
def _zlib() -> Any:
    """ISA-L's faster zlib if it is installed, since inflating is most of a compressed read."""
    try:
        return importlib.import_module("isal.isal_zlib")
    except ImportError:
        return importlib.import_module("zlib")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # NumPy 2 renamed numpy.core, and files travel both ways.
        core = "numpy.core." if np.__version__.startswith("1.") else "numpy._core."
        if module.startswith(("numpy.core.", "numpy._core.")):
            module = core + module.split(".", 2)[2]
        return super().find_class(module, name)
