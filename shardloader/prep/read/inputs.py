"""From what the user named to local files of known formats."""

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardloader.errors import ConfigError, DataError, redacted
from shardloader.formats.info import ShardFile, warn
from shardloader.formats.shards import local_copy
from shardloader.formats.storage.doubts import Given, check_pairs, doubts_of_names, passed_over
from shardloader.formats.storage.file_systems import (
    MANIFEST,
    ROW_LENGTHS,
    FileSystem,
    LocalFileSystem,
    is_http,
    is_url,
    locate,
)
from shardloader.formats.storage.folders import (
    ABOUT,
    InputFolder,
    ShardFolder,
    data_below,
    is_store_name,
    like_data,
    partitions_of,
)
from shardloader.formats.storage.listing import INCOMPLETE, list_shards, natural_key, rows_of
from shardloader.formats.storage.patterns import Match, expand_braces, split_pattern, unbraced, walk
from shardloader.prep import saved
from shardloader.prep.read.chunk import Advance, Chunk, Parse, listing
from shardloader.prep.read.files import read_aligned, read_file
from shardloader.prep.read.text import InputFile, opener_of, read_bytes
from shardloader.prep.settings import INPUT_FORMATS, ReadSettings
from shardloader.prep.source_kinds import has_shard_suffix
from shardloader.sources.conversions import partition_type

_BY_SUFFIX = {name: name for name in INPUT_FORMATS} | {
    "txt": "text",
    "tab": "tsv",
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "pq": "parquet",
    "feather": "arrow",
    "arrows": "arrow",
    "ipc": "arrow",
}
_BINARY = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\x00|\xff\xff\xff\xff": "arrow",
    rb"\x93NUMPY": "npy",
    rb"(?s)PK\x03\x04.{26}[^\x00]{1,300}?\.npy": "npz",
    # HDF5 and safetensors are read as an .npz is.
    rb'(?s)\x89HDF\r\n|.{4}\x00{4}\{"': "npz",
}
_UNREADABLE = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip or an Office file; unpack it, or save it as CSV",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive; unpack it first",
    rb"%PDF-": "a PDF; extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}
# What we, and Hugging Face `datasets`, keep beside shards. None of it is data.
_MARKS_OF_A_CORPUS = frozenset(
    {MANIFEST, INCOMPLETE, saved.RECORD, "dataset_info.json", "dataset_dict.json"}
)
_BESIDE_SHARDS = _MARKS_OF_A_CORPUS.union(
    {ROW_LENGTHS, saved.VOCABULARY, saved.CLASSES, saved.TOKENIZER, "state.json"}
)
# Such as part-0001, wiki_07 and iris.data, but not Makefile.
_MAY_BE_DATA = re.compile(r"([^A-Z.][^.]*|[^.]*[0-9]|.*\.(?i:dat|data|text))(\.(gz|zst|bz2|xz))?")


class _Partition(str):
    """The path of a file in a partitioned table, with the values that all its rows have."""

    values: dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """Groups of files that are read side by side; a file on its own has the name ""."""

    groups: list[dict[str, InputFile]]
    constants: list[dict[str, Any]]  # each group's partition values

    @property
    def sources(self) -> list[InputFile]:
        return [source for group in self.groups for source in group.values()]

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @property
    def formats(self) -> frozenset[str]:
        is_paired = len(self.sources) > len(self.groups)
        return frozenset(["paired"] if is_paired else (source.format for source in self.sources))

    @property
    def nbytes(self) -> int:
        return sum(os.path.getsize(source.path) for source in self.sources)

    def read(self, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
        for group, constants in zip(self.groups, self.constants, strict=True):
            if constants:
                parsers = read_file(group[""], reading, advance)
                yield from (partial(_with_constants, own, constants, reading) for own in parsers)
            elif "" in group:
                yield from read_file(group[""], reading, advance)
            else:
                yield from read_aligned(group, reading, advance)


def _with_constants(parse: Parse, constants: dict[str, Any], reading: ReadSettings) -> Chunk:
    chunk = parse()
    names = [name for name in constants if name not in chunk.names]
    columns = {n: pa.repeat(constants[n], chunk.rows) for n in names if reading.wants(n)}
    return replace(chunk, columns=chunk.columns | columns, names=(*chunk.names, *names))


def list_inputs(inputs: Any, as_is: bool = False) -> list[dict[str, str]]:
    """The files, in order, for paths, folders, globs and URLs, or for a mapping of them.

    A folder or glob that is in doubt is refused, unless it is taken `as_is`.
    """
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    files = {}
    for name, entries in named.items():
        listed = entries if isinstance(entries, list | tuple) else [entries]
        files[name] = [file for entry in listed for file in _expand(entry, as_is)]
    if not any(files.values()):
        raise ConfigError("there is nothing to prepare; name at least one input file")
    if len({len(paths) for paths in files.values()}) > 1:
        found = ", ".join(f"{name} has {len(paths)}" for name, paths in files.items())
        raise ConfigError(f"paired inputs need as many files on each side, but {found}")
    check_pairs(named, files)
    return [dict(zip(files, paths, strict=True)) for paths in zip(*files.values(), strict=True)]


def open_inputs(
    groups: list[dict[str, str]], given_format: str | None, scratch: Path, stack: ExitStack
) -> Inputs:
    """Local files that can be read twice, which last until `stack` closes."""
    opened = []
    for number, group in enumerate(groups):
        sources = {}
        for side, (field, name) in enumerate(group.items()):
            copy = scratch / f"input-{number}-{side}"
            path = _local(name, copy, stack)
            sources[field] = _identify(redacted(name), path, given_format, copy)
        opened.append(sources)
    return Inputs(opened, [getattr(group.get(""), "values", {}) for group in groups])


def stamp(name: str) -> object:
    """What changes when an input does. Nothing vouches for a pipe or a URL."""
    if not os.path.isfile(name):
        return os.urandom(16)
    status = os.stat(name)
    return os.path.abspath(name), status.st_size, status.st_mtime_ns


def matches_of(fs: FileSystem, root: str, pattern: str) -> Iterator[Match]:
    return walk(lambda own: InputFolder(fs, fs.join(root, own)), [pattern])


def _expand(entry: Any, as_is: bool) -> list[str]:
    if not isinstance(entry, str | os.PathLike):
        raise ConfigError(
            f"an input is a path or a URL, not {type(entry).__name__}; "
            "to write rows that are in memory, use ShardWriter"
        )
    name = os.path.expanduser(os.fspath(entry))
    if name == "-" or (is_http(name) and not re.search(r"/$|[*{]", name.partition("?")[0])):
        return [name]
    # A local name stays as the user wrote it, since messages and the record show it.
    fs, path = locate(name) if "://" in name else (LocalFileSystem(), name)
    try:
        path, in_braces = unbraced(fs, path)
        found = []
        for own in expand_braces(fs, path):
            if not (files := _files_of(fs, own, as_is or in_braces)):
                raise ConfigError(f"{own}: no such file, and no file matches it; check the path")
            found += sorted(files, key=natural_key)
    except OSError as error:
        raise DataError(f"{name}: it cannot be listed ({error})") from error
    return found


def _files_of(fs: FileSystem, path: str, as_is: bool) -> list[str]:
    remote = is_url(path)
    if (kind := fs.kind(path)) == "file":
        return [path] if remote or os.path.exists(path) else []
    given = Given(fs, path, path) if kind else Given(fs, path, *split_pattern(fs, path))
    if not kind and not os.path.basename(given.pattern):  # With a closing slash it matches folders.
        return []
    root = ShardFolder(*locate(given.root or os.curdir))
    if kind and not remote and root.is_zarr():
        return [path]
    names, folders = [], []
    for match in matches_of(fs, given.root, given.pattern or "*"):
        names += [match.prefix + name for name in match.files]
        folders += [match.prefix + name for name in match.folders]
    if not remote:  # Pipes and broken links are no inputs.
        names = [name for name in names if os.path.isfile(fs.join(given.root, name))]
    stores = [name for name in folders if name.endswith(".zarr")]
    if _holds_shards(root, names + stores, folders, bool(kind)):
        return _with_partitions(list_shards(path, as_is=as_is))
    names = [name for name in names if not ABOUT.fullmatch(name.rpartition("/")[2])] or names
    taken = _of_one_format(path, names) if kind else names
    if taken and not as_is:
        _check(given, root, taken, sorted(set(names).difference(taken)), folders)
    return [fs.join(given.root, name) for name in taken]


def _holds_shards(root: ShardFolder, names: list[str], folders: list[str], whole: bool) -> bool:
    """Whether this is a corpus or a table, which means here what it means to `load`."""
    parents = [root.below(own) for own in {"", *(name.rpartition("/")[0] for name in names)}]
    if any(folder.logged or folder.unread_table for folder in parents):
        return True
    bases = {name.rpartition("/")[2] for name in names}
    marks, rest = bases & _MARKS_OF_A_CORPUS, bases - _BESIDE_SHARDS
    if not whole:
        return bool(rest or marks) and all(map(_is_shard, rest))
    data = [name for name in rest if _named_format(name) and not ABOUT.fullmatch(name)]
    if marks:
        return INCOMPLETE in marks or not data or any(map(_is_shard, data))
    if not data and any(map(is_store_name, rest)):
        return True
    partitions = [name for name in folders if "=" in name]
    return not data and bool(data_below(root, partitions[:1], partial(filter, _is_shard)))


def _with_partitions(shards: list[ShardFile]) -> list[str]:
    values = [
        {**partitions_of(shard.name), **(shard.logged or {})} if shard.partitioned else {}
        for shard in shards
    ]
    columns = {name: {own.get(name) for own in values} for name in set().union(*values)}
    numbers = {name for name, own in columns.items() if partition_type(own, None).dtype}
    paths = [_Partition(shard.path) for shard in shards]
    for path, own in zip(paths, values, strict=True):
        path.values = {n: int(text) if text and n in numbers else text for n, text in own.items()}
    return [path if path.values else str(path) for path in paths]


def _of_one_format(folder: str, names: list[str]) -> list[str]:
    """The files of a folder that are data by their names."""
    passed = _BESIDE_SHARDS if _MARKS_OF_A_CORPUS.intersection(names) else ()
    found = [n for n in names if _named_format(n) and n not in passed and not ABOUT.fullmatch(n)]
    kinds = sorted({str(_named_format(name)) for name in found})
    if len(kinds) != 1:
        holds = f"files of several formats ({listing(kinds)})" if kinds else "no known data file"
        raise ConfigError(f"{folder}: holds {holds}; name the files, or give a glob like '*.txt'")
    return found


def _check(
    given: Given, root: ShardFolder, taken: list[str], others: list[str], folders: list[str]
) -> None:
    """Refuse the taken files if they are in doubt, or if the others or the folders hold data."""
    formats = {_named_format(name) for name in taken} - {None}

    def data_among(names: Collection[str]) -> list[str]:
        if _MARKS_OF_A_CORPUS.intersection(names):  # such as what an earlier run has made
            return []
        return [n for n in names if _named_format(n) in formats and not ABOUT.fullmatch(n)]

    entered = {name[:at] for name in taken for at, sign in enumerate(name) if sign == "/"}
    inside = data_below(root, set(folders) - entered, data_among)
    others = [name for name in others if name not in _BESIDE_SHARDS]
    passed = {*like_data(others, taken, _BY_SUFFIX), *filter(_MAY_BE_DATA.fullmatch, others)}
    doubts = [
        *doubts_of_names(given, taken, rows_of, selected=False),
        *passed_over(given, taken, passed, inside),
    ]
    given.refuse(doubts, len(taken))
    if others:
        warn(given.path, f"passing over {listing(others)}, of no known format")


def _is_shard(name: str) -> bool:
    return has_shard_suffix(name) or is_store_name(name)


def _local(name: str, copy: Path, stack: ExitStack) -> str:
    if "://" in name:
        return str(stack.enter_context(local_copy(name)))
    if name != "-" and (os.path.isfile(name) or os.path.isdir(name)):
        return name
    # A pipe can be read only once.
    with (
        nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as pipe,
        open(copy, "wb") as file,
    ):
        shutil.copyfileobj(pipe, file)
    return str(copy)


def _named_format(name: str) -> str | None:
    plain = re.sub(r"\.(gz|gzip|zst|zstd|bz2|xz)$", "", name.partition("?")[0].lower())
    return _BY_SUFFIX.get(os.path.splitext(plain)[1][1:])


def _identify(name: str, path: str, given: str | None, copy: Path) -> InputFile:
    if os.path.isdir(path):  # a Zarr store
        return InputFile(name, path, "npz")
    head = next(read_bytes(InputFile(name, path)), b"")
    kind = next((kind for sign, kind in _BINARY.items() if re.match(sign, head)), None)
    if kind is None:
        for sign, what in _UNREADABLE.items():
            if re.match(sign, head):
                raise DataError(f"{name}: is {what}")
        if name.lower().endswith(".bin") and not given:
            raise DataError(
                f"{name}: a .bin file needs no preparing if it holds raw tokens, as sl.Tokens "
                "reads it; if it holds text, pass --input-format"
            )
        looks_like_json = re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', head)
        return InputFile(
            name, path, given or _named_format(name) or ("json" if looks_like_json else "text")
        )
    with open(path, "rb") as file:
        if opener_of(file) is None:
            return InputFile(name, path, kind)
    unpacked = copy.with_suffix(f".{kind}")  # these formats are read out of order
    with open(unpacked, "wb") as target:
        target.writelines(read_bytes(InputFile(name, path)))
    return InputFile(name, str(unpacked), kind)
