"""From folders, files, globs and URLs to the shards they stand for."""

import dataclasses
import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable

from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ShardFile, ShardInfo, some_of
from shardloader.formats.manifest import MAX_MANIFEST_BYTES, read_manifest
from shardloader.formats.storage.places import MANIFEST, Place, locate

SUFFIXES = (".npy", ".npz", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
INCOMPLETE = "_INCOMPLETE"
"""The marker that stands in a folder for as long as its corpus is not whole."""

_DATASETS_STATE = "state.json"
_WILDCARD = re.compile(r"[*?\[]")
_DIGITS = re.compile(r"([0-9]+)")

PathLike = str | os.PathLike[str]


def list_shards(
    source: PathLike | Iterable[PathLike], suffixes: tuple[str, ...] = SUFFIXES
) -> list[ShardFile]:
    """The shards of each source in turn, in natural order. No shard is opened."""
    sources = list(source) if isinstance(source, Iterable) and not _is_path(source) else [source]
    if not sources:
        raise ConfigError("the list of sources is empty; give a folder, file, glob or URL")
    lister = _Lister(suffixes)
    shards = []
    for item in sources:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            raise ConfigError(f"a source must be a folder, file, glob or URL, not {item!r:.80}")
        try:
            shards += lister.source(*locate(item))
        except OSError as error:
            raise DataError(f"{os.fspath(item)}: it cannot be listed ({error})") from error
    return shards


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts s2 before s10."""
    parts = _DIGITS.split(name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def split_pattern(place: Place, path: str) -> tuple[str, str]:
    """The folder in which a glob starts, and the pattern below it."""
    root, pattern = place.split(path)
    while _WILDCARD.search(root) and place.kind(root) is None:
        root, parent = place.split(root)
        pattern = f"{parent}/{pattern}"
    return root, pattern


def _is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


class _Lister:
    """Looks at each folder's marker and manifest once, however many of its files are named."""

    def __init__(self, suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._manifests: dict[str, dict[str, ShardInfo]] = {}

    def source(self, place: Place, path: str) -> list[ShardFile]:
        kind = place.kind(path)  # A name that exists is no pattern, whatever brackets it has.
        if kind == "folder":
            return self._files(place, path, self._folder(place, path))
        if kind == "file":
            root, name = place.split(path)
            # Joined again, a signed URL might be quoted in another way.
            return [dataclasses.replace(self._files(place, root, [name])[0], path=path)]
        root, pattern = split_pattern(place, path)
        if not _WILDCARD.search(pattern):
            raise ConfigError(f"{path}: there is no such file or folder")
        listed = self._manifest(place, root)
        # A web server may have no index page, and then only the manifest knows the names.
        names = self._matches(place, root, pattern) or set(fnmatch.filter(listed, pattern))
        if not names:
            raise ConfigError(f"{path}: no files match this pattern")
        return self._files(place, root, names)

    def _files(self, place: Place, root: str, names: Collection[str]) -> list[ShardFile]:
        shards = []
        manifests: dict[str, dict[str, ShardInfo]] = {}
        for name in sorted(names, key=natural_key):
            parent, _, base = name.rpartition("/")
            if parent not in manifests:
                folder = place.join(root, parent) if parent else root
                manifests[parent] = self._manifest(place, folder)
            info = manifests[parent].get(base) or self._manifests.get(root, {}).get(name)
            shards.append(ShardFile(place.join(root, name), name, info))
        return shards

    def _manifest(self, place: Place, folder: str) -> dict[str, ShardInfo]:
        if folder not in self._manifests:
            if place.load(place.join(folder, INCOMPLETE), MAX_MANIFEST_BYTES) is not None:
                raise DataError(
                    f"{folder}: this corpus is still being written, or its writing was "
                    f"interrupted (it has a file {INCOMPLETE}); wait, or run the writing again"
                )
            self._manifests[folder] = read_manifest(folder) or {}
        return self._manifests[folder]

    def _is_shard(self, name: str) -> bool:
        return name.lower().endswith(self._suffixes) and not _is_hidden(name)

    def _folder(self, place: Place, folder: str) -> set[str]:
        listed = self._manifest(place, folder)
        entries = place.entries(folder)
        if _DATASETS_STATE in entries and (saved := _datasets_files(place, folder)):
            return saved
        found = {name for name, is_folder in entries.items() if not is_folder}
        if names := {name for name in found if self._is_shard(name)} | listed.keys():
            return names
        folders = sorted(n for n, is_folder in entries.items() if is_folder and not _is_hidden(n))
        if folders:
            raise ConfigError(
                f"{folder}: it has no shards of its own, but the folders {some_of(folders, 10)}; "
                f"load one, such as {place.join(folder, folders[0])}, or all of them with "
                f"{place.join(folder, '*')}"
            )
        holds = f"only {some_of(sorted(found), 5)}" if found else "nothing"
        raise ConfigError(
            f"{folder}: no files match {', '.join('*' + s for s in self._suffixes)}; it holds "
            f"{holds}. `shardloader prep` makes shards of text and tables"
        )

    def _matches(self, place: Place, root: str, pattern: str) -> set[str]:
        matches = {n: d for n, d in place.glob(root, pattern).items() if not _is_hidden(n)}
        files = {name for name, is_folder in matches.items() if not is_folder}
        if shards := {name for name in files if self._is_shard(name)}:
            return shards
        if folders := matches.keys() - files:
            return {
                f"{folder}/{name}"
                for folder in folders
                for name in self._folder(place, place.join(root, folder))
            }
        # Shards need no suffix when a pattern picks them out.
        return {name for name in files if posixpath.basename(name) not in (MANIFEST, INCOMPLETE)}


def _is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".")


def _datasets_files(place: Place, folder: str) -> set[str]:
    """The files of a folder saved by Hugging Face `datasets`, which keeps caches beside them."""
    text = place.load(place.join(folder, _DATASETS_STATE), MAX_MANIFEST_BYTES)
    try:
        return {posixpath.basename(f["filename"]) for f in json.loads(text or "")["_data_files"]}
    except (ValueError, TypeError, KeyError, RecursionError):
        return set()  # Another program's state.json.
