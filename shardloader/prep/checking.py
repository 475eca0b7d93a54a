"""`verify` compares shards with their manifest, and `index` writes a manifest for existing ones."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

from shardloader import formats
from shardloader.errors import ConfigError, DataError, ShardloaderError, redacted
from shardloader.formats import ReadOptions, ShardFile, ShardInfo
from shardloader.formats.storage.listing import natural_key
from shardloader.formats.storage.remote import request
from shardloader.prep.running import Threads, progress_bar
from shardloader.prep.saved import owned_names
from shardloader.prep.write.staging import is_shard

T = TypeVar("T")


@dataclass(frozen=True)
class Verification:
    shards: int
    problems: list[str]  # one a bad shard, starting with its path


def with_splits(sources: Sequence[str]) -> list[str]:
    """The sources, with a folder that was prepared in splits standing for those."""
    found = []
    for source in sources:
        inside = [Path(source, name) for name in owned_names(Path(source))]
        whole = not Path(source, formats.INCOMPLETE).exists()
        found += [str(path) for path in inside if whole and not path.suffix] or [source]
    return found


def map_shards(
    label: str, fn: Callable[[Any], T], shards: Sequence[Any], progress: bool | None
) -> list[T]:
    """`fn` of each shard, on threads and with a progress bar."""
    results = []
    with Threads() as threads, progress_bar(label, len(shards), " shards", progress) as bar:
        for result in threads.map(fn, shards):
            results.append(result)
            bar.update()
    return results


def verify(sources: Sequence[str], progress: bool | None = None) -> Verification:
    shards = []
    for source in with_splits(sources):
        listed = formats.list_shards(source)
        if not any(shard.info for shard in listed):
            raise ConfigError(
                f"{source}: there is no manifest with checksums to verify against; "
                "write one with `shardloader index` while the files are known to be good"
            )
        shards += listed
    problems = map_shards("verifying", _problem, shards, progress)
    return Verification(len(shards), [redacted(problem) for problem in problems if problem])


def _problem(shard: ShardFile) -> str | None:
    info = shard.info
    if info is None or info.checksum is None:
        return f"{shard.path}: has no checksum in the manifest, but would be loaded"
    try:
        size, checksum = _measure(shard.path)
    except FileNotFoundError:
        return f"{shard.path}: is missing"
    except OSError as error:
        return f"{shard.path}: cannot be read ({error})"
    except DataError as error:
        return str(error)
    if size != info.file_bytes:
        return f"{shard.path}: has {size:,} bytes where the manifest says {info.file_bytes:,}"
    return None if checksum == info.checksum else f"{shard.path}: does not match its checksum"


def _measure(path: str) -> tuple[int, str]:
    if not formats.is_url(path):
        return os.path.getsize(path), formats.checksum(path)
    # Past the download cache, which would vouch for its own copy instead of the server's.
    with NamedTemporaryFile() as copy:
        request(path, lambda system, inner: system.get_file(inner, copy.name))
        return _measure(copy.name)


def index(
    folder: str,
    allow_pickle: bool = False,
    progress: bool | None = None,
) -> dict[str, ShardInfo]:
    """Write the manifest of a local folder from its files as they are now.

    It describes every field, since a loader takes a field that it leaves out for missing.
    """
    path = Path(os.path.expanduser(folder))
    if not path.is_dir():
        raise ConfigError(f"{folder}: is not a local folder; give the folder that has the shards")
    if (path / formats.INCOMPLETE).exists():
        raise DataError(f"{folder}: its writing has not finished; wait, or run the writing again")
    if (path / formats.MANIFEST).exists() and _is_foreign(path):
        raise ConfigError(
            f"{path / formats.MANIFEST}: belongs to another program; rename it, and index again"
        )
    names = _shard_names(path)
    describe = partial(_entry, ReadOptions(allow_pickle=allow_pickle))
    found = map_shards("indexing", describe, [str(path / name) for name in names], progress)
    infos = dict(zip(names, found, strict=True))
    formats.write_manifest(path, infos)
    return infos


def _is_foreign(folder: Path) -> bool:
    """Whether the manifest is another program's. A newer one of ours is an error."""
    try:
        return formats.read_manifest(folder) is None
    except DataError as error:
        if "damaged" not in str(error):
            raise
        return False


def _shard_names(folder: Path) -> list[str]:
    """The shards that are there, whatever an old manifest lists."""
    try:
        return [shard.name for shard in formats.list_shards(folder) if os.path.exists(shard.path)]
    except ShardloaderError:
        names = [path.name for path in folder.iterdir() if is_shard(path)]
        if not names:
            raise
        return sorted(names, key=natural_key)


def _entry(options: ReadOptions, path: str) -> ShardInfo:
    try:
        info = formats.describe(path, options, lengths=True)
    except DataError as error:
        cause, _, advice = str(error).rpartition("; ")
        if "fields" not in advice:
            raise
        raise DataError(
            f"{cause}; a manifest describes all fields, so load this folder without one"
        ) from None
    return replace(info, checksum=formats.checksum(path))
