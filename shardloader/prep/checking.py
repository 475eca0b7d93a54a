"""`verify` compares shards with their manifest, and `index` writes a manifest for existing ones."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

from shardloader.errors import ConfigError, DataError, redacted
from shardloader.formats import megatron
from shardloader.formats.documents import TokenFormat, describe_flat
from shardloader.formats.info import ReadOptions, ShardFile, ShardInfo
from shardloader.formats.manifest import checksum, read_manifest, write_manifest
from shardloader.formats.shards import describe, open_reader
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.listing import INCOMPLETE, SUFFIXES, list_shards, natural_key
from shardloader.formats.storage.naming import is_tar_name
from shardloader.formats.storage.places import MANIFEST
from shardloader.formats.storage.remote import is_url, request
from shardloader.formats.tar.reader import TarReader, saved_index_name
from shardloader.formats.tokens import TOKEN_SUFFIXES
from shardloader.prep.listed_files import verify_files
from shardloader.prep.recognition import Recognized, recognize, with_split_folders
from shardloader.prep.running import Threads, progress_bar
from shardloader.prep.saved import owned_names
from shardloader.prep.write.staging import is_shard

T = TypeVar("T")


@dataclass(frozen=True)
class Verification:
    shards: int
    problems: list[str]  # one a bad shard, starting with its path
    unit: str = "shard"


def with_splits(sources: Sequence[str]) -> list[str]:
    """The sources, with a folder that was prepared in splits standing for those."""
    found = []
    for source in sources:
        inside = [Path(source, name) for name in owned_names(Path(source))]
        whole = not Path(source, INCOMPLETE).exists()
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
    shards, files = [], []
    for source in with_splits(sources):
        found = recognize([source])
        if found.kind == "files":
            files += verify_files(with_split_folders([source]), progress)
            continue
        listed = listed_shards([source], found)
        if not any(shard.info or shard.as_tokens for shard in listed):
            raise ConfigError(
                f"{source}: there is no manifest with checksums to verify against; "
                "write one with `shardloader index` while the files are known to be good"
            )
        shards += listed
    outcomes = map_shards("verifying", _problem, shards, progress) + files
    problems = [redacted(problem) for problem in outcomes if problem]
    return Verification(len(outcomes), problems, "file" if files else "shard")


def listed_shards(sources: Sequence[str], found: Recognized) -> list[ShardFile]:
    if found.kind != "tokens":
        return found.shards or list_shards(sources)
    # As a folder of shards, it would have had only those token files that its manifest lists.
    known = found.shards and not any(shard.as_tokens for shard in found.shards)
    return found.shards if known else list_shards(sources, TOKEN_SUFFIXES)


def _problem(shard: ShardFile) -> str | None:
    info = shard.info or shard.as_tokens
    if info is None or info.checksum is None:
        return f"{shard.path}: has no checksum in the manifest, but would be loaded"
    problem = _difference(shard.path, info.file_bytes, info.checksum)
    if info.index_file and (index_path := megatron.index_path(shard.path)):
        return problem or _difference(index_path, *info.index_file)
    return problem


def _difference(path: str, expected_size: int, expected_checksum: str) -> str | None:
    try:
        size, checksum = _measure(path)
    except FileNotFoundError:
        return f"{path}: is missing"
    except OSError as error:
        return f"{path}: cannot be read ({error})"
    except DataError as error:
        return str(error)
    if size != expected_size:
        return f"{path}: has {size:,} bytes where the manifest says {expected_size:,}"
    return None if checksum == expected_checksum else f"{path}: does not match its checksum"


def _measure(path: str) -> tuple[int, str]:
    if not is_url(path):
        return os.path.getsize(path), checksum(path)
    # Past the download cache, which would vouch for its own copy instead of the server's.
    with NamedTemporaryFile() as copy:
        request(path, lambda system, inner: system.get_file(inner, copy.name))
        return _measure(copy.name)


def local_folder(folder: str) -> Path:
    path = Path(os.path.expanduser(folder))
    if not path.is_dir():
        raise ConfigError(f"{folder}: is not a local folder; give the folder that has the shards")
    return path


def index(
    folder: str,
    allow_pickle: bool = False,
    progress: bool | None = None,
    found: Recognized | None = None,
) -> dict[str, ShardInfo]:
    """Write the manifest of a local folder from its files as they are now.

    It describes every field, since a loader takes a field that it leaves out for missing.
    """
    path, found = local_folder(folder), found or Recognized("shards")
    if (path / INCOMPLETE).exists():
        raise DataError(f"{folder}: its writing has not finished; wait, or run the writing again")
    if (path / MANIFEST).exists() and _is_foreign(path):
        raise ConfigError(
            f"{path / MANIFEST}: belongs to another program; rename it, and index again"
        )
    names = _shard_names(path, found)
    describe = partial(_entry, ReadOptions(allow_pickle=allow_pickle))
    if found.kind == "tokens":
        describe = partial(_token_entry, found.form)
    entries = map_shards("indexing", describe, [str(path / name) for name in names], progress)
    infos = dict(zip(names, entries, strict=True))
    write_manifest(path, infos)
    current = {path / saved_index_name(info.checksum) for info in entries if info.checksum}
    for stale in set(path.glob(saved_index_name(":*"))) - current:
        stale.unlink()
    return infos


def _is_foreign(folder: Path) -> bool:
    """Whether the manifest is another program's. A newer one of ours is an error."""
    try:
        return read_manifest(folder) is None
    except DataError as error:
        if "damaged" not in str(error):
            raise
        return False


def _shard_names(folder: Path, found: Recognized) -> list[str]:
    """The shards that are there, whatever an old manifest lists."""
    try:
        shards = listed_shards([str(folder)], found)
        return [shard.name for shard in shards if os.path.exists(shard.path)]
    except DataError:  # such as a damaged manifest
        files = [path for path in folder.iterdir() if path.is_file() and path.name[0] != "."]
        choices: list[Callable[[Path], bool]] = [lambda path: path.suffix in TOKEN_SUFFIXES]
        if found.kind != "tokens":
            choices = [is_shard, lambda path: is_tar_name(path.name), *choices]
        for wanted in choices:
            if names := [path.name for path in files if wanted(path)]:
                return sorted(names, key=natural_key)
        raise


def _token_entry(form: TokenFormat, path: str) -> ShardInfo:
    return replace(describe_flat(path, form), checksum=checksum(path))


def _entry(options: ReadOptions, path: str) -> ShardInfo:
    try:
        info = describe(path, options, lengths=True)
    except DataError as error:
        cause, _, advice = str(error).rpartition("; ")
        if "fields" not in advice:
            raise
        raise DataError(
            f"{cause}; a manifest describes all fields, so load this folder without one"
        ) from None
    digest, index_file = checksum(path), None
    if not path.lower().endswith(SUFFIXES):
        with open_reader(path, options) as reader:
            if isinstance(reader, megatron.MegatronReader):
                index_file = _measure(str(megatron.index_path(path)))
            if isinstance(reader, TarReader):
                saved = Path(path).parent / saved_index_name(digest)
                saved.parent.mkdir(exist_ok=True)
                with atomic_file(saved) as file:
                    reader.index.write(file)
    return replace(info, checksum=digest, index_file=index_file)
