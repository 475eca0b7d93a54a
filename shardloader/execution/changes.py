"""Notices that the user has changed a dataset, a function or an array of which workers have a copy.

A digest covers what a pickle would hold. To keep it quick, large arrays and long containers of
objects are only sampled.
"""

import hashlib
import io
import sys
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.dtypes import as_array
from shardloader.execution.held import is_generator
from shardloader.execution.pickling import Pickler
from shardloader.memory.mapping import file_origin

_WHOLE_BYTES, _SAMPLED_ITEMS = 256 << 10, 64
# Steps of the golden ratio meet every column of an array, and every part of its rows.
_SAMPLED_PLACES = np.arange(1024) * 0.6180339887498949 % 1
_CONTAINERS = {list, tuple, set, frozenset, dict, defaultdict, OrderedDict}
_SKIPPED = "not compared"


def digests_of(datasets: Sequence[Any], functions: Any) -> dict[str, object]:
    """One for each part of them, or None for a part that does not pickle.

    Generators do not count, since the loader seeds them, and nor does an epoch that it sets."""
    parts = [("functions", functions), *_parts_of(datasets, "")]
    return {name: _digest_of(part) for name, part in parts}


def checksum_of(array: NDArray[Any]) -> str:
    """Of its values, or of its place in a file that is mapped for reading."""
    if origin := file_origin(array):
        return f"{origin} {array.strides}"
    if array.dtype.names:  # the bytes between the members are not defined
        return " ".join(checksum_of(array[name]) for name in array.dtype.names)
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if array.nbytes > _WHOLE_BYTES:
        array = array.flat[(_SAMPLED_PLACES * array.size).astype(np.int64)]
    return f"{_version_of(owner)} {zlib.crc32(array.tobytes())}"


def _version_of(tensor: Any) -> int:
    """torch counts the changes that it makes, though not those through `numpy()` or `data`."""
    with suppress(AttributeError, RuntimeError):  # it is no tensor, or one of inference mode
        return int(tensor._version)
    return 0


def _parts_of(datasets: Sequence[Any], path: str) -> Iterator[tuple[str, Any]]:
    """Their classes and attributes, also inside torch's `Subset` and `ConcatDataset`."""
    for number, dataset in enumerate(datasets):
        own = f"{path}{number}"
        if isinstance(dataset, list | tuple | dict | np.ndarray) or not hasattr(
            dataset, "__dict__"
        ):
            yield own, dataset
            continue
        yield own, type(dataset)
        for name, value in vars(dataset).items():
            if name == "dataset" or (name == "datasets" and isinstance(value, list | tuple)):
                yield from _parts_of([value] if name == "dataset" else value, f"{own}.{name}.")
            elif not (name in ("epoch", "_epoch") and hasattr(type(dataset), "set_epoch")):
                yield f"{own}.{name}", value


def _digest_of(value: Any) -> bytes | None:
    file = io.BytesIO()
    try:
        _Sampler(file).dump(value)
    except Exception:
        return None
    return hashlib.sha256(file.getbuffer()).digest()


class _Sampler(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, [], None, True, bool, None)
        self._seen: dict[int, Any] = {}  # they are kept, so that no id is used again
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())

    def persistent_id(self, value: Any) -> Any:
        """What is pickled in place of a value, or None for the value itself."""
        kind = type(value)
        if kind in (int, float, str, type):
            return None
        if kind is bytes:
            return hash(value)
        if issubclass(kind, self._tensor):
            try:
                value = as_array(value)
            except (TypeError, RuntimeError):  # NumPy lacks its dtype, layout or device
                return f"{id(value)} {_version_of(value)}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.shape} {value.dtype.str} {checksum_of(np.asarray(value))}"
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
        places = _SAMPLED_PLACES[:_SAMPLED_ITEMS] * len(items)
        return whole, [items[place] for place in places.astype(np.int64).tolist()]
