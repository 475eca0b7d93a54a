"""A Zarr store of version 2 or 3, or an open array of one, by way of zarr."""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardloader.columns.column import FieldType
from shardloader.errors import ConfigError, DataError
from shardloader.formats.manifest import checksum
from shardloader.formats.recent import Recent
from shardloader.formats.storage.content import CHANGED, damaged, open_content
from shardloader.formats.storage.folders import Sighting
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

# A store names its codecs, and some of those that are installed run code, as `pickle` does.
_CODECS = frozenset(
    {
        *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "pcodec", "zfpy"),
        *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
        *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
        *("bytes", "transpose", "sharding_indexed", "vlen-bytes", "vlen-utf8"),
    }
)
_ARRAY_FILES = ("zarr.json", ".zarray")
_sizes: Recent[int] = Recent(1 << 12, lambda _: 1)


class ZarrStore(Store):
    """The folder `root`, which must not change after it was first seen. The library's array is
    in the notes of each layout."""

    _root: str | None
    _since: Sighting
    _expected_bytes: int | None = None

    def decode(self, layout: ArrayLayout, start: int, stop: int) -> NDArray[Any]:
        if self._root and layout.notes["blosc"]:
            for key in _keys(layout, start, stop):
                _check_blosc(os.path.join(self._root, layout.path, key))
        rows: NDArray[Any] = layout.notes["array"][start:stop]
        return rows

    def raw_chunk(self, layout: ArrayLayout, place: Place) -> NDArray[np.uint8] | None:
        key = layout.notes["array"].metadata.encode_chunk_key(place)
        path = os.path.join(str(self._root), layout.path, key)
        with suppress(FileNotFoundError), open_content(path, transient=True) as content:
            return content.view(0, content.size, "a chunk")
        return None

    def absent(self, layout: ArrayLayout, start: int, stop: int) -> list[tuple[int, int, str]]:
        """None, since Zarr by default leaves out each chunk that holds only the fill value. That
        one was lost shows only in a store whose size a manifest has."""
        seen: set[str] = set()
        found = [key for key in _keys(layout, start, stop) if not self._has(layout, key, seen)]
        if found and self._root and self._expected_bytes is not None:
            root = self._root
            now = _sizes.get((root, self._since), lambda: folder_bytes(root))
            if now != self._expected_bytes:
                raise DataError(
                    f"the store has {now:,} bytes where {self._expected_bytes:,} were expected, "
                    f"and array {layout.path or 'data'!r} lacks {found[0]!r}; {CHANGED}"
                )
        return []

    def _has(self, layout: ArrayLayout, key: str, seen: set[str]) -> bool:
        """Whether a chunk is there. Raises if it, or a folder above it, has changed: that covers
        chunks that were removed, and metadata that were replaced."""
        if not self._root:
            sync = library("zarr.core.sync", "zarr").sync
            return bool(sync((layout.notes["array"].store_path / key).exists()))
        path = os.path.join(self._root, layout.path, key)
        found = self._unchanged(path)
        while path != self._root and (path := os.path.dirname(path)) not in seen:
            seen.add(path)
            if not self._unchanged(path) and path == self._root:
                raise DataError("the store was deleted while in use; put it back")
        return found

    def _unchanged(self, path: str) -> bool:
        """False if there is no such file."""
        try:
            status = os.lstat(path)
            target = os.stat(path) if stat.S_ISLNK(status.st_mode) else status
        except FileNotFoundError:
            return False
        swapped = path == self._root and target.st_ino != self._since.inode
        if swapped or max(status.st_ctime_ns, target.st_ctime_ns) > self._since.time_ns:
            raise DataError(
                f"the store was changed while in use, at {path}; make a new loader once it is "
                "written"
            )
        return True


class ZarrFolder(ZarrStore):
    def __init__(self, root: str, since: Sighting | None, expected_bytes: int | None) -> None:
        self._root, self._expected_bytes = os.path.abspath(root), expected_bytes
        self._since = since or Sighting.of(root)
        self.layouts = known_layouts.get((root, since) if since else None, self._read_layouts)
        self.size = folder_bytes(root) if expected_bytes is None else expected_bytes

    def _read_layouts(self) -> dict[str, ArrayLayout]:
        zarr, layouts = _zarr(), []
        store = zarr.storage.LocalStore(self._root, read_only=True)
        for path, file, metadata in _arrays_below(str(self._root), ""):
            if refusal := _refusal(metadata):
                layouts.append(ArrayLayout.refused(path, refusal))
                continue
            try:
                array = zarr.Array.from_dict(zarr.storage.StorePath(store, path), metadata)
            except Exception as error:
                layouts.append(ArrayLayout.refused(path, f"cannot be opened ({str(error)[:200]})"))
                continue
            self._unchanged(file)
            layouts.append(_layout(path, array, local=True))
        return dotted(layouts)


class OpenArray(ZarrStore):
    """An array that the user has opened. Changes are noticed only in a local folder."""

    def __init__(self, array: Any) -> None:
        local = isinstance(array.store, _zarr().storage.LocalStore)
        self._root = os.path.abspath(array.store.root / array.path) if local else None
        if self._root:
            self._since = Sighting.of(self._root)
        refusal = _refusal(array.metadata.to_dict())
        own = (
            ArrayLayout.refused("", refusal) if refusal else _layout("", array, local, is_open=True)
        )
        self.layouts = {"data": own}


def arrays_below(group: Any) -> dict[str, Any]:
    """The arrays of an open group at any depth, by their paths."""
    members = sorted(group.members(max_depth=None), key=lambda member: member[0])
    return {path: member for path, member in members if hasattr(member, "shape")}


def _zarr() -> Any:
    zarr = library("zarr", "zarr")
    if zarr.__version__.startswith("2."):
        raise ConfigError(f"reading it needs zarr 3.1 or later; {install_hint('zarr')}")
    return zarr


def _arrays_below(root: str, path: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each array's path, the file of its metadata, and those. Consolidated ones may be stale."""
    folder = os.path.join(root, path)
    for file in (os.path.join(folder, name) for name in _ARRAY_FILES):
        if os.path.exists(file):
            with open(file, "rb") as stream, library_errors(f"{file} is damaged"):
                metadata = json.load(stream)
                is_array = metadata.get("node_type") != "group"
            if is_array and os.path.exists(extra := os.path.join(folder, ".zattrs")):  # version 2
                with open(extra, "rb") as stream, library_errors(f"{extra} is damaged"):
                    metadata.setdefault("attributes", json.load(stream))
            if is_array:
                yield path, file, metadata
                return
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and entry.name[0] != ".")
    for name in names:
        yield from _arrays_below(root, os.path.join(path, name))


def _codecs(metadata: Any) -> Iterator[str]:
    """The names of all codecs in the order of writing, those inside of shards too."""
    if isinstance(metadata, Mapping):
        for key in ("filters", "compressor", "codecs", "index_codecs"):
            own = metadata.get(key) or []
            for codec in own if isinstance(own, list | tuple) else [own]:
                if not isinstance(codec, Mapping):
                    yield str(codec)
                    continue
                settings = codec.get("configuration")
                parts = (part for part in (codec, settings) if isinstance(part, Mapping))
                yield from (str(part["id"]) for part in parts if "id" in part)
                if "name" in codec:
                    yield str(codec["name"]).removeprefix("numcodecs.")
                yield from _codecs(settings)


def _refusal(metadata: Mapping[str, Any]) -> str | None:
    if unknown := [name for name in _codecs(metadata) if name not in _CODECS]:
        return f"has the codec {unknown[0]!r}, which is not known to be safe to run"
    return None


def _layout(path: str, array: Any, local: bool, is_open: bool = False) -> ArrayLayout:
    metadata, dtype = array.metadata.to_dict(), array.dtype
    codecs = list(_codecs(metadata))
    layout = ArrayLayout(path, array.shape, dtype, chunks=array.chunks, fill_value=array.fill_value)
    layout.notes.update(array=array, blosc=codecs[-1:] == ["blosc"] and not array.shards)
    if dtype.kind in "OT":
        layout.variable = FieldType("text" if "vlen-utf8" in codecs else "binary")
        if array.ndim > 1:
            layout.refusal = "holds strings of varying size on several axes"
    elif local and dtype.kind in "biufc" and metadata.get("order", "C") == "C":
        big = codecs == ["bytes"] and "big" in str(metadata["codecs"])
        layout.raw = codecs in ([], ["bytes"]) and not big
    if layout.fill_value is None:
        layout.fill_value = np.zeros((), dtype)[()]
    # In version 2, xarray keeps `_FillValue` as the array's own fill value.
    by_xarray = metadata["zarr_format"] == 2 and "_ARRAY_DIMENSIONS" in array.attrs
    layout.unpack(Packing.of(dtype, array.attrs, array.fill_value if by_xarray else None), is_open)
    return layout


def _keys(layout: ArrayLayout, start: int, stop: int) -> Iterator[str]:
    """The keys of the files that have a part of these rows."""
    array = layout.notes["array"]
    size, *sizes = array.shards or array.chunks
    across = (range(-(-length // own)) for length, own in zip(layout.shape[1:], sizes, strict=True))
    for place in product(range(start // size, -(-stop // size)), *across):
        yield array.metadata.encode_chunk_key(place)


def _check_blosc(path: str) -> None:
    """Blosc trusts the size in its header, and would decode what lies beyond a shorter chunk."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        claimed = int.from_bytes(file.read(16)[12:], "little")
        if claimed > (size := os.fstat(file.fileno()).st_size) or size < 16:
            raise damaged(f"the chunk {path} is cut short")


def folder_bytes(root: str) -> int:
    return sum(entry.stat().st_size for entry in _files(root))


def folder_checksum(root: str) -> str:
    """It covers the name and the content of each file."""
    digest = hashlib.sha256()
    for path in sorted(entry.path for entry in _files(root)):
        digest.update(os.fsencode(f"{os.path.relpath(path, root)}\0{checksum(path)}\0"))
    return "sha256:" + digest.hexdigest()


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    """Hidden files are left out, but for those of Zarr's version 2."""
    with os.scandir(folder) as found:
        entries = [entry for entry in found if entry.name[0] != "." or entry.name[:2] == ".z"]
    for entry in entries:
        yield from _files(entry.path) if entry.is_dir() else [entry]
