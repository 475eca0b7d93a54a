"""One saved NumPy array: a whole .npy file, or a member of an .npz."""

import importlib
import io
import math
import pickle
from collections.abc import Iterator
from functools import cache
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED

import numpy as np
from numpy.typing import NDArray

from shardloader.errors import DataError
from shardloader.formats.numpy.archive import Member
from shardloader.formats.numpy.header import read_header
from shardloader.formats.storage.content import Content, damaged

# Small enough that a piece is still in the CPU's cache when it is summed and put in its place.
_PIECE_BYTES = 256 << 10
_BEST_DEFLATE_RATIO = 1032


class StoredArray:
    """Reads the header at once, and checks it against the bytes that are there."""

    def __init__(self, content: Content, member: Member | None = None) -> None:
        self.what = f"field {member.name.removesuffix('.npy')!r}" if member else "the array"
        self._content = content
        self._member = member or Member("", ZIP_STORED, 0, content.size, content.size, 0)
        self._decoded: NDArray[Any] | None = None
        self._check_packing()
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
        return _typed(raw, dtype, (stop - start, *shape[1:]), fortran=False)

    def keep(self, part: NDArray[Any]) -> NDArray[Any]:
        """A part of a view, fit to outlive the open file."""
        return self._content.keep(part) if self.mappable else np.ascontiguousarray(part)

    def whole(self) -> NDArray[Any]:
        if self._decoded is None:
            dtype, shape, fortran, header_size = self.header
            raw = self._unpack()[header_size:]
            if self.pickled:
                self._decoded = self._unpickle(raw)
            else:
                self._decoded = _typed(raw[: self.nbytes], dtype, shape, fortran)
        return self._decoded

    def _check_packing(self) -> None:
        member = self._member
        if member.method not in (ZIP_STORED, ZIP_DEFLATED):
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
        member, what = self._member, f"the header of {self.what}"
        if count > member.size:
            raise damaged(f"{what} is cut short (needs {count:,} bytes, has {member.size:,})")
        if member.method == ZIP_STORED:
            return self._content.read(member.offset, count, what)
        return b"".join(self._inflate(count, step=4096))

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
    """ISA-L's twin of zlib where it is installed: inflating is most of a compressed read."""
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


def _typed(
    raw: NDArray[np.uint8], dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool
) -> NDArray[Any]:
    if not raw.size:
        return np.ndarray(shape, dtype)
    return raw.view(dtype).reshape(shape, order="F" if fortran else "C")
