"""From folders, files, globs and URLs to the shards they stand for."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Collection, Iterable

from shardloader.errors import ConfigError, DataError, ShardloaderError
from shardloader.formats.info import ReadOptions, ShardFile, ShardInfo, collector_paused, some_of
from shardloader.formats.shards import describe
from shardloader.formats.storage.doubts import (
    Doubt,
    Given,
    are_splits,
    doubts_of_names,
    passed_over,
    split_of,
)
from shardloader.formats.storage.file_systems import MANIFEST_FILES, FileSystem, is_url, locate
from shardloader.formats.storage.folders import (
    ShardFolder,
    data_below,
    is_store_name,
    is_tar_name,
    like_data,
    partitions_of,
    shapes,
)
from shardloader.formats.storage.patterns import (
    expand_braces,
    has_wildcard,
    split_pattern,
    unbraced,
    walk,
)
from shardloader.wording import option, other_readers

SUFFIXES = (".npy", ".npz", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
INCOMPLETE = "_INCOMPLETE"
"""The marker that stands in a folder for as long as its corpus is not whole."""

_DIGITS = re.compile(r"([0-9]+)")
_MODEL = re.compile(r"(?i)model|weights|checkpoint|optimizer")

PathLike = str | os.PathLike[str]


@collector_paused()
def list_shards(
    source: PathLike | Iterable[PathLike],
    suffixes: tuple[str, ...] = SUFFIXES,
    *,
    as_is: bool = False,
    selected: bool = False,
) -> list[ShardFile]:
    """The shards of each source in turn, in natural order.

    A folder or glob that is in doubt is refused, unless it is taken `as_is`. If its rows are to be
    `selected`, splits that are partitions are no cause.
    """
    lister = _Lister(suffixes, selected)
    shards = []
    for item in source_list(source):
        fs, whole = locate(item)
        try:
            paths, in_braces = [whole], False
            if "{" in whole:
                whole, in_braces = unbraced(fs, whole)
                paths = expand_braces(fs, whole)
            for path in paths:
                found = lister.source(fs, path, len(paths) > 1, as_is or in_braces)
                shards += [shard._replace(as_is=True) for shard in found] if in_braces else found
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


def rows_of(path: str) -> int | None:
    """The rows of an .npy file. Those of other files cannot be told so cheaply."""
    try:
        return describe(path, ReadOptions()).rows if path.endswith(".npy") else None
    except ShardloaderError:
        return None


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts s2 before s10."""
    parts = _DIGITS.split(name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


class _Lister:
    """Looks at each folder's marker and manifest once, however many of its files are named."""

    def __init__(self, suffixes: tuple[str, ...], selected: bool) -> None:
        self._suffixes, self._selected = suffixes, selected
        self._roots: dict[str, ShardFolder] = {}
        self._whole: set[ShardFolder] = set()
        # What the source that is being listed leaves out: files that look like data, and folders.
        self._passed: list[str] = []
        self._passed_folders: list[str] = []
        self._for_load = suffixes == SUFFIXES  # Else tars and Megatron pairs are no shards.
        self._named_by_index: list[ShardFile] = []

    def source(self, fs: FileSystem, path: str, one_of_many: bool, as_is: bool) -> list[ShardFile]:
        # Asking a server about each tar of a brace list could take minutes.
        unasked = one_of_many and is_url(path) and is_tar_name(path) and "*" not in path
        # A name that exists is no pattern, whatever brackets it has.
        kind = "file" if unasked else self._kind(fs, path)
        if kind in ("file", "prefix"):
            return [self._file(fs, path, kind == "prefix")]
        if kind and self._for_load and self._root(fs, path).is_zarr():
            _refuse_remote_zarr(path)
            return [self._file(fs, path, prefix=False)]
        folder, pattern = (path, "*") if kind else split_pattern(fs, path)
        if not kind and not has_wildcard(pattern):
            raise ConfigError(f"{path}: there is no such file or folder")
        root, self._passed, self._passed_folders = self._root(fs, folder), [], []
        given = Given(fs, path, folder, "" if kind else pattern)
        try:
            names = self._of_folder(root) if kind else self._of_glob(root, pattern)
            if not names:
                raise ConfigError(f"{path}: no files match this pattern")
        except ConfigError:
            given.refuse(map(Doubt, root.doubts), 0)
            raise
        # Names that differ only in their digits need no key to be sorted. Unless they tell how many
        # there are, as 3-of-8 does, they cannot be in doubt either.
        shape, *others = shapes(names)
        if not as_is:
            doubts = list(map(Doubt, root.doubts))
            if others or "of" in shape.lower():
                doubts += doubts_of_names(given, names, rows_of, self._selected)
            inside = data_below(root, self._passed_folders, self._data_among)
            if self._passed or inside:
                doubts += passed_over(given, names, self._passed, inside)
            if doubts:
                given.refuse(doubts, len(names))
        return self._files(root, sorted(names, key=natural_key if others else None), bool(kind))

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
        shard = _listed(path, name, self._root(fs, folder).manifest.get(name))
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

    def _files(self, root: ShardFolder, names: list[str], partitioned: bool) -> list[ShardFile]:
        shards, last, folder = [], "", root
        local, start = not is_url(root.path), root.fs.join(root.path, "")  # join is slow
        for name in names:
            parent, _, base = name.rpartition("/")
            if parent != last:
                last, folder = parent, self._checked(root.below(parent))
            info = folder.manifest.get(base) or root.manifest.get(name)
            path = start + name if local else root.fs.join(root.path, name)
            if not local and name.endswith(".zarr"):
                _refuse_remote_zarr(path)
            shard = _listed(path, name, info, partitioned)
            shards.append(_with_log(shard, folder, base) if folder.logged else shard)
        return shards

    def _shards_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if name.lower().endswith(self._suffixes)}

    def _data_among(self, files: Collection[str]) -> set[str]:
        """The shards among the files of one folder, of any choice."""
        found = self._shards_among(files)
        if self._for_load:
            found.update(filter(is_tar_name, files))
            found.update(name for name in filter(is_store_name, files) if not _MODEL.search(name))
            pairs = {f"{name.removesuffix('.idx')}.bin" for name in files if name.endswith(".idx")}
            found.update(pairs.intersection(files))
        return found

    def _second_choice(self, folder: ShardFolder, files: Collection[str]) -> set[str]:
        """The tars among a folder's files, or else the .bin of each Megatron pair, or else the
        array stores. A file that lacks its partner is taken too, to be named in an error."""
        if not self._for_load:
            return set()
        if tars := set(filter(is_tar_name, files)):
            return tars
        stems = [name.removesuffix(".idx") for name in files if name.endswith(".idx")]
        present = set(folder.match("*")[0]) if stems else set()
        if not any(f"{stem}.bin" in present for stem in stems):
            return set(filter(is_store_name, files))
        bins = {name for name in files if name.endswith(".bin")}
        return bins | {f"{s}.bin" if f"{s}.bin" in present else f"{s}.idx" for s in stems}

    def _of_folder(self, folder: ShardFolder, prefix: str = "") -> set[str]:
        if names := self._inside(self._checked(folder), prefix):
            return names
        files, folders = map(sorted, folder.match("*"))
        if folders:
            advice = "for one file a row, such as images, use " + option("sl.Files", "--files")
            if filled := sorted(data_below(folder, folders, self._data_among)):
                given = Given(folder.fs, folder.path, folder.path)
                one = next((name for name in filled if split_of(name) == "train"), filled[0])
                every = given.source(filled if are_splits(folders) or filled != folders else ["*"])
                advice = f"load one, such as {given.source([one])}, or all of them with {every}"
                if not are_splits(folders) and not any("=" in name for name in folders):
                    advice += "; for one file a row and one folder a class, use " + option(
                        f'sl.Files({folder.path!r}, label="folder")', "--files"
                    )
            raise ConfigError(
                f"{folder.path}: it has no shards of its own, but the folders "
                f"{some_of(folders, 10)}; {advice}"
            )
        holds = f"only {some_of(files, 5)}" if files else "nothing"
        raise ConfigError(
            f"{folder.path}: no files match {', '.join('*' + s for s in self._suffixes)}; it holds "
            f"{holds}. {other_readers()}"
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
        if not any(map(_is_first_choice, names)):
            others = self._second_choice(folder, files)
            names |= {prefix + name for name in others if not partition or is_store_name(name)}
        self._note_passed(prefix, files, folders, _with_folders(names) if folders else names)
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
                if self._for_load and not is_url(root.path) and folder.below(name).is_zarr():
                    names.add(prefix + name)
                else:
                    names |= inside(self._checked(folder.below(name)), f"{prefix}{name}/")
        if others:
            names = set(filter(_is_first_choice, names)) or names | others
        # Shards need no suffix when a pattern picks them out.
        ours = (*MANIFEST_FILES, INCOMPLETE)
        names = names or {name for name in files if posixpath.basename(name) not in ours}
        taken = _with_folders(names)
        for match in matches:
            self._note_passed(*match[1:], taken)
        return names or set(fnmatch.filter(root.manifest, pattern))

    def _note_passed(
        self, prefix: str, files: list[str], folders: list[str], taken: set[str]
    ) -> None:
        """Remember the files that look like data but are left out, and the folders that are."""
        if others := [name for name in files if prefix + name not in taken]:
            shards = (name for name in files if prefix + name in taken)
            passed = {*like_data(others, shards, (*self._suffixes, ".parq"))}
            passed |= self._data_among(others)
            self._passed += [prefix + name for name in passed]
        self._passed_folders += [prefix + n for n in folders if f"{prefix}{n}/" not in taken]


def _listed(path: str, name: str, entry: ShardInfo | None, partitioned: bool = False) -> ShardFile:
    if entry and entry.flat:
        return ShardFile(path, name, None, partitioned, as_tokens=entry)
    return ShardFile(path, name, entry, partitioned)


def _with_log(shard: ShardFile, folder: ShardFolder, base: str) -> ShardFile:
    """The file of a Delta table, with what the log says of it."""
    assert folder.logged
    table, prefix = folder.logged
    values, in_path = table.files.get(prefix + base, {}), partitions_of(shard.path)
    # A folder's own spelling of a value is kept. Writers need not put the values in the path.
    others = {name: value for name, value in values.items() if not (value and name in in_path)}
    return shard._replace(logged=others, table_columns=table.columns)


def _is_first_choice(name: str) -> bool:
    """Tars, Megatron pairs and array stores count only where there is no other shard."""
    return not (is_tar_name(name) or is_store_name(name) or name.endswith((".bin", ".idx")))


def _refuse_remote_zarr(path: str) -> None:
    if is_url(path):
        raise ConfigError(
            f"{path}: a Zarr store is read by its path only from a local folder; give "
            'zarr.open(url, mode="r") as the source, or copy the store'
        )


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
