"""The C library's memory calls. Python's own `mmap` holds a descriptor for every mapping."""

import ctypes
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p

AVAILABLE = os.name == "posix"
MADV_POPULATE_READ, MADV_POPULATE_WRITE = 22, 23  # Linux 5.14; the mmap module does not name them
_MFD_CLOEXEC, _MAP_FIXED = 1, 0x10

if AVAILABLE:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = c_void_p
    _libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
    _libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    for _call in (_libc.munmap, _libc.mlock, _libc.munlock):
        _call.argtypes = [c_void_p, c_size_t]
    munmap, madvise, mlock, munlock = _libc.munmap, _libc.madvise, _libc.mlock, _libc.munlock


def memfd_create(name: bytes) -> int:
    """Negative where there is none. conda's Python lacks `os.memfd_create`, even on Linux."""
    call = getattr(_libc, "memfd_create", None) if AVAILABLE else None
    return -1 if call is None else int(call(name, _MFD_CLOEXEC))


def mmap(size: int, protection: int, flags: int, fd: int, offset: int, at: int = 0) -> int:
    """With `at`, the mapping takes the place of what is there, in one step."""
    address: int = _libc.mmap(at, size, protection, flags | _MAP_FIXED * bool(at), fd, offset)
    if address == c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
    return address
