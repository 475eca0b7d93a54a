"""Notices that the user has changed a dataset, a function or an array of which workers have a copy.

A digest covers what a pickle would hold. There is one for each attribute, so that one which does
not pickle hides no change to another.
"""

import sys
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.dtypes import as_array
from shardloader.execution.epochs import EPOCH_ATTRIBUTES, wrapped_datasets
from shardloader.execution.held import is_generator, is_users_class
from shardloader.execution.pickling import Pickler
from shardloader.memory.mapping import extent, file_origin, spanned_bytes

# Steps of the golden ratio meet every column of an array, and every part of its rows.
_SAMPLED_PLACES = np.arange(1024) * 0.6180339887498949 % 1
# A weighted sum of each 4 KiB is several times as quick as a CRC of all bytes. The weights are
# odd, so that a change of any one word shows.
_WEIGHTS = np.random.PCG64(0).random_raw(512) | np.uint64(1)
_FEW_BYTES = 64 << 10
# A pickler is five times as quick while its table of the objects that it has seen fits the cache.
_ITEMS_AT_ONCE = 1 << 14
Path = tuple[str, ...]


class Snapshot:
    """The digests of some objects at one moment. Generators do not count, since the loader seeds
    them, and nor do the epochs of the datasets that it has `told` one. `whole` is as for
    `checksum_of`."""

    def __init__(self, roots: Mapping[str, Any], told: Iterable[Any], whole: bool) -> None:
        self._told = set(map(id, told))
        self._opened: dict[int, Path] = {}  # the objects whose attributes are parts of their own
        self._alive: list[Any] = []  # the same, since `__getstate__` may give some that are new
        parts: dict[Path, Any] = {}
        for name, root in roots.items():
            self._add(parts, (name,), root, True)
        distinct = {id(part): part for part in parts.values()}
        digests = {key: self._digest_of(part, whole) for key, part in distinct.items()}
        self._digests = {path: digests[id(part)] for path, part in parts.items()}
        self._filled = {path for path, part in parts.items() if not _is_blank(part)}
        self._callable = {path for path, part in parts.items() if callable(part)}

    @property
    def unpicklable(self) -> list[Path]:
        return [path for path, digest in self._digests.items() if digest is None]

    def differs_from(self, before: "Snapshot") -> bool:
        """A file that a look at one item has opened is no change, since workers open their own.
        That is whatever does not pickle, in an attribute that was blank."""
        files = {*self.unpicklable} - before._filled - self._callable
        paths = (self._digests.keys() | before._digests.keys()) - files
        return any(self._digests.get(path) != before._digests.get(path, -1) for path in paths)

    def _digest_of(self, part: Any, whole: bool) -> int | None:
        """None if it does not pickle."""
        pickler = _DigestPickler(file := _Checksum(), self._opened, whole)
        starts = range(0, len(part), _ITEMS_AT_ONCE) if type(part) in (list, tuple) else ()
        with suppress(Exception):
            for some in [part[start : start + _ITEMS_AT_ONCE] for start in starts] or [part]:
                pickler.dump(some)
                pickler.clear_memo()
            return file.crc
        return None

    def _add(self, parts: dict[Path, Any], path: Path, value: Any, is_root: bool = False) -> None:
        state = _state_of(value) if is_root or is_users_class(type(value)) else None
        if id(value) in self._opened or not isinstance(state, dict):
            parts[path] = value
            return
        self._opened[id(value)], parts[path] = path, type(value)
        self._alive.append(value)
        wrapped = wrapped_datasets(value)
        for name, part in state.items():
            if part is wrapped:
                for number, dataset in enumerate(wrapped):
                    self._add(parts, (*path, f"{name}[{number}]"), dataset, True)
            elif not (name in EPOCH_ATTRIBUTES and id(value) in self._told):
                self._add(parts, (*path, str(name)), part, bool(wrapped) and part is wrapped[0])


def _is_blank(value: Any) -> bool:
    """Whether it is None, or a container of nothing else."""
    if type(value) in (list, dict):
        return all(own is None for own in (value.values() if type(value) is dict else value))
    return value is None


def _state_of(value: Any) -> Any:
    """What a pickle of it would hold, unless it is more than an object with attributes."""
    with suppress(Exception):
        _, arguments, state, *items = value.__reduce_ex__(2)
        if len(arguments) == 1 and not any(items):
            return vars(value) if state is None else state
    return None


def checksum_of(array: NDArray[Any], whole: bool) -> str:
    """Of its values, or of its place in a file that is mapped for reading. Unless it is `whole`,
    only a sample of the values counts."""
    if origin := file_origin(array):
        return f"{origin} {array.strides}"
    if array.dtype.names:  # the bytes between the members are not defined
        return " ".join(checksum_of(array[name], whole) for name in array.dtype.names)
    if array.nbytes <= _FEW_BYTES:
        return str(zlib.crc32(array.tobytes()))
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    crc = zlib.crc32(array.flat[(_SAMPLED_PLACES * array.size).astype(np.int64)].tobytes())
    if whole and not array.dtype.hasobject:
        overlaps = min(array.strides) >= 0 and extent(array) < array.nbytes
        crc = _crc_of_all(spanned_bytes(array) if overlaps else array, crc)
    return f"{_version_of(owner)} {crc}"


def _crc_of_all(array: NDArray[Any], crc: int) -> int:
    """Rows that are not adjacent are copied, about 512 KiB at a time."""
    array = array.T if array.flags.f_contiguous else array
    step = max(len(array) * (512 << 10) // array.nbytes, 1)
    for start in range(0, len(array), step):
        data = np.ascontiguousarray(array[start : start + step]).reshape(-1).view(np.uint8)
        blocks, rest = np.split(data, [len(data) - len(data) % _WEIGHTS.nbytes])
        words, crc = blocks.view(np.uint64).reshape(-1, len(_WEIGHTS)), zlib.crc32(rest.data, crc)
        for own in (words, words >> np.uint64(32)):  # In the first sum, two top bits cancel.
            crc = zlib.crc32(np.einsum("ij,j->i", own, _WEIGHTS).data, crc)
    return crc


def _version_of(tensor: Any) -> int:
    """torch counts the changes that it makes, though not those through `numpy()` or `data`."""
    with suppress(AttributeError, RuntimeError):  # it is no tensor, or one of inference mode
        return int(tensor._version)
    return 0


class _Checksum:
    """A file that keeps only the CRC of what is written to it."""

    crc = 0

    def write(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)


class _DigestPickler(Pickler):
    def __init__(self, file: Any, opened: Mapping[int, Path], whole: bool) -> None:
        super().__init__(file, [], None, False, lambda array: False, None)
        self._opened, self._whole = opened, whole
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())

    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is np.ndarray or isinstance(value, np.number)
        if plain and value.nbytes <= _FEW_BYTES and (dtype := value.dtype).kind in "biufc":
            # A dataset may hold millions of these, so they take the shortest way.
            return int, (hash((value.tobytes(), value.shape, dtype.num)),)
        if isinstance(value, self._tensor):
            try:
                value = as_array(value)
            except (TypeError, RuntimeError):  # NumPy lacks its dtype, layout or device
                return str, (f"{id(value)} {_version_of(value)}",)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            checksum = checksum_of(np.asarray(value), self._whole)
            return str, (f"{value.shape} {value.dtype.str} {checksum}",)
        if id(value) in self._opened or is_generator(value):
            return str, (self._opened.get(id(value)),)
        return super().reducer_override(value)
