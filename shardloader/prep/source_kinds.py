"""Whether a command's sources are shards, flat token files, or files that are a row each."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from shardloader.errors import ConfigError, DataError
from shardloader.formats.documents import TokenFormat
from shardloader.formats.files.listing import Listing, list_files
from shardloader.formats.files.saved import LISTING
from shardloader.formats.info import ShardFile
from shardloader.formats.storage.doubts import AmbiguousError, are_splits, split_of
from shardloader.formats.storage.file_systems import MANIFEST, LocalFileSystem, locate
from shardloader.formats.storage.folders import STORE_SUFFIXES, InputFolder, is_tar_name
from shardloader.formats.storage.listing import INCOMPLETE, SUFFIXES, list_shards
from shardloader.formats.tokens import TOKEN_SUFFIXES, describe_tokens, has_llm_c_header
from shardloader.prep.media_types import medium
from shardloader.prep.saved import owned_names


@dataclass(frozen=True)
class SourceKind:
    """How a command reads its sources. `shards` is empty if they are yet to be listed."""

    kind: Literal["shards", "tokens", "files"]
    shards: list[ShardFile] = field(default_factory=list)
    form: TokenFormat = field(default_factory=TokenFormat)


def recognize(
    sources: Sequence[str],
    form: TokenFormat | None = None,
    files: bool = False,
    as_is: bool = False,
) -> SourceKind:
    """Find the kind of the sources. `form` and `files` come from flags, and decide it if set.

    With `as_is`, a folder or glob that is in doubt is not refused.
    """
    if files and form:
        raise ConfigError("--files takes each file as it is; leave out the flags for tokens")
    if files:
        return SourceKind("files")
    if form:
        return SourceKind("tokens", form=form)
    if all(map(_indexed_as_files, sources)):
        return SourceKind("files")
    try:
        shards = list_shards(sources, as_is=as_is)
    except AmbiguousError:
        raise
    except ConfigError:
        return _without_shards(sources)
    except DataError:
        return SourceKind("shards")
    if (entry := shards[0].as_tokens) and entry.flat:
        dtype, header_bytes, eos = entry.flat
        raw = not _describes_itself(shards[0].path, header_bytes)
        form = TokenFormat(eos, np.dtype(dtype), header_bytes) if raw else TokenFormat(eos)
        return SourceKind("tokens", shards, form)
    if all(medium(shard.name) for shard in shards):
        return SourceKind("files")
    return SourceKind("tokens" if _is_llm_c(shards[0]) else "shards", shards)


def with_splits(sources: Sequence[str]) -> list[str]:
    """The sources, with each folder that was prepared with --split replaced by its splits."""
    found = []
    for source in sources:
        inside = [Path(source, name) for name in owned_names(Path(source))]
        whole = not Path(source, INCOMPLETE).exists()
        found += [str(path) for path in inside if whole and not path.suffix] or [source]
    return found


def listed_shards(
    sources: Sequence[str], found: SourceKind, as_is: bool = False
) -> list[ShardFile]:
    if found.kind != "tokens":
        return found.shards or list_shards(sources, as_is=as_is)
    # As a folder of shards, it would have had only those token files that its manifest lists.
    known = found.shards and not any(shard.as_tokens for shard in found.shards)
    return found.shards if known else list_shards(sources, TOKEN_SUFFIXES, as_is=as_is)


def with_split_folders(sources: Sequence[str]) -> list[str]:
    """The sources, with each local folder of `train/`, `val/` and the like replaced by those."""
    found: list[str] = []
    for source in sources:
        names = (
            InputFolder(LocalFileSystem(), source).match("*")[1] if os.path.isdir(source) else []
        )
        only_splits = are_splits(names) and all(map(split_of, names))
        found += [str(Path(source, name)) for name in sorted(names)] if only_splits else [source]
    return found


def has_shard_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def suffix_counts(listings: Iterable[Listing]) -> Counter[str]:
    names = (path.rpartition("/")[2] for one in listings for path in one.tree.paths.tolist())
    return Counter(name[name.rfind(".") :].lower() if "." in name else "" for name in names)


def _without_shards(sources: Sequence[str]) -> SourceKind:
    with suppress(ConfigError, DataError):
        if _is_llm_c(list_shards(sources, TOKEN_SUFFIXES, as_is=True)[0]):
            return SourceKind("tokens")
    with suppress(ConfigError, DataError):
        listings = list_files(sources, as_is=True)
        suffixes = suffix_counts(listings)
        nested = any(listing.tree.counts[1:].any() for listing in listings)
        holds_shards = any(
            s in (*SUFFIXES, *STORE_SUFFIXES, ".idx") or is_tar_name(s) for s in suffixes
        )
        if not holds_shards and (nested or any(map(medium, suffixes))):
            return SourceKind("files")
    return SourceKind("shards")


def _indexed_as_files(source: str) -> bool:
    fs, path = locate(source)
    with suppress(OSError):
        kinds = (fs.kind(fs.join(path, name)) for name in (LISTING, MANIFEST))
        return next(kinds) == "file" and next(kinds) is None
    return False


def _is_llm_c(shard: ShardFile) -> bool:
    with suppress(DataError):
        return not shard.info and shard.name.endswith(".bin") and has_llm_c_header(shard.path)
    return False


def _describes_itself(path: str, header_bytes: int) -> bool:
    """Whether a token file has the header of NumPy or llm.c."""
    with suppress(ConfigError, DataError):
        return bool(header_bytes and describe_tokens(path, None, 0))
    return False
