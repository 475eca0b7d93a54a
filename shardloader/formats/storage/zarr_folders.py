"""A Zarr store as a folder of files, which is one shard with one size and one checksum."""

import hashlib
import os
from collections.abc import Iterator

from shardloader.formats.manifest import checksum

ARRAY_FILES = ("zarr.json", ".zarray")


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
