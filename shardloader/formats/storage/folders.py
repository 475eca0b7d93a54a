"""What a folder means: which of its files count as data, and what their names say.

The three classes are the views that callers give to the walker in `walk.py`. `ShardFolder` serves
`load`, `Tokens`, `Documents` and the commands, `FileFolder` serves `Files`, and `InputFolder`
serves `prepare`. The functions read splits, partitions and numbered series from names.
"""

import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from urllib.parse import unquote, urlsplit

from shardloader.errors import DataError
from shardloader.formats.info import ShardInfo, some_of, warn
from shardloader.formats.manifest import MAX_MANIFEST_BYTES, read_manifest
from shardloader.formats.storage import delta
from shardloader.formats.storage.file_systems import MANIFEST, FileSystem, is_http, is_url
from shardloader.formats.storage.walk import has_wildcard

_UNFINISHED = "_temporary"
# What Spark, Hadoop, Delta Lake, Dask and macOS leave beside the data.
_LEFTOVERS = re.compile(
    r"\..*|_(temporary|SUCCESS|(common_|spark_)?metadata|delta_log|change_data|_MACOSX"
    r"|(started|committed)_.*|symlink_format_manifest)"
)
_DATASETS_STATE = "state.json"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ZEROS = str.maketrans("123456789", "0" * 9)
_SPLITS = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")
_ONE_OF = re.compile(r"(.*-)(\d+)(-of-(\d+)).*?(\.\w+)?")
_HASH = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_ABOUT_A_FILE = (".crc", ".json", ".md5", ".sha1", ".sha256", ".lock", ".metadata", ".idx", ".dvc")
_MOST_NUMBERED = 1_000_000
_TAR = re.compile(r"(?i)\.(tar(\.(gz|bz2|xz|zst))?|tgz)($|\?|::)")


class FileFolder:
    """A folder of files that are a row each. Hidden names never match, and links are followed."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        if not is_url(path) and os.path.islink(path):
            _refuse_circle(path)
        entries = fs.entries(path)
        names = [name for name in entries if name[0] != "." and name != "__MACOSX"]
        self._files = [name for name in names if not entries[name]]
        self._folders = [name for name in names if entries[name]]

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        if "*" in segments:
            return self._files, self._folders
        test = name_test(frozenset(segments))
        return list(filter(test, self._files)), list(filter(test, self._folders))

    def subfolders(self, segment: str) -> list[str]:
        return [name for name in self._folders if fnmatch.fnmatchcase(name, segment)]


@lru_cache
def name_test(segments: frozenset[str]) -> Callable[[str], object]:
    """A test of whether a name matches one of these segments, with its suffix in any case."""
    return re.compile("|".join(map(_regex, segments))).match


def _regex(segment: str) -> str:
    stem, dot, suffix = segment.rpartition(".")
    if dot and "[" not in suffix and "]" not in suffix:
        cases = (f"[{c.lower()}{c.upper()}]" if c.isascii() and c.isalpha() else c for c in suffix)
        segment = f"{stem}.{''.join(cases)}"
    return fnmatch.translate(segment)


def _refuse_circle(link: str) -> None:
    above = link
    while above != (above := os.path.dirname(above)):
        if os.path.samefile(link, above):
            raise DataError(f"{link}: it is a link to {above}, which contains it; remove the link")


class InputFolder:
    """A folder as a shell sees it. A hidden name matches only a segment that begins with a dot,
    and a local folder that may not be read is empty."""

    def __init__(self, fs: FileSystem, path: str) -> None:
        self._fs, self._path = fs, path

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        (segment,) = segments
        entries = self._entries
        names = [n for n in fnmatch.filter(entries, segment) if n[0] != "." or segment[0] == "."]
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
        except PermissionError:
            if is_url(self._path):
                raise
            return {}


class ShardFolder:
    """A folder of shards, with the files that its writer promises and without its leftovers.

    It asks the file system for each thing once, and only when it is needed.
    """

    def __init__(self, fs: FileSystem, path: str, parent: "ShardFolder | None" = None) -> None:
        self.fs, self.path, self._parent = fs, path, parent
        self._children: dict[str, ShardFolder] = {}
        self._warned = False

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
    def logged(self) -> bool:
        """Whether this is part of a Delta table, whose log alone says which files count."""
        above = self._above
        return delta.LOG in self.names_if_readable() or bool(above and above.logged)

    def match(self, *segments: str) -> tuple[list[str], list[str]]:
        """The files and the folders whose names match. Leftovers must be asked for by name."""
        (pattern,) = segments
        entries = self._entries
        names = entries if pattern == "*" else fnmatch.filter(entries, pattern)
        unwanted = {name for name in self._leftovers if name[0] != pattern[0]}
        if _UNFINISHED in unwanted.intersection(names) and not self._warned:
            self._warned = True
            warn(self.path, f"passing over {_UNFINISHED}, the files of a job that has not finished")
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

    def _may_have(self, name: str) -> bool:
        # A web server may list nothing, and a reader may be allowed to read but not to list.
        listed = self._parent and self.names_if_readable()
        return not listed or name in listed

    @cached_property
    def _found(self) -> dict[str, bool]:
        try:
            return self.fs.entries(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    @cached_property
    def _above(self) -> "ShardFolder | None":
        """The parent, also of a source that is one partition of a table."""
        path, name = self.fs.split(self.path)
        return self._parent or (ShardFolder(self.fs, path) if "=" in name else None)

    @cached_property
    def _promised(self) -> dict[str, list[str]]:
        """The files that must be here or below: under each name, the rest of their paths."""
        if delta.LOG in self.names_if_readable():
            paths = delta.current_files(self.fs, self.path)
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
            warn(self.path, "passing over this folder, which may not be read")
            return {}
        self._check_table_format()
        promised = {name: bool(rests[0]) for name, rests in self._promised.items()}
        return promised if self.logged else promised | found

    @cached_property
    def _leftovers(self) -> list[str]:
        names = [name for name in self._entries if name[0] in "._" and _LEFTOVERS.fullmatch(name)]
        if _DATASETS_STATE in self._entries or "dataset_info.json" in self._entries:
            names += fnmatch.filter(self._entries, "cache-*.arrow")
        return names

    def _check_table_format(self) -> None:
        """Hudi and Iceberg keep replaced files too, but their logs are not read."""
        path, name = self.fs.split(self.path)
        local_data = name == "data" and not is_url(path)
        metadata = (
            ShardFolder(self.fs, path).below("metadata").names_if_readable() if local_data else ()
        )
        iceberg = any(name.endswith(".metadata.json") for name in metadata)
        if iceberg or ".hoodie" in self._found:
            warn(
                self.path,
                f"these are the files of an Apache {'Iceberg' if iceberg else 'Hudi'} table, and "
                "rows that it has replaced or deleted are read too; export it to plain Parquet",
            )


def is_tar_name(path: str) -> bool:
    return bool(_TAR.search(path))


def are_splits(folders: Collection[str]) -> bool:
    """Whether these are named like `train` and `val`, and so hardly like classes."""
    return len(folders) > 1 and all(_SPLITS.fullmatch(name.lower()) for name in folders)


def partitions_of(path: str) -> Mapping[str, str | None]:
    """The values of the `key=value` folders above a file. None is a null."""
    if is_http(path):
        path = unquote(urlsplit(path).path)
    return _partitions(path.partition("::")[0].rpartition("/")[0]) if "=" in path else {}


@lru_cache(maxsize=1024)
def _partitions(folder: str) -> Mapping[str, str | None]:
    pairs = (name.split("=", 1) for name in folder.split("/") if "=" in name[1:])
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def shapes(names: Collection[str]) -> set[str]:
    """The distinct names that are left when every digit is replaced by 0."""
    return set("\0".join(names).translate(_ZEROS).split("\0"))


def like_shards(
    others: Collection[str], shards: Collection[str], suffixes: tuple[str, ...]
) -> list[str]:
    """The files among `others` that have a shard's suffix, or are numbered like `shards`."""
    stems = {name.partition(".")[0] for name in shards}
    numbered = {shape for shape in shapes(stems) if "0" in shape}
    return [
        name
        for name in others
        if not name.endswith(_ABOUT_A_FILE)
        and (
            any(f"{suffix}." in f"{name.lower()}." for suffix in (*suffixes, ".parq"))
            or (
                (stem := name.partition(".")[0]) not in stems and stem.translate(_ZEROS) in numbered
            )
        )
    ]


def doubts(names: Collection[str], pattern: str) -> Iterator[str]:
    """Warnings about the files that one folder or pattern gave."""
    distinct = shapes(names)
    splits = {frozenset(_SPLITS.findall(shape.lower())) for shape in distinct} - {frozenset()}
    if len(splits) > 1:
        words = sorted(frozenset.union(*splits) - frozenset.intersection(*splits))
        yield (
            f"its files seem to belong to different splits ({some_of(words)}), and all are loaded "
            f'together; choose one with a glob such as "*{words[-1]}*", or give a list of sources'
        )
    if any("-of-0" in shape for shape in distinct) and (absent := _absent(names, pattern)):
        yield (
            f"by the numbers in its files' names it lacks {some_of(absent, 3)}; "
            "fetch what is missing, or give a list of the files to read"
        )


def _absent(names: Collection[str], pattern: str) -> list[str]:
    """What is missing from series like train-00003-of-00008, unless the pattern leaves it out."""
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for found in filter(None, map(_ONE_OF.fullmatch, names)):
        key = found[1], len(found[2]), found[3] + (found[5] or ""), int(found[4])
        series.setdefault(key, set()).add(int(found[2]))
    absent = []
    for (head, width, tail, count), numbers in series.items():
        if len(numbers) < count <= _MOST_NUMBERED:
            first = int(count in numbers)
            lacking = sorted(set(range(first, first + count)) - numbers)
            absent += [f"{head}{number:0{width}}{tail}" for number in lacking]
    last = pattern.rpartition("/")[2]
    return sorted(name for name in absent if fnmatch.fnmatch(name.rpartition("/")[2], last))


def first_mismatch(lists: Sequence[Sequence[str]]) -> int | None:
    """The first position at which equally long lists of paths have different running numbers."""
    numbers = [own for own in map(_running_numbers, lists) if own]
    positions = enumerate(zip(*numbers, strict=True))
    return next((at for at, own in positions if len(set(own)) > 1), None)


def _running_numbers(paths: Sequence[str]) -> list[tuple[int, ...]]:
    """Each path's numbers, without those that all of them have, such as the 224 of img224_7."""
    bare = (_HASH.sub("", path.partition("?")[0]) for path in paths)
    columns = zip(*(map(int, re.findall("[0-9]+", path)) for path in bare), strict=False)
    return list(zip(*(column for column in columns if len(set(column)) > 1), strict=True))
