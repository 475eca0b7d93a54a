"""An HDF5 file, or an open dataset of one, by way of h5py."""

import hashlib
import importlib
import io
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import FieldType
from shardloader.errors import DataError, RefusedError
from shardloader.formats.info import ReadOptions
from shardloader.formats.storage.content import SMALL_BYTES, Content, ContentFile, FileContent
from shardloader.formats.storage.file_systems import is_url
from shardloader.formats.stores.packing import Packing
from shardloader.formats.stores.store import (
    ArrayLayout,
    Place,
    Store,
    dotted,
    known_layouts,
    library,
    library_errors,
)
from shardloader.wording import install_hint

_DAMAGED = "it is damaged, cut short, or still being written"
ELSEWHERE = "lies in another file, and such links are not followed"
# Links that lead to one another could otherwise make endless paths, or billions of them.
_MOST_STEPS = _MOST_NAMES = 256


class Hdf5Store(Store):
    def decode(self, layout: ArrayLayout, start: int, stop: int) -> NDArray[Any]:
        dataset = self._dataset(layout)
        if layout.variable and layout.variable.kind == "text":
            dataset = dataset.asstr()
        rows: NDArray[Any] = dataset[start:stop]
        return rows

    def absent(self, layout: ArrayLayout, start: int, stop: int) -> list[tuple[int, int, str]]:
        if layout.offset is not None or (places := self._places(layout)) is None:
            return []
        size = layout.chunks[0] if layout.chunks else layout.shape[0]
        first = start // size
        found = np.argwhere(places[first : -(-stop // size)] < 0)
        found[:, 0] += first
        name = "the chunk {}" if layout.chunks else "the values"
        missing = map(tuple, found.tolist())
        return [(own[0] * size, (own[0] + 1) * size, name.format(own)) for own in missing]

    def _dataset(self, layout: ArrayLayout) -> Any:
        raise NotImplementedError

    def _places(self, layout: ArrayLayout) -> NDArray[np.int64] | None:
        """Where each chunk begins in the file, or -1. None if they are all there and decoded."""
        if "places" not in layout.notes:
            with library_errors(_DAMAGED):
                layout.notes["places"] = _find_chunks(self._dataset(layout).id, layout)
        return layout.notes["places"]  # type: ignore[no-any-return]


class Hdf5File(Hdf5Store):
    """h5py opens the file only if its layouts are not known yet, or something must be decoded."""

    content: Content

    def __init__(self, path: str, content: Content, held: ExitStack) -> None:
        self.content, self.size, self._held = content, content.size, held
        self._path = None if is_url(path) else path
        self._datasets: dict[str, Any] = {}
        stamp = content.stamp
        if content.size < SMALL_BYTES:  # Such a file has been read whole, and has no stamp.
            stamp = hashlib.sha256(content.head(SMALL_BYTES)).digest()
        self.layouts = known_layouts.get(stamp, self._read_layouts)

    def raw_chunk(self, layout: ArrayLayout, place: Place) -> NDArray[np.uint8] | None:
        offset = int(self._places(layout)[place])  # type: ignore[index]
        size = math.prod(layout.chunks or ()) * layout.dtype.itemsize
        if offset < 0:
            return None
        if isinstance(self.content, FileContent):
            return self.content.mapped()[offset : offset + size]
        return self.content.view(offset, size, "a chunk")

    @cached_property
    def _file(self) -> Any:
        h5py, content = library("h5py", "hdf5"), self.content
        # Through a file object, each chunk would wait for the GIL. With a driver of its own, the
        # file shares nothing with a handle that the user has open.
        source, driver = (self._path, "stdio") if self._path else (_File(content), "fileobj")
        file = h5py.File(source, "r", driver=driver, locking=False, rdcc_nbytes=0)
        return self._held.enter_context(file)

    def _dataset(self, layout: ArrayLayout) -> Any:
        if layout.path not in self._datasets:
            self._datasets[layout.path] = self._file[layout.path]
        return self._datasets[layout.path]

    def _read_layouts(self) -> dict[str, ArrayLayout]:
        with library_errors(_DAMAGED):
            found = datasets_below(self._file).items()
            return dotted([self._layout(path, dataset) for path, dataset in found])

    def _layout(self, path: str, dataset: Any) -> ArrayLayout:
        if dataset is None:
            return ArrayLayout.refused(path, ELSEWHERE)
        layout, h5t = _layout(path, dataset), library("h5py", "hdf5").h5t
        if layout.refusal or layout.variable or not layout.shape or dataset.dtype.shape:
            return layout
        if layout.packing or dataset.id.get_type() != h5t.py_create(dataset.dtype, logical=True):
            return layout
        if layout.chunks:
            # Releases of HDF5 disagree on whether a chunk's place counts a user block.
            return replace(layout, raw=not (_filters(dataset) or self._file.userblock_size))
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
        if offset is not None:
            self.content.require(offset, layout.shape[0] * layout.row_bytes, f"array {path!r}")
        return replace(layout, offset=offset)


class OpenDataset(Hdf5Store):
    """A dataset that the user has opened. One that can be written to is the user's to watch."""

    def __init__(self, dataset: Any) -> None:
        self._own, file = dataset, dataset.file
        self.layouts = {"data": _layout("", dataset, is_open=True)}
        watched = file.mode == "r" and file.driver == "sec2" and not file.swmr_mode
        self._descriptor = file.id.get_vfd_handle() if watched else None
        self._version = self._written()

    def absent(self, layout: ArrayLayout, start: int, stop: int) -> list[tuple[int, int, str]]:
        if not self._own:
            raise RefusedError("its HDF5 file was closed; keep it open, or give its path")
        if self._written() != self._version:
            raise DataError("its HDF5 file was changed while in use; make a new loader")
        return super().absent(layout, start, stop)

    def _dataset(self, layout: ArrayLayout) -> Any:
        return self._own

    def _written(self) -> tuple[int, int] | None:
        status = None if self._descriptor is None else os.fstat(self._descriptor)
        return status and (status.st_size, status.st_mtime_ns)


class _File(ContentFile):
    def readinto(self, buffer: Any) -> int:
        return io.BytesIO(self.read(len(buffer))).readinto(buffer)


def datasets_below(group: Any) -> dict[str, Any]:
    """The datasets at any depth, by their paths. One whose values lie in another file is None."""
    h5py, names = library("h5py", "hdf5"), Counter[Any]()

    def visit(parent: Any, prefix: str, above: set[Any]) -> Iterator[tuple[str, Any]]:
        for name in parent:
            item = _linked(parent, name, h5py)
            if isinstance(item, h5py.ExternalLink):
                yield prefix + name, None
            elif isinstance(item, h5py.Dataset):
                yield prefix + name, None if item.is_virtual or item.external else item
            elif isinstance(item, h5py.Group) and item.id not in above:
                names[item.id] += 1
                if names[item.id] <= _MOST_NAMES:
                    yield from visit(item, f"{prefix}{name}/", above | {item.id})

    return dict(visit(group, "", {group.id}))


def _linked(item: Any, name: str, h5py: Any) -> Any:
    """What a name in a group leads to, or None. Opening a soft link could open another file, so it
    is followed step by step, and an external link on the way is returned as it is."""
    steps = [name]
    for _ in range(_MOST_STEPS):
        link = (
            item.get(step := steps.pop(0), getlink=True) if isinstance(item, h5py.Group) else None
        )
        if isinstance(link, h5py.SoftLink):
            item = item["/"] if link.path.startswith("/") else item
            steps[:0] = [own for own in link.path.split("/") if own not in ("", ".")]
        elif isinstance(link, h5py.HardLink):
            item = item[step]
        else:
            return link
        if not steps:
            return item
    return None


def _layout(path: str, dataset: Any, is_open: bool = False) -> ArrayLayout:
    h5py, shape = library("h5py", "hdf5"), dataset.shape or ()
    try:
        dtype = dataset.dtype
    except TypeError:
        return ArrayLayout.refused(path, "has a type that NumPy cannot hold")
    if not shape:
        return ArrayLayout(path, shape, dtype)
    chunks = dataset.chunks and dataset.chunks + dtype.shape
    layout = ArrayLayout(path, shape + dtype.shape, _without_metadata(dtype.base), chunks=chunks)
    if not dtype.hasobject:
        layout.fill_value = 0 if dtype.shape else dataset.fillvalue
        layout.unpack(Packing.of(layout.dtype, dataset.attrs), is_open)
    elif len(shape) == 1 and (string := h5py.check_string_dtype(dtype)):
        layout.variable = FieldType("text" if string.encoding == "utf-8" else "binary")
        layout.fill_value = "" if string.encoding == "utf-8" else b""
    elif len(shape) == 1 and (item := h5py.check_vlen_dtype(dtype)) and item.kind in "biufc":
        layout.variable = FieldType("ragged", _without_metadata(item).newbyteorder("="))
    else:
        layout.refusal = "holds references, or values of varying size in records or on several axes"
    for number in _filters(dataset) if chunks else ():
        if not h5py.h5z.filter_avail(number):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            hint = install_hint("hdf5-filters")
            layout.refusal = f"needs the HDF5 filter {number} (for the usual ones, {hint})"
    return layout


def _filters(dataset: Any) -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(place)[0] for place in range(settings.get_nfilters())]


def _without_metadata(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """h5py notes encodings and the names of enums there."""
    return np.dtype(dtype.str) if dtype.metadata else dtype


def _find_chunks(dataset: Any, layout: ArrayLayout) -> NDArray[np.int64] | None:
    if not layout.chunks:
        return None if dataset.get_storage_size() else np.array([-1])
    chunks = layout.chunks[: dataset.rank]
    grid = [-(-length // size) for length, size in zip(layout.shape, chunks, strict=False)]
    if not layout.raw and dataset.get_num_chunks() == math.prod(grid):
        return None
    ReadOptions().check_budget("its table of chunks", 8 * math.prod(grid), "write larger chunks")
    found: list[tuple[int, ...]] = []
    dataset.chunk_iter(lambda chunk: found.append((chunk.byte_offset, *chunk.chunk_offset)))
    table, places = np.array(found, np.int64).reshape(-1, len(grid) + 1), np.full(grid, -1)
    places[tuple((table[:, 1:] // chunks).T)] = table[:, 0]
    return places
