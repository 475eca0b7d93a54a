"""manifest.json: what is known of a folder's shards, so that planning need not open them."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shardloader.columns import FieldType
from shardloader.columns.dtypes import dtype_of
from shardloader.errors import DataError
from shardloader.formats.histograms import PackedHistograms, pack
from shardloader.formats.info import MAX_ROWS, ShardInfo
from shardloader.formats.storage.atomic import atomic_file
from shardloader.formats.storage.places import MANIFEST, locate

MANIFEST_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30

_FORMAT = "shardloader-manifest"
_CHECKSUM = re.compile(r"sha256:[0-9a-f]{64}")
_PLAIN_NAME = re.compile(r"\w[\w.-]*")  # Quicker to tell than the next.
_OUTSIDE = re.compile(r"^/|^[A-Za-z]:[/\\]|(^|[/\\])\.\.([/\\]|$)|\x00|^$")


def checksum(path: str | os.PathLike[str]) -> str:
    """A local file's checksum, as the manifest holds it."""
    with open(path, "rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: str | os.PathLike[str], shards: Mapping[str, ShardInfo]) -> None:
    """Write or replace a folder's manifest, atomically, with one shard a line."""
    schema = next((info.schema for info in shards.values()), {})
    head = {"format": _FORMAT, "version": MANIFEST_VERSION, "schema": dump_schema(schema)}
    lines = (json.dumps(_dump_shard(name, info, schema)) for name, info in shards.items())
    text = json.dumps(head)[:-1] + ', "shards": [\n' + ",\n".join(lines) + "\n]}\n"
    with atomic_file(Path(folder, MANIFEST)) as file:
        file.write(text.encode())


def read_manifest(folder: str | os.PathLike[str]) -> dict[str, ShardInfo] | None:
    """Each shard's entry by name, or None if the folder has no manifest of ours."""
    place, folder = locate(folder)
    path = place.join(folder, MANIFEST)
    try:
        text = place.load(path, MAX_MANIFEST_BYTES)
    except OSError as error:
        raise DataError(f"{path}: the manifest cannot be read ({error})") from error
    return None if text is None else parse_manifest(path, text)


def parse_manifest(path: str, text: bytes) -> dict[str, ShardInfo] | None:
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            return None  # Other tools use the name too.
        version = _count(document["version"])
        if version <= MANIFEST_VERSION:
            schema = load_schema(document["schema"])
            entries, damaged = document["shards"], partial(_damaged, path)
            return dict(_load_shard(entry, schema, damaged) for entry in entries)
    except KeyError as error:
        raise _damaged(path, f"no {error}") from None
    except Exception as error:  # JSON of the wrong shape fails in many ways.
        raise _damaged(path, str(error)) from None
    raise DataError(
        f"{path}: the manifest has format version {version}, and this release reads version "
        f"{MANIFEST_VERSION}; upgrade shardloader"
    )


def _damaged(path: str, cause: str) -> DataError:
    return DataError(
        f"{path}: the manifest is damaged ({cause[:200]}); "
        "delete it, or write it again with `shardloader index`"
    )


def dump_schema(schema: Mapping[str, FieldType]) -> dict[str, Any]:
    return {
        name: {"kind": type_.kind}
        if type_.dtype is None
        else {"kind": type_.kind, "dtype": type_.dtype.str, "shape": list(type_.shape)}
        for name, type_ in schema.items()
    }


def load_schema(entries: dict[str, Any]) -> dict[str, FieldType]:
    schema = {}
    for name, entry in entries.items():
        kind = entry["kind"]
        if kind in ("text", "binary", "object"):
            schema[name] = FieldType(kind)
        elif kind in ("dense", "ragged") and re.fullmatch(r"[<>|][biufcmMV].*", entry["dtype"]):
            dtype = dtype_of(entry["dtype"]).newbyteorder("=")
            schema[name] = FieldType(kind, dtype, tuple(map(_count, entry["shape"])))
        else:
            raise ValueError(f"field {name!r} has an unknown type")
    return schema


def _dump_shard(name: str, info: ShardInfo, schema: Mapping[str, FieldType]) -> dict[str, Any]:
    entry = {
        "name": name,
        "rows": info.rows,
        "file_bytes": info.file_bytes,
        "data_bytes": info.data_bytes,
        "sliceable": info.sliceable,
        "blocks": info.blocks,
        "checksum": info.checksum,
        "lengths": {field: pack(blocks) for field, blocks in info.lengths.items()},
    }
    if info.valueless:
        entry["valueless"] = sorted(info.valueless)
    if info.unread:
        entry["unread"] = info.unread
    if info.index_file:
        entry["index_file"] = dict(zip(("bytes", "checksum"), info.index_file, strict=True))
    if info.flat:
        entry["flat"] = dict(zip(("dtype", "header_bytes", "eos"), info.flat, strict=True))
    if list(info.schema.items()) != list(schema.items()):
        entry["schema"] = dump_schema(info.schema)
    return entry


def _load_shard(
    entry: dict[str, Any], schema: dict[str, FieldType], damaged: Callable[[str], DataError]
) -> tuple[str, ShardInfo]:
    name, digest, sliceable = entry["name"], entry["checksum"], entry["sliceable"]
    rows, blocks = entry["rows"], tuple(entry["blocks"])
    file_bytes, data_bytes = entry["file_bytes"], entry["data_bytes"]
    for number in (rows, file_bytes, data_bytes, *blocks):
        _count(number)
    if not _PLAIN_NAME.fullmatch(name) and _OUTSIDE.search(name):
        raise ValueError(f"{name!r} is not a file inside the folder")
    if sum(blocks) != rows or 0 in blocks or rows > MAX_ROWS:
        raise ValueError(f"the blocks of {name!r} do not make {rows:,} rows")
    if not isinstance(sliceable, bool) or not (digest is None or _CHECKSUM.fullmatch(digest)):
        raise ValueError(f"the entry of {name!r} is malformed")
    if "schema" in entry:
        schema = load_schema(entry["schema"])
    packed = entry["lengths"]
    if not isinstance(packed, dict):
        raise ValueError(f"the lengths of {name!r} are malformed")
    lengths = PackedHistograms(packed, blocks, damaged) if packed else packed
    info = ShardInfo(rows, file_bytes, data_bytes, schema, blocks, sliceable, lengths, digest)
    if "valueless" in entry or "unread" in entry:
        valueless = frozenset(entry.get("valueless", ()))
        info = replace(info, valueless=valueless, unread=entry.get("unread"))
    if "index_file" in entry:
        size, digest = entry["index_file"]["bytes"], entry["index_file"]["checksum"]
        if not _CHECKSUM.fullmatch(digest):
            raise ValueError(f"the entry of {name!r} is malformed")
        info = replace(info, index_file=(_count(size), digest))
    if "flat" in entry:
        dtype, start, eos = (entry["flat"][key] for key in ("dtype", "header_bytes", "eos"))
        info = replace(info, flat=(str(dtype), _count(start), None if eos is None else int(eos)))
    return name, info


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"{value!r} is not a count")
    return value
