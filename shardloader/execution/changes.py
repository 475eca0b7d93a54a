"""Notices that the user has changed a dataset, a function or an array of which workers have a copy.

A digest covers what a pickle would hold. To keep it quick, large arrays and long containers of
objects are only sampled.
"""

import hashlib
import io
import sys
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.execution.held import is_generator
from shardloader.execution.pickling import Pickler
from shardloader.memory.mapping import file_origin

_WHOLE_BYTES, _SAMPLED_ITEMS = 256 << 10, 64
# Steps of the golden ratio meet every column of an array, and every part of its rows.
_SAMPLED_PLACES = np.arange(1024) * 0.6180339887498949 % 1
_CONTAINERS = {list, tuple, set, frozenset, dict, defaultdict, OrderedDict}
_SKIPPED = "not compared"


def digest_of(value: Any, ignored: Collection[Any] = ()) -> bytes | None:
    """It is the same until `value` changes, and None if that does not pickle. Generators do not
    count, since the loader seeds them, and nor does the epoch of the datasets in `ignored`."""
    file = io.BytesIO()
    try:
        _Sampler(file, ignored).dump(value)
    except Exception:  # such as a file that a look at one item has opened
        return None
    return hashlib.sha256(file.getbuffer()).digest()


def checksum_of(array: NDArray[Any]) -> int:
    """Of its values. It is 0 for a mapped file, of which a sample may take long to read."""
    if file_origin(array) or isinstance(array, np.memmap):
        return 0
    if array.nbytes > _WHOLE_BYTES:
        array = array.flat[(_SAMPLED_PLACES * array.size).astype(np.int64)]
    return zlib.crc32(array.tobytes())


class _Sampler(Pickler):
    def __init__(self, file: io.BytesIO, ignored: Collection[Any]) -> None:
        super().__init__(file, [], None, True, bool, None)
        self._ignored = {id(vars(each)) for each in ignored if hasattr(each, "__dict__")}
        self._seen: dict[int, Any] = {}  # they are kept, so that no id is used again
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())

    def persistent_id(self, value: Any) -> Any:
        """What is pickled in place of a value, or None for the value itself."""
        kind = type(value)
        if kind in (int, float, str, type):
            return None
        if kind is bytes:
            return hash(value)
        if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
            return f"{value.shape} {value.dtype.str} {checksum_of(np.asarray(value))}"
        if issubclass(kind, self._tensor):
            return _described_tensor(value)
        if kind is dict and id(value) in self._ignored:
            return [item for item in value.items() if item[0] not in ("epoch", "_epoch")]
        if kind in _CONTAINERS and len(value) > _SAMPLED_ITEMS:
            return self._sampled(value)
        return _SKIPPED if is_generator(value) else None

    def _sampled(self, container: Any) -> Any:
        """All items count by their hashes or identities, and a few by what they hold."""
        if id(container) in self._seen:
            return _SKIPPED
        self._seen[id(container)] = container
        items = (*container, *(container.values() if isinstance(container, dict) else ()))
        try:
            whole = hash(items)
        except TypeError:
            whole = hash(tuple(map(id, items)))
        return whole, items[:: len(items) // _SAMPLED_ITEMS + 1]


def _described_tensor(tensor: Any) -> str:
    """torch counts the changes that it makes, though not those through `numpy()` or `data`."""
    version = checksum = 0
    with suppress(RuntimeError):  # it was made in inference mode
        version = tensor._version
    with suppress(TypeError, RuntimeError):  # NumPy lacks its dtype, layout or device
        checksum = checksum_of(tensor.detach().numpy())
    return f"{tensor.shape} {version} {checksum}"
