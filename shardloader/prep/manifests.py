"""`verify` compares shards with their manifest, and `index` writes a manifest for existing ones."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

from shardloader.errors import ConfigError, DataError, redacted
from shardloader.formats import megatron
from shardloader.formats.documents import TokenFormat, describe_flat
from shardloader.formats.info import ReadOptions, ShardFile, ShardInfo, some_of
from shardloader.formats.manifest import (
    MANIFEST_VERSION,
    MAX_MANIFEST_BYTES,
    checksum,
    read_manifest,
    write_manifest,
)
from shardloader.formats.row_lengths import LengthsWriter, RowLengths
from shardloader.formats.shards import describe, open_reader
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.file_systems import MANIFEST, LocalFileSystem, is_url
from shardloader.formats.storage.folders import (
    ZARR_FILES,
    InputFolder,
    is_store_name,
    is_tar_name,
    is_zarr,
)
from shardloader.formats.storage.listing import INCOMPLETE, natural_key
from shardloader.formats.storage.remote import request
from shardloader.formats.stores.zarr import folder_bytes, folder_checksum
from shardloader.formats.tar.reader import TarReader, saved_index_name
from shardloader.formats.tokens import TOKEN_SUFFIXES
from shardloader.prep.listed_files import listed_checksums, measure_file
from shardloader.prep.source_kinds import (
    SourceKind,
    has_shard_suffix,
    listed_shards,
    recognize,
    with_split_folders,
    with_splits,
)
from shardloader.prep.threads import map_with_progress

_Expected = tuple[int, object] | None  # a file's saved size and digest


@dataclass(frozen=True)
class Verification:
    shards: int
    problems: list[str]  # one for each bad shard, starting with its path
    unit: str = "shard"


def verify(sources: Sequence[str]) -> Verification:
    shards: list[ShardFile] = []
    files: list[tuple[str, _Expected]] = []
    for source in with_splits(sources):
        found = recognize([source], as_is=True)
        if found.kind == "files":
            files += listed_checksums(with_split_folders([source])).items()
            continue
        listed = listed_shards([source], found, as_is=True)
        if not any(shard.info or shard.as_tokens for shard in listed):
            raise ConfigError(
                f"{source}: there is no manifest with checksums to verify against; "
                "write one with `shardloader index` while the files are known to be good"
            )
        shards += listed
    count = _thread_count([shard.path for shard in shards])
    outcomes = map_with_progress("verifying", _problem, shards, count=count)
    check = partial(_difference, "listing", measure_file)
    outcomes += map_with_progress("verifying", lambda file: check(*file), files, "files")
    problems = [redacted(problem) for problem in outcomes if problem]
    return Verification(len(outcomes), problems, "file" if files else "shard")


def _thread_count(paths: list[str]) -> int | None:
    """One for tiny local files, on which several threads would only compete for the GIL."""
    sample = paths[:: len(paths) // 16 + 1]
    are_tiny = all(os.path.isfile(path) and os.path.getsize(path) < 128 << 10 for path in sample)
    return 1 if are_tiny else None


def _problem(shard: ShardFile) -> str | None:
    info, check = shard.info or shard.as_tokens, partial(_difference, "manifest", _measure)
    problem = check(
        shard.path, (info.file_bytes, info.checksum) if info and info.checksum else None
    )
    if not problem and info and info.index_file and (path := megatron.index_path(shard.path)):
        return check(path, info.index_file)
    return problem


def _difference(
    record: str, measure: Callable[[str], tuple[int, object]], path: str, expected: _Expected
) -> str | None:
    if expected is None:
        return f"{path}: has no checksum in the {record}, but would be loaded"
    try:
        size, digest = measure(path)
    except (OSError, DataError) as error:
        if isinstance(error, FileNotFoundError) or isinstance(error.__context__, FileNotFoundError):
            return f"{path}: is missing"
        return str(error) if isinstance(error, DataError) else f"{path}: cannot be read ({error})"
    if size != expected[0]:
        return f"{path}: has {size:,} bytes where the {record} says {expected[0]:,}"
    return None if digest == expected[1] else f"{path}: does not match its checksum"


def _measure(path: str) -> tuple[int, str]:
    if is_zarr(path):
        return folder_bytes(path), folder_checksum(path)
    if not is_url(path):
        return os.path.getsize(path), checksum(path)
    # This bypasses the download cache, or the cached copy would be checked and not the server's.
    with NamedTemporaryFile() as copy:
        request(path, lambda system, inner: system.get_file(inner, copy.name))
        return _measure(copy.name)


def local_folder(folder: str) -> Path:
    path = Path(os.path.expanduser(folder))
    if not path.is_dir():
        raise ConfigError(f"{folder}: is not a local folder; give the folder that has the shards")
    return path


def index(
    folder: str, allow_pickle: bool = False, found: SourceKind | None = None, as_is: bool = False
) -> dict[str, ShardInfo]:
    """Write the manifest and the row lengths of a local folder from its files as they are now.

    It describes every field, since a loader takes a field that it leaves out for missing.
    """
    path, found = local_folder(folder), found or SourceKind("shards")
    if any((path / name).exists() for name in ZARR_FILES):
        raise ConfigError(f"{folder}: a Zarr store is one shard; give the folder that holds it")
    if (path / INCOMPLETE).exists():
        raise DataError(f"{folder}: its writing has not finished; wait, or run the writing again")
    if (path / MANIFEST).exists() and _is_foreign(path):
        raise ConfigError(
            f"{path / MANIFEST}: belongs to another program; rename it, and index again"
        )
    names = _shard_names(path, found, as_is)
    paths, describe = [str(path / name) for name in names], partial(_token_entry, found.form)
    if found.kind != "tokens":
        describe = partial(_entry, ReadOptions(allow_pickle=allow_pickle))

    def entry(shard: str) -> ShardInfo:
        by_row: RowLengths = {}
        lengths.add(info := describe(shard, by_row), by_row)
        return info

    with closing(LengthsWriter(path)) as lengths:
        entries = map_with_progress("indexing", entry, paths, count=_thread_count(paths))
        lengths.write(entries)
    infos = dict(zip(names, entries, strict=True))
    write_manifest(path, infos)
    current = {path / saved_index_name(info.checksum) for info in entries if info.checksum}
    for stale in set(path.glob(saved_index_name(":*"))) - current:
        stale.unlink()
    return infos


def _is_foreign(folder: Path) -> bool:
    """Whether another program wrote the manifest. Raises for one of ours that must be kept."""
    try:
        return read_manifest(folder) is None
    except DataError:
        if not _is_damaged(folder / MANIFEST):
            raise
        return False


def _is_damaged(manifest: Path) -> bool:
    """Whether a manifest that cannot be used is damaged, and not too new, too large or locked."""
    if not os.access(manifest, os.R_OK) or manifest.stat().st_size > MAX_MANIFEST_BYTES:
        return False
    try:
        version = json.loads(manifest.read_bytes())["version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return True
    return not (isinstance(version, int) and version > MANIFEST_VERSION)


def _shard_names(folder: Path, found: SourceKind, as_is: bool) -> list[str]:
    try:
        shards = listed_shards([str(folder)], found, as_is)
    except DataError:  # such as a damaged manifest
        files, folders = InputFolder(LocalFileSystem(), str(folder)).match("*")
        files += [name for name in folders if name.endswith(".zarr")]
        choices: list[Callable[[str], bool]] = [lambda name: name.endswith(TOKEN_SUFFIXES)]
        if found.kind != "tokens":
            choices = [has_shard_suffix, is_tar_name, *choices, is_store_name]
        for wanted in choices:
            if names := list(filter(wanted, files)):
                return sorted(names, key=natural_key)
        raise
    if missing := [shard.name for shard in shards if not os.path.exists(shard.path)]:
        listed = f", or if they were removed on purpose, delete {folder / MANIFEST} and index again"
        raise DataError(
            f"{folder}: it lacks {some_of(missing, 5)}; put the files back"
            + listed * (folder / MANIFEST).exists()
        )
    return [shard.name for shard in shards]


def _token_entry(form: TokenFormat, path: str, by_row: RowLengths) -> ShardInfo:
    return replace(describe_flat(path, form, by_row), checksum=checksum(path))


def _entry(options: ReadOptions, path: str, by_row: RowLengths) -> ShardInfo:
    info = describe(path, options, lengths=True, by_row=by_row)
    digest, index_file = _measure(path)[1], None
    if not (has_shard_suffix(path) or is_store_name(path)):
        with open_reader(path, options) as reader:
            if isinstance(reader, megatron.MegatronReader):
                index_file = _measure(str(megatron.index_path(path)))
            if isinstance(reader, TarReader):
                saved = Path(path).parent / saved_index_name(digest)
                saved.parent.mkdir(exist_ok=True)
                with atomic_file(saved) as file:
                    reader.index.write(file)
    return replace(info, checksum=digest, index_file=index_file)
