"""From folders, files, globs and URLs to the shards they stand for."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Collection, Iterable

from shardloader.errors import ConfigError, DataError
from shardloader.formats.info import ShardFile, collector_paused, some_of, warn
from shardloader.formats.storage.braces import expand_braces
from shardloader.formats.storage.file_systems import MANIFEST_FILES, FileSystem, is_url, locate
from shardloader.formats.storage.folders import (
    ShardFolder,
    doubts,
    is_tar_name,
    like_shards,
    shapes,
)
from shardloader.formats.storage.walk import has_wildcard, split_pattern, walk

SUFFIXES = (".npy", ".npz", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
INCOMPLETE = "_INCOMPLETE"
"""The marker that stands in a folder for as long as its corpus is not whole."""

_DIGITS = re.compile(r"([0-9]+)")
# Sub-folders that are looked into, to say whether they hold shards.
_FOLDERS_SEARCHED = 16

PathLike = str | os.PathLike[str]


@collector_paused()
def list_shards(
    source: PathLike | Iterable[PathLike], suffixes: tuple[str, ...] = SUFFIXES
) -> list[ShardFile]:
    """The shards of each source in turn, in natural order. No shard is opened."""
    lister = _Lister(suffixes)
    shards = []
    for item in source_list(source):
        fs, whole = locate(item)
        try:
            paths = expand_braces(fs, whole) if "{" in whole else [whole]
            for path in paths:
                shards += lister.source(fs, path, one_of_many=len(paths) > 1)
        except OSError as error:
            raise DataError(f"{os.fspath(item)}: it cannot be listed ({error})") from error
    return lister.each_pair_once(shards)


def source_list(source: PathLike | Iterable[PathLike]) -> list[PathLike]:
    sources = list(source) if isinstance(source, Iterable) and not _is_path(source) else [source]
    if not sources:
        raise ConfigError("the list of sources is empty; give a folder, file, glob or URL")
    for item in sources:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            raise ConfigError(f"a source must be a folder, file, glob or URL, not {item!r:.80}")
    return sources  # type: ignore[return-value]


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts s2 before s10."""
    parts = _DIGITS.split(name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def _in_natural_order(names: Collection[str]) -> list[str]:
    # Names that differ only in their digits need no key, which is most of the cost.
    return sorted(names, key=None if len(shapes(names)) == 1 else natural_key)


class _Lister:
    """Looks at each folder's marker and manifest once, however many of its files are named."""

    def __init__(self, suffixes: tuple[str, ...]) -> None:
        self._suffixes = suffixes
        self._roots: dict[str, ShardFolder] = {}
        self._whole: set[ShardFolder] = set()
        self._passed: list[str] = []
        self._for_load = suffixes == SUFFIXES  # Else tars and Megatron pairs are no shards.
        self._named_by_index: list[ShardFile] = []

    def source(self, fs: FileSystem, path: str, one_of_many: bool = False) -> list[ShardFile]:
        # Asking a server about each tar of a brace list could take minutes.
        unasked = one_of_many and is_url(path) and is_tar_name(path) and "*" not in path
        # A name that exists is no pattern, whatever brackets it has.
        kind = "file" if unasked else self._kind(fs, path)
        if kind in ("file", "prefix"):
            return [self._file(fs, path, kind == "prefix")]
        folder, pattern = (path, "*") if kind else split_pattern(fs, path)
        if not kind and not has_wildcard(pattern):
            raise ConfigError(f"{path}: there is no such file or folder")
        root, self._passed = self._root(fs, folder), []
        names = self._of_folder(root) if kind else self._of_glob(root, pattern)
        if not names:
            raise ConfigError(f"{path}: no files match this pattern")
        if self._passed:
            warn(
                path,
                f"passing over {some_of(sorted(self._passed), 5)}, which may hold data too; to "
                "read that, name it in a list of sources, or choose the files with a narrower glob",
            )
        for doubt in doubts(names, pattern):
            warn(path, doubt)
        return self._files(root, names, partitioned=bool(kind))

    def each_pair_once(self, shards: list[ShardFile]) -> list[ShardFile]:
        """List a Megatron pair once if both of its files were named, as by a shell's `data/*`."""
        if not self._named_by_index:
            return shards
        by_index = set(map(id, self._named_by_index))
        named = {shard.path for shard in shards if id(shard) not in by_index}
        return [shard for shard in shards if id(shard) not in by_index or shard.path not in named]

    def _kind(self, fs: FileSystem, path: str) -> str | None:
        """As `FileSystem.kind`, or "prefix" for the common beginning of a Megatron pair."""
        try:
            kind = fs.kind(path)
        except PermissionError:  # Some stores say this of a name that is not there.
            if self._for_load and _has_file(fs, path, ".idx"):
                return "prefix"
            raise
        prefix = not kind and self._for_load and "*" not in path and _has_file(fs, path, ".idx")
        return "prefix" if prefix else kind

    def _file(self, fs: FileSystem, path: str, prefix: bool) -> ShardFile:
        folder, name = fs.split(path)
        stem = name.removesuffix(".idx")
        by_index = self._for_load and stem != name and _has_file(fs, fs.join(folder, stem), ".bin")
        if prefix or by_index:  # Joining other paths again could break a signed URL.
            name = f"{name if prefix else stem}.bin"
            path = fs.join(folder, name)
        shard = ShardFile.listed(path, name, self._root(fs, folder).manifest.get(name))
        self._named_by_index += [shard] * by_index
        return shard

    def _root(self, fs: FileSystem, path: str) -> ShardFolder:
        if path not in self._roots:
            self._roots[path] = self._checked(ShardFolder(fs, path))
        return self._roots[path]

    def _checked(self, folder: ShardFolder) -> ShardFolder:
        if folder not in self._whole and folder.load(INCOMPLETE) is not None:
            raise DataError(
                f"{folder.path}: this corpus is still being written, or its writing was "
                f"interrupted (it has a file {INCOMPLETE}); wait, or run the writing again"
            )
        self._whole.add(folder)
        return folder

    def _files(
        self, root: ShardFolder, names: Collection[str], partitioned: bool
    ) -> list[ShardFile]:
        shards, last, own = [], "", root.manifest
        local, start = not is_url(root.path), root.fs.join(root.path, "")  # join is slow
        for name in _in_natural_order(names):
            parent, _, base = name.rpartition("/")
            if parent != last:
                last, own = parent, self._checked(root.below(parent)).manifest
            info = own.get(base) or root.manifest.get(name)
            path = start + name if local else root.fs.join(root.path, name)
            shards.append(ShardFile.listed(path, name, info, partitioned))
        return shards

    def _shards_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if name.lower().endswith(self._suffixes)}

    def _second_choice(self, folder: ShardFolder, files: Collection[str]) -> set[str]:
        """The tars among a folder's files, or else the .bin of each Megatron pair. A file that
        lacks its partner is taken too, to be named in an error."""
        if not self._for_load:
            return set()
        if tars := set(filter(is_tar_name, files)):
            return tars
        stems = [name.removesuffix(".idx") for name in files if name.endswith(".idx")]
        present = set(folder.match("*")[0]) if stems else set()
        if not any(f"{stem}.bin" in present for stem in stems):
            return set()
        bins = {name for name in files if name.endswith(".bin")}
        return bins | {f"{s}.bin" if f"{s}.bin" in present else f"{s}.idx" for s in stems}

    def _of_folder(self, folder: ShardFolder, prefix: str = "") -> set[str]:
        if names := self._inside(self._checked(folder), prefix):
            return names
        files, folders = map(sorted, folder.match("*"))
        if folders:
            raise ConfigError(
                f"{folder.path}: it has no shards of its own, but the folders "
                f"{some_of(folders, 10)}; load one, such as {folder.below(folders[0]).path}, or "
                f"all of them with {folder.fs.join(folder.path, '*')}; for one file a row, "
                "such as images, use sl.Files"
            )
        holds = f"only {some_of(files, 5)}" if files else "nothing"
        raise ConfigError(
            f"{folder.path}: no files match {', '.join('*' + s for s in self._suffixes)}; it holds "
            f"{holds}. `shardloader prep` makes shards of text and tables, sl.Documents and "
            "sl.Tokens read flat token files, and sl.Files reads any files, one a row"
        )

    def _inside(self, folder: ShardFolder, prefix: str, partition: bool = False) -> set[str]:
        """A folder's own shards, or else those of its partitions, with `prefix` before each."""
        files, folders = folder.match("*")
        own = folder.saved_dataset or self._shards_among(files)
        if partition and not own:  # Hive gives its files no suffix.
            own = {name for name in files if "." not in name}
        names = {prefix + name for name in own.union(() if folder.logged else folder.manifest)}
        for name in folders:
            if folder.logged or ("=" in name and not own):
                names |= self._inside(folder.below(name), f"{prefix}{name}/", partition=True)
        if not partition and not any(map(_is_first_choice, names)):
            names |= {prefix + name for name in self._second_choice(folder, files)}
        self._note_passed(
            folder, prefix, files, folders, _with_folders(names) if folders else names
        )
        return names

    def _of_glob(self, root: ShardFolder, pattern: str) -> set[str]:
        matches = [(root.below(match.prefix), *match) for match in walk(root.below, [pattern])]
        files = [prefix + name for _, prefix, own, _ in matches for name in own]
        names = self._shards_among(files)
        others = {
            prefix + name
            for folder, prefix, own, _ in ([] if names else matches)
            for name in self._second_choice(folder, own)
        }
        inside = self._inside if others else self._of_folder
        for folder, prefix, _, folders in [] if names else matches:
            for name in folders:
                names |= inside(self._checked(folder.below(name)), f"{prefix}{name}/")
        if others:
            names = set(filter(_is_first_choice, names)) or names | others
        # Shards need no suffix when a pattern picks them out.
        ours = (*MANIFEST_FILES, INCOMPLETE)
        names = names or {name for name in files if posixpath.basename(name) not in ours}
        taken = _with_folders(names)
        for match in matches:
            self._note_passed(*match, taken)
        return names or set(fnmatch.filter(root.manifest, pattern))

    def _note_passed(
        self,
        folder: ShardFolder,
        prefix: str,
        files: list[str],
        folders: list[str],
        taken: set[str],
    ) -> None:
        """Remember the files and folders that look like shards but are left out, for a warning."""
        if others := [name for name in files if prefix + name not in taken]:
            shards = [name for name in files if prefix + name in taken]
            self._passed += [prefix + n for n in like_shards(others, shards, self._suffixes)]
        for name in sorted(folders)[:_FOLDERS_SEARCHED]:
            inside = f"{prefix}{name}/"
            if inside not in taken and self._may_hold_shards(folder.below(name)):
                self._passed.append(inside)

    def _may_hold_shards(self, folder: ShardFolder) -> bool:
        if is_url(folder.path):  # Listing it could take minutes.
            return True
        names = folder.names_if_readable()
        return bool(self._shards_among(names)) or any("=" in name for name in names)


def _is_first_choice(name: str) -> bool:
    """Tars and Megatron pairs count only where there is no other shard."""
    return not (is_tar_name(name) or name.endswith((".bin", ".idx")))


def _has_file(fs: FileSystem, prefix: str, suffix: str) -> bool:
    folder, name = fs.split(prefix)
    try:
        return fs.kind(fs.join(folder, name + suffix)) == "file"
    except PermissionError:
        return False


def _with_folders(names: set[str]) -> set[str]:
    """These paths, and the folders that lead to them, each with a closing slash."""
    found, parents = set(names), names
    while parents := {name.rpartition("/")[0] for name in parents if "/" in name}:
        found.update(f"{parent}/" for parent in parents)
    return found
