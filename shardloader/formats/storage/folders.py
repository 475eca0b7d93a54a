"""What a folder means: which of its files count as data, and what their names say.

The two classes are views that callers give to the walker. `ShardFolder` serves `load`, `Tokens`,
`Documents` and the commands, and `InputFolder` serves `prepare`. `doubts.py` judges the names that
they give.
"""

import fnmatch
import json
import os
import posixpath
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import compress, islice
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from shardloader.formats.info import ShardInfo
from shardloader.formats.manifest import MAX_MANIFEST_BYTES, read_manifest
from shardloader.formats.storage.file_systems import MANIFEST, FileSystem, is_http, is_url
from shardloader.formats.storage.patterns import has_wildcard

if TYPE_CHECKING:
    from shardloader.formats.storage.delta import Table

DELTA_LOG = "_delta_log"
#: What Windows, macOS, Linux and file servers put into folders unasked.
JUNK = re.compile(
    r"(?i:(eh)?thumbs\.db|desktop\.ini|Icon\r|.*:Zone\.Identifier|@eaDir|#recycle|@Recycle"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found)"
)
#: That, and what Spark, Hadoop, Delta Lake and Dask leave beside the data.
LEFTOVERS = re.compile(
    r"\..*|_(temporary|SUCCESS|(common_|spark_)?metadata|delta_log|change_data|_MACOSX"
    rf"|(started|committed)_.*|symlink_format_manifest)|{JUNK.pattern}"
)
#: Files that tell about the data.
ABOUT = re.compile(
    r"((?i:readme|licen[cs]e)|(README|LICEN[CS]E)[-_.][\w-]+|CHANGELOG|CITATION|COPYING|NOTICE)"
    r"(?i:\.(txt|md|rst|html|pdf|cff))?"
)
#: One of these is in the top folder of a Zarr store.
ZARR_FILES = frozenset({"zarr.json", ".zgroup", ".zarray"})
STORE_SUFFIXES = (".h5", ".hdf5", ".hdf", ".safetensors", ".zarr")
_ZEROS = str.maketrans("123456789", "0" * 9)
_FILE_SUFFIXES = ".npy", ".npz", ".parquet", ".arrow", ".tar"
_DATASETS_STATE = "state.json"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ABOUT_A_FILE = (".crc", ".json", ".md5", ".sha1", ".sha256", ".lock", ".metadata", ".idx", ".dvc")
_TAR = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zst))?|tgz)($|\?|::)")
_ICEBERG_NAME = re.compile(r"=|^\d{5}-\d+-[0-9a-f]{8}-")
# How many folders that a source leaves out are searched for data, on a disk and on a server.
_SEARCHED, _SEARCHED_REMOTELY = 256, 16


class InputFolder:
    """A folder as a shell sees it. A hidden name matches only a segment that begins with a dot.
    Leftovers must be asked for by name too."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        self._fs, self._path = fs, path

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        (segment,) = segments
        entries = self._entries
        names = fnmatch.filter(entries, segment)
        names = [name for name in names if name[0] == segment[0] or not LEFTOVERS.fullmatch(name)]
        return [n for n in names if not entries[n]], [n for n in names if entries[n]]

    def subfolders(self, segment: str) -> list[str]:
        listed = has_wildcard(segment) or is_url(self._path)
        return self.match(segment)[1] if listed else [segment]

    @cached_property
    def _entries(self) -> dict[str, bool]:
        try:
            return self._fs.entries(self._path or os.curdir)
        except (FileNotFoundError, NotADirectoryError):
            return {}


class ShardFolder:
    """A folder of shards, with the files that its writer promises and without its leftovers.

    It asks the file system for each thing once, and only when it is needed.
    """

    def __init__(self, fs: FileSystem, path: str, parent: "ShardFolder | None" = None) -> None:
        self.fs, self.path, self._parent = fs, path, parent
        self._children: dict[str, ShardFolder] = {}
        #: What speaks against the folders that were matched in, here or below.
        self.doubts: list[str] = parent.doubts if parent else []

    def below(self, path: str) -> "ShardFolder":
        name, _, rest = path.partition("/")
        if not name:
            return self
        if name not in self._children:
            self._children[name] = ShardFolder(self.fs, self.fs.join(self.path, name), self)
        return self._children[name].below(rest)

    def load(self, name: str) -> bytes | None:
        if not self._may_have(name):
            return None
        return self.fs.load(self.fs.join(self.path, name), MAX_MANIFEST_BYTES)

    @cached_property
    def manifest(self) -> dict[str, ShardInfo]:
        return (self._may_have(MANIFEST) and read_manifest(self.path)) or {}

    @cached_property
    def saved_dataset(self) -> set[str]:
        """The files that Hugging Face's `save_to_disk` wrote here."""
        text = self.load(_DATASETS_STATE) if _DATASETS_STATE in self._found else None
        try:
            return {
                posixpath.basename(f["filename"]) for f in json.loads(text or "")["_data_files"]
            }
        except (ValueError, TypeError, KeyError, RecursionError):
            return set()  # Another program's state.json.

    @cached_property
    def logged(self) -> "tuple[Table, str] | None":
        """The Delta table of which this is a part, and this folder's path in it with a closing
        slash. Its log alone says which files count."""
        if DELTA_LOG in self.names_if_readable():
            from shardloader.formats.storage.delta import read_table

            return read_table(self.fs, self.path, DELTA_LOG), ""
        above = self._above and self._above.logged
        return (above[0], f"{above[1]}{self.fs.split(self.path)[1]}/") if above else None

    @cached_property
    def unread_table(self) -> str | None:
        """The format of the table of which this is a part, if that keeps replaced files too but
        its log is not read."""
        names, (path, name) = self.names_if_readable(), self.fs.split(self.path)
        if ".hoodie" in names:
            return "Apache Hudi"
        if "_versions" in names and self.below("_versions")._has(".manifest"):
            return "Lance"
        if "metadata" in names and self.below("metadata")._has(".metadata.json"):
            return "Apache Iceberg"
        if name == "data" and (not is_url(path) or any(map(_ICEBERG_NAME.search, names))):
            beside = ShardFolder(self.fs, path).below("metadata")
            return "Apache Iceberg" if beside._has(".metadata.json") else None
        return self._above.unread_table if self._above else None

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        """The files and the folders whose names match. Leftovers must be asked for by name."""
        (pattern,) = segments
        entries = self._entries
        names = entries if pattern == "*" else fnmatch.filter(entries, pattern)
        unwanted = {name for name in self._leftovers if name[0] != pattern[0]}
        files = [n for n in names if not entries[n] and n not in unwanted and n[0] != "."]
        return files, [name for name in names if entries[name] and name not in unwanted]

    def subfolders(self, segment: str) -> list[str]:
        """A plain name is followed without a listing, which a web server may not offer."""
        return self.match(segment)[1] if has_wildcard(segment) else [segment]

    def names_if_readable(self) -> Collection[str]:
        """What is here, for a folder that is not the source and so need not be readable."""
        try:
            return self._found
        except PermissionError:
            return ()

    def is_zarr(self) -> bool:
        return any(name in self.names_if_readable() for name in ZARR_FILES)

    def _has(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.names_if_readable())

    def _may_have(self, name: str) -> bool:
        # A web server may list nothing, and a reader may be allowed to read but not to list.
        listed = self._parent and self.names_if_readable()
        return not listed or name in listed

    @cached_property
    def _found(self) -> dict[str, bool]:
        """Each name, and whether it is a folder. A Zarr store counts as a file."""
        try:
            entries = self.fs.entries(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        folders = compress(entries, entries.values())
        return entries | {name: False for name in folders if name.endswith(".zarr")}

    @cached_property
    def _above(self) -> "ShardFolder | None":
        """The parent, also of a source that is one partition of a table."""
        path, name = self.fs.split(self.path)
        return self._parent or (ShardFolder(self.fs, path) if "=" in name else None)

    @cached_property
    def _promised(self) -> dict[str, list[str]]:
        """The files that must be here or below: under each name, the rest of their paths."""
        if self.logged and not self.logged[1]:
            paths = list(self.logged[0].files)
        elif (above := self._above) and (self._parent or above.logged):
            paths = above._promised.get(self.fs.split(self.path)[1], [])
        else:
            paths = []
        promised: dict[str, list[str]] = {}
        if not self.logged:
            paths = list({*paths, *self.manifest, *self.saved_dataset} - self._found.keys())
        for path in paths:
            name, _, rest = path.partition("/")
            promised.setdefault(name, []).append(rest)
        return promised

    @cached_property
    def _entries(self) -> dict[str, bool]:
        """Each name, and whether it is a folder. A missing file fails when it is read."""
        try:
            found = self._found
        except PermissionError:
            if is_url(self.path) or not self._parent:
                raise
            self.doubts.append(f"its folder {self.path} may not be read; allow reading it")
            return {}
        if kind := self.unread_table:
            doubt = (
                f"this is a table of {kind}, whose files hold rows that it has replaced or deleted "
                "too; export it to plain Parquet"
            )
            self.doubts += [doubt] * (doubt not in self.doubts)
        promised = {name: bool(rests[0]) for name, rests in self._promised.items()}
        return promised if self.logged else promised | found

    @cached_property
    def _leftovers(self) -> list[str]:
        entries = self._entries
        names = [n for n in entries if (entries[n] or n[0] in "._T") and LEFTOVERS.fullmatch(n)]
        if _DATASETS_STATE in self._entries or "dataset_info.json" in self._entries:
            names += fnmatch.filter(self._entries, "cache-*.arrow")
        return names


def is_tar_name(path: str) -> bool:
    return bool(_TAR.search(path))


class Sighting(NamedTuple):
    """When a Zarr store was first seen, and which folder it was then."""

    time_ns: int
    inode: int

    @classmethod
    def of(cls, folder: str) -> "Sighting":
        return cls(time.time_ns(), os.stat(folder).st_ino)


def is_store_name(path: str) -> bool:
    return path.lower().endswith(STORE_SUFFIXES)


def is_zarr(shard: str) -> bool:
    """Whether a listed shard is a Zarr store, the only kind that is a folder."""
    return not shard.endswith(_FILE_SUFFIXES) and os.path.isdir(shard)


def partitions_of(path: str) -> Mapping[str, str | None]:
    """The values of the `key=value` folders above a file. None is a null."""
    if "=" not in path and "%" not in path:
        return {}
    if is_http(path):
        path = unquote(urlsplit(path).path)
    return _partitions(path.partition("::")[0].rpartition("/")[0])


@lru_cache(maxsize=1024)
def _partitions(folder: str) -> Mapping[str, str | None]:
    pairs = (name.split("=", 1) for name in folder.split("/") if "=" in name[1:])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def shapes(names: Collection[str]) -> set[str]:
    """The distinct names that are left when every digit is replaced by 0."""
    return set("\0".join(names).translate(_ZEROS).split("\0"))


def like_data(others: Collection[str], taken: Iterable[str], suffixes: Iterable[str]) -> list[str]:
    """The files among `others` that seem to be data like the `taken` files beside them: they have
    one of the suffixes before their own, as `b.parquet.gzip` has, or a number and no suffix."""
    has_suffix = re.compile(rf"(?i)\.({'|'.join(suffixes).replace('.', '')})(\.|$)").search
    if not (others := [name for name in others if "." not in name or has_suffix(name)]):
        return []
    own = set(taken)
    stems = {name.partition(".")[0] for name in own}
    numbered = {shape for shape in shapes(stems) if "0" in shape}

    def is_data(name: str) -> bool:
        stem, dot, last = name.rpartition(".")
        if not dot:
            return name not in stems and shapes([name]) <= numbered
        is_copy = stem in own and not last.isdecimal()  # such as a.npy.bak, but not a.jsonl.1
        return not (is_copy or name.endswith(_ABOUT_A_FILE))

    return list(filter(is_data, others))


def data_below(
    root: ShardFolder, folders: Iterable[str], find: Callable[[Collection[str]], Iterable[str]]
) -> dict[str, str]:
    """For each of these folders that holds data at any depth, the name of such a file.

    `find` picks the data among the names in one folder.
    """
    found: dict[str, str] = {}
    queue = [(folder, folder) for folder in sorted(folders)]
    for top, path in islice(queue, _SEARCHED_REMOTELY if is_url(root.path) else _SEARCHED):
        with suppress(OSError):
            entries = {} if top in found else root.below(path)._found
            names = [name for name in entries if not LEFTOVERS.fullmatch(name)]
            if name := min(find([name for name in names if not entries[name]]), default=None):
                found[top] = name
            queue += [(top, f"{path}/{name}") for name in sorted(names) if entries[name]]
    return found
