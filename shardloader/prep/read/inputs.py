"""From what the user named to local files of known formats."""

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardloader.errors import ConfigError, DataError, redacted
from shardloader.formats.shards import local_copy
from shardloader.formats.storage.file_systems import (
    MANIFEST,
    ROW_LENGTHS,
    FileSystem,
    LocalFileSystem,
    is_http,
    is_url,
    locate,
)
from shardloader.formats.storage.folders import InputFolder
from shardloader.formats.storage.listing import INCOMPLETE, SUFFIXES, list_shards, natural_key
from shardloader.formats.storage.walk import split_pattern, walk
from shardloader.prep import saved
from shardloader.prep.read.chunk import Advance, Parse, listing
from shardloader.prep.read.files import read_aligned, read_file
from shardloader.prep.read.text import InputFile, opener_of, read_bytes
from shardloader.prep.settings import INPUT_FORMATS, ReadSettings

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
_ABOUT = re.compile(r"(?i)[._]|readme|licen[cs]e")


@dataclass(frozen=True)
class Inputs:
    """Groups of files that are read side by side; a file on its own has the name ""."""

    groups: list[dict[str, InputFile]]

    @property
    def sources(self) -> list[InputFile]:
        return [source for group in self.groups for source in group.values()]

    @property
    def names(self) -> list[str]:
        return [source.name for source in self.sources]

    @property
    def is_lines(self) -> bool:
        return len(self.sources) == len(self.groups) and {s.format for s in self.sources} == {
            "text"
        }

    @property
    def has_cells(self) -> bool:
        return any(source.format in ("csv", "tsv") for source in self.sources)

    @property
    def nbytes(self) -> int:
        return sum(os.path.getsize(source.path) for source in self.sources)

    def read(self, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
        for group in self.groups:
            if "" in group:
                yield from read_file(group[""], reading, advance)
            else:
                yield from read_aligned(group, reading, advance)


def list_inputs(inputs: Any, warn: bool = True) -> list[dict[str, str]]:
    """The files, in order, for paths, folders, globs and URLs, or for a mapping of them."""
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    files = {}
    for name, entries in named.items():
        listed = entries if isinstance(entries, list | tuple) else [entries]
        files[name] = [file for entry in listed for file in _expand(entry, warn)]
    if not any(files.values()):
        raise ConfigError("there is nothing to prepare; name at least one input file")
    if len({len(paths) for paths in files.values()}) > 1:
        found = ", ".join(f"{name} has {len(paths)}" for name, paths in files.items())
        raise ConfigError(f"paired inputs need as many files on each side, but {found}")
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
    return Inputs(opened)


def stamp(name: str) -> object:
    """What changes when an input does. Nothing vouches for a pipe or a URL."""
    if not os.path.isfile(name):
        return os.urandom(16)
    status = os.stat(name)
    return os.path.abspath(name), status.st_size, status.st_mtime_ns


def _expand(entry: Any, warn: bool) -> list[str]:
    if not isinstance(entry, str | os.PathLike):
        raise ConfigError(
            f"an input is a path or a URL, not {type(entry).__name__}; "
            "to write rows that are in memory, use ShardWriter"
        )
    name = os.path.expanduser(os.fspath(entry))
    if name == "-" or is_http(name):
        return [name]
    # A local name stays as the user wrote it, since messages and the record show it.
    fs, path = locate(name) if "://" in name else (LocalFileSystem(), name)
    try:
        found = _files_of(fs, path, warn)
    except OSError as error:
        raise DataError(f"{name}: it cannot be listed ({error})") from error
    if not found:
        raise ConfigError(f"{name}: no such file, and no file matches it; check the path")
    return sorted(found, key=natural_key)


def _files_of(fs: FileSystem, path: str, warn: bool) -> list[str]:
    remote = is_url(path)
    if (kind := fs.kind(path)) == "file":
        return [path] if remote or os.path.exists(path) else []
    root, pattern = (path, "*") if kind else split_pattern(fs, path)
    if not os.path.basename(pattern):  # With a closing slash it matches only folders.
        return []
    matches = walk(lambda folder: InputFolder(fs, fs.join(root, folder)), [pattern])
    names = {fs.join(root, m.prefix + name): name for m in matches for name in m.files}
    if not remote:  # Pipes and broken links are no inputs.
        names = {file: name for file, name in names.items() if os.path.isfile(file)}
    return _in_folder(path, names, warn) if kind else _of_glob(path, names)


def _of_glob(pattern: str, files: dict[str, str]) -> list[str]:
    """The matches; but of a corpus only the shards, and only if it is whole."""
    names = set(files.values())
    rest = names - _BESIDE_SHARDS
    if (rest or names & _MARKS_OF_A_CORPUS) and all(map(_is_shard, rest)):
        return _shards(pattern)
    return list(files)


def _in_folder(folder: str, names: dict[str, str], warn: bool) -> list[str]:
    """A corpus's shards, or the files that are data by their names and all of one format."""
    marks = _MARKS_OF_A_CORPUS.intersection(names.values())
    passed = _BESIDE_SHARDS if marks else ()
    files = [path for path, name in names.items() if name not in passed and not _ABOUT.match(name)]
    found = [path for path in files if _named_format(names[path])]
    if INCOMPLETE in marks or (marks and (not found or any(map(_is_shard, names.values())))):
        return _shards(folder)
    kinds = sorted({str(_named_format(names[path])) for path in found})
    if len(kinds) != 1:
        holds = f"files of several formats ({listing(kinds)})" if kinds else "no known data file"
        raise ConfigError(f"{folder}: holds {holds}; name the files, or give a glob like '*.txt'")
    if warn and (others := sorted(names[path] for path in set(files) - set(found))):
        logging.getLogger("shardloader").warning(
            "%s: passing over %s, of no known format; give a glob to read them too",
            *(folder, listing(others)),
        )
    return found


def _shards(source: str) -> list[str]:
    return [shard.path for shard in list_shards(source)]


def _is_shard(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _local(name: str, copy: Path, stack: ExitStack) -> str:
    if "://" in name:
        return str(stack.enter_context(local_copy(name)))
    if name != "-" and os.path.isfile(name):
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
